"""One scheduling pass: start by priority, book for those that must wait, and backfill."""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heappop
from math import inf

from torsion.model.job import Job
from torsion.model.run import Allotment
from torsion.scheduler import placement
from torsion.scheduler.capacity import Room, Span
from torsion.scheduler.limits import Excess, Work
from torsion.scheduler.plan import Booking, Plan
from torsion.scheduler.ranking import Entry, Ranking
from torsion.scheduler.state import Scheduler, Treatment
from torsion.scheduler.terms import Terms
from torsion.scheduler.urgency import FRESH_FOR_S
from torsion.scheduler.waiting import Line

Start = tuple[Job, tuple[Allotment, ...]]
# With no more open nodes than this, looking at all of them is cheaper than remembering.
_FEW_ROOMS = 4
_ROOMS_COUNTED = 64


def starts(
    scheduler: Scheduler, now: float, admitted: Callable[[Job], None] = lambda job: None
) -> Iterator[Start]:
    """Yields each job to start, and where. The caller begins its run before it asks for more.

    `admitted` is told of each job that got past a limit on idle work, and only now starts to age.
    """
    scheduler.catch_up(now)
    scheduler.due_at = inf
    again = True
    while again:
        for job in scheduler.admit(now) if scheduler.outside.lines else ():
            admitted(job)
        again = False
        if not scheduler.waiting.lines:
            scheduler.bookings = []
        elif scheduler.policy.reservation_policy == "HIGHEST" or _any_could_fit(scheduler):
            for start in _Pass(scheduler, now).run():
                yield start
                again = bool(scheduler.outside.lines)


def why_ineligible(scheduler: Scheduler, treatment: Treatment, wait_s: float) -> str:
    """Limits on running work aside."""
    terms, formula = treatment
    if scheduler.policy.rejects_negative and formula.priority(wait_s) < 0:
        return "its priority is below 0 (REJECTNEGPRIOJOBS)"
    return terms.barred or formula.why_capped()


def _any_could_fit(scheduler: Scheduler) -> bool:
    free = sum([len(room.free_slots) for room in scheduler.capacity.open[:_ROOMS_COUNTED]])
    if len(scheduler.capacity.open) > _ROOMS_COUNTED:
        return True
    return any(scheduler.treatment(shape).terms.slots <= free for shape in scheduler.waiting.lines)


class Booker:
    """The bookings that a pass makes, and that a forecast must make alike."""

    def __init__(self, scheduler: Scheduler, plan: Plan) -> None:
        self.scheduler, self.plan, self.now = scheduler, plan, plan.now
        self.policy = scheduler.policy
        self._earlier = {booking.job.number: booking for booking in reversed(scheduler.bookings)}
        sticky = self.policy.reservation_policy == "HIGHEST"
        self.ranking = Ranking(scheduler, self.now, self._earlier if sticky else ())
        self.depths: Counter[str] = Counter()
        # The job that has waited the longest has its start secured by a deadline.
        self.ward: Booking | None = None

    def excess(self, job: Job, terms: Terms, nodes: int = 0) -> Excess | None:
        """Booked jobs count too, or a later job could use up the limit that one of them needs."""
        if not terms.limits.running:
            return None
        end = self.now + terms.duration_s
        planned = [
            Work(it.terms, it.nodes, self.now + it.terms.duration_s)
            for it in self.plan.bookings
            if it.start < end and not (it is self.ward and it.job is job)
        ]
        work = Work(terms, nodes or terms.nodes, end)
        return self.scheduler.running.excess(terms.limits.running, work, self.now, planned)

    def is_eligible(self, job: Job, treatment: Treatment) -> bool:
        return not why_ineligible(self.scheduler, treatment, self.scheduler.wait_s(job, self.now))

    def has_depth(self, terms: Terms) -> bool:
        return terms.books and (terms.always_books or self.depths[terms.group] < terms.depth)

    def book(self, job: Job, terms: Terms, not_before: float) -> Booking | None:
        epoch = self.scheduler.capacity.epoch
        if terms.memo.hopeless_at == epoch:
            return None
        booking = self.plan.book(job, terms, not_before, self._earlier.get(job.number))
        # Before or within a reservation, other bookings can be what leaves it no time.
        unhindered = not_before == self.now and not self.plan.bookings
        if booking is None and (unhindered or not self.scheduler.site.reservations):
            terms.memo.hopeless_at = epoch
        return booking

    def next_ward(self, deadlines: list[tuple[float, int, Line]]) -> tuple[float, Line] | None:
        while deadlines:
            deadline, _, line = heappop(deadlines)
            treatment = self.ranking.lines[line]
            hopeless = treatment.terms.memo.hopeless_at == self.scheduler.capacity.epoch
            if (
                not hopeless
                and self.is_eligible(line.head, treatment)
                and not self.excess(line.head, treatment.terms)
            ):
                return max(self.now, deadline), line
        return None

    def drop_ward(self, job: Job) -> Booking | None:
        """If that is the job, which is about to get something better."""
        ward = self.ward
        if ward is None or ward.job is not job:
            return None
        self.plan.cancel(ward)
        self.ward = None
        return ward


