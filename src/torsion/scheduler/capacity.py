"""What each node has free."""

from bisect import insort
from collections.abc import Iterable

from torsion.model.run import Allotment


class Room:
    """One node's slots and memory. It may be overfull after an admin shrinks it."""

    __slots__ = ("free_slots", "memory_bytes", "name", "names", "slots", "taken", "taken_bytes")

    def __init__(self, name: str) -> None:
        self.name = name
        self.names = frozenset[str]()
        self.slots = 0
        self.memory_bytes: int | None = None  # None until the node has said.
        self.taken: set[int] = set()
        self.taken_bytes = 0
        self.free_slots: list[int] = []

    def resize(self, slots: int, memory_bytes: int | None, properties: Iterable[str]) -> None:
        self.names = frozenset((self.name, *properties))
        self.slots = slots
        self.memory_bytes = memory_bytes
        self.free_slots = [slot for slot in range(slots) if slot not in self.taken]

    def has_free(self, slots: int, memory_bytes: int) -> bool:
        return len(self.taken) + slots <= self.slots and (
            not memory_bytes or self._holds(self.taken_bytes + memory_bytes)
        )

    def has_in_all(self, slots: int, memory_bytes: int) -> bool:
        return slots <= self.slots and self._holds(memory_bytes)

    def _holds(self, memory_bytes: int) -> bool:
        return self.memory_bytes is None or memory_bytes <= self.memory_bytes


class Capacity:
    def __init__(self) -> None:
        self.rooms: dict[str, Room] = {}
        # In service and not full. Placement looks at no others.
        self.open: dict[str, Room] = {}
        self._in_service: set[str] = set()

    def define(
        self, name: str, slots: int, memory_bytes: int | None, properties: Iterable[str]
    ) -> None:
        room = self.rooms.setdefault(name, Room(name))
        room.resize(slots, memory_bytes, properties)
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
            room.taken.update(allotment.slots)
            room.taken_bytes += allotment.memory_bytes
            for slot in allotment.slots:
                if slot < room.slots:
                    room.free_slots.remove(slot)
            self._review(room)

    def release(self, allotments: Iterable[Allotment]) -> None:
        for allotment in allotments:
            room = self.rooms[allotment.node]
            room.taken.difference_update(allotment.slots)
            room.taken_bytes -= allotment.memory_bytes
            for slot in allotment.slots:
                if slot < room.slots:
                    insort(room.free_slots, slot)
            self._review(room)

    def _review(self, room: Room) -> None:
        if room.name in self._in_service and len(room.taken) < room.slots:
            self.open[room.name] = room
        else:
            self.open.pop(room.name, None)
