"""Which nodes a reservation names, and who may use it."""

from collections.abc import Iterable, Mapping, Sequence

from torsion.model.policy import Holder, Kind, Reservation
from torsion.pbs.host_patterns import compile_host_pattern
from torsion.scheduler.capacity import Room

_EVERYONE = "ALL"


def matching(
    rooms: Iterable[Room], patterns: Sequence[str], features: Sequence[str] = ()
) -> list[Room]:
    """By name. A pattern that is a node's name means that node alone, so `n1` is not `n10`."""
    by_name = sorted(rooms, key=lambda room: room.name)
    names = set[str]()
    for pattern in patterns:
        exact = [
            it.name for it in by_name if pattern in (_EVERYONE, it.name, it.name.partition(".")[0])
        ]
        search = compile_host_pattern(pattern).search
        names.update(exact or (room.name for room in by_name if search(room.name)))
    return [room for room in by_name if room.name in names and room.names.issuperset(features)]


def tasks_per_node(tasks: int, nodes: int) -> int:
    """Tasks that are smaller than a node share nodes, if there are too few for one each."""
    return -(-tasks // max(1, nodes))


def access_lists(
    lists: Mapping[Kind, Iterable[str]],
) -> tuple[tuple[Holder, ...], tuple[Holder, ...]]:
    """All who have access, and those that are marked with `-` to use it as a last resort."""
    entries = [(kind, name) for kind, names in lists.items() for name in names]
    return (
        tuple(Holder(kind, name.rstrip("+-=")) for kind, name in entries),
        tuple(Holder(kind, name[:-1]) for kind, name in entries if name.endswith("-")),
    )


def admits(
    reservation: Reservation, holders: Sequence[Holder], walltime_s: int, asked: str
) -> bool:
    if reservation.by_name and not reservation.is_called(asked):
        return False
    return 0 < walltime_s <= reservation.longest_walltime_s or any(
        entry in holders or entry.name == _EVERYONE for entry in reservation.access
    )
