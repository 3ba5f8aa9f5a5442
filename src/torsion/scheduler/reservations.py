"""Which nodes a reservation names, and who may use it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from torsion.model.policy import Holder, Kind, Reservation
from torsion.model.request import Request
from torsion.pbs.host_patterns import compile_host_pattern
from torsion.scheduler.capacity import Room

_EVERYONE = "ALL"


def matching(
    rooms: Iterable[Room], patterns: Sequence[str], features: Sequence[str] = ()
) -> list[Room]:
    """By name. A pattern that is a node's name means that node alone, so `n1` is not `n10`."""
    by_name = sorted(rooms, key=lambda room: room.name)
    names = {name for found in _names_by_pattern(by_name, patterns).values() for name in found}
    return [room for room in by_name if room.name in names and room.names.issuperset(features)]


def unmatched(rooms: Iterable[Room], patterns: Sequence[str]) -> list[str]:
    return [pattern for pattern, found in _names_by_pattern(rooms, patterns).items() if not found]


def _names_by_pattern(rooms: Iterable[Room], patterns: Sequence[str]) -> dict[str, list[str]]:
    """As in Maui, case does not matter. A node also matches by its name without the domain."""
    called: dict[str, list[str]] = {}
    for room in rooms:
        for alias in {room.name.lower(), room.name.lower().partition(".")[0]}:
            called.setdefault(alias, []).append(room.name)
    found = {}
    for pattern in patterns:
        if pattern in (_EVERYONE, f"[{_EVERYONE}]"):
            aliases = list(called)
        elif pattern.lower() in called:
            aliases = [pattern.lower()]
        else:
            expression = re.compile(compile_host_pattern(pattern).pattern, re.IGNORECASE)
            aliases = list(filter(expression.search, called))
        found[pattern] = [name for alias in aliases for name in called[alias]]
    return found


def tasks_per_node(tasks: int, nodes: int) -> int:
    """Tasks that are smaller than a node share nodes, if there are too few for one each."""
    return -(-tasks // max(1, nodes))


class Access(TypedDict):
    """The fields of a reservation that its access lists fill."""

    access: tuple[Holder, ...]
    last_resort: tuple[Holder, ...]
    neutral: tuple[Holder, ...]
    required: tuple[Holder, ...]
    denied: tuple[Holder, ...]


def access_lists(lists: Mapping[Kind, Iterable[str]]) -> Access:
    """Sorts names by Maui's marks: `!` or `^` denies, `*` requires, `-` and `=` set affinity."""
    entries = []
    for kind, names in lists.items():
        for entry in names:
            name = entry.lstrip("!^*=").rstrip("+-=!^*")
            entries.append((Holder(kind, name), set(entry.replace(name, "", 1))))

    def marked(wanted: str) -> tuple[Holder, ...]:
        return tuple(holder for holder, marks in entries if marks.intersection(wanted))

    return Access(
        access=tuple(holder for holder, marks in entries if marks.isdisjoint("!^*")),
        last_resort=marked("-"),
        neutral=marked("="),
        required=marked("*"),
        denied=marked("!^"),
    )


def admits(
    reservation: Reservation,
    holders: Sequence[Holder],
    request: Request,
    asked: str,
    *,
    preemptee: bool,
) -> bool:
    """A job must meet all that is required, and one of the other conditions if there are any."""
    if reservation.by_name and not reservation.is_called(asked):
        return False

    def has(entry: Holder) -> bool:
        return entry in holders or entry.name == _EVERYONE

    required = [*map(has, reservation.required), *(not has(each) for each in reservation.denied)]
    optional = list(map(has, reservation.access))
    for amount, most, is_required in (
        (request.walltime_s, reservation.longest_walltime_s, reservation.walltime_required),
        (request.slots, reservation.most_slots, reservation.slots_required),
    ):
        if most:
            (required if is_required else optional).append(0 < amount <= most)
    if reservation.for_preemptees:
        optional.append(preemptee)
    return all(required) and (any(optional) if optional else bool(required))
