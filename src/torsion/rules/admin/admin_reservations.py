"""Administrative reservations: setres and releaseres."""

from collections.abc import Iterator
from itertools import count
from math import inf

from torsion.model.scheduler_records import CredentialKind, Reservation
from torsion.pbs import errors, node_spec
from torsion.pbs.escaping import counted, listed, one_line
from torsion.pbs.ids import format_id
from torsion.protocol.replies import Done
from torsion.protocol.requests import Reserve, Unreserve
from torsion.rules import permissions
from torsion.rules.events import Caller, LogNotice
from torsion.rules.state import Cluster
from torsion.scheduler.config import value_types
from torsion.scheduler.placement.node_resources import NodeResources
from torsion.scheduler.reservations.access import access_lists, tasks_per_node

_MOST_RESERVATIONS = 10_000
_LATEST = 2**35
_LATE_S = 60


def reserve(cluster: Cluster, caller: Caller, request: Reserve) -> Done:
    """Its results are its name, and then each node with its slots."""
    permissions.require(caller, manager=False)
    start, end = _times(request, cluster.now.wall)
    rooms, slots = _share(cluster, request, start, end)
    if request.by_name and not any(request.access.values()):
        raise errors.PbsError(1, "BYNAME needs an access list, or no job could ever use it")
    everywhere = request.hosts == ["ALL"] and not request.tasks and not request.features
    reservation = Reservation(
        _new_name(cluster, request),
        start,
        end,
        None if everywhere else tuple(room.name for room in rooms),
        slots,
        **access_lists(_with_queues(cluster, request.access)),
        by_name=request.by_name,
        made_by=caller.title,
    )
    _store(cluster, reservation.name, reservation, f"made at request of {caller.title}")
    shares = [f"{room.name}:{min(slots or room.slots, room.slots)}" for room in rooms]
    warnings = [*_doubts(cluster, request), *_clashes(cluster, reservation, rooms)]
    return Done(warnings=warnings, results=[reservation.name, *shares])


def release(cluster: Cluster, caller: Caller, request: Unreserve) -> Done:
    permissions.require(caller, manager=False)
    scheduler, asked = cluster.scheduler, one_line(request.name[:200])
    names = [
        name for name, it in scheduler.settings.reservations.items() if it.is_called(request.name)
    ]
    if not names:
        index = scheduler.context(cluster.now.wall).index
        series = next((each.series for each in index.called(asked)), "")
        remedy = f"it is a standing one; `torsion policy unset 'SRCFG[{series}]'` ends it"
        raise errors.PbsError(1, f"cannot locate reservation '{asked}'", remedy if series else "")
    for name in names:
        _store(cluster, name, None, f"released at request of {caller.title}")
    return Done(results=names)


def expire(cluster: Cluster) -> None:
    for reservation in list(cluster.scheduler.settings.reservations.values()):
        if reservation.end <= cluster.now.trusted:
            _store(cluster, reservation.name, None, "is over")


def _store(cluster: Cluster, name: str, reservation: Reservation | None, news: str) -> None:
    cluster.changes.reservations[name] = reservation
    if reservation:
        cluster.scheduler.settings.add_reservation(reservation)
    else:
        cluster.scheduler.settings.remove_reservation(name)
    cluster.reconsider()
    cluster.effects.append(LogNotice(f"reservation {name} {news}"))


def _times(request: Reserve, now: float) -> tuple[float, float]:
    start = now if request.start is None else request.start
    end = inf if request.duration_s is None else start + request.duration_s
    if request.end is not None:
        if request.duration_s is not None:
            raise errors.PbsError(1, "give an end or a duration, not both")
        end = request.end
    if end <= max(start, now):
        raise errors.PbsError(1, f"it would end before {'it starts' if end <= start else 'now'}")
    if start > _LATEST or _LATEST < end < inf:
        raise errors.PbsError(1, "that is too far in the future")
    return max(start, now), end


