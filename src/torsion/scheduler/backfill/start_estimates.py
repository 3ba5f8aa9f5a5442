"""When waiting jobs should start, if all jobs run for their walltimes and no others arrive.

The first jobs are planned one by one, until a fixed effort is spent. The rest could be a million
jobs, and get a rough estimate: the work that is ahead of each, divided by the cluster's slots.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from math import inf
from typing import NamedTuple

from torsion.scheduler.backfill.job_reservations import BackfillReservation
from torsion.scheduler.backfill.plan import BackfillPlan
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.policy import usage_limits
from torsion.scheduler.policy.job_policy import FOREVER_S, EffectivePolicy
from torsion.scheduler.policy.usage_limits import Work
from torsion.scheduler.priority_order import PriorityEntry, PriorityOrder
from torsion.scheduler.scheduling_pass import why_ineligible
from torsion.scheduler.state import SchedulerState

# This allows about ten milliseconds on a small cluster, and a few jobs on a large one.
_BASE_EFFORT = 6000
_EFFORT_PER_NODE = 20
_KEPT_S_PER_EFFORT = 2e-5


class StartEstimate(NamedTuple):
    """When one job should start."""

    start: float  # Infinite if nothing that is known would let it start.
    rough: bool = False
    reservation: BackfillReservation | None = None  # Set if passes keep its nodes for it.

    @property
    def reserved(self) -> bool:
        return self.reservation is not None


def is_open_ended(time: float, now: float) -> bool:
    """Whether the time follows from the end of a job that has no walltime."""
    return time - now > FOREVER_S / 2


class StartEstimates:
    """Start estimates for all eligible jobs. It carries on from the plan of a dry run."""

    def __init__(
        self,
        state: SchedulerState,
        order: PriorityOrder,
        dry_run_plan: BackfillPlan,
        starvation_reservation: BackfillReservation | None,
    ) -> None:
        self._state = state
        self._order = order
        self._starvation_reservation = starvation_reservation
        self._now = dry_run_plan.now
        self._plan = BackfillPlan(state, self._now)
        self._exact: dict[PendingQueue, list[StartEstimate]] = {}  # For each queue's first jobs.
        self._never_start = set[PendingQueue]()
        self._plan_first_jobs(dry_run_plan)
        self._sum_remaining_work()

    @property
    def planned(self) -> list[BackfillReservation]:
        """The plans of the jobs that were planned one by one."""
        return self._plan.reservations

    def is_reusable_at(self, now: float) -> bool:
        """Whether the estimates were so costly that they are kept although things have changed."""
        effort = self._plan.effort
        kept_s = min(1, effort * _KEPT_S_PER_EFFORT)
        return effort > _BASE_EFFORT / 2 and 0 <= now - self._now < kept_s

    def estimate(self, pending: PendingQueue, position: int) -> StartEstimate:
        exact = self._exact.get(pending, [])
        if position < len(exact):
            return exact[position]
        if pending in self._never_start or pending not in self._order.eligible:
            return StartEstimate(inf)
        # The queues are taken to start one job each in turn. A queue that has no more jobs than
        # there are turns contributes all its work, and every other queue one job for each turn.
        turns = position - len(exact) + 1
        shorter = bisect_right(self._lengths, turns)
        work_per_turn = self._cumulative_job_work[-1] - self._cumulative_job_work[shorter]
        work = self._cumulative_queue_work[shorter] + turns * work_per_turn
        job_policy = self._state.policies.formula(pending.request_group).job_policy
        work_ahead = work - self._slot_seconds(job_policy)
        start = self._last_exact_start + work_ahead / max(1, self._state.context.slots)
        return StartEstimate(max(start, exact[-1].start) if exact else start, rough=True)

    def _slot_seconds(self, job_policy: EffectivePolicy) -> int:
        walltime_s = job_policy.request_group.request.walltime_s
        return job_policy.slots * (walltime_s or self._state.default_priority.horizon_s)

    def _plan_first_jobs(self, dry_run_plan: BackfillPlan) -> None:
        for reservation in dry_run_plan.reservations:
            self._plan.add(reservation)
            if reservation is not self._starvation_reservation:
                pending = self._state.waiting.admitted.queues[reservation.job.request_group]
                self._exact.setdefault(pending, []).append(StartEstimate(reservation.start))
        max_effort = _BASE_EFFORT + _EFFORT_PER_NODE * len(self._state.resources.nodes)
        while self._order and self._plan.effort < max_effort:
            entry = self._order.pop()
            exact = self._exact.get(entry.pending, [])
            if entry.position >= len(exact):
                planned = self._plan_job(entry)
                if planned is None:
                    self._never_start.add(entry.pending)
                    continue
                self._exact[entry.pending] = [*exact, StartEstimate(planned.start)]
            self._order.push_successor(entry)

    def _plan_job(self, entry: PriorityEntry) -> BackfillReservation | None:
        state = self._state
        job = entry.job
        job_policy = entry.formula.job_policy
        never_fits = job_policy.pass_findings.hopeless_at == state.resources.epoch
        if never_fits or why_ineligible(state, job, entry.formula, self._now):
            return None
        starvation = self._starvation_reservation
        if starvation and starvation.job is job and not entry.position:
            self._plan.cancel(starvation)
        not_before = self._first_time_within_limits(job_policy)
        if state.context.policy.backfill == "NONE":
            not_before = max([not_before, *(each.start for each in self._plan.reservations)])
        if not_before == inf:
            return None
        return self._plan.reserve_earliest(job, job_policy, not_before)

    def _first_time_within_limits(self, job_policy: EffectivePolicy) -> float:
        work = Work(job_policy, job_policy.nodes, self._now + job_policy.duration_s)
        first_time = self._now
        for limit in job_policy.limits.running:
            if work.amounts(self._now)[limit.measure] > limit.hard:
                return inf
            running = self._state.runs.usage.works.get(limit.scope, {})
            others = [other for other, count in running.items() for _ in range(count)]
            for planned in self._plan.reservations:
                is_in_scope = limit.scope in planned.job_policy.limits.scopes
                if is_in_scope and planned is not self._starvation_reservation:
                    others.append(planned.work)
            self._plan.effort += len(others)
            within_at = usage_limits.first_time_within(limit, work, others, self._now)
            first_time = max(first_time, within_at)
        return first_time

    def _sum_remaining_work(self) -> None:
        """Prepares the prefix sums from which `estimate` gets the work ahead of any job."""
        # Queues of equal length are summed, because thousands of them may have a single job each.
        job_work_by_length: dict[int, int] = defaultdict(int)
        for pending, formula in self._order.eligible.items():
            if pending not in self._never_start:
                length = pending.size - len(self._exact.get(pending, ()))
                job_work_by_length[length] += self._slot_seconds(formula.job_policy)
        remaining = sorted(job_work_by_length.items())
        self._lengths = [length for length, _ in remaining]
        # Over the shortest queues: the work of one job from each, and the work of all their jobs.
        self._cumulative_job_work = [0, *accumulate(work for _, work in remaining)]
        self._cumulative_queue_work = [0, *accumulate(length * work for length, work in remaining)]

        starvation = self._starvation_reservation
        starts = [each.start for each in self._plan.reservations if each is not starvation]
        definite = [start for start in starts if not is_open_ended(start, self._now)]
        self._last_exact_start = max(definite or starts, default=self._now)
