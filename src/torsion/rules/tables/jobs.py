"""The table of the jobs that are in the server's memory."""

from collections.abc import Iterator
from heapq import heappop, heappush

from msgspec import Struct

from torsion.model.job import Job, JobState
from torsion.model.resource_request import RequestGroup
from torsion.rules.tables.base import Table

_MAX_INTERNED_GROUPS = 10_000


def queued_count(job: Job) -> int:
    """Returns how many of the lines that `qstat -t` shows for the job have the state Q."""
    array = job.array
    if array is None:
        return int(job.state is JobState.QUEUED)
    if job.dependent or job.state is JobState.WAITING:
        return 0
    return array.ready_within_limit()


class JobCounts:
    """How many jobs each queue and each user has. Each element of an array counts as a job."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], int] = {}

    def add(self, group: RequestGroup, count: int) -> None:
        counts = self._counts
        for key in ((group.queue, ""), (group.queue, group.user), ("", ""), ("", group.user)):
            if total := counts.get(key, 0) + count:
                counts[key] = total
            else:
                counts.pop(key, None)

    def of(self, queue: str = "", user: str = "") -> int:
        """Returns a count. An empty `queue` means all queues, and an empty `user` all users."""
        return self._counts.get((queue, user), 0)


class JobStartFailures(Struct):
    """A job's failed starts since its last good start."""

    # By node: how many of the owner's jobs had started on that node when this job failed there.
    nodes: dict[str, int] = {}
    failures: int = 0
    deferrals: int = 0
    # Whether other jobs have started on a node between two of this job's failures there.
    at_fault: bool = False
    # The uptime until which the job stays out of the pending queue.
    until: float | None = None
    # Why the job is deferred. It is empty if the job only lets other jobs try the node first.
    cause: str = ""


class JobTable(Table[int, Job]):
    """The jobs that the server still has work to do for, by number.

    Finished jobs are only in the store.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unfinished = JobCounts()
        # The numbers of the jobs that are set aside, or that were until a manager released them.
        self.set_aside: set[int] = set()
        self.start_failures: dict[int, JobStartFailures] = {}
        # A heap of the times given with `qsub -a`, each with the number of its job.
        self._alarms: list[tuple[float, int]] = []
        self._groups: dict[RequestGroup, RequestGroup] = {}

    def add(self, job: Job) -> None:
        job.request_group = self._intern(job.request_group)
        self._rows[job.number] = job
        self.unfinished.add(job.request_group, job.unfinished)
        self.set_alarm(job)

    def remove(self, job: Job) -> None:
        """Removes a job that has finished, with all that the table knows about it."""
        del self._rows[job.number]
        self.start_failures.pop(job.number, None)
        self.set_aside.discard(job.number)

    def set_request_group(self, job: Job, group: RequestGroup) -> None:
        self.unfinished.add(job.request_group, -job.unfinished)
        self.unfinished.add(group, job.unfinished)
        job.request_group = self._intern(group)

    def count_finished(self, job: Job, count: int) -> None:
        """Notes that the job, or `count` of its elements, no longer count as unfinished."""
        self.unfinished.add(job.request_group, -count)

    def set_alarm(self, job: Job) -> None:
        """Makes `take_due` yield the job once its execution time has come, if it has one."""
        if job.not_before is not None:
            heappush(self._alarms, (job.not_before, job.number))

    def take_due(self, now: float) -> Iterator[Job]:
        """Yields the jobs whose alarms are due, and removes those alarms."""
        while self._alarms and self._alarms[0][0] <= now:
            _, number = heappop(self._alarms)
            if job := self._rows.get(number):
                yield job

    def is_deferred(self, job: Job) -> bool:
        """Whether the job is kept out of the pending queue because its starts have failed."""
        failures = self.start_failures.get(job.number)
        return failures is not None and failures.until is not None

    def _intern(self, group: RequestGroup) -> RequestGroup:
        """Returns one shared object for equal groups, which keeps a waiting job small."""
        if len(self._groups) > _MAX_INTERNED_GROUPS:
            self._groups.clear()
        return self._groups.setdefault(group, group)