def _share(
    cluster: Cluster, request: Reserve, start: float, end: float
) -> tuple[list[NodeResources], int]:
    """Its nodes, and the slots of each, or 0 for all."""
    everything = cluster.scheduler.context(cluster.now.wall).node_names
    try:
        patterns = value_types.patterns(" ".join(request.hosts))
    except ValueError as error:
        raise errors.PbsError(1, one_line(str(error))) from None
    if missing := everything.unmatched(patterns):
        raise errors.PbsError(1, f"no node matches '{one_line(missing[0][:200])}'")
    if not (rooms := everything.matching(patterns, request.features)):
        raise errors.PbsError(1, "none of those nodes has all the features")
    per_node = tasks_per_node(request.tasks or 1, len(rooms)) if request.slots else 1
    slots, wanted = request.slots * per_node, -(-request.tasks // per_node)
    suitable = [room for room in rooms if room.slots >= slots]
    if len(suitable) < wanted:
        tasks, nodes = counted(request.tasks, "task"), counted(len(rooms), "node")
        raise errors.PbsError(1, f"there is no room for {tasks} on {nodes}")

    if not wanted:
        return rooms, slots

    def trouble(room: NodeResources) -> tuple[bool, bool, float]:
        taken = any(span.start < end and start < span.end for span in room.reserved)
        return taken, not room.in_service, max([start, *(span.end for span in room.running)])

    # Of equals, those that jobs are the least likely to be given.
    suitable.reverse()
    chosen = sorted(suitable, key=trouble)[:wanted]
    return sorted(chosen, key=lambda room: room.name), slots


def _with_queues(
    cluster: Cluster, access: dict[CredentialKind, list[str]]
) -> dict[CredentialKind, list[str]]:
    """Maui's `setres -q` names queues, so a name that is a queue's and no QOS's means the queue."""
    qoses = cluster.scheduler.policy.sections.get("QOSCFG", {})
    lists: dict[CredentialKind, list[str]] = {
        kind: list(names) for kind, names in access.items() if kind is not CredentialKind.QOS
    }
    for entry in access.get(CredentialKind.QOS, ()):
        name = entry.lstrip("!^*").rstrip("+-=!^*")
        is_queue = name in cluster.queues and name not in qoses
        lists.setdefault(CredentialKind.CLASS if is_queue else CredentialKind.QOS, []).append(entry)
    return lists


def _new_name(cluster: Cluster, request: Reserve) -> str:
    scheduler = cluster.scheduler
    users = (name.rstrip("+-=") for name in request.access.get(CredentialKind.USER, ()))
    stem = request.name or next(filter(node_spec.NAME.fullmatch, users), "SYSTEM")
    if not node_spec.NAME.fullmatch(stem):
        raise errors.PbsError(1, f"'{one_line(stem[:200])}' cannot be a reservation's name")
    if stem in scheduler.policy.sections.get("SRCFG", ()):
        raise errors.PbsError(1, f"a standing reservation is called {stem}")
    if len(scheduler.settings.reservations) >= _MOST_RESERVATIONS:
        raise errors.PbsError(1, f"there are {_MOST_RESERVATIONS} reservations already")
    return next(
        name for it in count() if (name := f"{stem}.{it}") not in scheduler.settings.reservations
    )


def _doubts(cluster: Cluster, request: Reserve) -> Iterator[str]:
    if request.start is not None and request.start < cluster.now.wall - _LATE_S:
        yield "its start has passed, so it begins now"
    for entry in request.access.get(CredentialKind.CLASS, ()):
        if (name := entry.lstrip("!^*").rstrip("+-=!^*")) not in ("ALL", *cluster.queues):
            yield f"there is no queue {one_line(name[:200])}"


def _clashes(cluster: Cluster, reservation: Reservation, rooms: list[NodeResources]) -> list[str]:
    late = {
        format_id(span.number, cluster.server.name, span.element): None
        for room in rooms
        if not 0 < reservation.slots <= room.slots - room.running_slots
        for span in room.running
        if span.end > reservation.start and span.terms and not span.terms.may_use(reservation)
    }
    return [
        f"{listed(list(late))} may still be running when it begins; no job is stopped for it"
    ] * bool(late)
