"""Carrying out qmgr's commands on the server, queues and nodes.

A command applies whole or not at all. `qmgr_attributes` has the table of the settings.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from torsion.model.run import Ending, RunEnd
from torsion.model.settings import Node, Queue, Server
from torsion.pbs import attribute_types, errors, unsupported_settings
from torsion.pbs.escaping import counted, one_line
from torsion.pbs.ids import names_server
from torsion.protocol.replies import Done
from torsion.protocol.requests import Manage
from torsion.rules import permissions
from torsion.rules.admin.qmgr_attributes import Settings, assigned
from torsion.rules.events import Caller, LogNotice
from torsion.rules.nodes import node_faults, node_state, silence
from torsion.rules.runs import end_run
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode

_OPEN_TO_OPERATORS = {"enabled", "started", "state", "note", "scheduling"}
_DECLARE_DEAD = [("state", "=", "dead")]


def manage(cluster: Cluster, caller: Caller, request: Manage) -> Done:
    """Carries out one command. A TORQUE setting that has no effect here only brings a warning."""
    permissions.require(caller, manager=_needs_manager(request))
    if request.kind != "server" and not request.names:
        raise errors.UsageError(f"Syntax error - name the {request.kind}")
    supported = []
    unsupported_warnings = {}
    for assignment in request.assignments:
        attribute = assignment[0]
        if warning := unsupported_settings.notice(request.kind, attribute):
            unsupported_warnings[attribute] = warning
        else:
            supported.append(assignment)

    handlers = {"server": _manage_server, "queue": _manage_queues, "node": _manage_nodes}
    warnings = handlers[request.kind](cluster, replace(request, assignments=supported))
    cluster.needs_scheduling = True
    if request.kind != "node":
        cluster.note_settings_changed()

    words = [request.verb, request.kind, *request.names, *map("".join, request.assignments)]
    cluster.effects.append(LogNotice(one_line(f"{' '.join(words)}, at request of {caller.title}")))
    return Done(warnings=[*warnings, *unsupported_warnings.values()])


def find_queue(cluster: Cluster, name: str) -> Queue:
    if name not in cluster.queues:
        raise errors.refusal(errors.UNKNOWN_QUEUE)
    return cluster.queues[name]


def find_node(cluster: Cluster, name: str) -> LiveNode:
    """Returns a node or a login host, both of which qmgr calls nodes."""
    if name not in cluster.hosts:
        raise errors.refusal(errors.UNKNOWN_NODE, detail="MSG=cannot locate specified node")
    return cluster.hosts[name]


def _needs_manager(request: Manage) -> bool:
    if request.verb not in ("set", "unset") or request.assignments == _DECLARE_DEAD:
        return True
    return not _attributes_in(request) <= _OPEN_TO_OPERATORS


def _attributes_in(request: Manage) -> set[str]:
    return {attribute.lower() for attribute, _, _ in request.assignments}


def _with_assignments(cluster: Cluster, record: Settings, request: Manage) -> Settings:
    """Returns a copy of the record with all the request's changes."""
    for attribute, operator, text in request.assignments:
        if request.verb == "unset":
            operator = ""
        # A command may declare an extra resource, and then use it in its next assignment.
        server = record if isinstance(record, Server) else cluster.server
        record = assigned(record, attribute, operator, text, server.extra_resc)
    return record


def _checked_name(name: str) -> str:
    try:
        return attribute_types.name(name)
    except ValueError as error:
        raise errors.refusal(errors.BAD_REQUEST, str(error)) from None


# The server. Each of the three `_manage` functions returns the warnings for the reply.


def _manage_server(cluster: Cluster, request: Manage) -> list[str]:
    old = cluster.server
    if request.verb in ("create", "delete"):
        raise errors.refusal(errors.BAD_REQUEST, f"qmgr cannot {request.verb} a server")
    if not all(names_server(name, old.name) for name in request.names):
        raise errors.refusal(errors.BAD_REQUEST, f"this server is {old.name}")
    new = _with_assignments(cluster, old, request)
    if new.next_job_number < old.next_job_number:
        cause = f"ids are never given out twice, so it cannot go below {old.next_job_number}"
        raise errors.refusal(errors.BAD_VALUE, cause, detail="for next_job_number")
    _check_dropped_resources_unused(cluster, old, new)
    cluster.server = new
    cluster.changes.server = new
    # A host takes some of its settings from the server.
    for host in cluster.hosts.values():
        node_state.define(cluster, host.record)
    return list(_server_warnings(cluster, old, new))


def _check_dropped_resources_unused(cluster: Cluster, old: Server, new: Server) -> None:
    """Refuses to drop a resource from `extra_resc` while a default or a limit still names it."""
    dropped = set(old.extra_resc).difference(new.extra_resc)
    all_settings: list[Server | Queue] = [new, *cluster.queues.values()]
    for settings in all_settings:
        if still_used := dropped & {*settings.resources_default, *settings.resources_max}:
            cause = f"{settings.name} still has a default or limit for {min(still_used)}"
            raise errors.refusal(errors.BAD_VALUE, cause, detail="for extra_resc")


