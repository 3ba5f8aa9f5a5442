"""Which jobs may use a reservation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from msgspec.structs import replace

from torsion.model.resource_request import ResourceRequest
from torsion.model.scheduler_records import Credential, CredentialKind, Reservation

_EVERYONE = "ALL"


class ReservationAccess(TypedDict):
    """The fields of a `Reservation` that its access lists fill."""

    access: tuple[Credential, ...]
    last_resort: tuple[Credential, ...]
    neutral: tuple[Credential, ...]
    required: tuple[Credential, ...]
    denied: tuple[Credential, ...]


def access_lists(lists: Mapping[CredentialKind, Iterable[str]]) -> ReservationAccess:
    """Sorts names by Maui's marks: `!` or `^` denies, `*` requires, `-` and `=` set affinity."""
    entries = []
    for kind, texts in lists.items():
        for text in texts:
            name = text.lstrip("!^*=").rstrip("+-=!^*")
            marks = set(text.replace(name, "", 1))
            entries.append((Credential(kind, name), marks))

    def marked_with(wanted: str) -> tuple[Credential, ...]:
        return tuple(credential for credential, marks in entries if marks.intersection(wanted))

    return ReservationAccess(
        access=tuple(credential for credential, marks in entries if marks.isdisjoint("!^*")),
        last_resort=marked_with("-"),
        neutral=marked_with("="),
        required=marked_with("*"),
        denied=marked_with("!^"),
    )


def admits(
    reservation: Reservation,
    credentials: Sequence[Credential],
    request: ResourceRequest,
    asked_for: str,
    *,
    preemptee: bool,
) -> bool:
    """Whether a job may use the reservation. `asked_for` is the reservation that the job names.

    The job must meet all required conditions, and one of the optional ones if there are any.
    """
    if reservation.by_name and not reservation.is_called(asked_for):
        return False

    def has(entry: Credential) -> bool:
        return entry in credentials or entry.name == _EVERYONE

    required = list(map(has, reservation.required))
    required += [not has(entry) for entry in reservation.denied]
    optional = list(map(has, reservation.access))
    for amount, limit, is_required in (
        (request.walltime_s, reservation.max_walltime_s, reservation.walltime_required),
        (request.slots, reservation.max_slots, reservation.slots_required),
    ):
        if limit:
            conditions = required if is_required else optional
            conditions.append(0 < amount <= limit)
    if reservation.for_preemptees:
        optional.append(preemptee)
    if not required and not optional:
        return False
    return all(required) and (not optional or any(optional))


class _AccessGroup(NamedTuple):
    """Reservations that admit the same jobs."""

    sample: Reservation
    names: list[str]


class ReservationIndex:
    """Finds the reservations that a job names or may use, without looking at all the others."""

    def __init__(self, reservations: Sequence[Reservation]) -> None:
        self.checks = 0  # How many access lists have been checked, which is the main cost.
        self._by_name: dict[str, list[Reservation]] = {}
        for reservation in reservations:
            for name in {reservation.name, reservation.stem}:
                self._by_name.setdefault(name, []).append(reservation)
        self._groups = _group_by_access(each for each in reservations if not each.by_name)
        # The indices of the groups that need each credential. Under None are those that need none.
        self._by_credential: dict[Credential | None, list[int]] = {}
        for index, group in enumerate(self._groups):
            for credential in _needed_credentials(group.sample) or (None,):
                self._by_credential.setdefault(credential, []).append(index)
        self._names_by_groups: dict[tuple[int, ...], frozenset[str]] = {}

    def called(self, name: str) -> list[Reservation]:
        """Returns the reservations that have this name, with or without their number."""
        return self._by_name.get(name, [])

    def open_to(
        self,
        credentials: Sequence[Credential],
        request: ResourceRequest,
        asked_for: str,
        *,
        preemptee: bool,
    ) -> frozenset[str]:
        """Returns the names of the reservations that admit such a job."""
        if not self._by_name:
            return frozenset()

        def is_open(reservation: Reservation) -> bool:
            self.checks += 1
            return admits(reservation, credentials, request, asked_for, preemptee=preemptee)

        candidates = set[int]()
        for credential in (None, *credentials):
            candidates.update(self._by_credential.get(credential, ()))
        groups = self._groups
        admitting = tuple(sorted(index for index in candidates if is_open(groups[index].sample)))
        names = self._names_by_groups.get(admitting)
        if names is None:
            names = frozenset(name for index in admitting for name in groups[index].names)
            self._names_by_groups[admitting] = names
        by_name = [each.name for each in self.called(asked_for) if each.by_name and is_open(each)]
        return names.union(by_name) if by_name else names


def _group_by_access(reservations: Iterable[Reservation]) -> list[_AccessGroup]:
    by_conditions: dict[Reservation, _AccessGroup] = {}
    by_series: dict[str, _AccessGroup] = {}  # All occurrences of a series have the same access.
    for reservation in reservations:
        group = by_series.get(reservation.series)
        if group is None:
            conditions = replace(reservation, name="", start=0, end=0, nodes=None, series="")
            group = by_conditions.setdefault(conditions, _AccessGroup(reservation, []))
            if reservation.series:
                by_series[reservation.series] = group
        group.names.append(reservation.name)
    return list(by_conditions.values())


def _needed_credentials(reservation: Reservation) -> tuple[Credential, ...]:
    """Returns credentials of which a job must have one to be admitted, if there are such."""
    for credential in reservation.required:
        if credential.name != _EVERYONE:
            return (credential,)
    admits_by_size = reservation.max_walltime_s or reservation.max_slots
    admits_everyone = any(credential.name == _EVERYONE for credential in reservation.access)
    if admits_by_size or admits_everyone or reservation.for_preemptees:
        return ()
    return reservation.access


def tasks_per_node(tasks: int, node_count: int) -> int:
    """Returns how many of a reservation's tasks must share a node, if the nodes are too few."""
    return -(-tasks // max(1, node_count))
