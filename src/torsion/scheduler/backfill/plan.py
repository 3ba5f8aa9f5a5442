"""Bookings for waiting jobs, laid over what runs and what is reserved.

A plan changes nothing but itself, so a pass and a forecast can each have their own.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from heapq import heapify, heappop, heapreplace
from math import inf
from typing import NamedTuple

from torsion.model.job import Job
from torsion.model.run import Allocation
from torsion.scheduler.backfill import availability
from torsion.scheduler.backfill.availability import Amounts, Openings
from torsion.scheduler.placement import fit, node_order
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.usage_limits import Work
from torsion.scheduler.state import SchedulerState

_NOTHING = (0, 0, 0)
Shares = dict[NodeResources, Amounts]
# When its count of pieces next changes; its name; whether it is a node; the room; its openings.
_Lane = tuple[float, str, bool, NodeResources, list[float], list[int]]
# By room: its version and bookings, and the lane that followed from those.
Known = dict[NodeResources, tuple[int, tuple[Span, ...], _Lane]]
_MOST_SHAPES_KNOWN = 16
_MOST_TRIED = 4000  # Times by nodes, up to which a search tries every time.


class BackfillReservation(NamedTuple):
    job: Job
    terms: EffectivePolicy
    start: float
    spans: dict[NodeResources, Span]

    @property
    def nodes(self) -> int:
        return len(self.spans) - len(self.terms.request.counted)

    @property
    def shares(self) -> Shares:
        return {room: span[2:5] for room, span in self.spans.items() if room.names}

    @property
    def work(self) -> Work:
        return Work(self.terms, self.nodes, self.start + self.terms.duration_s)


class BackfillPlan:
    def __init__(
        self,
        scheduler: SchedulerState,
        now: float,
        known: dict[EffectivePolicy, Known] | None = None,
    ) -> None:
        self._scheduler, self.now = scheduler, now
        self._exclusions = scheduler.exclusions
        self._known = {} if known is None else known
        self.bookings: list[BackfillReservation] = []
        self.booked: dict[NodeResources, tuple[Span, ...]] = {}
        self.changes = 0
        self._falls: dict[NodeResources, tuple[object, list[tuple[float, Amounts]]]] = {}
        self.effort = 0  # Roughly, how many spans have been looked at.

    def free_now(self, room: NodeResources, terms: EffectivePolicy) -> Amounts:
        """What the job could start on at once, and keep until its walltime."""
        if room.monopolised or (room.shunned and terms.user in room.shunned):
            return _NOTHING
        if self._exclusions.by_user and room in self._exclusions.closed_to(terms):
            return _NOTHING
        if room.taken and (terms.request.exclusive or room.rules.single_job):
            return _NOTHING
        if room.rules.most_load and room.overloaded:
            return _NOTHING
        booked = self.booked.get(room, ())
        if not availability.is_plain(room, terms, booked):
            # A run that is over its time has ended on the timeline, but not on the node.
            if (
                (terms.is_particular or room.restricts)
                and room.running
                and room.running[0].end <= self.now
            ):
                return _NOTHING
            free, later = (
                availability.free_at_present(room),
                availability.free_during(room, terms, booked, self.now),
            )
            return min(free[0], later[0]), min(free[1], later[1]), min(free[2], later[2])
        if not booked and not room.reserved:
            return availability.free_at_present(room)
        state, entry = (room.version, booked, terms.reservations), self._falls.get(room)
        if entry is None or entry[0] != state:
            self._falls[room] = entry = state, availability.falls(room, terms, booked, self.now)
        end = self.now + terms.duration_s
        for time, free in entry[1]:
            if time < end:
                return _NOTHING if terms.request.exclusive and free[0] < room.slots else free
        return _NOTHING

    def takes_a_piece(self, room: NodeResources, terms: EffectivePolicy) -> bool:
        free = None
        for chunk, wanted_bytes in terms.pieces:
            if room.has_free(chunk.slots, wanted_bytes, chunk.gpus) and chunk.suits(room.names):
                free = free or self.free_now(room, terms)
                if _covers(free, chunk.slots, wanted_bytes, chunk.gpus):
                    return True
        return False

    def lacking_now(self, terms: EffectivePolicy) -> str:
        """A counted resource of which the job cannot have enough."""
        for name, count in terms.request.counted:
            pool = self._scheduler.pools[name]
            if min(pool.slots - pool.running_slots, self.pool_free(pool, terms, self.now)) < count:
                return name
        return ""

    def allot_now(
        self, terms: EffectivePolicy, rooms: list[NodeResources]
    ) -> tuple[Allocation, ...] | None:
        policy = self._scheduler.policy.allocation
        ordered = node_order.ordered(rooms, policy, terms, self.booked, self.now)
        return self._allot(terms, self._exclusions.offered(terms, ordered))

    def allot_as_booked(
        self, terms: EffectivePolicy, before: BackfillReservation | None
    ) -> tuple[Allocation, ...] | None:
        """Whether unlike chunks fit depends on the order of nodes, so this uses a booking's."""
        rooms = [room for room in self._scheduler.capacity.in_service() if room.is_open]
        own = [room for room in rooms if before and room in before.spans]
        return self._allot(terms, own) or self._allot(terms, rooms)

    def allot_within(self, terms: EffectivePolicy, shares: Shares) -> tuple[Allocation, ...] | None:
        def has(room: NodeResources, *wanted: int) -> bool:
            return (
                room.has_free(*wanted)
                and _covers(shares[room], *wanted)
                and _covers(self.free_now(room, terms), *wanted)
            )

        return None if self.lacking_now(terms) else fit.allot(terms.request, shares, has)

    def allot_on_fewest(
        self, terms: EffectivePolicy, rooms: list[NodeResources]
    ) -> tuple[Allocation, ...] | None:
        return self._allot(terms, sorted(rooms, key=lambda room: -self.free_now(room, terms)[0]))

    def _allot(
        self, terms: EffectivePolicy, rooms: Collection[NodeResources]
    ) -> tuple[Allocation, ...] | None:
        free: Shares = {}

        def has(room: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
            if not room.has_free(slots, memory_bytes, gpus):
                return False
            if room not in free:
                free[room] = self.free_now(room, terms)
            return _covers(free[room], slots, memory_bytes, gpus)

        return fit.allot(terms.request, rooms, has)

    def book(
        self,
        job: Job,
        terms: EffectivePolicy,
        not_before: float,
        before: BackfillReservation | None = None,
    ) -> BackfillReservation | None:
        """At the earliest time that the job fits, if there is one. `before` is its last booking."""
        if terms.own_rooms:
            rooms: Collection[NodeResources] = [
                it for it in terms.own_rooms if it.admits(terms.user)
            ]
        else:
            rooms = fit.allowed(terms.request, self._exclusions.bookable(terms))
        if len(terms.pieces) == 1:
            found = self._sweep(terms, rooms, not_before)
        else:
            found = self._search(terms, rooms, not_before, before)
        return found and self.enter(job, terms, *found)

    def enter(
        self, job: Job, terms: EffectivePolicy, start: float, shares: Shares
    ) -> BackfillReservation:
        end, exclusive = start + terms.duration_s, terms.request.exclusive
        spans = {
            room: Span(end, start, *it, exclusive, terms, job.number) for room, it in shares.items()
        }
        for name, count in terms.request.counted:
            spans[self._scheduler.pools[name]] = Span(end, start, count, number=job.number)
        self.add(booking := BackfillReservation(job, terms, start, spans))
        return booking

    def add(self, booking: BackfillReservation) -> None:
        self.changes += 1
        self.bookings.append(booking)
        for room, span in booking.spans.items():
            self.booked[room] = (*self.booked.get(room, ()), span)

    def cancel(self, *bookings: BackfillReservation) -> None:
        self.changes += 1
        cancelled = set(map(id, bookings))
        self.bookings = [other for other in self.bookings if id(other) not in cancelled]
        for booking in bookings:
            for room, span in booking.spans.items():
                self.booked[room] = tuple([it for it in self.booked[room] if it is not span])

    def pool_free(self, pool: NodeResources, terms: EffectivePolicy, start: float) -> int:
        return availability.free_during(pool, terms, self.booked.get(pool, ()), start)[0]

    def _lanes(self, terms: EffectivePolicy, rooms: Collection[NodeResources]) -> list[_Lane]:
        """Of a job that has one chunk, for each node that it may use."""
        (chunk, memory_bytes), booked = terms.pieces[0], self.booked
        piece, most = (chunk.slots, memory_bytes, chunk.gpus), 1 if chunk.scattered else chunk.count
        known = self._known.pop(terms, {})
        if not terms.own_rooms:
            self._known[terms] = known
        if len(self._known) > _MOST_SHAPES_KNOWN:
            del self._known[next(iter(self._known))]
        lanes = []
        for room in [it for it in rooms if chunk.suits(it.names)] if chunk.names else rooms:
            entry = known.get(room)
            if (
                entry is None
                or entry[0] != room.version
                or ((entry[1] or room in booked) and entry[1] != booked.get(room, ()))
            ):
                spans = booked.get(room, ())
                lane = _lane(room, availability.openings(room, terms, spans, piece, most))
                known[room] = entry = room.version, spans, lane
                self.effort += 4 + len(room.running) + 4 * (len(spans) + len(room.reserved))
            lanes.append(entry[2])
        self.effort += len(lanes)
        return lanes

    def _sweep(
        self, terms: EffectivePolicy, rooms: Collection[NodeResources], time: float
    ) -> tuple[float, Shares] | None:
        """Goes forward in time until there are enough pieces, and enough of each counted thing."""
        chunk, memory_bytes = terms.pieces[0]
        coming = self._lanes(terms, rooms)
        for name, count in terms.request.counted:
            pool = self._scheduler.pools[name]
            coming.append(
                _lane(
                    pool,
                    availability.openings(pool, terms, self.booked.get(pool, ()), (count, 0, 0), 1),
                )
            )
        heapify(coming)
        pieces: dict[NodeResources, tuple[float, str, int]] = {}  # Since when each has how many.
        total, lacking = 0, len(terms.request.counted)
        while True:
            while coming and coming[0][0] <= time:
                _, name, is_node, room, times, counts = coming[0]
                step = bisect_right(times, time) - 1
                more = counts[step] - (pieces[room][2] if room in pieces else 0)
                total, lacking = (total + more, lacking) if is_node else (total, lacking - more)
                pieces[room] = times[step], name, counts[step]
                self.effort += 1
                if step + 1 < len(times):
                    heapreplace(coming, (times[step + 1], name, is_node, room, times, counts))
                else:
                    heappop(coming)
            if total >= chunk.count and not lacking:
                break
            if not coming or (time := coming[0][0]) == inf:
                return None
        # The nodes that come free last, so that backfill has the others for as long as it likes.
        shares, left = {}, chunk.count
        for room in sorted(pieces, key=pieces.__getitem__, reverse=True):
            if room.names and (count := min(left, pieces[room][2])):
                shares[room] = (count * chunk.slots, count * memory_bytes, count * chunk.gpus)
                if not (left := left - count):
                    break
        return time, shares

    def _search(
        self,
        terms: EffectivePolicy,
        rooms: Collection[NodeResources],
        not_before: float,
        before: BackfillReservation | None,
    ) -> tuple[float, Shares] | None:
        """For unlike chunks. A large search bisects, and may miss a gap, so it keeps `before`."""
        pools = [self._scheduler.pools[name] for name, _ in terms.request.counted]
        best = None
        if before and before.terms is terms and before.start >= not_before:
            own = [room for room in rooms if room in before.spans]
            if shares := self.fit_at(terms, own, before.start):
                best = before.start, shares
                if self._scheduler.searched_lately(self.now, len(rooms)):
                    return best
        ends = {
            span.end
            for room in (*rooms, *pools)
            for span in (*room.running, *room.reserved, *self.booked.get(room, ()))
        }
        if terms.reservation:
            ends.update(span.start for room in rooms for span in room.reserved)
        latest = best[0] if best else inf
        times = [not_before, *sorted(end for end in ends if not_before < end < latest)]
        finds: dict[float, Shares] = {}

        def fits(time: float) -> bool:
            if shares := self.fit_at(terms, rooms, time):
                finds[time] = shares
            return bool(shares)

        if (self.booked or self._scheduler.site.reservations) and len(times) * len(
            rooms
        ) <= _MOST_TRIED:
            time = next(filter(fits, times), None)
            return best if time is None else (time, finds[time])
        if not fits(not_before):
            bisect_left(times, True, 1, key=fits)
        # A reservation's edges are where bisection is the most likely to be misled.
        edges = {edge for room in rooms for span in room.reserved for edge in span[:2]}
        for time in sorted(edges.intersection(times)):
            if time >= min(finds, default=inf) or fits(time):
                break
        return (min(finds), finds[min(finds)]) if finds else best

    def fit_at(
        self, terms: EffectivePolicy, rooms: Collection[NodeResources], time: float
    ) -> Shares | None:
        for name, count in terms.request.counted:
            if self.pool_free(self._scheduler.pools[name], terms, time) < count:
                return None
        free: Shares = {}

        def has(room: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
            if room not in free:
                booked = self.booked.get(room, ())
                free[room] = availability.free_during(room, terms, booked, time)
                self.effort += 4 + len(room.running) + 4 * len(booked)
            return _covers(free[room], slots, memory_bytes, gpus)

        return fit.amounts(terms.request, rooms, has)

    def still_fits(
        self, terms: EffectivePolicy, shares: Shares, changed: Iterable[NodeResources]
    ) -> bool:
        """Whether what `fit_at` found for now holds, after a change to these rooms alone."""
        counted = dict(terms.request.counted)
        for room in changed:
            wanted = shares.get(room) if room.names else (counted.get(room.name, 0), 0, 0)
            if wanted and any(wanted):
                free = availability.free_during(room, terms, self.booked.get(room, ()), self.now)
                if not _covers(free, *wanted):
                    return False
        return True


def _lane(room: NodeResources, openings: Openings) -> _Lane:
    times, counts = openings
    first = times[0] if counts[0] else times[1] if len(times) > 1 else inf
    return first, room.name, bool(room.names), room, times, counts


def _covers(free: Amounts, slots: int, memory_bytes: int, gpus: int) -> bool:
    """A node that is overfull in what the job does not need is none the worse for it."""
    return slots <= free[0] and memory_bytes <= max(0, free[1]) and gpus <= max(0, free[2])
