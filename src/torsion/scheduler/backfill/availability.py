"""What one node will have free for a job, over time.

A node's timeline is turned into *steps*: each step is a time, with the slots, bytes and GPUs that
are free from then on. The first step is at `LONG_AGO`. While the node is closed to the job, its
steps have no slots. Everything else in this module is computed from the steps.

There are two ways to make them. On a *plain* node, only the amounts that others take matter, and
the steps are a simple merge of starts and ends. Otherwise it also matters whose jobs are there, and
which reservations they may use, which is slower.

Throughout, `planned` is the node's occupancies by backfill reservations.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf
from operator import itemgetter

from torsion.scheduler.placement.node_resources import Amounts, NodeResources, Occupancy
from torsion.scheduler.policy.job_policy import EffectivePolicy

# When a job could start on a node: some times, and how many of its pieces fit from each time on.
Openings = tuple[list[float], list[int]]
# A node's openings in a form that can be merged with others in a heap: the time of the next change,
# the node's name, whether it is a node and not a pool, the node, and the openings.
OpeningsEntry = tuple[float, str, bool, NodeResources, list[float], list[int]]
# By job and node: the node's version and planned occupancies, and the entry made from those.
OpeningsCache = dict[
    EffectivePolicy, dict[NodeResources, tuple[int, tuple[Occupancy, ...], OpeningsEntry]]
]
_Step = tuple[float, int, int, int]
_Edge = tuple[float, int, Occupancy]  # A time, +1 for a start or -1 for an end, and the occupancy.

LONG_AGO = -1e12
_UNKNOWN_MEMORY = 2**63
# An occupancy that has the node to itself is counted as taking this many more slots.
_ALL_SLOTS = 10**9
_END_OF_TIMELINE = Occupancy(inf, inf, 0)
_INSTANT_S = 0.001
_TIME_AND_SIGN = itemgetter(0, 1)


def is_plain(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy]
) -> bool:
    """Whether all that matters of other occupancies is how much they take, not whose they are."""
    if node.restricts or job_policy.has_sharing_constraints:
        return False
    return not planned or not any(
        occupancy.job_policy and occupancy.job_policy.has_sharing_constraints
        for occupancy in planned
    )


def keeps_out(occupancy: Occupancy, job_policy: EffectivePolicy) -> bool:
    """Whether this occupancy's reservation is one that the job may not use."""
    assert occupancy.reservation is not None
    return occupancy.reservation.name not in job_policy.reservations


def free_at_present(node: NodeResources) -> Amounts:
    memory_bytes = node.memory_bytes
    return (
        node.slots - node.running_slots,
        _UNKNOWN_MEMORY if memory_bytes is None else memory_bytes - node.unavailable_bytes,
        node.gpus - len(node.taken_gpus),
    )


def running_minima(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy], now: float
) -> list[tuple[float, Amounts]]:
    """Returns the least that is free on a plain node from now until just after each of some times.

    The latest time comes first. The result does not depend on the job's size or duration, so it
    answers for many jobs.
    """
    last_start = max([occupancy.start for occupancy in (*planned, *node.reserved)])
    present = free_at_present(node)
    min_slots, min_bytes, min_gpus = present
    minima = [(LONG_AGO, present)]
    for time, slots, memory_bytes, gpus in _plain_steps(node, job_policy, planned):
        if time <= now:
            # A run that is over its walltime has ended on the timeline, but not in fact.
            min_slots = min(present[0], slots)
            min_bytes = min(present[1], memory_bytes)
            min_gpus = min(present[2], gpus)
            minima[0] = (LONG_AGO, (min_slots, min_bytes, min_gpus))
        elif time > last_start:
            break
        elif slots < min_slots or memory_bytes < min_bytes or gpus < min_gpus:
            min_slots = min(min_slots, slots)
            min_bytes = min(min_bytes, memory_bytes)
            min_gpus = min(min_gpus, gpus)
            minima.append((time, (min_slots, min_bytes, min_gpus)))
    return minima[::-1]


def free_during(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy], start: float
) -> Amounts:
    """Returns the least that is free at any time while the job would run from `start`."""
    end = start + job_policy.duration_s
    # What is free falls only when an occupancy starts, or when the job's own reservation ends.
    later_starts = [each.start for each in (*planned, *node.reserved) if start < each.start < end]
    last_fall = end if job_policy.reservation else max(later_starts, default=start)
    min_slots = min_bytes = min_gpus = 0
    for time, slots, memory_bytes, gpus in _steps(node, job_policy, planned):
        if time <= start:
            min_slots, min_bytes, min_gpus = slots, memory_bytes, gpus
        elif time > last_fall or time >= end:
            break
        else:
            # Calling min() would be slower.
            min_slots = slots if slots < min_slots else min_slots
            min_bytes = memory_bytes if memory_bytes < min_bytes else min_bytes
            min_gpus = gpus if gpus < min_gpus else min_gpus
    return min_slots, min_bytes, min_gpus


