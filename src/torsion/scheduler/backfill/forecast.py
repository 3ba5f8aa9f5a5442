"""What the scheduler intends to do, worked out when someone asks."""

from math import inf

from torsion.model.job import Job
from torsion.scheduler.backfill.job_reservations import BackfillReservation
from torsion.scheduler.backfill.start_estimates import StartEstimate, StartEstimates, is_open_ended
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.scheduling_pass import SchedulingPass
from torsion.scheduler.state import SchedulerState

_MAX_AGE_S = 1.0
# With this many pending queues, a forecast is too costly to make again for every page of a listing.
# It then survives changes that leave its reservations alone, for a time that grows with its cost.
_MANY_QUEUES = 1000
_KEPT_S_PER_QUEUE = 5e-5


class Forecast:
    """The backfill reservations that a pass would make now, and when each waiting job should start.

    The reservations come from a dry run of a pass, so explanations cannot disagree with passes.
    """

    def __init__(
        self, state: SchedulerState, now: float, earlier: "Forecast | None" = None
    ) -> None:
        """The start estimates of an `earlier` forecast are used again if they were costly."""
        self._state = state
        self._now = now
        self._version = state.version
        self._review_count = state.waiting.review_count

        dry_run = SchedulingPass(state, now, dry_run=True)
        self._order = dry_run.order.copy()
        self._head_entries = self._order.head_entries()
        dry_run.make_reservations()
        self.reserved = dry_run.plan
        self._starvation_reservation = dry_run.starvation_reservation
        self._preemptor_reservations = dry_run.preemptor_reservations
        # The reservations of the first jobs of each queue, without the starvation reservation.
        self._reservations: dict[PendingQueue, list[BackfillReservation]] = {}
        self.first: Job | None = None  # The first job that has one of those.
        for reservation in self.reserved.reservations:
            if reservation is not self._starvation_reservation:
                pending = state.waiting.admitted.queues[reservation.job.request_group]
                self._reservations.setdefault(pending, []).append(reservation)
                if self.first is None:
                    self.first = reservation.job

        self._estimates: StartEstimates | None = None
        if earlier and earlier._review_count == self._review_count:
            estimates = earlier._estimates
            if estimates and estimates.is_reusable_at(now):
                self._estimates = estimates

    def is_current(self, now: float) -> bool:
        age_s = now - self._now
        if not 0 <= age_s < _MAX_AGE_S:
            return False
        version = self._state.version
        if version == self._version:
            return True
        queue_count = len(self._head_entries)
        if queue_count < _MANY_QUEUES or age_s >= queue_count * _KEPT_S_PER_QUEUE:
            return False
        if self._review_count != self._state.waiting.review_count or not self._reservations_hold():
            return False
        self._version = version
        return True

    def start_estimate(self, job: Job, elements_ahead: int = 0) -> StartEstimate:
        """For an element of an array, `elements_ahead` counts the ready elements before it."""
        pending = self._state.waiting.admitted.queues.get(job.request_group)
        position = pending.position_of(job) if pending else None
        if pending is None or position is None:
            return StartEstimate(inf)
        position += elements_ahead
        reservations = self._reservations.get(pending, [])
        if position < len(reservations):
            return StartEstimate(reservations[position].start, reservation=reservations[position])
        estimate = self._start_estimates().estimate(pending, position)
        starvation = self._starvation_reservation
        if starvation is None or starvation.job is not job or position:
            return estimate
        if estimate.rough or estimate.start >= starvation.start:
            return StartEstimate(starvation.start, reservation=starvation)
        return estimate

    def ahead(self) -> list[tuple[BackfillReservation, bool]]:
        """Returns the first jobs in order of start, each with whether passes reserve its nodes."""
        self._estimates = None  # Older estimates may be for jobs that have left their queues.
        reserved_ids = set(map(id, self.reserved.reservations))
        planned = filter(self._still_waits, self._start_estimates().planned)
        by_start = sorted(planned, key=lambda reservation: reservation.start)
        return [(reservation, id(reservation) in reserved_ids) for reservation in by_start]

    def is_for_preemptor(self, estimate: StartEstimate) -> bool:
        """Whether the estimate comes from a preemptor's reservation."""
        return any(estimate.reservation is each for each in self._preemptor_reservations)

    def order_of(self, job: Job, priority: float, element: int) -> tuple[float, int, int, int]:
        """Returns the key that sorts waiting jobs. No job comes before the head of its queue."""
        key = (-priority, job.place_in_queue)
        pending = self._state.waiting.admitted.queues.get(job.request_group)
        head_entry = self._head_entries.get(pending) if pending else None
        if head_entry:
            key = max(key, head_entry[:2])
        return key[0], key[1], -job.request_group.priority, element

    def is_open_ended(self, time: float) -> bool:
        """Whether the time follows from the end of a job that has no walltime."""
        return is_open_ended(time, self._now)

    def _reservations_hold(self) -> bool:
        """Whether the jobs that have reservations still wait, at the front of their queues."""
        if not all(map(self._still_waits, self.reserved.reservations)):
            return False
        for pending, reservations in self._reservations.items():
            for position, reservation in enumerate(reservations):
                if position >= pending.size or pending.job_at(position) is not reservation.job:
                    return False
        return True

    def _still_waits(self, reservation: BackfillReservation) -> bool:
        pending = self._state.waiting.admitted.queues.get(reservation.job_policy.request_group)
        return pending is not None and pending.contains(reservation.job)

    def _start_estimates(self) -> StartEstimates:
        if self._estimates is None:
            self._estimates = StartEstimates(
                self._state, self._order.copy(), self.reserved, self._starvation_reservation
            )
        return self._estimates
