"""qorder: two waiting jobs change places in the pending queue."""

from torsion.model.changes import HistoryKind
from torsion.pbs import errors
from torsion.protocol.replies import Done
from torsion.protocol.requests import Swap
from torsion.rules.events import Caller, FinishedJobs
from torsion.rules.jobs import lifecycle, selection
from torsion.rules.state import Cluster


def swap(cluster: Cluster, caller: Caller, request: Swap, recalled: FinishedJobs) -> Done:
    done, jobs = Done(), []
    for job_id in request.jobs:
        try:
            target = selection.find(cluster, caller, job_id, None, recalled)
            selection.check_unfinished(cluster, target)
            jobs.append(selection.whole_and_unstarted(cluster, target))
        except errors.PbsError as error:
            done.problems.append(selection.problem(cluster, error, job_id))
    if done.problems:
        return done
    first, second = jobs
    for job in jobs:
        lifecycle.leave_lines(cluster, job)
    first.rank, second.rank = second.place_in_line, first.place_in_line
    if first.eligible_at and second.eligible_at:
        first.eligible_at, second.eligible_at = second.eligible_at, first.eligible_at
    for job, other in ((first, second), (second, first)):
        detail = f"Job changed places with {cluster.job_id(other)} at request of {caller.title}"
        cluster.record(HistoryKind.NOTED, job, detail)
        lifecycle.refresh(cluster, job)
    return done