class _Pass(Booker):
    def __init__(self, scheduler: Scheduler, now: float) -> None:
        super().__init__(scheduler, Plan(scheduler, now, scheduler.known))
        self._capacity = scheduler.capacity
        self._blocked: list[tuple[Terms, int]] = []  # Each, and how many had started by then.
        self._started = self._tried = 0
        self._free_slots = 0
        self._ward_settled = self._is_own_ward = False
        self._published = False
        self._gained: dict[int, list[Room]] = {}

    def run(self) -> Iterator[Start]:
        beyond_soft: list[Entry] = []
        yield from self._by_priority(beyond_soft)
        self.ranking.heap = (
            sorted(beyond_soft) if self.policy.backfill != "NONE" or not self._blocked else []
        )
        yield from self._beyond_soft_limits()
        for terms, started in self._blocked:
            terms.memo.bypassed += self._started - started
        scheduler = self.scheduler
        scheduler.bookings = self.plan.bookings
        if self.policy.weights["URGENCY"].weight and len(self.ranking.lines) > 1:
            scheduler.due_at = self._next_change()

    def _by_priority(self, beyond_soft: list[Entry]) -> Iterator[Start]:
        ranking, policy = self.ranking, self.policy
        sticky = policy.reservation_policy == "HIGHEST"
        while ranking.heap and (self._capacity.open or (sticky and not self._blocked)):
            entry = ranking.pop()
            job, terms = entry.job, entry.treatment.terms
            may_book = self.has_depth(terms)
            if self._blocked and not may_book and terms.slots > self._free_slots:
                self._blocked.append((terms, self._started))
                continue
            if not self.is_eligible(job, entry.treatment):
                continue
            if excess := self.excess(job, terms):
                if not excess.hard and not entry.position:
                    beyond_soft.append(entry)
                continue
            if not self._ward_settled and (overdue := self._secure_ward(entry)):
                ranking.put_back(entry)
                line, allotments = overdue
                yield from self._start(line, allotments, anew=True)
                continue
            if self._blocked and not self._may_backfill(terms):
                allotments_now = None
            else:
                allotments_now = None if entry.position else self._allot(job, terms, soft=True)
            if allotments_now:
                yield from self._start(entry.line, allotments_now)
            elif self._block(entry, may_book) and policy.backfill == "NONE":
                return

    def _beyond_soft_limits(self) -> Iterator[Start]:
        while self.ranking.heap and self._capacity.open:
            entry = self.ranking.pop()
            job, terms = entry.job, entry.treatment.terms
            if not self._ward_settled:
                self._secure_ward(entry, may_start=False)
            if (terms.backfills or not self._blocked) and (
                allotments := self._allot(job, terms, soft=False)
            ):
                yield from self._start(entry.line, allotments)

    def _start(
        self, line: Line, allotments: tuple[Allotment, ...], *, anew: bool = False
    ) -> Iterator[Start]:
        job, urgency = line.head, self.scheduler.urgency
        if self.drop_ward(job):
            self._ward_settled = self._published = False
        gave_way = urgency.floods_give_way
        yield job, allotments
        self._started += 1
        self._free_slots -= self.ranking.lines[line].terms.slots
        self.ranking.renew(line, anew=anew or gave_way != urgency.floods_give_way)

    def _may_backfill(self, terms: Terms) -> bool:
        self._tried += 1
        return terms.backfills and not 0 < self.policy.backfill_depth < self._tried

    def _block(self, entry: Entry, may_book: bool) -> bool:
        """Whether it is a job that others would overtake."""
        job, terms = entry.job, entry.treatment.terms
        if may_book or self.policy.backfill == "NONE":
            ward = None if entry.position else self.drop_ward(job)
            booking = self.book(job, terms, self.now)
            self._published = False
            if booking is None:
                if ward:
                    self.plan.add(ward)
                return False
            self._ward_settled |= self._is_own_ward
            self.depths[terms.group] += not terms.always_books
            if self.has_depth(terms) and not terms.always_books:
                self.ranking.follow(entry)
            elif self.policy.backfill == "BESTFIT":
                self.ranking.heap = sorted(
                    it._replace(lowness=-it.treatment.terms.slots, turn=turn)
                    for turn, it in enumerate(sorted(self.ranking.heap))
                )
        if not self._blocked:
            self._free_slots = sum([len(room.free_slots) for room in self._capacity.open])
        if not entry.position:
            self._blocked.append((terms, self._started))
        return True

    def _secure_ward(
        self, top: Entry, *, may_start: bool = True
    ) -> tuple[Line, tuple[Allotment, ...]] | None:
        """Returns the ward if it is overdue and can start. Nothing is booked while it is on top."""
        self._is_own_ward = False
        if len(self.ranking.lines) == 1 or not self.policy.starvation_s:
            self._ward_settled = True
            return None
        deadlines = self.ranking.deadlines(top)
        while found := self.next_ward(deadlines):
            deadline, line = found
            job, terms = line.head, self.ranking.lines[line].terms
            if line is top.line:
                self._is_own_ward = True
                return None
            if any(booking.job is job for booking in self.plan.bookings):
                break
            if (
                deadline == self.now
                and may_start
                and (allotments := self._allot(job, terms, soft=True))
            ):
                return line, allotments
            self.ward, self._published = self.book(job, terms, deadline), False
            if self.ward:
                break
        self._ward_settled = True
        return None

    def _allot(self, job: Job, terms: Terms, *, soft: bool) -> tuple[Allotment, ...] | None:
        ward = self.ward if self.ward and self.ward.job is job else None
        if ward:
            self.plan.cancel(ward)
        allotments = None
        if not (terms.request.counted and self.plan.lacking_now(terms)):
            if ward or not self._blocked or len(self._capacity.open) <= _FEW_ROOMS:
                allotments = self.plan.allot_now(terms, self._capacity.open)
            else:
                allotments = self._allot_from_memory(terms)
        if ward:
            self.plan.add(ward)
        if (
            allotments
            and (excess := self.excess(job, terms, len(allotments)))
            and (soft or excess.hard)
        ):
            return None
        return allotments

    def _allot_from_memory(self, terms: Terms) -> tuple[Allotment, ...] | None:
        """A shape that did not fit can do so only with a node that has gained something since."""
        capacity, memo, plan = self._capacity, terms.memo, self.plan
        if not self._published:
            self._publish()
        if (gained := self._gained.get(memo.checked_at)) is None:
            gained = self._gained[memo.checked_at] = [
                it for it in capacity.open if it.gained_at > memo.checked_at
            ]
        memo.checked_at = capacity.gains
        fitting = [room for room in gained if room.is_open and plan.takes_a_piece(room, terms)]
        if fitting and (fitting := list(placement.allowed(terms.request, fitting))):
            candidates = {room for room in memo.candidates if room.is_open}.union(fitting)
            memo.candidates = [room for room in capacity.open if room in candidates]
        elif memo.stuck:
            return None
        allotments = plan.allot_now(terms, [room for room in memo.candidates if room.is_open])
        memo.stuck = allotments is None
        return allotments

    def _publish(self) -> None:
        """Notes as gains what bookings have let go since shapes were last tried against them."""
        scheduler, booked = self.scheduler, self.plan.booked
        for room, before in scheduler.booked.items():
            after = booked.get(room, ())
            if before != after and room.is_open and not _is_as_tight(room, before, after):
                self._capacity.note_gain(room)
        scheduler.booked, self._published = dict(booked), True
        self._gained.clear()

    def _next_change(self) -> float:
        """When a job stops being fresh, or a booking that waits for its deadline comes due."""
        times = [booking.start for booking in self.plan.bookings if booking is self.ward]
        for line in self.ranking.lines:
            if line.size and (since := line.head.eligible_at) is not None:
                times.append(since + FRESH_FOR_S)
        return min([time for time in times if time > self.now], default=inf)


def _is_as_tight(room: Room, before: tuple[Span, ...], after: tuple[Span, ...]) -> bool:
    """The usual change to a booking, that it has come forward, frees nothing for a start now."""
    if all(span in after for span in before):
        return True
    old = before[0]
    return (
        len(before) == 1
        and not room.reserved
        and any(new.start <= old.start and new[2:8] == old[2:8] for new in after)
    )
