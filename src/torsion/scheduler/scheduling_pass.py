"""One scheduling pass: start by priority, book for those that must wait, and backfill."""

from collections import Counter
from collections.abc import Callable, Iterator
from math import inf

from torsion.model.job import Job
from torsion.model.run import Allocation
from torsion.scheduler.backfill.no_fit_cache import NoFitCache
from torsion.scheduler.backfill.plan import BackfillPlan, BackfillReservation
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement.fit import place
from torsion.scheduler.placement.headroom import Headroom
from torsion.scheduler.policy.default_priority import FRESH_FOR_S
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.usage_limits import Excess, Work
from torsion.scheduler.priority_order import PriorityEntry, PriorityOrder
from torsion.scheduler.state import PreemptorReservation, SchedulerState, Treatment

Start = tuple[Job, tuple[Allocation, ...]]
# With no more open nodes than this, looking at all of them is cheaper than remembering.
FEW_ROOMS = 4
_ROOMS_COUNTED = 64
# With more lines than this, it pays to rule out those that cannot start before they are tried.
_MANY_LINES = 100
# Beyond so many bookings, a suspended job gets one only if another job could take its slots now.
_MANY_BOOKINGS = 64
# One slice of scheduling starts jobs with so many allotments in all, and admits so many jobs.
_ALLOTMENTS_PER_SLICE, _ADMISSIONS_PER_SLICE = 200, 1000
# Ranking so many lines costs as much as a start. Every slice ranks all, and may do as much again.
_LINES_PER_START = 40


def starts(
    scheduler: SchedulerState,
    now: float,
    admitted: Callable[[Job], None] = lambda job: None,
    *,
    one_slice: bool = False,
) -> Iterator[Start]:
    """Yields each job to start, and where. The caller begins its run before it asks for more.

    `admitted` is told of each job that got past a limit on idle work, and only now starts to age.
    With `one_slice`, the caller comes back for as long as the scheduler `has_work_left`.
    """
    scheduler.catch_up(now)
    allotments_left = most_admitted = inf
    if one_slice:
        extra = (len(scheduler.waiting.lines) + len(scheduler.outside.lines)) // _LINES_PER_START
        allotments_left, most_admitted = (
            _ALLOTMENTS_PER_SLICE + extra,
            _ADMISSIONS_PER_SLICE + extra,
        )
    else:
        scheduler.review_more_lines(now, slices=inf)
    scheduler.pass_unfinished, scheduler.due_at = scheduler.is_reviewing, inf
    again = True
    while again and not scheduler.pass_unfinished:
        if scheduler.outside.lines:
            for job in scheduler.admit(now, most_admitted):
                admitted(job)
        again = False
        if not scheduler.pass_unfinished:
            for job, allotments in _one_pass(scheduler, now, allotments_left):
                yield job, allotments
                allotments_left -= len(allotments)
                again = bool(scheduler.outside.lines)
            scheduler.pass_unfinished |= allotments_left <= 0
    if scheduler.has_work_left:
        scheduler.due_at = now


def _one_pass(scheduler: SchedulerState, now: float, allotments_left: float) -> Iterator[Start]:
    if len(scheduler.contenders) == 1 and (terms := _unrivalled(scheduler)):
        (line,), rooms = scheduler.contenders, scheduler.capacity.open
        while line.size and rooms and allotments_left > 0:
            offered = scheduler.exclusions.offered(terms, rooms)
            if (allotments := place(terms.request, offered, terms.user)) is None:
                break
            yield line.head, allotments
            allotments_left -= len(allotments)
    elif scheduler.policy.reservation_policy == "HIGHEST" or _any_could_fit(scheduler, now):
        yield from SchedulingPass(scheduler, now).run(allotments_left)


def why_ineligible(scheduler: SchedulerState, job: Job, treatment: Treatment, now: float) -> str:
    """Limits aside."""
    terms, formula = treatment
    if scheduler.policy.rejects_negative and formula.priority(scheduler.wait_s(job, now)) < 0:
        return "its priority is below 0 (REJECTNEGPRIOJOBS)"
    return terms.barred or (formula.why_capped() if formula.caps else "")