def profile(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy], now: float
) -> list[tuple[float, int, int]]:
    """Returns the slots and bytes that are free now, and from each later time on."""
    by_time = {}
    for time, slots, memory_bytes, _ in _steps(node, job_policy, planned):
        time = max(now, time)
        by_time[time] = (time, slots, memory_bytes)
    return list(by_time.values())


def openings(
    node: NodeResources,
    job_policy: EffectivePolicy,
    planned: Sequence[Occupancy],
    piece: Amounts,
    max_pieces: int,
) -> Openings:
    """Returns how many pieces of this size could start at each time, and run to their end."""
    piece_slots, piece_bytes, piece_gpus = piece
    only_rises = not (planned or node.reserved)
    times: list[float] = []
    counts: list[int] = []
    last_count = -1
    for time, slots, memory_bytes, gpus in _steps(node, job_policy, planned):
        count = slots // piece_slots
        if piece_bytes and memory_bytes < count * piece_bytes:
            count = memory_bytes // piece_bytes
        if piece_gpus and gpus < count * piece_gpus:
            count = gpus // piece_gpus
        if count > max_pieces:
            count = max_pieces
        elif count < 0:
            count = 0
        if count != last_count:
            times.append(time)
            counts.append(count)
            last_count = count
            if only_rises and count == max_pieces:
                break
    return (times, counts) if only_rises else _for_duration(times, counts, job_policy.duration_s)


def _for_duration(times: list[float], counts: list[int], duration_s: float) -> Openings:
    """Turns how many pieces fit at each moment into how many fit for the whole duration."""
    changes = zip(times[1:], pairwise(counts), strict=True)
    # A fall in the count first affects a job that starts one duration earlier.
    too_late = [time - duration_s + _INSTANT_S for time, (old, new) in changes if new < old]
    starts: list[float] = []
    lasting_counts: list[int] = []
    for start in sorted({*times, *too_late}):
        first = bisect_right(times, start) - 1
        count = min(counts[first : bisect_left(times, start + duration_s)])
        if not lasting_counts or count != lasting_counts[-1]:
            starts.append(start)
            lasting_counts.append(count)
    return starts, lasting_counts


def _steps(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy]
) -> Iterator[_Step]:
    if is_plain(node, job_policy, planned):
        steps = _plain_steps(node, job_policy, planned)
        if job_policy.request.exclusive and node.names:
            steps = _only_while_empty(node, steps, 0)
    else:
        steps = _constrained_steps(node, job_policy, planned)
    if job_policy.memory_bytes:
        # Once a node is empty, the memory that runs used without reserving it is free again. Only
        # a job that takes the whole node may count on that. Beside any other job, new runs could
        # start and use the memory, so its reservation would recede for ever and hold others up.
        freed_bytes = node.unreserved_bytes - node.base_bytes
        if freed_bytes > 0 and _takes_whole_node(node, job_policy):
            return _only_while_empty(node, steps, freed_bytes)
    return steps


def _takes_whole_node(node: NodeResources, job_policy: EffectivePolicy) -> bool:
    if job_policy.request.exclusive or node.policy.single_job:
        return True
    return all(
        chunk.slots * (1 if chunk.scattered else chunk.count) >= node.slots
        for chunk, _ in job_policy.pieces
    )


def _only_while_empty(
    node: NodeResources, steps: Iterator[_Step], freed_bytes: int
) -> Iterator[_Step]:
    """Closes the node while any slot is taken. While it is empty, `freed_bytes` more are free."""
    for time, slots, memory_bytes, gpus in steps:
        if slots >= node.slots:
            yield time, slots, memory_bytes + freed_bytes, gpus
        else:
            yield time, 0, memory_bytes, gpus


def _plain_steps(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy]
) -> Iterator[_Step]:
    """Merges the ends of the runs, which are sorted, with the edges of the other occupancies."""
    slots, memory_bytes, gpus = free_at_present(node)
    if node.is_taken_exclusively:
        slots -= _ALL_SLOTS
    yield LONG_AGO, slots, memory_bytes, gpus

    others = planned
    if node.reserved:
        others = [*planned, *[each for each in node.reserved if keeps_out(each, job_policy)]]
    edges = [(inf, 0, 0, 0)]  # Each is a time, with the amounts that are taken then.
    for occupancy in others:
        taken_slots = occupancy.slots + _ALL_SLOTS if occupancy.exclusive else occupancy.slots
        edges.append((occupancy.start, taken_slots, occupancy.memory_bytes, occupancy.gpus))
        edges.append((occupancy.end, -taken_slots, -occupancy.memory_bytes, -occupancy.gpus))
    edges.sort(reverse=True)

    # This is the scheduler's innermost loop, and reading a field by position is the fastest way.
    for run in (*node.running, _END_OF_TIMELINE):
        end = run[0]
        while edges[-1][0] < end:
            time, taken_slots, taken_bytes, taken_gpus = edges.pop()
            slots -= taken_slots
            memory_bytes -= taken_bytes
            gpus -= taken_gpus
            yield time, slots, memory_bytes, gpus
        if end == inf:
            return
        is_exclusive = run[5]
        slots += run[2] + _ALL_SLOTS if is_exclusive else run[2]
        memory_bytes += run[3]
        gpus += run[4]
        yield end, slots, memory_bytes, gpus


