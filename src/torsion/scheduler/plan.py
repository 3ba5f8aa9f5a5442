"""Bookings for waiting jobs, laid over what runs and what is reserved.

A plan changes nothing but itself, so a pass and a forecast can each have their own.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from heapq import heapify, heappop, heapreplace
from math import inf
from typing import NamedTuple

from torsion.model.job import Job
from torsion.model.run import Allotment
from torsion.scheduler import allocation, placement, timeline
from torsion.scheduler.capacity import Room, Span
from torsion.scheduler.limits import Work
from torsion.scheduler.state import Scheduler
from torsion.scheduler.terms import Terms
from torsion.scheduler.timeline import Amounts, Openings

_NOTHING = (0, 0, 0)
_Shares = dict[Room, Amounts]
# By room: its version and bookings, and the openings that followed from those.
Known = dict[Room, tuple[int, tuple[Span, ...], Openings]]
_MOST_SHAPES_KNOWN = 16


class Booking(NamedTuple):
    job: Job
    terms: Terms
    start: float
    spans: dict[Room, Span]

    @property
    def nodes(self) -> int:
        return len(self.spans) - len(self.terms.request.counted)

    @property
    def work(self) -> Work:
        return Work(self.terms, self.nodes, self.start + self.terms.duration_s)


class Plan:
    def __init__(
        self, scheduler: Scheduler, now: float, known: dict[Terms, Known] | None = None
    ) -> None:
        self._scheduler, self.now = scheduler, now
        self._known = {} if known is None else known
        self.bookings: list[Booking] = []
        self.booked: dict[Room, tuple[Span, ...]] = {}
        self.effort = 0  # Roughly, how many spans have been looked at.

    def free_now(self, room: Room, terms: Terms) -> Amounts:
        """What the job could start on at once, and keep until its walltime."""
        if room.shunned and terms.user in room.shunned:
            return _NOTHING
        if room.taken and (terms.request.exclusive or room.rules.single_job):
            return _NOTHING
        if room.monopolised or room.overloaded:
            return _NOTHING
        slots, gpus = room.slots - room.running_slots, room.gpus - len(room.taken_gpus)
        memory_bytes = 2**63 if room.memory_bytes is None else room.memory_bytes - room.taken_bytes
        booked, end = self.booked.get(room, ()), self.now + terms.duration_s
        if timeline.is_plain(room, terms):
            for span in booked:
                if span.start < end:
                    break
            else:
                return slots, memory_bytes, gpus
        # A run that is over its time has ended on the timeline, but not on the node.
        if room.restricts and room.running and room.running[0].end <= self.now:
            return _NOTHING
        later = timeline.free_during(room, terms, booked, self.now)
        return min(slots, later[0]), min(memory_bytes, later[1]), min(gpus, later[2])

    def takes_a_piece(self, room: Room, terms: Terms) -> bool:
        free = None
        for chunk, wanted_bytes in terms.pieces:
            if room.has_free(chunk.slots, wanted_bytes, chunk.gpus) and room.names.issuperset(
                chunk.names
            ):
                free = free or self.free_now(room, terms)
                if _covers(free, chunk.slots, wanted_bytes, chunk.gpus):
                    return True
        return False

    def lacking_now(self, terms: Terms) -> str:
        """A counted resource of which the job cannot have enough."""
        for name, count in terms.request.counted:
            pool = self._scheduler.pools[name]
            if min(pool.slots - pool.running_slots, self._pool_free(pool, terms, self.now)) < count:
                return name
        return ""

    def allot_now(self, terms: Terms, rooms: list[Room]) -> tuple[Allotment, ...] | None:
        free: _Shares = {}

        def has(room: Room, slots: int, memory_bytes: int, gpus: int) -> bool:
            if not room.has_free(slots, memory_bytes, gpus):
                return False
            if room not in free:
                free[room] = self.free_now(room, terms)
            return _covers(free[room], slots, memory_bytes, gpus)

        policy = self._scheduler.policy.allocation
        rooms = allocation.ordered(rooms, policy, terms, self.booked, self.now)
        return placement.allot(terms.request, rooms, has)

    def book(
        self, job: Job, terms: Terms, not_before: float, before: Booking | None = None
    ) -> Booking | None:
        """At the earliest time that the job fits, if there is one. `before` is its last booking."""
        rooms = [
            room
            for room in placement.allowed(terms.request, self._scheduler.capacity.rooms.values())
            if room.in_service
            and not (room.shunned and terms.user in room.shunned)
            and (room.running or not room.overloaded)
        ]
        if len(terms.pieces) == 1:
            found = self._sweep(terms, rooms, not_before)
        else:
            found = self._search(terms, rooms, not_before, before)
        if found is None:
            return None
        start, shares = found
        end, exclusive = start + terms.duration_s, terms.request.exclusive
        spans = {
            room: Span(end, start, *it, exclusive, terms, job.number) for room, it in shares.items()
        }
        for name, count in terms.request.counted:
            spans[self._scheduler.pools[name]] = Span(end, start, count, number=job.number)
        self.add(booking := Booking(job, terms, start, spans))
        return booking

    def add(self, booking: Booking) -> None:
        self.bookings.append(booking)
        for room, span in booking.spans.items():
            self.booked[room] = (*self.booked.get(room, ()), span)

    def cancel(self, booking: Booking) -> None:
        self.bookings = [other for other in self.bookings if other is not booking]
        for room, span in booking.spans.items():
            self.booked[room] = tuple([other for other in self.booked[room] if other is not span])

    def _pool_free(self, pool: Room, terms: Terms, start: float) -> int:
        return timeline.free_during(pool, terms, self.booked.get(pool, ()), start)[0]

    def _lanes(self, terms: Terms, rooms: Iterable[Room]) -> list[tuple[Room, Openings]]:
        """The nodes that will ever take a piece of a job that has one chunk."""
        (chunk, memory_bytes), booked = terms.pieces[0], self.booked
        piece, most = (chunk.slots, memory_bytes, chunk.gpus), 1 if chunk.scattered else chunk.count
        self._known[terms] = known = self._known.pop(terms, {})
        if len(self._known) > _MOST_SHAPES_KNOWN:
            del self._known[next(iter(self._known))]
        lanes = []
        for room in (
            [it for it in rooms if it.names.issuperset(chunk.names)] if chunk.names else rooms
        ):
            spans, entry = booked.get(room, ()), known.get(room)
            if entry is None or entry[0] != room.version or entry[1] != spans:
                openings = timeline.openings(room, terms, spans, piece, most)
                known[room] = entry = room.version, spans, openings
                self.effort += 4 + len(room.running) + 4 * (len(spans) + len(room.reserved))
            lanes.append((room, entry[2]))
        self.effort += len(lanes)
        return lanes

    def _sweep(self, terms: Terms, rooms: list[Room], time: float) -> tuple[float, _Shares] | None:
        """Goes forward in time until there are enough pieces, and enough of each counted thing."""
        chunk, memory_bytes = terms.pieces[0]
        lanes = self._lanes(terms, rooms)
        nodes, wanted = len(lanes), []
        for name, count in terms.request.counted:
            pool = self._scheduler.pools[name]
            spans = self.booked.get(pool, ())
            lanes.append((pool, timeline.openings(pool, terms, spans, (count, 0, 0), 1)))
            wanted.append(len(lanes) - 1)
        pieces: list[int] = []
        rose_at: list[float] = []
        coming = []
        for lane, (_, (times, counts)) in enumerate(lanes):
            following = bisect_right(times, time)
            pieces.append(counts[following - 1])
            rose_at.append(times[following - 1])
            if following < len(times):
                coming.append((times[following], lane, following))
        heapify(coming)
        total = sum(pieces[:nodes])
        while total < chunk.count or (wanted and not all(pieces[lane] for lane in wanted)):
            if not coming:
                return None
            time = coming[0][0]
            while coming and coming[0][0] == time:
                _, lane, step = coming[0]
                times, counts = lanes[lane][1]
                total += counts[step] - pieces[lane] if lane < nodes else 0
                pieces[lane], rose_at[lane] = counts[step], time
                self.effort += 1
                if step + 1 < len(times):
                    heapreplace(coming, (times[step + 1], lane, step + 1))
                else:
                    heappop(coming)
        # The nodes that come free last, so that backfill has the others for as long as it likes.
        shares, left = {}, chunk.count
        usable = [lane for lane in range(nodes - 1, -1, -1) if pieces[lane]]
        for lane in sorted(usable, key=rose_at.__getitem__, reverse=True):
            count = min(left, pieces[lane])
            shares[lanes[lane][0]] = (count * chunk.slots, count * memory_bytes, count * chunk.gpus)
            if not (left := left - count):
                break
        return time, shares

    def _search(
        self, terms: Terms, rooms: list[Room], not_before: float, before: Booking | None
    ) -> tuple[float, _Shares] | None:
        """For unlike chunks, by bisection. That can miss a gap, so no earlier find is given up."""
        pools = [self._scheduler.pools[name] for name, _ in terms.request.counted]
        best = None
        if before and before.terms is terms and before.start >= not_before:
            own = [room for room in rooms if room in before.spans]
            if shares := self._fit_at(terms, own, before.start):
                best = before.start, shares
                if self._scheduler.searched_lately(self.now, len(rooms)):
                    return best
        ends = {
            span.end
            for room in (*rooms, *pools)
            for span in (*room.running, *room.reserved, *self.booked.get(room, ()))
        }
        if terms.shape.reservation:
            ends.update(span.start for room in rooms for span in room.reserved)
        latest = best[0] if best else inf
        times = [not_before, *sorted(end for end in ends if not_before < end < latest)]
        finds: dict[float, _Shares] = {}

        def fits(time: float) -> bool:
            if shares := self._fit_at(terms, rooms, time):
                finds[time] = shares
            return bool(shares)

        if not fits(not_before):
            bisect_left(times, True, 1, key=fits)
        # A reservation's edges are where bisection is the most likely to be misled.
        edges = {edge for room in rooms for span in room.reserved for edge in span[:2]}
        for time in sorted(edges.intersection(times)):
            if time >= min(finds, default=inf) or fits(time):
                break
        return (min(finds), finds[min(finds)]) if finds else best

    def _fit_at(self, terms: Terms, rooms: Collection[Room], time: float) -> _Shares | None:
        for name, count in terms.request.counted:
            if self._pool_free(self._scheduler.pools[name], terms, time) < count:
                return None
        free: _Shares = {}

        def has(room: Room, slots: int, memory_bytes: int, gpus: int) -> bool:
            if room not in free:
                booked = self.booked.get(room, ())
                free[room] = timeline.free_during(room, terms, booked, time)
                self.effort += 4 + len(room.running) + 4 * len(booked)
            return _covers(free[room], slots, memory_bytes, gpus)

        return placement.amounts(terms.request, rooms, has)


def _covers(free: Amounts, slots: int, memory_bytes: int, gpus: int) -> bool:
    """A node that is overfull in what the job does not need is none the worse for it."""
    return slots <= free[0] and memory_bytes <= max(0, free[1]) and gpus <= max(0, free[2])
