"""A plan: backfill reservations for waiting jobs, laid over the nodes' timelines.

A plan answers two questions. Where can a job start now, without delaying any reservation? And what
is the earliest time at which it fits? The second is answered in one of two ways:

- For a job with one chunk, each node's *openings* say how many pieces it could take from each time
  on. They are merged in order of time until they add up to enough pieces. That is exact, and a
  node's openings are cached until the node changes.
- A job with several chunks is fitted at each time at which something ends. On a large cluster
  those times are bisected, which can miss a gap, so the job's previous reservation is kept unless
  a better one is found.

A plan does not change the timelines, so a pass and a forecast can each have their own.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from heapq import heapify, heappop, heapreplace
from math import inf

from torsion.model.job import Job
from torsion.model.run import Allocation
from torsion.scheduler.backfill import availability
from torsion.scheduler.backfill.availability import Openings, OpeningsCache, OpeningsEntry
from torsion.scheduler.backfill.job_reservations import BackfillReservation
from torsion.scheduler.placement import fit, node_order
from torsion.scheduler.placement.node_resources import Amounts, NodeResources, Occupancy, Shares
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.state import SchedulerState

_NOTHING = (0, 0, 0)
_MAX_CACHED_GROUPS = 16
# A search tries every time if the number of times, multiplied by the nodes, is at most this.
_MAX_EXHAUSTIVE = 4000

_Fit = tuple[float, Shares]  # A start time, and the job's share of each node.


class BackfillPlan:
    """A set of backfill reservations, and what they leave free for other jobs."""

    def __init__(
        self, state: SchedulerState, now: float, openings_cache: OpeningsCache | None = None
    ) -> None:
        self.now = now
        self.reservations: list[BackfillReservation] = []
        self.reserved_by_node: dict[NodeResources, tuple[Occupancy, ...]] = {}  # The same, by node.
        self.version = 0
        self.effort = 0  # Roughly, how many occupancies have been looked at.

        self._state = state
        self._exclusions = state.exclusions
        self._openings_cache = {} if openings_cache is None else openings_cache
        # By node: what its running minima depend on, and the minima.
        self._minima: dict[NodeResources, tuple[object, list[tuple[float, Amounts]]]] = {}

    # Starting a job now.

    def free_now(self, node: NodeResources, job_policy: EffectivePolicy) -> Amounts:
        """Returns what the job could take on the node at once, and keep for its whole duration."""
        if node.is_taken_exclusively or job_policy.user in node.excluded_users:
            return _NOTHING
        if self._exclusions.by_user and node in self._exclusions.closed_to(job_policy):
            return _NOTHING
        if node.taken and (job_policy.request.exclusive or node.policy.single_job):
            return _NOTHING
        if node.policy.max_load and node.overloaded:
            return _NOTHING
        planned = self.reserved_by_node.get(node, ())
        if not availability.is_plain(node, job_policy, planned):
            return self._free_now_with_constraints(node, job_policy, planned)
        if not planned and not node.reserved:
            return availability.free_at_present(node)

        inputs = (node.version, planned, job_policy.reservations)
        cached = self._minima.get(node)
        if cached is None or cached[0] != inputs:
            minima = availability.running_minima(node, job_policy, planned, self.now)
            cached = self._minima[node] = inputs, minima
        end = self.now + job_policy.duration_s
        for time, free in cached[1]:
            if time < end:
                return _NOTHING if job_policy.request.exclusive and free[0] < node.slots else free
        return _NOTHING

    def _free_now_with_constraints(
        self, node: NodeResources, job_policy: EffectivePolicy, planned: tuple[Occupancy, ...]
    ) -> Amounts:
        is_constrained = job_policy.has_sharing_constraints or node.restricts
        if is_constrained and node.has_overdue_run(self.now):
            return _NOTHING  # The timeline does not show whose job is still on the node.
        present = availability.free_at_present(node)
        later = availability.free_during(node, job_policy, planned, self.now)
        return min(present[0], later[0]), min(present[1], later[1]), min(present[2], later[2])

    def takes_a_piece(self, node: NodeResources, job_policy: EffectivePolicy) -> bool:
        """Whether at least one piece of the job could start on the node now."""
        free = None
        for chunk, piece_bytes in job_policy.pieces:
            if node.has_free(chunk.slots, piece_bytes, chunk.gpus) and chunk.suits(node.names):
                if free is None:
                    free = self.free_now(node, job_policy)
                if _covers(free, chunk.slots, piece_bytes, chunk.gpus):
                    return True
        return False

    def lacking_now(self, job_policy: EffectivePolicy) -> str:
        """Returns the name of a generic resource of which the job cannot have enough now, or ""."""
        for name, count in job_policy.request.generic:
            pool = self._state.context.pools[name]
            unused = pool.slots - pool.running_slots
            if min(unused, self.free_in_pool(pool, job_policy, self.now)) < count:
                return name
        return ""

    def allocate_now(
        self, job_policy: EffectivePolicy, nodes: list[NodeResources]
    ) -> tuple[Allocation, ...] | None:
        """Places the job on the best of these nodes. It does not check generic resources."""
        allocation_policy = self._state.context.policy.node_allocation
        nodes = node_order.preferred_order(
            nodes, allocation_policy, job_policy, self.reserved_by_node, self.now
        )
        return self._allocate(job_policy, self._exclusions.offered(job_policy, nodes))

    def allocate_as_reserved(
        self, job_policy: EffectivePolicy, previous: BackfillReservation | None
    ) -> tuple[Allocation, ...] | None:
        """Places the job with the nodes in the order that reservations use, its own nodes first.

        Whether several chunks fit depends on that order, so `allocate_now` can fail for a job
        whose reserved time has come.
        """
        nodes = [node for node in self._state.resources.in_service() if node.is_open]
        own_nodes = [node for node in nodes if previous and node in previous.occupancies]
        return self._allocate(job_policy, own_nodes) or self._allocate(job_policy, nodes)

    def allocate_within(
        self, job_policy: EffectivePolicy, shares: Shares
    ) -> tuple[Allocation, ...] | None:
        """Places the job on no more than these shares."""
        if self.lacking_now(job_policy):
            return None

        def has(node: NodeResources, *wanted: int) -> bool:
            return (
                node.has_free(*wanted)
                and _covers(shares[node], *wanted)
                and _covers(self.free_now(node, job_policy), *wanted)
            )

        return fit.allocate(job_policy.request, shares, has)

    def allocate_on_fewest_nodes(
        self, job_policy: EffectivePolicy, nodes: list[NodeResources]
    ) -> tuple[Allocation, ...] | None:
        emptiest_first = sorted(nodes, key=lambda node: -self.free_now(node, job_policy)[0])
        return self._allocate(job_policy, emptiest_first)

    def _allocate(
        self, job_policy: EffectivePolicy, nodes: Collection[NodeResources]
    ) -> tuple[Allocation, ...] | None:
        free: Shares = {}

        def has(node: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
            if not node.has_free(slots, memory_bytes, gpus):
                return False
            if node not in free:
                free[node] = self.free_now(node, job_policy)
            return _covers(free[node], slots, memory_bytes, gpus)

        return fit.allocate(job_policy.request, nodes, has)

    # Making and cancelling reservations.

    def reserve_earliest(
        self,
        job: Job,
        job_policy: EffectivePolicy,
        not_before: float,
        previous: BackfillReservation | None = None,
    ) -> BackfillReservation | None:
        """Reserves the earliest time at which the job fits, or returns None if it never does.

        `previous` is the job's reservation in the last pass.
        """
        nodes: Collection[NodeResources]
        if job_policy.own_nodes:
            nodes = [node for node in job_policy.own_nodes if node.admits(job_policy.user)]
        else:
            nodes = fit.allowed(job_policy.request, self._exclusions.reservable(job_policy))
        if len(job_policy.pieces) == 1:
            found = self._earliest_for_one_chunk(job_policy, nodes, not_before)
        else:
            found = self._earliest_for_several_chunks(job_policy, nodes, not_before, previous)
        return None if found is None else self.reserve_at(job, job_policy, *found)

    def reserve_at(
        self, job: Job, job_policy: EffectivePolicy, start: float, shares: Shares
    ) -> BackfillReservation:
        """Reserves these shares, and the job's generic resources, without checking them."""
        end = start + job_policy.duration_s
        exclusive = job_policy.request.exclusive
        occupancies = {
            node: Occupancy(end, start, *amounts, exclusive, job_policy, job.number)
            for node, amounts in shares.items()
        }
        for name, count in job_policy.request.generic:
            pool = self._state.context.pools[name]
            occupancies[pool] = Occupancy(end, start, count, number=job.number)
        reservation = BackfillReservation(job, job_policy, start, occupancies)
        self.add(reservation)
        return reservation

    def add(self, reservation: BackfillReservation) -> None:
        self.version += 1
        self.reservations.append(reservation)
        for node, occupancy in reservation.occupancies.items():
            self.reserved_by_node[node] = (*self.reserved_by_node.get(node, ()), occupancy)

    def cancel(self, *reservations: BackfillReservation) -> None:
        # Two elements of an array can have equal reservations, so these are compared by identity.
        self.version += 1
        cancelled = set(map(id, reservations))
        self.reservations = [other for other in self.reservations if id(other) not in cancelled]
        for reservation in reservations:
            for node, occupancy in reservation.occupancies.items():
                others = [other for other in self.reserved_by_node[node] if other is not occupancy]
                self.reserved_by_node[node] = tuple(others)

    # Fitting a job at a given time.

    def free_in_pool(self, pool: NodeResources, job_policy: EffectivePolicy, start: float) -> int:
        """Returns how much of a generic resource is free for the job's duration from `start`."""
        return availability.free_during(
            pool, job_policy, self.reserved_by_node.get(pool, ()), start
        )[0]

    def fit_at(
        self, job_policy: EffectivePolicy, nodes: Collection[NodeResources], start: float
    ) -> Shares | None:
        for name, count in job_policy.request.generic:
            if self.free_in_pool(self._state.context.pools[name], job_policy, start) < count:
                return None
        free: Shares = {}

        def has(node: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
            if node not in free:
                planned = self.reserved_by_node.get(node, ())
                free[node] = availability.free_during(node, job_policy, planned, start)
                self.effort += 4 + len(node.running) + 4 * len(planned)
            return _covers(free[node], slots, memory_bytes, gpus)

        return fit.amounts(job_policy.request, nodes, has)

    def still_fits(
        self, job_policy: EffectivePolicy, shares: Shares, changed: Iterable[NodeResources]
    ) -> bool:
        """Whether what `fit_at` found for now still holds, after a change to these nodes alone."""
        generic_resources = dict(job_policy.request.generic)
        for node in changed:
            wanted = shares.get(node) if node.names else (generic_resources.get(node.name, 0), 0, 0)
            if wanted and any(wanted):
                planned = self.reserved_by_node.get(node, ())
                free = availability.free_during(node, job_policy, planned, self.now)
                if not _covers(free, *wanted):
                    return False
        return True

    # Finding the earliest time.

    def _earliest_for_one_chunk(
        self, job_policy: EffectivePolicy, nodes: Collection[NodeResources], time: float
    ) -> _Fit | None:
        """Goes forward from `time` until there are enough pieces, and enough of each pool."""
        chunk, piece_bytes = job_policy.pieces[0]
        heap = self._node_openings(job_policy, nodes)
        for name, count in job_policy.request.generic:
            pool = self._state.context.pools[name]
            planned = self.reserved_by_node.get(pool, ())
            openings = availability.openings(pool, job_policy, planned, (count, 0, 0), 1)
            heap.append(_openings_entry(pool, openings))
        heapify(heap)

        # For each node at `time`: since when it has had its count, its name, and how many pieces.
        current: dict[NodeResources, tuple[float, str, int]] = {}
        total_pieces = 0
        pools_lacking = len(job_policy.request.generic)
        while True:
            while heap and heap[0][0] <= time:
                _, name, is_node, node, times, counts = heap[0]
                step = bisect_right(times, time) - 1
                change = counts[step] - (current[node][2] if node in current else 0)
                if is_node:
                    total_pieces += change
                else:
                    pools_lacking -= change
                current[node] = times[step], name, counts[step]
                self.effort += 1
                if step + 1 < len(times):
                    heapreplace(heap, (times[step + 1], name, is_node, node, times, counts))
                else:
                    heappop(heap)
            if total_pieces >= chunk.count and not pools_lacking:
                break
            if not heap or heap[0][0] == inf:
                return None
            time = heap[0][0]

        # The job takes the nodes that come free last, which leaves the others to backfill.
        shares = {}
        pieces_left = chunk.count
        for node in sorted(current, key=current.__getitem__, reverse=True):
            count = min(pieces_left, current[node][2]) if node.names else 0
            if count:
                shares[node] = (count * chunk.slots, count * piece_bytes, count * chunk.gpus)
                pieces_left -= count
                if not pieces_left:
                    break
        return time, shares

    def _node_openings(
        self, job_policy: EffectivePolicy, nodes: Collection[NodeResources]
    ) -> list[OpeningsEntry]:
        """Returns the openings of each node that suits the job's only chunk."""
        chunk, piece_bytes = job_policy.pieces[0]
        piece = (chunk.slots, piece_bytes, chunk.gpus)
        max_pieces = 1 if chunk.scattered else chunk.count
        if chunk.names:
            nodes = [node for node in nodes if chunk.suits(node.names)]

        # The cache drops the request group that was used least recently.
        by_node = self._openings_cache.pop(job_policy, {})
        if not job_policy.own_nodes:
            self._openings_cache[job_policy] = by_node
        if len(self._openings_cache) > _MAX_CACHED_GROUPS:
            del self._openings_cache[next(iter(self._openings_cache))]

        all_planned = self.reserved_by_node
        entries = []
        for node in nodes:
            cached = by_node.get(node)
            if (
                cached is None
                or cached[0] != node.version
                or ((cached[1] or node in all_planned) and cached[1] != all_planned.get(node, ()))
            ):
                planned = all_planned.get(node, ())
                openings = availability.openings(node, job_policy, planned, piece, max_pieces)
                cached = by_node[node] = node.version, planned, _openings_entry(node, openings)
                self.effort += 4 + len(node.running) + 4 * (len(planned) + len(node.reserved))
            entries.append(cached[2])
        self.effort += len(entries)
        return entries

    def _earliest_for_several_chunks(
        self,
        job_policy: EffectivePolicy,
        nodes: Collection[NodeResources],
        not_before: float,
        previous: BackfillReservation | None,
    ) -> _Fit | None:
        fallback = None
        if previous and previous.job_policy is job_policy and previous.start >= not_before:
            own_nodes = [node for node in nodes if node in previous.occupancies]
            if shares := self.fit_at(job_policy, own_nodes, previous.start):
                fallback = previous.start, shares
                if not self._state.last_pass.may_search(self.now, len(nodes)):
                    return fallback
        before = fallback[0] if fallback else inf
        times = self._candidate_times(job_policy, nodes, not_before, before)
        found: dict[float, Shares] = {}

        def fits(time: float) -> bool:
            if shares := self.fit_at(job_policy, nodes, time):
                found[time] = shares
            return bool(shares)

        # Without reservations of any kind, nodes only get emptier, and bisection is exact.
        may_have_gaps = self.reserved_by_node or self._state.context.reservations
        if may_have_gaps and len(times) * len(nodes) <= _MAX_EXHAUSTIVE:
            first = next(filter(fits, times), None)
            return fallback if first is None else (first, found[first])
        if not fits(not_before):
            bisect_left(times, True, 1, key=fits)  # What it finds is left in `found`.
        # The starts and ends of reservations are where bisection is the most likely to be misled.
        edges = {
            edge for node in nodes for each in node.reserved for edge in (each.start, each.end)
        }
        for time in sorted(edges.intersection(times)):
            if time >= min(found, default=inf) or fits(time):
                break
        return (min(found), found[min(found)]) if found else fallback

    def _candidate_times(
        self,
        job_policy: EffectivePolicy,
        nodes: Collection[NodeResources],
        not_before: float,
        before: float,
    ) -> list[float]:
        """Returns `not_before`, and each later time at which more becomes available to the job."""
        pools = [self._state.context.pools[name] for name, _ in job_policy.request.generic]
        times = {
            occupancy.end
            for node in (*nodes, *pools)
            for occupancy in (*node.running, *node.reserved, *self.reserved_by_node.get(node, ()))
        }
        if job_policy.reservation:
            times.update(occupancy.start for node in nodes for occupancy in node.reserved)
        return [not_before, *sorted(time for time in times if not_before < time < before)]


def _openings_entry(node: NodeResources, openings: Openings) -> OpeningsEntry:
    times, counts = openings
    if counts[0]:
        first_opening = times[0]
    elif len(times) > 1:
        first_opening = times[1]
    else:
        first_opening = inf
    return first_opening, node.name, bool(node.names), node, times, counts


def _covers(free: Amounts, slots: int, memory_bytes: int, gpus: int) -> bool:
    # A node that is overfull in a resource that the job does not need can still take the job.
    return slots <= free[0] and memory_bytes <= max(0, free[1]) and gpus <= max(0, free[2])
