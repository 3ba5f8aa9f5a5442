"""Making and releasing administrative reservations, as setres and releaseres do."""

from collections.abc import Iterator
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

_MAX_RESERVATIONS = 10_000
_MAX_TIME = 2**35  # This is about the year 3000.
# A start that is further in the past than this is worth a warning.
_LATE_START_S = 60


def reserve(cluster: Cluster, caller: Caller, request: Reserve) -> Done:
    """Makes a reservation. The reply's results are its name, then `node:slots` for each node."""
    permissions.require(caller, manager=False)
    start, end = _start_and_end(request, cluster.now.wall)
    nodes, slots = _choose_nodes(cluster, request, start, end)
    if request.by_name and not any(request.access.values()):
        raise errors.PbsError(1, "BYNAME needs an access list, or no job could ever use it")
    covers_all_nodes = request.hosts == ["ALL"] and not request.tasks and not request.features
    reservation = Reservation(
        _new_name(cluster, request),
        start,
        end,
        None if covers_all_nodes else tuple(node.name for node in nodes),
        slots,
        **access_lists(_with_queues_as_classes(cluster, request.access)),
        by_name=request.by_name,
        made_by=caller.title,
    )
    _add(cluster, reservation, f"made at request of {caller.title}")

    warnings = list(_request_warnings(cluster, request))
    if job_ids := _jobs_in_the_way(cluster, reservation, nodes):
        warnings.append(
            f"{listed(job_ids)} may still be running when it begins; no job is stopped for it"
        )
    shares = [f"{node.name}:{min(slots or node.slots, node.slots)}" for node in nodes]
    return Done(warnings=warnings, results=[reservation.name, *shares])


def release(cluster: Cluster, caller: Caller, request: Unreserve) -> Done:
    """Removes the reservations that a name matches. The reply's results are their full names."""
    permissions.require(caller, manager=False)
    reservations = cluster.scheduler.settings.reservations
    names = [
        name for name, reservation in reservations.items() if reservation.is_called(request.name)
    ]
    if not names:
        raise _not_found(cluster, one_line(request.name[:200]))
    for name in names:
        _remove(cluster, name, f"released at request of {caller.title}")
    return Done(results=names)


def expire(cluster: Cluster) -> None:
    """Removes the reservations that have ended."""
    for reservation in list(cluster.scheduler.settings.reservations.values()):
        if reservation.end <= cluster.now.trusted:
            _remove(cluster, reservation.name, "is over")


def _add(cluster: Cluster, reservation: Reservation, log_text: str) -> None:
    cluster.changes.reservations[reservation.name] = reservation
    cluster.scheduler.settings.add_reservation(reservation)
    cluster.note_settings_changed()
    cluster.effects.append(LogNotice(f"reservation {reservation.name} {log_text}"))


def _remove(cluster: Cluster, name: str, log_text: str) -> None:
    cluster.changes.reservations[name] = None
    cluster.scheduler.settings.remove_reservation(name)
    cluster.note_settings_changed()
    cluster.effects.append(LogNotice(f"reservation {name} {log_text}"))


def _not_found(cluster: Cluster, name: str) -> errors.PbsError:
    """Returns the error for an unknown name, with advice if it is a standing reservation's."""
    index = cluster.scheduler.context(cluster.now.wall).index
    series = next((reservation.series for reservation in index.called(name)), "")
    advice = ""
    if series:
        advice = f"it is a standing one; `torsion policy unset 'SRCFG[{series}]'` ends it"
    return errors.PbsError(1, f"cannot locate reservation '{name}'", advice)


def _start_and_end(request: Reserve, now: float) -> tuple[float, float]:
    start = now if request.start is None else request.start
    if request.end is None:
        end = inf if request.duration_s is None else start + request.duration_s
    elif request.duration_s is None:
        end = request.end
    else:
        raise errors.PbsError(1, "give an end or a duration, not both")
    if end <= start:
        raise errors.PbsError(1, "it would end before it starts")
    if end <= now:
        raise errors.PbsError(1, "it would end before now")
    if start > _MAX_TIME or _MAX_TIME < end < inf:
        raise errors.PbsError(1, "that is too far in the future")
    return max(start, now), end