def _server_warnings(cluster: Cluster, old: Server, new: Server) -> Iterator[str]:
    for entry in (*new.managers, *new.operators):
        if "*" in entry and entry not in (*old.managers, *old.operators):
            advice = "for another host, name that host exactly"
            yield f"{entry} has rights on {new.name} alone; {advice}"
    if new.default_queue not in (old.default_queue, None, *cluster.queues):
        yield f"there is no queue {new.default_queue} yet"


# Queues.


def _manage_queues(cluster: Cluster, request: Manage) -> list[str]:
    planned = {name: _plan_queue(cluster, name, request) for name in request.names}
    for name, queue in planned.items():
        if queue is None:
            del cluster.queues[name]
        else:
            queue = replace(queue, modified_at=cluster.now.wall)
            cluster.queues[name] = queue
        cluster.changes.queues[name] = queue
    warnings: list[str] = []
    if "route_destinations" in _attributes_in(request):
        for queue in filter(None, planned.values()):
            warnings += _routing_warnings(cluster, queue)
    return warnings


def _plan_queue(cluster: Cluster, name: str, request: Manage) -> Queue | None:
    """Checks a command for one queue. Returns its new record, or None if it is to be deleted."""
    if request.verb == "create":
        if name in cluster.queues:
            raise errors.refusal(errors.QUEUE_EXISTS)
        if name[:1].isdigit():
            raise errors.refusal(errors.BAD_REQUEST, "a queue's name cannot start with a digit")
        return _with_assignments(cluster, Queue(_checked_name(name)), request)
    old = find_queue(cluster, name)
    if request.verb == "delete":
        if _has_jobs(cluster, name):
            raise errors.refusal(errors.QUEUE_BUSY)
        return None
    new = _with_assignments(cluster, old, request)
    if new.queue_type is not old.queue_type and _has_jobs(cluster, name):
        raise errors.refusal(errors.BAD_REQUEST, "a queue that has jobs keeps its type")
    return new


def _has_jobs(cluster: Cluster, queue_name: str) -> bool:
    """Whether a queue has jobs. A complete job counts until its nodes confirm that it is gone."""
    if cluster.jobs.unfinished.of(queue_name):
        return True
    for live in cluster.runs.unconfirmed.values():
        job = cluster.jobs.get(live.record.number)
        if job and job.request_group.queue == queue_name:
            return True
    return False


def _routing_warnings(cluster: Cluster, queue: Queue) -> Iterator[str]:
    for name in queue.route_destinations:
        _, _, server_name = name.partition("@")
        if not names_server(server_name, cluster.server.name):
            yield f"{name} is another server's queue, and jobs are routed only within this one"


# Nodes.


def _manage_nodes(cluster: Cluster, request: Manage) -> list[str]:
    names = list(dict.fromkeys(request.names))
    if request.verb == "create":
        if any(name in cluster.hosts for name in names):
            raise errors.refusal(errors.NODE_EXISTS)
        return _save_nodes(cluster, [Node(_checked_name(name)) for name in names], request)
    nodes = [find_node(cluster, name) for name in names]
    if request.verb == "delete":
        _delete_nodes(cluster, nodes)
        return []
    if request.verb == "set" and request.assignments == _DECLARE_DEAD:
        _declare_dead(cluster, nodes)
        return []
    return _save_nodes(cluster, [node.record for node in nodes], request)


def _save_nodes(cluster: Cluster, old_records: list[Node], request: Manage) -> list[str]:
    """Saves nodes with the request's changes, and returns the warnings for the reply."""
    attributes = _attributes_in(request)
    records = [_with_assignments(cluster, record, request) for record in old_records]
    for record in records:
        node = node_state.save(cluster, record)
        # This is also how `pbsnodes -c` says that a node is repaired.
        if "state" in attributes and not record.offline:
            node_faults.reinstate(cluster, node)
    warnings = []
    for record in records:
        if "gpus" in attributes and record.gpus and record.gpu_count < record.gpus:
            warnings.append(
                f"{record.name} can offer only the {counted(record.gpu_count, 'GPU')} that its"
                " pbs_mom was given in CUDA_VISIBLE_DEVICES"
            )
    for record in records:
        if record.np and record.slots < record.np:
            warnings.append(
                f"{record.name} can use only {record.slots} slots under its hard limit on open"
                " files"
            )
    return warnings


def _delete_nodes(cluster: Cluster, nodes: list[LiveNode]) -> None:
    for node in nodes:
        name = node.record.name
        if node.parts:
            remedy = f"wait for them or, if it is gone, `set node {name} state = dead`"
            raise errors.refusal(errors.BAD_REQUEST, f"{name} still has jobs; {remedy}")
        if node.connection_id is not None and not cluster.server.shared:
            cause = f"{name} would come straight back; mark it offline with pbsnodes -o"
            raise errors.refusal(errors.BAD_REQUEST, cause)
    for node in nodes:
        node_state.remove(cluster, node)


def _declare_dead(cluster: Cluster, nodes: list[LiveNode]) -> None:
    """Ends the runs on silent nodes as if the nodes had rebooted, on an admin's word."""
    for node in nodes:
        if node.answering:
            raise errors.refusal(errors.BAD_REQUEST, f"{node.record.name} is still answering")
    for node in nodes:
        node_state.disconnect(cluster, node, "it was declared dead")
        node.seen = False
        silence.note_declared_dead(cluster, node)
        for part in list(node.parts.values()):
            end_run.end_part(cluster, part, RunEnd(Ending.REBOOTED, "the node was declared dead"))
