"""Tracks the waiting jobs, and which of them may compete for nodes.

A job that is subject to a limit on idle work, such as MAXIJOB, starts out *unadmitted*, and is
admitted when the limit allows. Every other job is admitted at once. An admitted job's pending queue
is *eligible* unless the policy bars its jobs from running.

After a change of settings, each pending queue is *reviewed*: its effective policy is worked out
again, and it is put into the right category. With thousands of queues that takes too long for one
batch, so it is done in slices, between commits. No job starts until the review is done.
"""

from collections import OrderedDict
from collections.abc import Collection
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from torsion.model.job import Job
from torsion.scheduler.pending_queue import PendingJobs, PendingQueue
from torsion.scheduler.policy.default_priority import DefaultPriority
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.limit_settings import Limit
from torsion.scheduler.policy.policy_cache import PolicyCache
from torsion.scheduler.policy.priority import Formula
from torsion.scheduler.policy.usage_limits import Excess, LimitUsage, Work

# A review's effort is counted in jobs moved and access lists checked. Working out an effective
# policy counts for more.
_EFFORT_PER_SLICE = 2000
_EFFORT_PER_POLICY = 20
# A review does this much at once. That is enough for most clusters, which then never pause.
_FIRST_SLICES = 3
# Settings that keep changing restart a review again and again, but stop starts for only this long.
_MAX_REVIEW_S = 60


class Admissions(NamedTuple):
    """The result of admitting jobs past their limits on idle work."""

    clock_restarted: list[Job]  # The admitted jobs whose waiting time counts only from now on.
    complete: bool  # False if more jobs could have been admitted.


