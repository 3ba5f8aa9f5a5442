"""What each node has free."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from operator import attrgetter

from torsion.model.run import Allotment
from torsion.model.settings import Node

_NAME = attrgetter("name")


class Room:
    """One node's slots, memory and GPUs. It may be overfull after an admin shrinks it."""

    __slots__ = (
        *(
            "free_slots",
            "gpus",
            "is_open",
            "memory_bytes",
            "monopolised",
            "name",
            "names",
            "shunned",
        ),
        *("slots", "taken", "taken_bytes", "taken_gpus"),
    )

    def __init__(self, name: str) -> None:
        self.name = name
        self.names = frozenset[str]()
        self.slots = 0
        self.gpus = 0
        self.memory_bytes: int | None = None  # None until the node has said.
        self.taken: set[int] = set()
        self.taken_gpus: set[int] = set()
        self.taken_bytes = 0
        self.free_slots: list[int] = []
        self.is_open = False
        self.monopolised = False
        self.shunned: set[str] = set()  # Users whose jobs it cannot run for now.

    @property
    def full(self) -> bool:
        return self.monopolised or len(self.taken) >= self.slots

    def resize(self, node: Node) -> None:
        self.names = frozenset((self.name, self.name.partition(".")[0], *node.properties))
        self.slots, self.gpus = node.slots, node.gpu_count
        self.memory_bytes = node.hardware.memory_bytes if node.hardware else None
        self.free_slots = [slot for slot in range(self.slots) if slot not in self.taken]

    def free_gpus(self, count: int) -> tuple[int, ...]:
        return tuple([gpu for gpu in range(self.gpus) if gpu not in self.taken_gpus][:count])

    def has_free(self, slots: int, memory_bytes: int, gpus: int) -> bool:
        return (
            len(self.taken) + slots <= self.slots
            and (not memory_bytes or self._holds(self.taken_bytes + memory_bytes))
            and (not gpus or len(self.taken_gpus) + gpus <= self.gpus)
        )

    def has_in_all(self, slots: int, memory_bytes: int, gpus: int) -> bool:
        return slots <= self.slots and gpus <= self.gpus and self._holds(memory_bytes)

    def _holds(self, memory_bytes: int) -> bool:
        return self.memory_bytes is None or memory_bytes <= self.memory_bytes


class Capacity:
    def __init__(self) -> None:
        self.rooms: dict[str, Room] = {}
        # In service and not full, by name. Placement looks at no others.
        self.open: list[Room] = []
        self.allotments = 0  # How many are taken.
        self._in_service: set[str] = set()

    def define(self, node: Node) -> None:
        room = self.rooms.setdefault(node.name, Room(node.name))
        room.resize(node)
        self._review(room)

    def remove(self, name: str) -> None:
        self.set_in_service(name, False)
        del self.rooms[name]

    def set_in_service(self, name: str, in_service: bool) -> None:
        if in_service:
            self._in_service.add(name)
        else:
            self._in_service.discard(name)
        self._review(self.rooms[name])

    def in_service(self) -> list[Room]:
        return [room for name, room in self.rooms.items() if name in self._in_service]

    def take(self, allotments: Iterable[Allotment]) -> None:
        for allotment in allotments:
            room = self.rooms[allotment.node]
            self.allotments += 1
            room.taken.update(allotment.slots)
            room.taken_gpus.update(allotment.gpus)
            room.taken_bytes += allotment.memory_bytes
            room.monopolised = allotment.exclusive
            for slot in allotment.slots:
                if slot < room.slots:
                    room.free_slots.remove(slot)
            self._review(room)

    def release(self, allotment: Allotment) -> None:
        room = self.rooms[allotment.node]
        self.allotments -= 1
        room.taken.difference_update(allotment.slots)
        room.taken_gpus.difference_update(allotment.gpus)
        room.taken_bytes -= allotment.memory_bytes
        room.monopolised = False
        for slot in allotment.slots:
            if slot < room.slots:
                insort(room.free_slots, slot)
        self._review(room)

    def _review(self, room: Room) -> None:
        is_open = room.name in self._in_service and not room.full
        if is_open != room.is_open:
            room.is_open, position = is_open, bisect_left(self.open, room.name, key=_NAME)
            if is_open:
                self.open.insert(position, room)
            else:
                del self.open[position]
