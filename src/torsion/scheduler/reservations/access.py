"""Who may use a reservation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from msgspec.structs import replace

from torsion.model.resource_request import ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind, Reservation

_EVERYONE = "ALL"


def tasks_per_node(tasks: int, nodes: int) -> int:
    """Tasks that are smaller than a node share nodes, if there are too few for one each."""
    return -(-tasks // max(1, nodes))


class ReservationAccess(TypedDict):
    """The fields of a reservation that its access lists fill."""

    access: tuple[Credential, ...]
    last_resort: tuple[Credential, ...]
    neutral: tuple[Credential, ...]
    required: tuple[Credential, ...]
    denied: tuple[Credential, ...]


def access_lists(lists: Mapping[CredentialKind, Iterable[str]]) -> ReservationAccess:
    """Sorts names by Maui's marks: `!` or `^` denies, `*` requires, `-` and `=` set affinity."""
    entries = []
    for kind, names in lists.items():
        for entry in names:
            name = entry.lstrip("!^*=").rstrip("+-=!^*")
            entries.append((Credential(kind, name), set(entry.replace(name, "", 1))))

    def marked(wanted: str) -> tuple[Credential, ...]:
        return tuple(holder for holder, marks in entries if marks.intersection(wanted))

    return ReservationAccess(
        access=tuple(holder for holder, marks in entries if marks.isdisjoint("!^*")),
        last_resort=marked("-"),
        neutral=marked("="),
        required=marked("*"),
        denied=marked("!^"),
    )


def admits(
    reservation: Reservation,
    holders: Sequence[Credential],
    request: ResourceRequest,
    asked: str,
    *,
    preemptee: bool,
) -> bool:
    """A job must meet all that is required, and one of the other conditions if there are any."""
    if reservation.by_name and not reservation.is_called(asked):
        return False

    def has(entry: Credential) -> bool:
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


class _Alike(NamedTuple):
    """Reservations that admit the same jobs."""

    sample: Reservation
    names: list[str]


class ReservationIndex:
    """Finds the reservations that a job names or may use, without a look at all the others."""

    def __init__(self, reservations: Iterable[Reservation]) -> None:
        self._by_name: dict[str, list[Reservation]] = {}
        by_rules: dict[Reservation, _Alike] = {}
        by_series: dict[str, _Alike] = {}
        for reservation in reservations:
            for name in {reservation.name, reservation.stem}:
                self._by_name.setdefault(name, []).append(reservation)
            if reservation.by_name:
                continue
            if (alike := by_series.get(reservation.series)) is None:
                rules = replace(reservation, name="", start=0, end=0, nodes=None, series="")
                alike = by_rules.setdefault(rules, _Alike(reservation, []))
                if reservation.series:
                    by_series[reservation.series] = alike
            alike.names.append(reservation.name)
        self._groups = list(by_rules.values())
        # Positions in that list. None stands for those that a job may use whoever owns it.
        self._by_holder: dict[Credential | None, list[int]] = {}
        for position, alike in enumerate(self._groups):
            for holder in _only_for(alike.sample) or (None,):
                self._by_holder.setdefault(holder, []).append(position)
        self._names: dict[tuple[int, ...], frozenset[str]] = {}
        self.checks = 0  # How many access lists have been looked at, which is what costs.

    def called(self, name: str) -> list[Reservation]:
        return self._by_name.get(name, [])

    def open_to(
        self,
        holders: Sequence[Credential],
        request: ResourceRequest,
        asked: str,
        *,
        preemptee: bool,
    ) -> frozenset[str]:
        """The names of those that admit such a job."""
        if not self._by_name:
            return frozenset()

        def is_open(reservation: Reservation) -> bool:
            self.checks += 1
            return admits(reservation, holders, request, asked, preemptee=preemptee)

        candidates = {at for holder in (None, *holders) for at in self._by_holder.get(holder, ())}
        admitting = tuple(sorted(at for at in candidates if is_open(self._groups[at].sample)))
        if (names := self._names.get(admitting)) is None:
            names = frozenset(name for at in admitting for name in self._groups[at].names)
            self._names[admitting] = names
        named = [each.name for each in self.called(asked) if each.by_name and is_open(each)]
        return names.union(named) if named else names


def _only_for(reservation: Reservation) -> tuple[Credential, ...]:
    """Credentials of which a job must have one to use it. Empty if it needs none."""
    for holder in reservation.required:
        if holder.name != _EVERYONE:
            return (holder,)
    by_size = reservation.longest_walltime_s or reservation.most_slots
    for_all = any(holder.name == _EVERYONE for holder in reservation.access)
    return () if by_size or for_all or reservation.for_preemptees else reservation.access