def _unrivalled(scheduler: SchedulerState) -> EffectivePolicy | None:
    """Of the only line, if the policy has no say in it. Bursts of short jobs are mostly so."""
    ((terms, formula),) = scheduler.contenders.values()
    if not scheduler.is_permissive or terms.is_particular or terms.request.counted:
        return None
    if terms.limits.scopes or formula.caps or len(terms.pieces) > 1 or scheduler.outside.lines:
        return None
    scheduler.ward, scheduler.bookings = None, []
    return terms


def _any_could_fit(scheduler: SchedulerState, now: float) -> bool:
    rooms = scheduler.capacity.open
    if rooms and len(scheduler.contenders) > _MANY_LINES:
        may_fit = Headroom(rooms, now).may_fit
        return any(may_fit(terms) for terms, _ in scheduler.contenders.values())
    free = sum([len(room.free_slots) for room in rooms]) if len(rooms) < _ROOMS_COUNTED else inf
    return bool(rooms) and any(terms.slots <= free for terms, _ in scheduler.contenders.values())


class SchedulingPass:
    """A rehearsal starts nothing and leaves nothing behind. It makes the bookings alone."""

    def __init__(self, scheduler: SchedulerState, now: float, *, rehearsal: bool = False) -> None:
        self._scheduler, self._now, self._rehearsal = scheduler, now, rehearsal
        self._policy, self._capacity = scheduler.policy, scheduler.capacity
        self.plan = BackfillPlan(scheduler, now, scheduler.known)
        self._earlier = {booking.job.number: booking for booking in reversed(scheduler.bookings)}
        self._sticky = self._policy.reservation_policy == "HIGHEST"
        self.ranking = PriorityOrder(scheduler, now, self._earlier if self._sticky else ())
        self._memory = NoFitCache(scheduler, self.plan)
        self._depths: Counter[str] = Counter()
        # The job that has waited the longest has its start secured by a deadline.
        self.ward: BackfillReservation | None = None
        self._ward_settled = self._top_is_ward = False
        self._blocked: list[
            tuple[EffectivePolicy, int]
        ] = []  # Each, and how many had started by then.
        self._started = self._tried = 0
        self._allotments_left = inf
        self.promised: list[
            BackfillReservation
        ] = []  # For the jobs that others have been preempted for.
        self._promises_to: Counter[PendingQueue] = Counter()

    def run(self, most_allotments: float = inf) -> Iterator[Start]:
        """Once its starts have so many allotments, it leaves the other jobs to the next pass."""
        self._allotments_left = most_allotments
        self._book_promises(self._scheduler.promises)
        if self.promised and not self._rehearsal:
            yield from self._preemptors_first()
        beyond_soft: list[PriorityEntry] = []
        yield from self._by_priority(beyond_soft)
        if self._rehearsal:
            return
        if beyond_soft and not (self._blocked and self._policy.backfill == "NONE"):
            yield from self._beyond_soft_limits(beyond_soft)
        for terms, started in self._blocked if self._started else ():
            terms.memo.bypassed += self._started - started
        scheduler = self._scheduler
        scheduler.promises = [
            PreemptorReservation(it.terms.shape, it.shares) for it in self.promised
        ]
        scheduler.bookings = [it for it in self.plan.bookings if it is not self.ward]
        if self._allotments_left <= 0:
            scheduler.pass_unfinished = True
            # The jobs that it did not reach must not lose their bookings.
            reached = {booking.job.number for booking in self.plan.bookings}
            scheduler.bookings += (
                booking for number, booking in self._earlier.items() if number not in reached
            )
        scheduler.ward = self.ward and (self._capacity.epoch, self.ward)
        if self._policy.weights["URGENCY"].weight and self._blocked:
            scheduler.due_at = min(scheduler.due_at, self._next_change())

    def book(
        self, job: Job, terms: EffectivePolicy, not_before: float
    ) -> BackfillReservation | None:
        if terms.memo.hopeless_at == self._capacity.epoch:
            return None
        # Before or within a reservation, other bookings can be what leaves it no time.
        unhindered = not_before == self._now and not self.plan.bookings
        booking = self.plan.book(job, terms, not_before, self._earlier.get(job.number))
        if booking is None and (unhindered or not self._scheduler.site.reservations):
            terms.memo.hopeless_at = self._capacity.epoch
        return booking

    def _book_promises(self, promises: list[PreemptorReservation]) -> None:
        """Before all else, so that what victims free goes to no other job. Some have lapsed."""
        scheduler, plan, now = self._scheduler, self.plan, self._now
        for shape, shares in promises:
            line = scheduler.waiting.lines.get(shape)
            if line is None or (treatment := scheduler.contenders.get(line)) is None:
                continue
            job, terms = line.nth(self._promises_to[line]), treatment.terms
            if job is None or not terms.preempts or why_ineligible(scheduler, job, treatment, now):
                continue
            pools = [scheduler.pools[name] for name, _ in terms.request.counted]
            if (
                all(room.admits(terms.user) for room in shares)
                and scheduler.exclusions.closed_to(terms).isdisjoint(shares)
                and plan.still_fits(terms, shares, (*shares, *pools))
                and not self.excess(job, terms, len(shares))
            ):
                self.promised.append(plan.enter(job, terms, now, shares))
                self._promises_to[line] += 1

    def _preemptors_first(self) -> Iterator[Start]:
        scheduler, plan, now, kept = self._scheduler, self.plan, self._now, []
        for booking in self.promised:
            plan.cancel(booking)
            if (line := scheduler.waiting.lines.get(booking.terms.shape)) is None:
                continue  # Another's start has taken its array to the slot limit.
            if allotments := plan.allot_within(booking.terms, booking.shares):
                yield line.head, allotments
                self._started += 1
            elif any(room.running and room.running[0].end <= now for room in booking.spans):
                plan.add(booking)
                kept.append(booking)
        if len(kept) < len(self.promised):
            plan.cancel(*kept)
            self.promised, self._promises_to = [], Counter()
            self._book_promises([PreemptorReservation(it.terms.shape, it.shares) for it in kept])
            self.ranking = PriorityOrder(scheduler, now, self._earlier if self._sticky else ())

    def _by_priority(self, beyond_soft: list[PriorityEntry]) -> Iterator[Start]:
        ranking = self.ranking
        while ranking and (self._capacity.open or self._rehearsal or self._sticky):
            if self._allotments_left <= 0:
                return
            entry = ranking.pop()
            job, treatment = entry.job, entry.treatment
            terms = treatment.terms
            if why_ineligible(self._scheduler, job, treatment, self._now):
                continue
            promised = self.promised and entry.position < self._promises_to[entry.line]
            if terms.own_rooms and self._can_be_passed_over(terms):
                continue
            if not promised and (excess := self.excess(job, terms)):
                beyond_soft += [entry] * (not excess.hard and not entry.position)
                continue
            # Beside a suspended job's priority, every other would seem out of reach.
            secures_ward = not self._ward_settled and not terms.own_rooms
            if secures_ward and (overdue := self._secure_ward(entry)):
                ranking.put_back([entry])
                yield from self._start(*overdue, anew=True)
                continue
            if promised:
                yield from self._start_elsewhere(entry)
                if self._blocked and self._policy.backfill == "NONE":
                    return
                continue
            allotments = excess = None
            if not entry.position and self._may_overtake(terms):
                # Only the placement says how many nodes it takes.
                allotments, excess = self._allot(job, terms)
            if excess:
                beyond_soft += [entry] * (not excess.hard)
            elif allotments and not self._rehearsal:
                yield from self._start(entry.line, allotments)
            elif self._block(entry) and self._policy.backfill == "NONE":
                return

    def _can_be_passed_over(self, terms: EffectivePolicy) -> bool:
        many = len(self.plan.bookings) > _MANY_BOOKINGS
        return many and not any(room.is_open for room in terms.own_rooms)

    def _start_elsewhere(self, entry: PriorityEntry) -> Iterator[Start]:
        """A preemptor need not wait for its victims if its turn comes on other nodes."""
        line, terms = entry.line, entry.treatment.terms
        if not entry.position and not self._rehearsal and self._may_overtake(terms):
            self.plan.cancel(booking := next(it for it in self.promised[::-1] if it.terms is terms))
            allotments, excess = self._allot(entry.job, terms)
            if allotments and not excess:
                self.promised = [it for it in self.promised if it is not booking]
                self._promises_to[line] -= 1
                yield from self._start(line, allotments)
                return
            self.plan.add(booking)
        if not entry.position:
            self._blocked.append((terms, self._started))
        self.ranking.follow(entry)

    def _beyond_soft_limits(self, entries: list[PriorityEntry]) -> Iterator[Start]:
        self.ranking.keep(lambda terms: False)
        self.ranking.put_back(entries)
        while self.ranking and self._capacity.open and self._allotments_left > 0:
            entry = self.ranking.pop()
            terms = entry.treatment.terms
            if not entry.line.size or entry.line.head is not entry.job:
                continue
            if terms.backfills or not self._blocked:
                allotments, excess = self._allot(entry.job, terms)
                if allotments and not (excess and excess.hard):
                    yield from self._start(entry.line, allotments)

    def _start(
        self, line: PendingQueue, allotments: tuple[Allocation, ...], *, anew: bool = False
    ) -> Iterator[Start]:
        job, urgency = line.head, self._scheduler.urgency
        if self._drop_ward(job):
            self._ward_settled = bool(self._blocked)
            if self._blocked:
                # Others were booked around it, and the next ward comes before them.
                self._scheduler.due_at = self._now
        gave_way = urgency.floods_give_way
        yield job, allotments
        self._started += 1
        if self._started > 1:
            # Some starts change every line's priority, and then a slice has room for fewer.
            self._allotments_left -= self.ranking.effort / _LINES_PER_START
        self._allotments_left -= len(allotments)
        self.ranking.effort = 0
        self.ranking.renew(line, anew=anew or gave_way != urgency.floods_give_way)

    def _may_overtake(self, terms: EffectivePolicy) -> bool:
        if not self._blocked or terms.own_rooms:
            return True
        self._tried += 1
        return terms.backfills and not 0 < self._policy.backfill_depth < self._tried

    def _has_depth(self, terms: EffectivePolicy) -> bool:
        return terms.books and (terms.always_books or self._depths[terms.group] < terms.depth)

    def _block(self, entry: PriorityEntry) -> bool:
        """Books the job if it is due a booking. False if it holds no other job up."""
        job, terms = entry.job, entry.treatment.terms
        if terms.own_rooms:
            self.book(job, terms, self._now)
            return False  # It is suspended, and waits for its own nodes alone.
        if self._has_depth(terms) or self._policy.backfill == "NONE":
            ward = None if entry.position else self._drop_ward(job)
            if self.book(job, terms, self._now) is None:  # It fits at no time.
                if ward:
                    self.plan.add(ward)
                    self.ward = ward
                return False
            self._ward_settled |= self._top_is_ward
            self._depths[terms.group] += not terms.always_books
            if self._has_depth(terms) and not terms.always_books:
                self.ranking.follow(entry)
            else:
                self._narrow()
        if not entry.position:
            self._blocked.append((terms, self._started))
        return True

    def _narrow(self) -> None:
        """Once the bookings are made, only jobs that could start are worth a look."""
        policy = self._policy
        if self._rehearsal:
            self.ranking.keep(self._has_depth)
            return
        if not policy.weights["BYPASS"].weight:
            free = sum([len(room.free_slots) for room in self._capacity.open])
            made = self._depths.get
            may_fit = self._quick_test() or (lambda terms: terms.slots <= free)
            self.ranking.keep(
                lambda it: may_fit(it) or made(it.group, 0) < it.depth or it.always_books
            )
        if policy.backfill == "BESTFIT":
            self.ranking.largest_first()

    def _quick_test(self) -> Callable[[EffectivePolicy], bool] | None:
        """For many lines. Under BACKFILLDEPTH, even a job that cannot start uses up a try."""
        if len(self.ranking.lines) <= _MANY_LINES or self._policy.backfill_depth or self.promised:
            return None
        bookings = (booking for booking in self.plan.bookings if booking is not self.ward)
        return Headroom(self._capacity.open, self._now, bookings).may_fit

    def excess(self, job: Job, terms: EffectivePolicy, nodes: int = 0) -> Excess | None:
        """Booked jobs count too, or a later job could use up the limit that one of them needs."""
        if not terms.limits.running:
            return None
        end = self._now + terms.duration_s
        planned = [
            Work(it.terms, it.nodes, self._now + it.terms.duration_s)
            for it in self.plan.bookings
            if it.start < end and not (it is self.ward and it.job is job)
        ]
        work = Work(terms, nodes or terms.nodes, end)
        return self._scheduler.running.excess(terms.limits.running, work, self._now, planned)

    def _secure_ward(
        self, top: PriorityEntry
    ) -> tuple[PendingQueue, tuple[Allocation, ...]] | None:
        """Returns the ward if it is overdue and can start. Nothing is booked while it is on top."""
        self._top_is_ward = len(self.ranking.lines) == 1
        for deadline, line in () if self._top_is_ward else self.ranking.deadlines(top):
            job, treatment = line.head, self.ranking.lines[line]
            terms, deadline = treatment.terms, max(self._now, deadline)
            if terms.own_rooms or self._promises_to[line]:
                continue  # It has a booking anyway.
            if terms.memo.hopeless_at == self._capacity.epoch or self.excess(job, terms):
                continue
            if why_ineligible(self._scheduler, job, treatment, self._now):
                continue
            if line is top.line:
                self._top_is_ward = True
                break
            if deadline == self._now:
                allotments, excess = self._allot(job, terms)
                if excess:
                    continue
                if allotments and not self._rehearsal:
                    return line, allotments
            self.ward = self._ward_as_before(job, terms, deadline) or self.book(
                job, terms, deadline
            )
            if self.ward:
                break
        self._ward_settled = not self._top_is_ward
        return None

    def _ward_as_before(
        self, job: Job, terms: EffectivePolicy, deadline: float
    ) -> BackfillReservation | None:
        """A booking at the deadline itself cannot be bettered, and starts since have kept it."""
        epoch, booking = self._scheduler.ward or (-1, None)
        if booking is None or epoch != self._capacity.epoch or self._started:
            return None
        if booking.job is not job or booking.terms is not terms or booking.start != deadline:
            return None
        if not all(
            not room.names or (room.in_service and not room.shunned) for room in booking.spans
        ):
            return None
        self.plan.add(booking)
        return booking

    def _drop_ward(self, job: Job) -> BackfillReservation | None:
        """If that is the job, which is about to get something better."""
        ward = self.ward
        if ward is None or ward.job is not job:
            return None
        self.plan.cancel(ward)
        self.ward = None
        return ward

    def _allot(
        self, job: Job, terms: EffectivePolicy
    ) -> tuple[tuple[Allocation, ...] | None, Excess | None]:
        """Where it could start now, and a limit that it would pass there."""
        plan, rooms = self.plan, self._capacity.open
        if terms.own_rooms:
            rooms = [room for room in terms.own_rooms if room.is_open]
        if ward := self.ward if self.ward and self.ward.job is job else None:
            plan.cancel(ward)
        allotments = excess = None
        if not (terms.request.counted and plan.lacking_now(terms)):
            if len(rooms) <= FEW_ROOMS:
                fits = (
                    any(plan.takes_a_piece(room, terms) for room in rooms)
                    if self._blocked
                    else True
                )
                allotments = plan.allot_now(terms, rooms) if fits else None
            elif ward or self._rehearsal or terms.own_rooms or not self._blocked:
                allotments = plan.allot_now(terms, rooms)
            else:
                allotments = self._memory.allot_now(terms)
            if not allotments and len(terms.pieces) > 1 and self._has_depth(terms):
                allotments = plan.allot_as_booked(terms, self._earlier.get(job.number))
        if allotments and self.excess(job, terms, len(allotments)):
            allotments = plan.allot_on_fewest(terms, rooms) or allotments
            excess = self.excess(job, terms, len(allotments))
        if ward:
            plan.add(ward)
        return allotments, excess

    def _next_change(self) -> float:
        """When a job stops being fresh, or the ward's booking comes due."""
        now, fresh_since = self._now, self._now - FRESH_FOR_S
        ages = [
            since
            for line in self.ranking.lines
            if (since := line.head.eligible_at or 0) > fresh_since
        ]
        times = [min(ages, default=inf) + FRESH_FOR_S, self.ward.start if self.ward else inf]
        return min([time for time in times if time > now], default=inf)