def _constrained_steps(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy]
) -> Iterator[_Step]:
    """Walks through the timeline, and keeps track of who is on the node at each time."""
    slots, memory_bytes, gpus = free_at_present(node)
    policy = node.policy
    is_node = bool(node.names)  # A pool has no constraints.
    required = job_policy.reservation if is_node else ""
    must_be_alone = is_node and (job_policy.request.exclusive or policy.single_job)
    only_with_own = is_node and (job_policy.request.single_user or policy.single_user)
    edges, has_partial = _relevant_edges(node, job_policy, planned, required)
    tracks_every_job = bool(
        must_be_alone or only_with_own or has_partial or node.restricts or node.is_taken_exclusively
    )

    # What is on the node at the time that the walk has reached.
    obstacles = 0  # Occupancies that close the node to the job altogether.
    jobs = own_jobs = 0
    open_windows = 0  # Occurrences of the reservation that the job must run in.
    reserved_slots = Counter[str]()  # Of the partial reservations that keep the job out.
    slots_with_access = Counter[frozenset[str]]()  # Of jobs, by the reservations they may use.

    def count_job(occupancy: Occupancy, sign: int) -> None:
        nonlocal obstacles, jobs, own_jobs
        if not occupancy.slots:
            return  # The job is suspended.
        other = occupancy.job_policy
        is_own = other is not None and other.user == job_policy.user
        needs_same_user = only_with_own or (other is not None and other.request.single_user)
        if must_be_alone or occupancy.exclusive or (needs_same_user and not is_own):
            obstacles += sign
        jobs += sign
        if is_own:
            own_jobs += sign
        if other and has_partial:
            slots_with_access[other.reservations] += sign * occupancy.slots

    def step(time: float) -> _Step:
        is_crowded = 0 < policy.max_jobs <= jobs or 0 < policy.max_jobs_per_user <= own_jobs
        if obstacles or is_crowded or (required and not open_windows):
            return time, 0, memory_bytes, gpus
        return time, slots - _idle_reserved(reserved_slots, slots_with_access), memory_bytes, gpus

    if tracks_every_job:
        for occupancy in node.running:
            count_job(occupancy, 1)
    yield step(LONG_AGO)
    for time, sign, occupancy in edges:
        if time == inf:
            return
        if occupancy.reservation is None:
            slots -= sign * occupancy.slots
            memory_bytes -= sign * occupancy.memory_bytes
            gpus -= sign * occupancy.gpus
            other = occupancy.job_policy
            if tracks_every_job or occupancy.exclusive or (other and other.request.single_user):
                count_job(occupancy, sign)
        elif not keeps_out(occupancy, job_policy):
            open_windows += sign
        elif occupancy.exclusive or must_be_alone:
            obstacles += sign
        else:
            reserved_slots[occupancy.reservation.name] += sign * occupancy.slots
        yield step(time)


def _relevant_edges(
    node: NodeResources, job_policy: EffectivePolicy, planned: Sequence[Occupancy], required: str
) -> tuple[list[_Edge], bool]:
    """Returns the starts and ends that matter to the job, in order of time.

    It also returns whether a reservation keeps the job out of only a part of the node.
    """
    edges = [(occupancy.end, -1, occupancy) for occupancy in node.running]
    has_partial = False
    for occupancy in (*planned, *node.reserved):
        end = occupancy.end
        reservation = occupancy.reservation
        if reservation and not keeps_out(occupancy, job_policy):
            if not (required and reservation.answers_to(required)):
                continue
        elif reservation:
            if reservation.series and job_policy.duration_s > reservation.longest_gap_s:
                # The job never fits between two occurrences, so the first is as good as endless.
                if reservation.name != f"{reservation.series}.0":
                    continue
                end = inf
            if not occupancy.exclusive:
                has_partial = True
        edges += ((occupancy.start, 1, occupancy), (end, -1, occupancy))
    if len(edges) > len(node.running):
        edges.sort(key=_TIME_AND_SIGN)
    return edges, has_partial


def _idle_reserved(reserved_slots: Counter[str], slots_with_access: Counter[frozenset[str]]) -> int:
    """Returns how many reserved slots are idle, if every job that may use them does so."""
    if not reserved_slots:
        return 0
    unassigned = dict(slots_with_access)
    idle = 0
    for name, slots in reserved_slots.items():
        for usable in unassigned:
            if name in usable:
                used = min(slots, unassigned[usable])
                unassigned[usable] -= used
                slots -= used
        idle += slots
    return idle
