"""What has become of each index of an array, in the light of the array's reruns.

A job's *family* is the job that was first submitted, with all its reruns and the reruns of those.
All the arrays of a family give an index the same position.
"""

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.model.job_array import Cancellation
from torsion.model.ranges import Ranges
from torsion.pbs import exit_status
from torsion.rules.state import Cluster


class LatestResults:
    """Sorts a family's positions by their latest result, as seen from one of its jobs."""

    def __init__(self, cluster: Cluster, job: Job, family: list[Job]) -> None:
        """`family` has the newest job first."""
        self.succeeded = Ranges()
        self.unsuccessful = Ranges()
        self.aborted = Ranges()  # Those of the unsuccessful ones that a dependency has ended.
        self.reasons: list[Cancellation] = []  # The unsuccessful ones again, each with its cause.
        decided = Ranges()
        for member in family:
            array = member.array
            assert array is not None
            # A later rerun that was deleted before it got to an index says nothing about that one.
            cancelled = array.unsuccessful(array.every) - array.failed
            own = (array.every | array.skipped) - decided
            if member.number > job.number:
                own -= cancelled
            decided |= own
            finished = array.finished(cluster.runs.of(member.number)) | array.skipped
            self.succeeded |= (finished & own) - array.failed - cancelled
            comment = f"it failed in {cluster.job_id(member)}, and was not rerun"
            failed = Cancellation(comment, exit_status.DELETED, positions=array.failed)
            for reason in (failed, *array.cancellations):
                self._add_unsuccessful(replace(reason, positions=reason.positions & own))

    def _add_unsuccessful(self, reason: Cancellation) -> None:
        if reason.positions:
            self.reasons.append(reason)
            self.unsuccessful |= reason.positions
        if reason.by_dependency:
            self.aborted |= reason.positions
