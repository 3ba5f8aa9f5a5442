"""When waiting jobs should start, if all run for their walltimes and nothing else arrives.

The first jobs are planned one by one. For the rest, which could be a million, the work that is
ahead of them is divided by the size of the cluster.
"""

from bisect import bisect_right
from itertools import accumulate
from math import inf
from typing import NamedTuple

from torsion.model.job import Job
from torsion.scheduler import limits
from torsion.scheduler.limits import Work
from torsion.scheduler.passes import Booker
from torsion.scheduler.plan import Booking, Plan
from torsion.scheduler.ranking import Entry
from torsion.scheduler.state import Scheduler
from torsion.scheduler.terms import FOREVER_S, Terms
from torsion.scheduler.waiting import Line

_MOST_EFFORT = 30_000
# A forecast may be this much out of date, for each unit of effort that it took.
_KEPT_S_PER_EFFORT = 2e-5
_KEPT_AT_MOST_S = 1.0


class Prospect(NamedTuple):
    start: float  # Infinite if nothing known would let it start.
    reserved: bool = False
    rough: bool = False
    booking: Booking | None = None


class Forecast(Booker):
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        super().__init__(scheduler, Plan(scheduler, now))
        self._changes = scheduler.changes, scheduler.capacity.epoch
        self.reserved = Plan(scheduler, now)  # Only the bookings that passes honour.
        self.first: Job | None = None  # Of those that are eligible.
        self._planned: dict[Line, list[Prospect]] = {}
        self._never = set[Line]()
        self._heads = {it.line.shape: (it.lowness, it.turn) for it in self.ranking.heap}
        self._plan_first_jobs()
        self._measure_the_rest()

    def is_current(self, now: float) -> bool:
        scheduler, age_s = self.scheduler, now - self.now
        if self._changes == (scheduler.changes, scheduler.capacity.epoch):
            return 0 <= age_s < _KEPT_AT_MOST_S
        return (
            self.plan.effort > _MOST_EFFORT / 10
            and 0 <= age_s < self.plan.effort * _KEPT_S_PER_EFFORT
        )

    def prospect(self, job: Job, element: int = 0) -> Prospect:
        """`element` counts among an array's ready ones."""
        line = self.scheduler.waiting.lines.get(job.shape)
        if line is None or not line.holds(job):
            return Prospect(inf)
        position, planned = line.ahead_of(job) + element, self._planned.get(line, [])
        if position < len(planned):
            return planned[position]
        if line in self._never or line not in self.ranking.lines:
            return Prospect(inf)
        # As if the lines took turns, one job each.
        turns = position - len(planned) + 1
        shorter = bisect_right(self._lengths, turns)
        work = self._work_within[shorter] + turns * (
            self._areas_within[-1] - self._areas_within[shorter]
        )
        terms = self.ranking.lines[line].terms
        start = self._frontier + (work - self._area(terms)) / max(1, self.scheduler.site.slots)
        return Prospect(max(start, planned[-1].start) if planned else start, rough=True)

    def order_of(self, job: Job, priority: float, element: int) -> tuple[float, int, int, int]:
        """What to sort waiting jobs by. Those of one shape keep the order of their line."""
        own = (-priority, job.place_in_line)
        lowness, turn = max(own, self._heads.get(job.shape, own))
        return lowness, turn, -job.shape.priority, element

    def is_open_ended(self, start: float) -> bool:
        """Whether it follows from the end of a job that has no walltime."""
        return start - self.now > FOREVER_S / 2

    def _area(self, terms: Terms) -> int:
        return terms.slots * (terms.shape.request.walltime_s or self.scheduler.urgency.horizon_s)

    def _plan_first_jobs(self) -> None:
        ranking, ward_settled = self.ranking, False
        while ranking.heap:
            entry = ranking.pop()
            job, line, terms = entry.job, entry.line, entry.treatment.terms
            if self.plan.effort > _MOST_EFFORT and any(self.depths.values()):
                return
            if not self.is_eligible(job, entry.treatment):
                self._never.add(line)
                continue
            not_before = self._within_limits_at(terms)
            if not_before == self.now and not ward_settled:
                ward_settled, self.first = True, job
                self._secure_ward(entry)
            ward = None if entry.position else self.drop_ward(job)
            booking = self.book(job, terms, not_before) if not_before < inf else None
            if booking is None:
                self._never.add(line)
                continue
            reserved = (
                not_before == self.now and self.has_depth(terms) and not self._is_beyond_soft(terms)
            )
            self.depths[terms.group] += reserved and not terms.always_books
            if reserved:
                if ward:
                    self.reserved.cancel(ward)
                self.reserved.add(booking)
            self._planned.setdefault(line, []).append(
                Prospect(booking.start, reserved, booking=booking)
            )
            ranking.follow(entry)

    def _secure_ward(self, top: Entry) -> None:
        deadlines = self.ranking.deadlines(top)
        while (found := self.next_ward(deadlines)) and found[1] is not top.line:
            deadline, line = found
            self.ward = self.book(line.head, self.ranking.lines[line].terms, deadline)
            if self.ward:
                self.reserved.add(self.ward)
                return

    def _is_beyond_soft(self, terms: Terms) -> bool:
        work = Work(terms, terms.nodes, self.now + terms.duration_s)
        return bool(self.scheduler.running.excess(terms.limits.running, work, self.now))

    def _within_limits_at(self, terms: Terms) -> float:
        work, times = Work(terms, terms.nodes, self.now + terms.duration_s), [self.now]
        for limit in terms.limits.running:
            if work.amounts(self.now)[limit.measure] > limit.hard:
                return inf
            running = self.scheduler.running.works.get(limit.scope, {})
            others = [other for other, count in running.items() for _ in range(count)]
            others += (
                it.work
                for it in self.plan.bookings
                if it is not self.ward and limit.scope in it.terms.limits.scopes
            )
            self.plan.effort += len(others)
            times.append(limits.first_time_within(limit, work, others, self.now))
        return max(times)

    def _measure_the_rest(self) -> None:
        rest = sorted(
            (line.size - len(self._planned.get(line, ())), self._area(terms))
            for line, (terms, _) in self.ranking.lines.items()
            if line not in self._never
        )
        self._lengths = [length for length, _ in rest]
        self._areas_within = [0, *accumulate(area for _, area in rest)]
        self._work_within = [0, *accumulate(length * area for length, area in rest)]
        starts = [it.start for it in self.plan.bookings if it is not self.ward] or [self.now]
        self._frontier = max([it for it in starts if not self.is_open_ended(it)] or starts)
