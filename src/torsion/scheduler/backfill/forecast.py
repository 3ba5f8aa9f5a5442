"""What the scheduler has in mind, worked out when someone asks."""

from collections import deque
from math import inf

from torsion.model.job import Job
from torsion.scheduler.backfill.plan import BackfillReservation
from torsion.scheduler.backfill.start_estimates import StartEstimate, StartEstimates, is_open_ended
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.scheduling_pass import SchedulingPass
from torsion.scheduler.state import SchedulerState

_KEPT_S = 1.0
# From so many lines on, a forecast is too costly to make again for every page of a listing. It
# then outlasts other changes than those to its bookings, for a time that grows with its cost.
_MANY_LINES, _KEPT_S_PER_LINE = 1000, 5e-5


class Forecast:
    """Its bookings come from a pass's own code, so that reasons cannot disagree with passes."""

    def __init__(
        self, scheduler: SchedulerState, now: float, earlier: "Forecast | None" = None
    ) -> None:
        self._scheduler, self._now = scheduler, now
        self._changes = scheduler.changes, scheduler.capacity.epoch
        rehearsal = SchedulingPass(scheduler, now, rehearsal=True)
        self._ranking = rehearsal.ranking.copy()
        self._reviews, self._heads = scheduler.reviews, self._ranking.head_orders()
        deque(rehearsal.run(), 0)
        self.reserved, self._ward = rehearsal.plan, rehearsal.ward
        self._promised = rehearsal.promised
        self._bookings: dict[PendingQueue, list[BackfillReservation]] = {}
        for booking in self.reserved.bookings:
            if booking is not self._ward:
                self._bookings.setdefault(scheduler.waiting.lines[booking.job.shape], []).append(
                    booking
                )
        self.first = next((bookings[0].job for bookings in self._bookings.values()), None)
        kept = earlier._estimates if earlier and earlier._reviews == self._reviews else None
        self._estimates: StartEstimates | None = kept if kept and kept.will_do_at(now) else None

    def is_current(self, now: float) -> bool:
        changes = self._scheduler.changes, self._scheduler.capacity.epoch
        age_s, lines = now - self._now, len(self._heads)
        if not 0 <= age_s < _KEPT_S:
            return False
        if changes == self._changes:
            return True
        is_kept = lines >= _MANY_LINES and age_s < lines * _KEPT_S_PER_LINE
        if is_kept and self._reviews == self._scheduler.reviews and self._has_its_bookings():
            self._changes = changes
        return changes == self._changes

    def prospect(self, job: Job, element: int = 0) -> StartEstimate:
        """`element` counts among an array's ready ones."""
        line = self._scheduler.waiting.lines.get(job.shape)
        if line is None or (ahead := line.ahead_of(job)) is None:
            return StartEstimate(inf)
        position, bookings, ward = (
            ahead + element,
            self._bookings.get(line, []),
            self._ward,
        )
        if position < len(bookings):
            return StartEstimate(bookings[position].start, booking=bookings[position])
        estimate = self._estimated().prospect(line, position)
        if (
            ward
            and ward.job is job
            and not position
            and (estimate.rough or estimate.start >= ward.start)
        ):
            return StartEstimate(ward.start, booking=ward)
        return estimate

    def ahead(self) -> list[tuple[BackfillReservation, bool]]:
        """The first jobs in line, by their start, each with whether passes keep its nodes."""
        self._estimates = None  # Older ones may be of jobs that have left the line.
        kept, planned = set(map(id, self.reserved.bookings)), self._estimated().bookings
        planned = [booking for booking in planned if self._still_waits(booking)]
        return sorted(((it, id(it) in kept) for it in planned), key=lambda it: it[0].start)

    def is_promised(self, prospect: StartEstimate) -> bool:
        return any(prospect.booking is it for it in self._promised)

    def order_of(self, job: Job, priority: float, element: int) -> tuple[float, int, int, int]:
        """What to sort waiting jobs by. None comes before the head of its line."""
        own = (-priority, job.place_in_line)
        line = self._scheduler.waiting.lines.get(job.shape)
        head = self._heads.get(line) if line else None
        lowness, turn = max(own, head[:2]) if head else own
        return lowness, turn, -job.shape.priority, element

    def is_open_ended(self, time: float) -> bool:
        return is_open_ended(time, self._now)

    def _has_its_bookings(self) -> bool:
        """Whether the jobs that it has booked still wait, at the front of their lines."""
        in_front = (
            line.size > position and line.nth(position) is booking.job
            for line, bookings in self._bookings.items()
            for position, booking in enumerate(bookings)
        )
        return all(map(self._still_waits, self.reserved.bookings)) and all(in_front)

    def _still_waits(self, booking: BackfillReservation) -> bool:
        line = self._scheduler.waiting.lines.get(booking.terms.shape)
        return line is not None and line.holds(booking.job)

    def _estimated(self) -> StartEstimates:
        if self._estimates is None:
            ranking = self._ranking.copy()
            self._estimates = StartEstimates(self._scheduler, ranking, self.reserved, self._ward)
        return self._estimates
