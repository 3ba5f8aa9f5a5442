"""qmgr's changes to the server, queues and nodes. A command applies whole or not at all."""

from msgspec.structs import replace

from torsion.model.run import Ending, RunEnd
from torsion.model.settings import Node, Queue, Server
from torsion.pbs import attribute_types, errors, unsupported_settings
from torsion.pbs.escaping import counted, one_line
from torsion.pbs.ids import names_server
from torsion.protocol.replies import Done
from torsion.protocol.requests import Manage
from torsion.rules import permissions
from torsion.rules.admin.attributes import Settings, assigned
from torsion.rules.events import Caller, LogNotice
from torsion.rules.nodes import node_faults, node_state, silence
from torsion.rules.runs import end_run
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode

_OPEN_TO_OPERATORS = {"enabled", "started", "state", "note", "scheduling"}
_DECLARED_DEAD = [("state", "=", "dead")]


def manage(cluster: Cluster, caller: Caller, request: Manage) -> Done:
    attributes = {attribute.lower() for attribute, _, _ in request.assignments}
    routine = request.verb in ("set", "unset") and attributes <= _OPEN_TO_OPERATORS
    permissions.require(caller, manager=not routine or request.assignments == _DECLARED_DEAD)
    if request.kind != "server" and not request.names:
        raise errors.UsageError(f"Syntax error - name the {request.kind}")
    handler = {"server": _server, "queue": _queues, "node": _nodes}[request.kind]
    notices = {
        name: unsupported_settings.notice(request.kind, name) for name, _, _ in request.assignments
    }
    effective = [each for each in request.assignments if not notices[each[0]]]
    warnings = handler(cluster, replace(request, assignments=effective))
    warnings += filter(None, notices.values())
    cluster.needs_scheduling = True
    if request.kind != "node":
        cluster.reconsider()
    words = [request.verb, request.kind, *request.names, *map("".join, request.assignments)]
    text = f"{' '.join(words)}, at request of {caller.title}"
    cluster.effects.append(LogNotice(one_line(text)))
    return Done(warnings=warnings)


def find_queue(cluster: Cluster, name: str) -> Queue:
    if name not in cluster.queues:
        raise errors.refusal(errors.UNKNOWN_QUEUE)
    return cluster.queues[name]


def find_node(cluster: Cluster, name: str) -> LiveNode:
    """Or a login host."""
    if name not in cluster.hosts:
        raise errors.refusal(errors.UNKNOWN_NODE, detail="MSG=cannot locate specified node")
    return cluster.hosts[name]


def _changed(cluster: Cluster, record: Settings, request: Manage) -> Settings:
    for attribute, operator, text in request.assignments:
        operator = "" if request.verb == "unset" else operator
        declared = (record if isinstance(record, Server) else cluster.server).extra_resc
        record = assigned(record, attribute, operator, text, declared)
    return record


def _new_name(name: str) -> str:
    try:
        return attribute_types.name(name)
    except ValueError as error:
        raise errors.refusal(errors.BAD_REQUEST, str(error)) from None


def _server(cluster: Cluster, request: Manage) -> list[str]:
    old = cluster.server
    if request.verb in ("create", "delete"):
        raise errors.refusal(errors.BAD_REQUEST, f"qmgr cannot {request.verb} a server")
    if not all(names_server(name, old.name) for name in request.names):
        raise errors.refusal(errors.BAD_REQUEST, f"this server is {old.name}")
    server = _changed(cluster, old, request)
    if server.next_job_number < old.next_job_number:
        cause = f"ids are never given out twice, so it cannot go below {old.next_job_number}"
        raise errors.refusal(errors.BAD_VALUE, cause, detail="for next_job_number")
    everywhere: list[Server | Queue] = [server, *cluster.queues.values()]
    for settings in everywhere:
        used = {*settings.resources_default, *settings.resources_max}
        if dropped := used.intersection(old.extra_resc).difference(server.extra_resc):
            cause = f"{settings.name} still has a default or limit for {min(dropped)}"
            raise errors.refusal(errors.BAD_VALUE, cause, detail="for extra_resc")
    cluster.server = cluster.changes.server = server
    for host in cluster.hosts.values():
        node_state.define(cluster, host.record)
    warnings = [
        f"{entry} has rights on {server.name} alone; for another host, name that host exactly"
        for entry in (*server.managers, *server.operators)
        if "*" in entry and entry not in (*old.managers, *old.operators)
    ]
    if server.default_queue not in (old.default_queue, None, *cluster.queues):
        warnings.append(f"there is no queue {server.default_queue} yet")
    return warnings


