"""When waiting jobs should start, if all run for their walltimes and nothing else arrives.

The first jobs are planned one by one. For the rest, which could be a million, the work that is
ahead of them is divided by the size of the cluster.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from math import inf
from typing import NamedTuple

from torsion.scheduler.backfill.plan import BackfillPlan, BackfillReservation
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.policy import usage_limits
from torsion.scheduler.policy.job_policy import FOREVER_S, EffectivePolicy
from torsion.scheduler.policy.usage_limits import Work
from torsion.scheduler.priority_order import PriorityEntry, PriorityOrder
from torsion.scheduler.scheduling_pass import why_ineligible
from torsion.scheduler.state import SchedulerState

# About ten milliseconds on a small cluster, and a few bookings on a large one.
_EFFORT, _EFFORT_PER_NODE = 6000, 20
_KEPT_S_PER_EFFORT = 2e-5


class StartEstimate(NamedTuple):
    start: float  # Infinite if nothing known would let it start.
    rough: bool = False
    booking: BackfillReservation | None = None  # If passes keep its nodes for it.

    @property
    def reserved(self) -> bool:
        return self.booking is not None


def is_open_ended(time: float, now: float) -> bool:
    """Whether it follows from the end of a job that has no walltime."""
    return time - now > FOREVER_S / 2


class StartEstimates:
    def __init__(
        self,
        scheduler: SchedulerState,
        ranking: PriorityOrder,
        reserved: BackfillPlan,
        ward: BackfillReservation | None,
    ) -> None:
        self._scheduler, self._ranking, self._ward = scheduler, ranking, ward
        self._now, self._plan = reserved.now, BackfillPlan(scheduler, reserved.now)
        self._planned: dict[PendingQueue, list[StartEstimate]] = {}
        self._never = set[PendingQueue]()
        self._plan_first_jobs(reserved)
        self._measure_the_rest()

    @property
    def bookings(self) -> list[BackfillReservation]:
        return self._plan.bookings

    def will_do_at(self, now: float) -> bool:
        """Although things have changed. Those that took long are kept for some times as long."""
        effort = self._plan.effort
        return effort > _EFFORT / 2 and 0 <= now - self._now < min(1, effort * _KEPT_S_PER_EFFORT)

    def prospect(self, line: PendingQueue, position: int) -> StartEstimate:
        planned = self._planned.get(line, [])
        if position < len(planned):
            return planned[position]
        if line in self._never or line not in self._ranking.lines:
            return StartEstimate(inf)
        # As if the lines took turns, one job each.
        turns = position - len(planned) + 1
        shorter = bisect_right(self._lengths, turns)
        work = self._work_within[shorter] + turns * (
            self._areas_within[-1] - self._areas_within[shorter]
        )
        terms = self._scheduler.treatment(line.shape).terms
        start = self._frontier + (work - self._area(terms)) / max(1, self._scheduler.site.slots)
        return StartEstimate(max(start, planned[-1].start) if planned else start, rough=True)

    def _area(self, terms: EffectivePolicy) -> int:
        return terms.slots * (terms.shape.request.walltime_s or self._scheduler.urgency.horizon_s)

    def _plan_first_jobs(self, reserved: BackfillPlan) -> None:
        scheduler, ranking, plan = self._scheduler, self._ranking, self._plan
        for booking in reserved.bookings:
            plan.add(booking)
            if booking is not self._ward:
                line = scheduler.waiting.lines[booking.job.shape]
                self._planned.setdefault(line, []).append(StartEstimate(booking.start))
        most_effort = _EFFORT + _EFFORT_PER_NODE * len(scheduler.capacity.rooms)
        while ranking and plan.effort < most_effort:
            entry = ranking.pop()
            planned = self._planned.get(entry.line, [])
            if entry.position >= len(planned):
                if (found := self._book(entry)) is None:
                    self._never.add(entry.line)
                    continue
                self._planned[entry.line] = [*planned, StartEstimate(found.start)]
            ranking.follow(entry)

    def _book(self, entry: PriorityEntry) -> BackfillReservation | None:
        job, terms, scheduler = entry.job, entry.treatment.terms, self._scheduler
        hopeless = terms.memo.hopeless_at == scheduler.capacity.epoch
        if hopeless or why_ineligible(scheduler, job, entry.treatment, self._now):
            return None
        if self._ward and self._ward.job is job and not entry.position:
            self._plan.cancel(self._ward)
        not_before = self._within_limits_at(terms)
        if scheduler.policy.backfill == "NONE":
            not_before = max([not_before, *(booking.start for booking in self._plan.bookings)])
        return self._plan.book(job, terms, not_before) if not_before < inf else None

    def _within_limits_at(self, terms: EffectivePolicy) -> float:
        work, times = Work(terms, terms.nodes, self._now + terms.duration_s), [self._now]
        for limit in terms.limits.running:
            if work.amounts(self._now)[limit.measure] > limit.hard:
                return inf
            running = self._scheduler.running.works.get(limit.scope, {})
            others = [other for other, count in running.items() for _ in range(count)]
            others += (
                it.work
                for it in self._plan.bookings
                if it is not self._ward and limit.scope in it.terms.limits.scopes
            )
            self._plan.effort += len(others)
            times.append(usage_limits.first_time_within(limit, work, others, self._now))
        return max(times)

    def _measure_the_rest(self) -> None:
        # Lines of one length are summed, because thousands of them may have a single job each.
        area_by_length: dict[int, int] = defaultdict(int)
        for line, treatment in self._ranking.lines.items():
            if line not in self._never:
                length = line.size - len(self._planned.get(line, ()))
                area_by_length[length] += self._area(treatment.terms)
        rest = sorted(area_by_length.items())
        self._lengths = [length for length, _ in rest]
        self._areas_within = [0, *accumulate(area for _, area in rest)]
        self._work_within = [0, *accumulate(length * area for length, area in rest)]
        starts = [it.start for it in self._plan.bookings if it is not self._ward] or [self._now]
        self._frontier = max([it for it in starts if not is_open_ended(it, self._now)] or starts)
