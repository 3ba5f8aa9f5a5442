"""What the scheduler has in mind, worked out when someone asks."""

from collections import deque
from math import inf

from torsion.model.job import Job
from torsion.scheduler.estimates import Estimates, Prospect, is_open_ended
from torsion.scheduler.passes import Pass
from torsion.scheduler.plan import Booking
from torsion.scheduler.state import Scheduler
from torsion.scheduler.waiting import Line

_KEPT_S = 1.0


class Forecast:
    """Its bookings come from a pass's own code, so that reasons cannot disagree with passes."""

    def __init__(self, scheduler: Scheduler, now: float, earlier: "Forecast | None" = None) -> None:
        self._scheduler, self._now = scheduler, now
        self._changes = scheduler.changes, scheduler.capacity.epoch
        rehearsal = Pass(scheduler, now, rehearsal=True)
        self._ranking = rehearsal.ranking.copy()
        self._heads = {it.line.shape: (it.lowness, it.turn) for it in self._ranking.entries()}
        deque(rehearsal.run(), 0)
        self.reserved, self._ward = rehearsal.plan, rehearsal.ward
        self._promised = rehearsal.promised
        self._bookings: dict[Line, list[Booking]] = {}
        for booking in self.reserved.bookings:
            if booking is not self._ward:
                self._bookings.setdefault(scheduler.waiting.lines[booking.job.shape], []).append(
                    booking
                )
        self.first = next((bookings[0].job for bookings in self._bookings.values()), None)
        kept = earlier._estimates if earlier else None
        self._estimates: Estimates | None = kept if kept and kept.will_do_at(now) else None

    def is_current(self, now: float) -> bool:
        changes = self._scheduler.changes, self._scheduler.capacity.epoch
        return changes == self._changes and 0 <= now - self._now < _KEPT_S

    def prospect(self, job: Job, element: int = 0) -> Prospect:
        """`element` counts among an array's ready ones."""
        line = self._scheduler.waiting.lines.get(job.shape)
        if line is None or (ahead := line.ahead_of(job)) is None:
            return Prospect(inf)
        position, bookings, ward = (
            ahead + element,
            self._bookings.get(line, []),
            self._ward,
        )
        if position < len(bookings):
            return Prospect(bookings[position].start, booking=bookings[position])
        estimate = self._estimated().prospect(line, position)
        if (
            ward
            and ward.job is job
            and not position
            and (estimate.rough or estimate.start >= ward.start)
        ):
            return Prospect(ward.start, booking=ward)
        return estimate

    def ahead(self) -> list[tuple[Booking, bool]]:
        """The first jobs in line, by their start, each with whether passes keep its nodes."""
        self._estimates = None  # Older ones may be of jobs that have left the line.
        kept, planned = set(map(id, self.reserved.bookings)), self._estimated().bookings
        return sorted(((it, id(it) in kept) for it in planned), key=lambda it: it[0].start)

    def is_promised(self, prospect: Prospect) -> bool:
        return any(prospect.booking is it for it in self._promised)

    def order_of(self, job: Job, priority: float, element: int) -> tuple[float, int, int, int]:
        """What to sort waiting jobs by. None comes before the head of its line."""
        own = (-priority, job.place_in_line)
        lowness, turn = max(own, self._heads.get(job.shape, own))
        return lowness, turn, -job.shape.priority, element

    def is_open_ended(self, time: float) -> bool:
        return is_open_ended(time, self._now)

    def _estimated(self) -> Estimates:
        if self._estimates is None:
            ranking = self._ranking.copy()
            self._estimates = Estimates(self._scheduler, ranking, self.reserved, self._ward)
        return self._estimates
