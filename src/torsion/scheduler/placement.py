"""Fitting a request onto nodes."""

from collections.abc import Callable, Collection

from torsion.model.request import Request
from torsion.model.run import Allotment
from torsion.scheduler.capacity import Room


def place(request: Request, rooms: Collection[Room]) -> tuple[Allotment, ...] | None:
    """The first nodes that have room now. Nothing is taken."""
    chosen = _choose(request, rooms, Room.has_free)
    if chosen is None:
        return None
    return tuple(
        [
            Allotment(room.name, tuple(room.free_slots[:slots]), memory_bytes)
            for room, slots, memory_bytes in chosen
        ]
    )


def fits_when_idle(request: Request, rooms: Collection[Room]) -> bool:
    return _choose(request, rooms, Room.has_in_all) is not None


def memory_share(request: Request, slots: int) -> int:
    return request.memory_bytes and request.memory_bytes * slots // request.slots


def _choose(
    request: Request, rooms: Collection[Room], has: Callable[[Room, int, int], bool]
) -> list[tuple[Room, int, int]] | None:
    chosen: dict[str, tuple[Room, int, int]] = {}
    for chunk in request.chunks:
        wanted = len(chosen) + chunk.count
        memory_bytes = memory_share(request, chunk.slots)
        for room in rooms:
            suits = room.name not in chosen and room.names.issuperset(chunk.names)
            if suits and has(room, chunk.slots, memory_bytes):
                chosen[room.name] = (room, chunk.slots, memory_bytes)
                if len(chosen) == wanted:
                    break
        else:
            return None
    return list(chosen.values())
