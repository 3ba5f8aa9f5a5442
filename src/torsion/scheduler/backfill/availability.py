"""What one node will have free for a job, over time."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf
from operator import itemgetter

from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy

Amounts = tuple[int, int, int]  # Slots, bytes and GPUs.
# From each of some times on, how many pieces could start.
Openings = tuple[list[float], list[int]]
LONG_AGO = -1e12
_ANY_MEMORY = 2**63
_ALL_SLOTS = 10**9
_NEVER = Span(inf, inf, 0)
_Step = tuple[float, int, int, int]
_INSTANT_S = 0.001
_TIME_AND_SIGN = itemgetter(0, 1)


def is_plain(room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span]) -> bool:
    """Whether all that matters of other spans is how much they take, and not whose they are."""
    if room.restricts or terms.is_particular:
        return False
    return not booked or not any(span.terms and span.terms.is_particular for span in booked)


def free_at_present(room: NodeResources) -> Amounts:
    memory_bytes = room.memory_bytes
    return (
        room.slots - room.running_slots,
        _ANY_MEMORY if memory_bytes is None else memory_bytes - room.unavailable_bytes,
        room.gpus - len(room.taken_gpus),
    )


def falls(
    room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span], now: float
) -> list[tuple[float, Amounts]]:
    """For a plain node, latest first: the least that is free from now to just after each time."""
    last_fall = max([span.start for span in (*booked, *room.reserved)])
    present = slots, memory_bytes, gpus = free_at_present(room)
    found = [(LONG_AGO, present)]
    for time, then_slots, then_bytes, then_gpus in _plain_steps(room, terms, booked):
        if time <= now:
            slots, memory_bytes, gpus = (
                min(present[0], then_slots),
                min(present[1], then_bytes),
                min(present[2], then_gpus),
            )
            found[0] = (LONG_AGO, (slots, memory_bytes, gpus))
        elif time > last_fall:
            break
        elif then_slots < slots or then_bytes < memory_bytes or then_gpus < gpus:
            slots, memory_bytes, gpus = (
                min(slots, then_slots),
                min(memory_bytes, then_bytes),
                min(gpus, then_gpus),
            )
            found.append((time, (slots, memory_bytes, gpus)))
    return found[::-1]


def keeps_out(span: Span, terms: EffectivePolicy) -> bool:
    assert span.reservation is not None
    return span.reservation.name not in terms.reservations


def free_during(
    room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span], start: float
) -> Amounts:
    """The least that is free at any time while the job would run."""
    end = start + terms.duration_s
    later = [span.start for span in (*booked, *room.reserved) if start < span.start < end]
    last_fall = end if terms.reservation else max(later, default=start)
    least_slots = least_bytes = least_gpus = 0
    for time, slots, memory_bytes, gpus in _steps(room, terms, booked):
        if time <= start:
            least_slots, least_bytes, least_gpus = slots, memory_bytes, gpus
        elif time > last_fall or time >= end:
            break
        else:
            least_slots = slots if slots < least_slots else least_slots
            least_bytes = memory_bytes if memory_bytes < least_bytes else least_bytes
            least_gpus = gpus if gpus < least_gpus else least_gpus
    return least_slots, least_bytes, least_gpus


def profile(
    room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span], now: float
) -> list[tuple[float, int, int]]:
    """The slots and bytes that are free now, and from each later time on."""
    steps = [
        (max(now, time), slots, memory_bytes)
        for time, slots, memory_bytes, _ in _steps(room, terms, booked)
    ]
    return list({step[0]: step for step in steps}.values())


def openings(
    room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span], piece: Amounts, most: int
) -> Openings:
    """Counts no more than `most` pieces."""
    wanted_slots, wanted_bytes, wanted_gpus = piece
    only_rises = not (booked or room.reserved)
    times: list[float] = []
    counts: list[int] = []
    last = -1
    for time, slots, memory_bytes, gpus in _steps(room, terms, booked):
        count = slots // wanted_slots
        if wanted_bytes and memory_bytes < count * wanted_bytes:
            count = memory_bytes // wanted_bytes
        if wanted_gpus and gpus < count * wanted_gpus:
            count = gpus // wanted_gpus
        count = most if count > most else count if count > 0 else 0
        if count != last:
            times.append(time)
            counts.append(last := count)
            if only_rises and count == most:
                break
    return (times, counts) if only_rises else _lasting(times, counts, terms.duration_s)


def _lasting(times: list[float], counts: list[int], duration_s: float) -> Openings:
    """From how many fit at each moment, to how many fit for the whole duration."""
    steps = zip(times[1:], pairwise(counts), strict=True)
    falls = [time - duration_s + _INSTANT_S for time, (before, count) in steps if count < before]
    starts: list[float] = []
    least: list[int] = []
    for start in sorted({*times, *falls}):
        first = bisect_right(times, start) - 1
        count = min(counts[first : bisect_left(times, start + duration_s)])
        if not least or count != least[-1]:
            starts.append(start)
            least.append(count)
    return starts, least


def _steps(room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span]) -> Iterator[_Step]:
    """What is free from each time on. There are no slots while the node is closed to the job."""
    if not is_plain(room, terms, booked):
        steps = _contested_steps(room, terms, booked, free_at_present(room))
    else:
        steps = _plain_steps(room, terms, booked)
        if terms.request.exclusive and room.names:
            steps = ((it[0], it[1] * (it[1] >= room.slots), it[2], it[3]) for it in steps)
    if terms.memory_bytes and room.unreserved_bytes > room.base_bytes and _fills(room, terms):
        return _with_memory_of_ended_runs(room, steps)
    return steps


def _fills(room: NodeResources, terms: EffectivePolicy) -> bool:
    """Whether the job would have the whole node."""
    if terms.request.exclusive or room.rules.single_job:
        return True
    return all(
        chunk.slots * (1 if chunk.scattered else chunk.count) >= room.slots
        for chunk, _ in terms.pieces
    )


def _with_memory_of_ended_runs(room: NodeResources, steps: Iterator[_Step]) -> Iterator[_Step]:
    """Once a node is empty, what runs used without reserving it is free again.

    Only a booking of the whole node may count on that. Beside any other, new runs could start and
    use the memory, so the booking would recede for ever and hold other jobs up meanwhile.
    """
    freed_bytes = room.unreserved_bytes - room.base_bytes
    for time, slots, memory_bytes, gpus in steps:
        if slots >= room.slots:
            yield time, slots, memory_bytes + freed_bytes, gpus
        else:
            yield time, 0, memory_bytes, gpus


def _plain_steps(
    room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span]
) -> Iterator[_Step]:
    """A span that has the node to itself takes more slots than there are."""
    slots, memory_bytes, gpus = free_at_present(room)
    slots -= _ALL_SLOTS * room.monopolised
    yield LONG_AGO, slots, memory_bytes, gpus
    edges = [(inf, 0, 0, 0)]
    for span in (
        (*booked, *[it for it in room.reserved if keeps_out(it, terms)])
        if room.reserved
        else booked
    ):
        taken = span.slots + _ALL_SLOTS * span.exclusive
        edges.append((span.start, taken, span.memory_bytes, span.gpus))
        edges.append((span.end, -taken, -span.memory_bytes, -span.gpus))
    edges.sort(reverse=True)
    for span in (*room.running, _NEVER):
        end = span[0]
        while edges[-1][0] < end:
            time, taken, taken_bytes, taken_gpus = edges.pop()
            slots, memory_bytes, gpus = slots - taken, memory_bytes - taken_bytes, gpus - taken_gpus
            yield time, slots, memory_bytes, gpus
        if end == inf:
            return
        slots += span[2] + _ALL_SLOTS if span[5] else span[2]
        memory_bytes += span[3]
        gpus += span[4]
        yield end, slots, memory_bytes, gpus


def _contested_steps(
    room: NodeResources, terms: EffectivePolicy, booked: Sequence[Span], free: Amounts
) -> Iterator[tuple[float, int, int, int]]:
    slots, memory_bytes, gpus = free
    rules, user, is_node = room.rules, terms.user, bool(room.names)
    asked = terms.reservation if is_node else ""
    alone = is_node and (terms.request.exclusive or rules.single_job)
    among_own = is_node and (terms.request.single_user or rules.single_user)
    # Each edge is a time, +1 for a beginning or -1 for an end, and a span.
    edges = [(span.end, -1, span) for span in room.running]
    partial = set[str]()
    for span in (*booked, *room.reserved):
        start, end, reservation = span.start, span.end, span.reservation
        if reservation and not keeps_out(span, terms):
            if not (asked and reservation.answers_to(asked)):
                continue
        elif reservation:
            if reservation.series and terms.duration_s > reservation.longest_gap_s:
                # It could never fit between two occurrences, so the first is as good as endless.
                if reservation.name != f"{reservation.series}.0":
                    continue
                end = inf
            if not span.exclusive:
                partial.add(reservation.name)
        edges += ((start, 1, span), (end, -1, span))
    if len(edges) > len(room.running):
        edges.sort(key=_TIME_AND_SIGN)
    plain = not (alone or among_own or room.restricts or partial or room.monopolised)
    obstacles = jobs = own_jobs = windows = 0
    reserved = Counter[str]()
    inside = Counter[frozenset[str]]()  # Jobs' slots, by the reservations that they may use.

    def count(span: Span, sign: int) -> None:
        nonlocal obstacles, jobs, own_jobs
        if not span.slots:
            return  # It is suspended.
        other = span.terms
        own = other is not None and other.user == user
        particular = among_own or (other is not None and other.request.single_user)
        obstacles += sign * (alone or span.exclusive or (particular and not own))
        jobs, own_jobs = jobs + sign, own_jobs + sign * own
        if other and partial:
            inside[other.reservations] += sign * span.slots

    def step(time: float) -> tuple[float, int, int, int]:
        crowded = 0 < rules.most_jobs <= jobs or 0 < rules.most_jobs_per_user <= own_jobs
        if obstacles or crowded or (asked and not windows):
            return time, 0, memory_bytes, gpus
        return time, slots - _unused(reserved, inside), memory_bytes, gpus

    for span in () if plain else room.running:
        count(span, 1)
    yield step(LONG_AGO)
    for time, sign, span in edges:
        if time == inf:
            return
        if span.reservation is None:
            slots -= sign * span.slots
            memory_bytes -= sign * span.memory_bytes
            gpus -= sign * span.gpus
            if not plain or span.exclusive or (span.terms and span.terms.request.single_user):
                count(span, sign)
        elif not keeps_out(span, terms):
            windows += sign
        elif span.exclusive or alone:
            obstacles += sign
        else:
            reserved[span.reservation.name] += sign * span.slots
        yield step(time)


def _unused(reserved: Counter[str], inside: Counter[frozenset[str]]) -> int:
    """Of the reserved slots. Jobs that may use them are taken to do so."""
    if not reserved:
        return 0
    left, unused = dict(inside), 0
    for name, slots in reserved.items():
        for names in (names for names in left if name in names):
            used = min(slots, left[names])
            left[names], slots = left[names] - used, slots - used
        unused += slots
    return unused