def _choose_nodes(
    cluster: Cluster, request: Reserve, start: float, end: float
) -> tuple[list[NodeResources], int]:
    """Returns the nodes to reserve, and how many slots to reserve on each. 0 means all slots."""
    candidates = _matching_nodes(cluster, request)
    tasks_on_each = tasks_per_node(request.tasks or 1, len(candidates)) if request.slots else 1
    slots = request.slots * tasks_on_each
    if not request.tasks:
        return candidates, slots
    node_count = (request.tasks + tasks_on_each - 1) // tasks_on_each
    large_enough = [node for node in candidates if node.slots >= slots]
    if len(large_enough) < node_count:
        tasks, nodes = counted(request.tasks, "task"), counted(len(candidates), "node")
        raise errors.PbsError(1, f"there is no room for {tasks} on {nodes}")

    def drawbacks(node: NodeResources) -> tuple[bool, bool, float]:
        is_reserved = any(other.start < end and start < other.end for other in node.reserved)
        free_from = max([start, *(run.end for run in node.running)])
        return is_reserved, not node.in_service, free_from

    # Among equal nodes the last ones are chosen, because jobs are the least likely to get those.
    large_enough.reverse()
    chosen = sorted(large_enough, key=drawbacks)[:node_count]
    return sorted(chosen, key=lambda node: node.name), slots


def _matching_nodes(cluster: Cluster, request: Reserve) -> list[NodeResources]:
    """Returns the nodes that match the request's host patterns, and that have its features."""
    all_nodes = cluster.scheduler.context(cluster.now.wall).node_names
    try:
        patterns = value_types.patterns(" ".join(request.hosts))
    except ValueError as error:
        raise errors.PbsError(1, one_line(str(error))) from None
    if unmatched := all_nodes.unmatched(patterns):
        raise errors.PbsError(1, f"no node matches '{one_line(unmatched[0][:200])}'")
    nodes = all_nodes.matching(patterns, request.features)
    if not nodes:
        raise errors.PbsError(1, "none of those nodes has all the features")
    return nodes


def _with_queues_as_classes(
    cluster: Cluster, access: dict[CredentialKind, list[str]]
) -> dict[CredentialKind, list[str]]:
    """Moves each QOS entry that names a queue, and no QOS, to the list of classes.

    This is because Maui's `setres -q` takes the names of queues.
    """
    qos_names = cluster.scheduler.policy.sections.get("QOSCFG", {})
    lists: dict[CredentialKind, list[str]] = {
        kind: list(entries) for kind, entries in access.items() if kind is not CredentialKind.QOS
    }
    for entry in access.get(CredentialKind.QOS, ()):
        name = _without_modifiers(entry)
        is_queue = name in cluster.queues and name not in qos_names
        kind = CredentialKind.CLASS if is_queue else CredentialKind.QOS
        lists.setdefault(kind, []).append(entry)
    return lists


def _without_modifiers(entry: str) -> str:
    """Returns the name in an entry of an access list, without the signs that Maui allows."""
    return entry.lstrip("!^*").rstrip("+-=!^*")


def _new_name(cluster: Cluster, request: Reserve) -> str:
    """Returns an unused name such as `ada.0`. Its stem is as given, or a user's name, or SYSTEM."""
    scheduler = cluster.scheduler
    reservations = scheduler.settings.reservations
    users = (entry.rstrip("+-=") for entry in request.access.get(CredentialKind.USER, ()))
    stem = request.name or next(filter(node_spec.NAME.fullmatch, users), "SYSTEM")
    if not node_spec.NAME.fullmatch(stem):
        raise errors.PbsError(1, f"'{one_line(stem[:200])}' cannot be a reservation's name")
    if stem in scheduler.policy.sections.get("SRCFG", ()):
        raise errors.PbsError(1, f"a standing reservation is called {stem}")
    if len(reservations) >= _MAX_RESERVATIONS:
        raise errors.PbsError(1, f"there are {_MAX_RESERVATIONS} reservations already")
    number = 0
    while f"{stem}.{number}" in reservations:
        number += 1
    return f"{stem}.{number}"


def _request_warnings(cluster: Cluster, request: Reserve) -> Iterator[str]:
    if request.start is not None and request.start < cluster.now.wall - _LATE_START_S:
        yield "its start has passed, so it begins now"
    for entry in request.access.get(CredentialKind.CLASS, ()):
        name = _without_modifiers(entry)
        if name != "ALL" and name not in cluster.queues:
            yield f"there is no queue {one_line(name[:200])}"


def _jobs_in_the_way(
    cluster: Cluster, reservation: Reservation, nodes: list[NodeResources]
) -> list[str]:
    """Returns the ids of the jobs that may run into the reservation, and have no access to it."""
    job_ids: dict[str, None] = {}  # This is a set that keeps its order.
    for node in nodes:
        if 0 < reservation.slots <= node.slots - node.running_slots:
            continue  # The reservation fits beside the node's jobs.
        for run in node.running:
            if (
                run.end > reservation.start
                and run.job_policy
                and not run.job_policy.may_use(reservation)
            ):
                job_ids[format_id(run.number, cluster.server.name, run.element)] = None
    return list(job_ids)
