"""Fits the pieces of a request onto nodes.

Nodes are tried in the order given. The pieces of an ordinary chunk are packed: each node takes as
many as it can. The pieces of scattered chunks each need a node of their own, which is a bipartite
matching between pieces and nodes, and is solved exactly with augmenting paths. Packing is only a
heuristic, so whether a request with several chunks fits can depend on the order of the nodes.

The caller supplies the test of what a node has, so the same code answers for the present, for a
future time and for an idle cluster. Nothing here takes any resources.
"""

from collections.abc import Callable, Collection, Iterable

from torsion.model.resource_request import Chunk, ResourceRequest
from torsion.model.run import Allocation
from torsion.scheduler.placement.node_resources import NodeResources, Shares

# Whether a node has so many slots, bytes and GPUs.
HasResources = Callable[[NodeResources, int, int, int], bool]


class _Share:
    """What a job has been given on one node so far."""

    __slots__ = ("first_chunk", "gpus", "memory_bytes", "mpi_ranks", "slots")

    def __init__(self, first_chunk: int) -> None:
        self.first_chunk = first_chunk  # Its position in the request orders the node file.
        self.slots = self.memory_bytes = self.gpus = self.mpi_ranks = 0


_EMPTY_SHARE = _Share(0)


def place(
    request: ResourceRequest, nodes: Collection[NodeResources], user: str
) -> tuple[Allocation, ...] | None:
    """Allocates the first nodes that have enough free now, whatever is planned for them."""

    def has(node: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        if user in node.excluded_users or (request.exclusive and node.taken):
            return False
        return node.has_free(slots, memory_bytes, gpus)

    return allocate(request, nodes, has)


def allocate(
    request: ResourceRequest, nodes: Collection[NodeResources], has: HasResources
) -> tuple[Allocation, ...] | None:
    """Fits the request, and chooses the slots and GPUs on each node. None if it does not fit."""
    shares = _Fitting(request, nodes, has).shares()
    if shares is None:
        return None
    allocations = [
        Allocation(
            node.name,
            tuple(node.free_slots[: share.slots]),
            share.memory_bytes,
            share.mpi_ranks,
            node.free_gpus(share.gpus) if share.gpus else (),
            request.exclusive,
        )
        for node, share in shares
    ]
    return tuple(allocations)


def amounts(
    request: ResourceRequest, nodes: Collection[NodeResources], has: HasResources
) -> Shares | None:
    """Returns how much the request would take on each node, or None if it does not fit."""
    shares = _Fitting(request, nodes, has).shares()
    if shares is None:
        return None
    return {node: (share.slots, share.memory_bytes, share.gpus) for node, share in shares}


def fits_when_idle(request: ResourceRequest, nodes: Collection[NodeResources]) -> bool:
    return _Fitting(request, nodes, NodeResources.has_in_all).shares() is not None


def allowed(
    request: ResourceRequest, nodes: Collection[NodeResources]
) -> Collection[NodeResources]:
    """Returns the nodes that the request's lists of wanted and avoided names allow."""
    if not request.among and not request.avoided:
        return nodes
    # These are sets because a partition or a queue's list of hosts may name thousands of nodes.
    among = list(map(frozenset, request.among))
    avoided = frozenset(request.avoided)
    return [
        node
        for node in nodes
        if node.names.isdisjoint(avoided) and not any(map(node.names.isdisjoint, among))
    ]


def memory_by_chunk(request: ResourceRequest) -> list[int]:
    """Returns the bytes that one piece of each chunk needs."""
    slots = request.slots if request.memory_bytes else 1
    return [
        chunk.memory_bytes or request.memory_bytes * chunk.slots // slots
        for chunk in request.chunks
    ]


class _Fitting:
    """One attempt to fit a request. A chunk is identified by its position in the request."""

    def __init__(
        self, request: ResourceRequest, nodes: Collection[NodeResources], has: HasResources
    ) -> None:
        self._chunks = request.chunks
        self._nodes = allowed(request, nodes)
        self._has = has
        self._piece_bytes = memory_by_chunk(request)
        self._shares: dict[NodeResources, _Share] = {}

    def shares(self) -> list[tuple[NodeResources, _Share]] | None:
        chunks = self._chunks
        if len(chunks) == 1:
            fitted = self._scatter([0]) if chunks[0].scattered else self._pack(0, self._nodes)
            return list(self._shares.items()) if fitted else None
        shares = self._fit_several_chunks(packing=True)
        # Packing can spoil the only node that a later chunk could use.
        if shares is None and not all(chunk.scattered for chunk in chunks):
            self._shares = {}
            shares = self._fit_several_chunks(packing=False)
        return shares

    def _fit_several_chunks(self, *, packing: bool) -> list[tuple[NodeResources, _Share]] | None:
        by_name = {node.name: node for node in self._nodes}
        scattered: list[int] = []
        packed: list[int] = []
        for position, chunk in enumerate(self._chunks):
            # A chunk that names its host is never scattered, because a job may name a host twice.
            named = [by_name[name] for name in chunk.names if name in by_name]
            if len(named) == chunk.count == 1 and self._suits_only_one_node(chunk):
                if not self._pack(position, named):
                    return None
            elif packing and not chunk.scattered:
                packed.append(position)
            else:
                scattered.append(position)
        packed.sort(key=self._most_demanding_first)
        if not self._scatter(scattered):
            return None
        if not all(self._pack(position, self._nodes) for position in packed):
            return None
        return sorted(self._shares.items(), key=lambda item: item[1].first_chunk)

    def _most_demanding_first(self, position: int) -> tuple[int, int, int]:
        chunk = self._chunks[position]
        return -len(chunk.names), -chunk.gpus, -chunk.slots

    def _suits_only_one_node(self, chunk: Chunk) -> bool:
        return sum(chunk.suits(node.names) for node in self._nodes) == 1

    def _piece_fits(self, position: int, node: NodeResources) -> bool:
        chunk = self._chunks[position]
        share = self._shares.get(node, _EMPTY_SHARE)
        return chunk.suits(node.names) and self._has(
            node,
            share.slots + chunk.slots,
            share.memory_bytes + self._piece_bytes[position],
            share.gpus + chunk.gpus,
        )

    def _piece_fits_alone(self, position: int, node: NodeResources) -> bool:
        return node not in self._shares and self._piece_fits(position, node)

    def _add_piece(self, position: int, node: NodeResources) -> None:
        chunk = self._chunks[position]
        share = self._shares.get(node)
        if share is None:
            share = self._shares[node] = _Share(position)
        elif position < share.first_chunk:
            share.first_chunk = position
        share.slots += chunk.slots
        share.memory_bytes += self._piece_bytes[position]
        share.gpus += chunk.gpus
        share.mpi_ranks += chunk.slots if chunk.ranks is None else chunk.ranks

    def _pack(self, position: int, nodes: Iterable[NodeResources]) -> bool:
        pieces_left = self._chunks[position].count
        for node in nodes:
            while self._piece_fits(position, node):
                self._add_piece(position, node)
                pieces_left -= 1
                if not pieces_left:
                    return True
        return False

    def _scatter(self, positions: list[int]) -> bool:
        """Gives each piece of these chunks a node of its own."""
        matched: dict[NodeResources, int] = {}  # The chunk that has each node.
        for position in positions:
            pieces_left = self._chunks[position].count
            for node in self._nodes:
                if node not in matched and self._piece_fits_alone(position, node):
                    matched[node] = position
                    pieces_left -= 1
                    if not pieces_left:
                        break
            while pieces_left:
                if len(positions) == 1 or not self._augment(position, matched):
                    return False
                pieces_left -= 1
        for node, position in matched.items():
            self._add_piece(position, node)
        return True

    def _augment(self, unplaced: int, matched: dict[NodeResources, int]) -> bool:
        """Finds one more node for the chunk `unplaced`, by moving other chunks' pieces elsewhere.

        This is a breadth-first search for an augmenting path.
        """
        # For each chunk that would give up a node: that node, and the chunk that would get it.
        handovers: dict[int, tuple[NodeResources, int]] = {}
        searching = [unplaced]
        for position in searching:
            for node in self._nodes:
                occupant = matched.get(node)
                if occupant == unplaced or occupant in handovers:
                    continue
                if not self._piece_fits_alone(position, node):
                    continue
                if occupant is not None:
                    handovers[occupant] = (node, position)
                    searching.append(occupant)
                    continue
                matched[node] = position
                while position != unplaced:
                    node, position = handovers[position]
                    matched[node] = position
                return True
        return False
