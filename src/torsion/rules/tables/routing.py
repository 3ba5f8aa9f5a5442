"""The table of the jobs that wait in routing queues."""

from collections import Counter

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.rules.tables.jobs import queued_count
from torsion.scheduler.pending_queue import PendingJobs


class RoutingTable:
    """The jobs that wait to be routed, in one pending queue for each request group.

    If no destination has room for a group's first job, the group is blocked. It is not tried again
    until something changes that might make room.
    """

    def __init__(self) -> None:
        self._jobs = PendingJobs()
        self._blocked: dict[RequestGroup, str] = {}
        self.queued: Counter[str] = Counter()  # By queue: the jobs and elements in the state Q.
        self._queued_by_job: dict[int, int] = {}

    @property
    def group_count(self) -> int:
        return len(self._jobs.queues)

    def add(self, job: Job) -> None:
        """Adds the job, or takes note that its state has changed."""
        self._jobs.add(job)
        self._uncount(job)
        count = self._queued_by_job[job.number] = queued_count(job)
        self.queued[job.request_group.queue] += count

    def discard(self, job: Job) -> None:
        self._jobs.discard(job)
        self._uncount(job)

    def candidates(self) -> list[Job]:
        """Returns the first job of each group that is not blocked, oldest first."""
        queues = self._jobs.queues
        heads = [queue.head for group, queue in queues.items() if group not in self._blocked]
        return sorted(heads, key=lambda job: job.place_in_queue)

    def block(self, group: RequestGroup, cause: str) -> None:
        self._blocked[group] = cause

    def why_blocked(self, group: RequestGroup) -> str | None:
        return self._blocked.get(group)

    def unblock(self, group: RequestGroup) -> None:
        self._blocked.pop(group, None)

    def unblock_all(self) -> None:
        self._blocked.clear()

    def _uncount(self, job: Job) -> None:
        if count := self._queued_by_job.pop(job.number, 0):
            self.queued[job.request_group.queue] -= count
