"""Fitting a request onto nodes."""

from collections.abc import Callable, Collection, Iterable

from torsion.model.resource_request import Chunk, ResourceRequest
from torsion.model.run import Allocation
from torsion.scheduler.placement.node_resources import NodeResources

# Whether a room has so many slots, bytes and GPUs.
Has = Callable[[NodeResources, int, int, int], bool]


class _Share:
    """What a job has been given on one node so far."""

    __slots__ = ("gpus", "memory_bytes", "position", "ranks", "slots")

    def __init__(self, position: int) -> None:
        self.position = position  # Of its first chunk, which orders the node file.
        self.slots = self.memory_bytes = self.gpus = self.ranks = 0


_NOTHING = _Share(0)


def place(
    request: ResourceRequest, rooms: Collection[NodeResources], user: str
) -> tuple[Allocation, ...] | None:
    """The first nodes that have room now, whatever is planned for them. Nothing is taken."""

    def has(room: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        if user in room.shunned or (request.exclusive and room.taken):
            return False
        return room.has_free(slots, memory_bytes, gpus)

    return allot(request, rooms, has)


def amounts(
    request: ResourceRequest, rooms: Collection[NodeResources], has: Has
) -> dict[NodeResources, tuple[int, int, int]] | None:
    """The slots, bytes and GPUs that it would take on each node."""
    shares = _Fitting(request, rooms, has).shares()
    if shares is None:
        return None
    return {room: (share.slots, share.memory_bytes, share.gpus) for room, share in shares}


def allot(
    request: ResourceRequest, rooms: Collection[NodeResources], has: Has
) -> tuple[Allocation, ...] | None:
    shares = _Fitting(request, rooms, has).shares()
    if shares is None:
        return None
    return tuple(
        [
            Allocation(
                room.name,
                tuple(room.free_slots[: share.slots]),
                share.memory_bytes,
                share.ranks,
                room.free_gpus(share.gpus) if share.gpus else (),
                request.exclusive,
            )
            for room, share in shares
        ]
    )


def fits_when_idle(request: ResourceRequest, rooms: Collection[NodeResources]) -> bool:
    return _Fitting(request, rooms, NodeResources.has_in_all).shares() is not None


def allowed(
    request: ResourceRequest, rooms: Collection[NodeResources]
) -> Collection[NodeResources]:
    if not request.among and not request.avoided:
        return rooms
    # As sets, because a partition or a queue's list of hosts may name thousands of nodes.
    among, avoided = list(map(frozenset, request.among)), frozenset(request.avoided)
    return [
        room
        for room in rooms
        if room.names.isdisjoint(avoided) and not any(map(room.names.isdisjoint, among))
    ]


def memory_by_chunk(request: ResourceRequest) -> list[int]:
    """For one piece of each."""
    slots = request.slots if request.memory_bytes else 1
    return [it.memory_bytes or request.memory_bytes * it.slots // slots for it in request.chunks]


class _Fitting:
    def __init__(
        self, request: ResourceRequest, rooms: Collection[NodeResources], has: Has
    ) -> None:
        self._chunks = request.chunks
        self._rooms = allowed(request, rooms)
        self._has = has
        self._memory = memory_by_chunk(request)
        self._shares: dict[NodeResources, _Share] = {}

    def shares(self) -> list[tuple[NodeResources, _Share]] | None:
        chunks = self._chunks
        if len(chunks) == 1:
            fitted = self._scatter([0]) if chunks[0].scattered else self._pack(0, self._rooms)
            return list(self._shares.items()) if fitted else None
        shares = self._mixed(packing=True)
        # Packing can spoil the only node that a later chunk could use.
        if shares is None and not all(chunk.scattered for chunk in chunks):
            self._shares = {}
            shares = self._mixed(packing=False)
        return shares

    def _mixed(self, *, packing: bool) -> list[tuple[NodeResources, _Share]] | None:
        chunks = self._chunks
        by_name = {room.name: room for room in self._rooms}
        scattered: list[int] = []
        loose: list[int] = []
        for position, chunk in enumerate(chunks):
            # A job may name one host twice.
            named = [by_name[name] for name in chunk.names if name in by_name]
            if len(named) == chunk.count == 1 and self._only_one_suits(chunk):
                if not self._pack(position, named):
                    return None
            else:
                (loose if packing and not chunk.scattered else scattered).append(position)
        # The choosiest and widest first. Packing is a heuristic; scattering is exact.
        loose.sort(key=lambda at: (-len(chunks[at].names), -chunks[at].gpus, -chunks[at].slots))
        if self._scatter(scattered) and all(self._pack(at, self._rooms) for at in loose):
            return sorted(self._shares.items(), key=lambda pair: pair[1].position)
        return None

    def _only_one_suits(self, chunk: Chunk) -> bool:
        return sum(chunk.suits(room.names) for room in self._rooms) == 1

    def _fits(self, position: int, room: NodeResources) -> bool:
        chunk, share = self._chunks[position], self._shares.get(room, _NOTHING)
        return chunk.suits(room.names) and self._has(
            room,
            share.slots + chunk.slots,
            share.memory_bytes + self._memory[position],
            share.gpus + chunk.gpus,
        )

    def _give(self, position: int, room: NodeResources) -> None:
        chunk = self._chunks[position]
        share = self._shares.get(room) or self._shares.setdefault(room, _Share(position))
        share.position = min(share.position, position)
        share.slots += chunk.slots
        share.memory_bytes += self._memory[position]
        share.gpus += chunk.gpus
        share.ranks += chunk.slots if chunk.ranks is None else chunk.ranks

    def _pack(self, position: int, rooms: Iterable[NodeResources]) -> bool:
        wanted = self._chunks[position].count
        for room in rooms:
            while self._fits(position, room):
                self._give(position, room)
                if not (wanted := wanted - 1):
                    return True
        return False

    def _scatter(self, positions: list[int]) -> bool:
        holders: dict[NodeResources, int] = {}
        for position in positions:
            wanted = self._chunks[position].count
            for room in self._rooms:
                if room not in holders and self._vacant_for(position, room):
                    holders[room] = position
                    if not (wanted := wanted - 1):
                        break
            while wanted:
                if len(positions) == 1 or not self._make_room(position, holders):
                    return False
                wanted -= 1
        for room, position in holders.items():
            self._give(position, room)
        return True

    def _vacant_for(self, position: int, room: NodeResources) -> bool:
        return room not in self._shares and self._fits(position, room)

    def _make_room(self, needy: int, holders: dict[NodeResources, int]) -> bool:
        """Finds one more node for a chunk, by moving earlier chunks that can go elsewhere."""
        # For each chunk that would give up a node: that node, and the chunk that would get it.
        giving: dict[int, tuple[NodeResources, int]] = {}
        searching = [needy]
        for position in searching:
            for room in self._rooms:
                holder = holders.get(room)
                if holder == needy or holder in giving or not self._vacant_for(position, room):
                    continue
                if holder is not None:
                    giving[holder] = (room, position)
                    searching.append(holder)
                    continue
                holders[room] = position
                while position != needy:
                    room, position = giving[position]
                    holders[room] = position
                return True
        return False
