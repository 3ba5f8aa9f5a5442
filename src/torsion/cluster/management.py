"""qmgr's changes to the server, queues and nodes. A command applies whole or not at all."""

from torsion.cluster import service
from torsion.cluster.attributes import Settings, assigned, parse_name
from torsion.cluster.events import Caller, Notice
from torsion.cluster.state import Cluster, LiveNode
from torsion.model.settings import Node, Queue
from torsion.pbs import errors
from torsion.pbs.ids import names_server
from torsion.pbs.text import one_line
from torsion.wire.requests import Done, Manage


def manage(cluster: Cluster, caller: Caller, request: Manage) -> Done:
    if not caller.manager:
        raise errors.refusal(errors.UNAUTHORIZED, detail="MSG=error in permissions (PERM_OPorMGR)")
    if request.kind != "server" and not request.names:
        raise errors.UsageError(f"Syntax error - name the {request.kind}")
    handler = {"server": _server, "queue": _queues, "node": _nodes}[request.kind]
    warnings = handler(cluster, request)
    cluster.needs_scheduling = True
    words = [request.verb, request.kind, *request.names, *map("".join, request.assignments)]
    text = f"{' '.join(words)}, at request of {caller.user}@{caller.host}"
    cluster.effects.append(Notice(one_line(text)))
    return Done(warnings=warnings)


def find_queue(cluster: Cluster, name: str) -> Queue:
    if name not in cluster.queues:
        raise errors.refusal(errors.UNKNOWN_QUEUE)
    return cluster.queues[name]


def find_node(cluster: Cluster, name: str) -> LiveNode:
    if name not in cluster.nodes:
        raise errors.refusal(errors.UNKNOWN_NODE, detail="MSG=cannot locate specified node")
    return cluster.nodes[name]


def _changed(record: Settings, request: Manage) -> Settings:
    for attribute, operator, text in request.assignments:
        record = assigned(record, attribute, "" if request.verb == "unset" else operator, text)
    return record


def _new_name(name: str) -> str:
    try:
        return parse_name(name)
    except ValueError as error:
        raise errors.refusal(errors.BAD_REQUEST, str(error)) from None


def _server(cluster: Cluster, request: Manage) -> list[str]:
    old = cluster.server
    if request.verb in ("create", "delete"):
        raise errors.refusal(errors.BAD_REQUEST, f"qmgr cannot {request.verb} a server")
    if not all(names_server(name, old.name) for name in request.names):
        raise errors.refusal(errors.BAD_REQUEST, f"this server is {old.name}")
    server = _changed(old, request)
    if server.next_job_number < old.next_job_number:
        cause = f"ids are never given out twice, so it cannot go below {old.next_job_number}"
        raise errors.refusal(errors.BAD_VALUE, cause, detail="for next_job_number")
    cluster.server = cluster.changes.server = server
    if server.default_queue not in (old.default_queue, None, *cluster.queues):
        return [f"there is no queue {server.default_queue} yet"]
    return []


def _queues(cluster: Cluster, request: Manage) -> list[str]:
    changed: dict[str, Queue | None] = {}
    for name in request.names:
        if request.verb == "create":
            if name in cluster.queues:
                raise errors.refusal(errors.QUEUE_EXISTS)
            if name[:1].isdigit():
                raise errors.refusal(errors.BAD_REQUEST, "a queue's name cannot start with a digit")
            changed[name] = _changed(Queue(_new_name(name)), request)
        elif request.verb == "delete":
            find_queue(cluster, name)
            if any(job.shape.queue == name for job in cluster.jobs.values()):
                raise errors.refusal(errors.QUEUE_BUSY)
            changed[name] = None
        else:
            changed[name] = _changed(find_queue(cluster, name), request)
    cluster.changes.queues.update(changed)
    for name, queue in changed.items():
        if queue:
            cluster.queues[name] = queue
        else:
            del cluster.queues[name]
    return []


def _nodes(cluster: Cluster, request: Manage) -> list[str]:
    names = list(dict.fromkeys(request.names))
    if request.verb == "delete":
        doomed = [find_node(cluster, name) for name in names]
        for name in names:
            if cluster.capacity.rooms[name].taken:
                raise errors.refusal(errors.BAD_REQUEST, f"{name} still has jobs")
        for node in doomed:
            service.remove(cluster, node)
        return []
    if request.verb == "create":
        if any(name in cluster.nodes for name in names):
            raise errors.refusal(errors.NODE_EXISTS)
        records = [Node(_new_name(name)) for name in names]
    else:
        records = [find_node(cluster, name).record for name in names]
    records = [_changed(record, request) for record in records]
    for record in records:
        service.save(cluster, record)
    return [
        f"{record.name} can use only {record.slots} slots under its hard limit on open files"
        for record in records
        if record.np and record.slots < record.np
    ]