class WaitingJobs:
    """All jobs that wait for the scheduler."""

    def __init__(
        self,
        admitted: PendingJobs,
        unadmitted: PendingJobs,
        policies: PolicyCache,
        default_priority: DefaultPriority,
    ) -> None:
        self.admitted = admitted
        self.unadmitted = unadmitted
        self.eligible: dict[PendingQueue, Formula] = {}
        # The numbers of the unadmitted jobs that `admit` has refused, as opposed to not yet seen.
        self.over_idle_limit = set[int]()
        self.usage = LimitUsage()  # What the admitted jobs use of the limits on idle work.
        self.version = 0  # Raised by every change.
        self.review_count = 0

        self._policies = policies
        self._default_priority = default_priority
        # The queues that the review has yet to reach. They are not eligible, and not in `usage`.
        self._unreviewed: OrderedDict[PendingQueue, None] = OrderedDict()
        self._reviewing_since = inf

    def all_queues(self) -> list[PendingQueue]:
        return [*self.admitted.queues.values(), *self.unadmitted.queues.values()]

    def add(self, job: Job) -> None:
        """Adds a job, or takes note that an array's ready elements have changed."""
        self.version += 1
        formula = self._policies.formula(job.request_group)
        pending = self.admitted.queues.get(job.request_group)
        if pending and pending.contains(job):
            self._default_priority.note_waiting(formula.job_policy, self.admitted.add(job))
        elif formula.job_policy.limits.idle:
            self.unadmitted.add(job)
        else:
            self._add_admitted(job, formula)

    def remove(self, job: Job) -> None:
        self.version += 1
        if self.unadmitted.queues and self.unadmitted.discard(job):
            self.over_idle_limit.discard(job.number)
            return
        pending = self.admitted.queues.get(job.request_group)
        if pending is None:
            return
        size_change = self.admitted.discard(job)
        if not size_change:
            return
        job_policy = self._policies.formula(job.request_group).job_policy
        self._default_priority.note_waiting(job_policy, size_change)
        if job_policy.limits.scopes and pending not in self._unreviewed:
            self.usage.add(_idle_work(job_policy), -1)
        if not pending.size:
            self.eligible.pop(pending, None)
            self._unreviewed.pop(pending, None)

    def wait_s(self, job: Job, now: float) -> float:
        """Returns the waiting time that counts toward the job's priority."""
        if job.number in self.over_idle_limit and not self._blocked_jobs_age():
            return 0
        return 0 if job.eligible_at is None else max(0, now - job.eligible_at)

    def priority(self, job: Job, now: float) -> float:
        return self._policies.formula(job.request_group).priority(self.wait_s(job, now))

    # Limits on idle work.

    def idle_excess(self, job_policy: EffectivePolicy) -> Excess | None:
        """Returns a limit on idle work that admitting one more such job would exceed."""
        excess = self.usage.excess(job_policy.limits.idle, _idle_work(job_policy), 0)
        # A job that exceeds the limit by itself would otherwise never be admitted.
        return excess if excess and excess.used else None

    def admit(self, now: float, max_jobs: float = inf) -> Admissions:
        """Admits as many jobs as their limits on idle work allow, by priority, up to `max_jobs`."""
        clock_restarted: list[Job] = []
        # The limits on the number of jobs that have been reached. They stop any job, whatever it
        # asks for, and most queues can be refused by these alone.
        reached = set[Limit]()

        def heap_entry(pending: PendingQueue) -> tuple[float, int, PendingQueue]:
            return -self.priority(pending.head, now), pending.head.place_in_queue, pending

        def can_admit_head(pending: PendingQueue) -> bool:
            job_policy = self._policies.formula(pending.request_group).job_policy
            if not pending.size or not reached.isdisjoint(job_policy.limits.idle):
                return False
            excess = self.idle_excess(job_policy)
            if excess and excess.limit.counts_jobs:
                reached.add(excess.limit)
            return not excess

        queues = self.unadmitted.queues.values()
        heads = [heap_entry(pending) for pending in queues if can_admit_head(pending)]
        heapify(heads)
        while heads:
            pending = heappop(heads)[2]
            if not can_admit_head(pending):
                continue
            if max_jobs <= 0:
                return Admissions(clock_restarted, complete=False)
            max_jobs -= 1
            job = pending.head
            if job.number in self.over_idle_limit and not self._blocked_jobs_age():
                job.eligible_at = now
                clock_restarted.append(job)
            self.remove(job)
            self._add_admitted(job, self._policies.formula(job.request_group))
            if pending.size:
                heappush(heads, heap_entry(pending))
        for pending in self.unadmitted.queues.values():
            for job in pending.newest(self.over_idle_limit):
                self.over_idle_limit.add(job.number)
        return Admissions(clock_restarted, complete=True)

    def _blocked_jobs_age(self) -> bool:
        return self._policies.context.policy.blocked_jobs_age

    def _add_admitted(self, job: Job, formula: Formula) -> None:
        job_policy = formula.job_policy
        self._default_priority.note_waiting(job_policy, self.admitted.add(job))
        pending = self.admitted.queues[job.request_group]
        if pending in self._unreviewed:
            return
        if job_policy.limits.scopes:
            self.usage.add(_idle_work(job_policy), 1)
        if not job_policy.block_reason:
            self.eligible[pending] = formula

    # Reviews.

    @property
    def is_reviewing(self) -> bool:
        return bool(self._unreviewed)

    def detach_all(self) -> list[PendingQueue]:
        """Undoes the effect of the old settings on every queue. Returns the queues to review."""
        self.eligible = {}
        self.usage = LimitUsage()
        # Without the unadmitted queues, the next pass would work out all their policies at once.
        return self.all_queues()

    def detach(self, queue_names: Collection[str]) -> list[PendingQueue]:
        """Like `detach_all`, for the jobs of these PBS queues. It needs their old policies."""
        admitted = _in_pbs_queues(self.admitted, queue_names)
        for pending in admitted:
            if pending not in self._unreviewed:
                job_policy = self._policies.formula(pending.request_group).job_policy
                self.usage.add(_idle_work(job_policy), -pending.job_count())
                self.eligible.pop(pending, None)
        return admitted + _in_pbs_queues(self.unadmitted, queue_names)

    def begin_review(self, queues: list[PendingQueue], now: float) -> None:
        if not self._unreviewed:
            self._reviewing_since = now
        self._unreviewed.update(dict.fromkeys(queues))
        self.review_count += 1
        self.continue_review(now, _FIRST_SLICES)

    def continue_review(self, now: float, slices: float) -> None:
        self.version += 1
        index = self._policies.context.index
        is_overdue = not 0 <= now - self._reviewing_since < _MAX_REVIEW_S
        max_effort = inf if is_overdue else slices * _EFFORT_PER_SLICE + index.checks
        effort = 0
        while self._unreviewed and effort + index.checks < max_effort:
            effort += self._review(next(iter(self._unreviewed)))

    def _review(self, pending: PendingQueue) -> int:
        """Applies the present settings to a queue, or to its first job. Returns the effort."""
        effort = 1 if pending.request_group in self._policies else _EFFORT_PER_POLICY
        formula = self._policies.formula(pending.request_group)
        job_policy = formula.job_policy
        if self.admitted.queues.get(pending.request_group) is pending:
            if job_policy.limits.idle:
                # Each job must be admitted again. The queue leaves the review when it is empty.
                job = pending.head
                self.remove(job)
                self.unadmitted.add(job)
                return effort + 1
            if not job_policy.block_reason:
                self.eligible[pending] = formula
            self.usage.add(_idle_work(job_policy), pending.job_count())
        del self._unreviewed[pending]
        return effort


def _in_pbs_queues(jobs: PendingJobs, names: Collection[str]) -> list[PendingQueue]:
    return [pending for pending in jobs.queues.values() if pending.request_group.queue in names]


def _idle_work(job_policy: EffectivePolicy) -> Work:
    return Work(job_policy, job_policy.nodes, job_policy.duration_s)