def _queues(cluster: Cluster, request: Manage) -> list[str]:
    changed: dict[str, Queue | None] = {}
    for name in request.names:
        if request.verb == "create":
            if name in cluster.queues:
                raise errors.refusal(errors.QUEUE_EXISTS)
            if name[:1].isdigit():
                raise errors.refusal(errors.BAD_REQUEST, "a queue's name cannot start with a digit")
            changed[name] = _changed(cluster, Queue(_new_name(name)), request)
        elif request.verb == "delete":
            find_queue(cluster, name)
            if _is_busy(cluster, name):
                raise errors.refusal(errors.QUEUE_BUSY)
            changed[name] = None
        else:
            changed[name] = new = _changed(cluster, old := find_queue(cluster, name), request)
            if new.queue_type is not old.queue_type and _is_busy(cluster, name):
                raise errors.refusal(errors.BAD_REQUEST, "a queue that has jobs keeps its type")
    for name, queue in changed.items():
        if queue:
            cluster.queues[name] = queue = replace(queue, modified_at=cluster.now.wall)
        else:
            del cluster.queues[name]
        cluster.changes.queues[name] = queue
    return [
        f"{name} is another server's queue, and jobs are routed only within this one"
        for queue in changed.values()
        if queue and "route_destinations" in {each[0].lower() for each in request.assignments}
        for name in queue.route_destinations
        if not names_server(name.partition("@")[2], cluster.server.name)
    ]


def _is_busy(cluster: Cluster, queue: str) -> bool:
    """A complete job still counts until its nodes have confirmed that it is gone."""
    lingering = (cluster.jobs.get(live.record.number) for live in cluster.runs.unconfirmed.values())
    return bool(cluster.jobs.unfinished.of(queue)) or any(
        job and job.shape.queue == queue for job in lingering
    )


def _nodes(cluster: Cluster, request: Manage) -> list[str]:
    names = list(dict.fromkeys(request.names))
    if request.verb == "delete":
        _delete_nodes(cluster, [find_node(cluster, name) for name in names])
        return []
    if request.verb == "set" and request.assignments == _DECLARED_DEAD:
        _declare_dead(cluster, [find_node(cluster, name) for name in names])
        return []
    if request.verb == "create":
        if any(name in cluster.hosts for name in names):
            raise errors.refusal(errors.NODE_EXISTS)
        records = [Node(_new_name(name)) for name in names]
    else:
        records = [find_node(cluster, name).record for name in names]
    records = [_changed(cluster, record, request) for record in records]
    for record in records:
        node = node_state.save(cluster, record)
        if not record.offline and any(each[0].lower() == "state" for each in request.assignments):
            node_faults.reinstate(cluster, node)
    sets_gpus = any(each[0].lower() == "gpus" for each in request.assignments)
    return [
        f"{record.name} can offer only the {counted(record.gpu_count, 'GPU')} that its pbs_mom"
        " was given in CUDA_VISIBLE_DEVICES"
        for record in records
        if sets_gpus and record.gpus and record.gpu_count < record.gpus
    ] + [
        f"{record.name} can use only {record.slots} slots under its hard limit on open files"
        for record in records
        if record.np and record.slots < record.np
    ]


def _delete_nodes(cluster: Cluster, nodes: list[LiveNode]) -> None:
    for node in nodes:
        name = node.record.name
        if node.parts:
            remedy = f"wait for them or, if it is gone, `set node {name} state = dead`"
            raise errors.refusal(errors.BAD_REQUEST, f"{name} still has jobs; {remedy}")
        if node.link is not None and not cluster.server.shared:
            cause = f"{name} would come straight back; mark it offline with pbsnodes -o"
            raise errors.refusal(errors.BAD_REQUEST, cause)
    for node in nodes:
        node_state.remove(cluster, node)


def _declare_dead(cluster: Cluster, nodes: list[LiveNode]) -> None:
    for node in nodes:
        if node.answering:
            raise errors.refusal(errors.BAD_REQUEST, f"{node.record.name} is still answering")
    for node in nodes:
        node_state.drop_link(cluster, node, "it was declared dead")
        node.seen = False
        silence.note_declared_dead(cluster, node)
        for part in list(node.parts.values()):
            end_run.end_part(cluster, part, RunEnd(Ending.REBOOTED, "the node was declared dead"))
