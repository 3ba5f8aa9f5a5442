"""The server, queues and nodes, as qmgr and pbsnodes show them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Generator, Iterator

from torsion import __version__
from torsion.model.run import RunPhase
from torsion.model.settings import NO_CRIU, Node, Queue, Server
from torsion.pbs import errors, unsupported_settings
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import format_id, names_server
from torsion.protocol.replies import AttributesPage, ObjectAttributes, Tokens
from torsion.protocol.requests import GetAttributes
from torsion.rules import permissions
from torsion.rules.admin import attributes
from torsion.rules.admin.qmgr import find_node, find_queue
from torsion.rules.checkpoint import mechanisms
from torsion.rules.events import Caller
from torsion.rules.explain import resource_reason
from torsion.rules.nodes import join_cluster, silence
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.server.commit.engine import Engine
from torsion.server.formats.qstat_attributes import slot_list
from torsion.server.queries import job_counts
from torsion.server.queries.job_counts import QueueCounts

_STATE_NAMES = {
    "T": "Transit",
    "Q": "Queued",
    "H": "Held",
    "W": "Waiting",
    "R": "Running",
    "E": "Exiting",
    "C": "Complete",
}
# The attributes that are worked out from all the jobs.
_COUNTED = {"total_jobs", "state_count", "resources_assigned"}
_OBJECTS_PER_STEP = 50
# A page of nodes ends at so many nodes, or at so many runs on them.
_PAGE_NODES, _PAGE_RUNS = 200, 2000


def describe(
    engine: Engine, request: GetAttributes, now: float
) -> Generator[None, None, AttributesPage]:
    """Yields between steps, so that the server can answer others meanwhile."""
    cluster, wanted = engine.cluster, {name.lower() for name in request.attributes}
    kind = "node" if request.kind == "login" else request.kind
    for name in wanted:
        attributes.check_known(kind, name)
    resume = None
    if request.kind == "login":
        found = (_node(cluster, it) for it in list(cluster.hosts.values()) if it.record.submit_only)
    elif request.kind == "node":
        nodes, resume = _nodes(cluster, request)
        found = (_node(cluster, node) for node in nodes)
    else:
        records = _queues_or_server(cluster, request)
        loads: defaultdict[str, QueueCounts] = defaultdict(QueueCounts)
        if not wanted or any(name.partition(".")[0] in _COUNTED for name in wanted):
            loads = yield from job_counts.count(engine, now)
        found = (_with_load(record, loads) for record in records)
    objects = yield from _in_steps(found, wanted)
    notices = [unsupported_settings.notice(kind, name) for name in sorted(wanted) if kind != "node"]
    alerts = [] if request.resume else _alerts(cluster)
    return AttributesPage(objects, list(filter(None, notices)) or alerts, resume)


def _in_steps(
    found: Iterator[ObjectAttributes], wanted: set[str]
) -> Generator[None, None, list[ObjectAttributes]]:
    objects: list[ObjectAttributes] = []
    for each in found:
        if wanted:
            each.attributes = [it for it in each.attributes if _is_among(it[0], wanted)]
            each.settings = [it for it in each.settings if _is_among(it[0], wanted)]
        objects.append(each)
        if len(objects) % _OBJECTS_PER_STEP == 0:
            yield
    return objects


def _is_among(attribute: str, wanted: set[str]) -> bool:
    return not wanted.isdisjoint((attribute.lower(), attribute.partition(".")[0]))


def tokens(cluster: Cluster, caller: Caller, addresses: list[str], fingerprint: bytes) -> Tokens:
    permissions.require(caller, manager=True)
    rows: list[tuple[str, ...]] = [
        (
            token.name,
            token.role.value,
            one_line(token.names) + " (rejoin)" * token.rejoin,
            "unlimited" if token.uses is None else str(token.uses),
            "never" if token.expires_at is None else str(int(token.expires_at)),
            token.made_by,
        )
        for token in cluster.tokens.values()
        if not join_cluster.why_spent(token, cluster.now.wall)
    ]
    return Tokens([*addresses, *cluster.standby_addresses], fingerprint, rows)


def _alerts(cluster: Cluster) -> list[str]:
    """What an admin should know that no node's own entry says."""
    alerts = [
        join_cluster.describe_refusal(cluster, name)
        for name in cluster.hosts.refusals
        if name not in cluster.nodes or cluster.nodes[name].ready
    ]
    if paused := silence.alert(cluster):
        alerts.append(paused)
    return alerts


def _queues_or_server(cluster: Cluster, request: GetAttributes) -> list[Server | Queue]:
    if request.kind == "queue":
        return [find_queue(cluster, name) for name in request.names or sorted(cluster.queues)]
    if not all(names_server(name, cluster.server.name) for name in request.names):
        raise errors.refusal(errors.BAD_REQUEST, f"this server is {cluster.server.name}")
    return [cluster.server]


def _with_load(record: Server | Queue, loads: defaultdict[str, QueueCounts]) -> ObjectAttributes:
    load = loads["" if isinstance(record, Server) else record.name]
    state_count = "".join(f"{name}:{load.states[state]} " for state, name in _STATE_NAMES.items())
    values, settings = _settings(record)
    first = 1 + any(name == "Priority" for name, _ in values)
    values[first:first] = [("total_jobs", str(load.states.total())), ("state_count", state_count)]
    facts = {
        "mtime": isinstance(record, Queue) and int(record.modified_at),
        "resources_assigned.nodect": load.nodes,
        "resources_assigned.mem": load.memory_bytes and f"{load.memory_bytes}b",
    }
    last = len(values) - sum(name in ("enabled", "started") for name, _ in values)
    values[last:last] = [(name, str(value)) for name, value in facts.items() if value]
    if isinstance(record, Server):
        state = "Active" if record.scheduling else "Idle"
        values = [("server_state", state), *values, ("pbs_version", __version__)]
    return ObjectAttributes(record.name, values, settings)


def _settings(
    record: Server | Queue | Node,
) -> tuple[list[tuple[str, str]], list[tuple[str, str, str]]]:
    """As `list` shows them, and as `print` does."""
    shown = list(attributes.shown(record))
    assignments = [
        (name, "+=" if position else "=", item)
        for name, items in shown
        for position, item in enumerate(items)
    ]
    return [(name, ",".join(items)) for name, items in shown], assignments


def _nodes(cluster: Cluster, request: GetAttributes) -> tuple[list[LiveNode], str | None]:
    """Also returns the name at which the next page begins, if there is one."""
    if request.names:
        return [node for name in request.names for node in _nodes_called(cluster, name)], None
    names = cluster.capacity.names
    if request.resume is None:
        return [cluster.nodes[name] for name in names], None
    page: list[LiveNode] = []
    runs = 0
    for position in range(bisect_left(names, request.resume), len(names)):
        if len(page) == _PAGE_NODES or runs >= _PAGE_RUNS:
            return page, names[position]
        page.append(cluster.nodes[names[position]])
        runs += len(page[-1].parts)
    return page, None


def _nodes_called(cluster: Cluster, name: str) -> list[LiveNode]:
    """A name that starts with a colon is a property."""
    if name.startswith(":"):
        nodes = (cluster.nodes[each] for each in cluster.capacity.names)
        if having := [node for node in nodes if name[1:] in node.record.properties]:
            return having
    return [find_node(cluster, name)]


def _node(cluster: Cluster, node: LiveNode) -> ObjectAttributes:
    record = node.record
    values, settings = _settings(record)
    server = cluster.server.name
    jobs = (
        f"{slot_list(run.allotments[rank].slots)}/{format_id(run.number, server, run.element)}"
        for run, rank in ((part.live.record, part.rank) for part in node.parts.values())
        if not run.suspension or run.phase is not RunPhase.ACTIVE
    )
    shown = {
        "state": _node_state(cluster, node),
        "power_state": "Running",
        "np": "" if record.submit_only else str(record.slots),
        "properties": ",".join(record.properties),
        "ntype": "login" if record.submit_only else "cluster",
        "jobs": ",".join(jobs),
        "status": _status(node),
        "note": record.note,
        "gpus": str(record.gpu_count or ""),
        "containment": one_line(record.hardware.containment) if record.hardware else "",
        "checkpointing": _checkpointing(cluster, record),
        "comment": resource_reason.remarks(cluster, node),
    }
    shown = dict(shown, **{name: text for name, text in values if name not in shown})
    return ObjectAttributes(
        record.name, [(key, text) for key, text in shown.items() if text], settings
    )


def _checkpointing(cluster: Cluster, record: Node) -> str:
    """Nothing, for the many nodes that have no criu at all."""
    hardware = record.hardware
    scripts = "site scripts" * all(mechanisms.scripts_of(cluster.server, record))
    criu = ""
    if hardware and hardware.no_criu != NO_CRIU and not record.submit_only:
        whose = "CRIU for root's jobs alone" if hardware.criu_for_root else "no CRIU"
        criu = f"{whose}: {one_line(hardware.no_criu)}" if hardware.no_criu else "CRIU"
    return "; ".join(filter(None, (scripts, criu)))


def _node_state(cluster: Cluster, node: LiveNode) -> str:
    room = cluster.capacity.rooms.get(node.record.name)
    states = {
        "down": not node.well,
        "offline": node.record.offline,
        "job-exclusive": room and room.full,
    }
    return ",".join(name for name, holds in states.items() if holds) or "free"


def _status(node: LiveNode) -> str:
    hardware = node.record.hardware
    if not node.ready or hardware is None:
        return ""
    status = {
        "opsys": "linux",
        "uname": one_line(hardware.uname).replace(",", ""),
        "nsessions": len(node.parts),
        "totmem": f"{hardware.memory_bytes >> 10}kb",
        "availmem": f"{node.load.available_bytes >> 10}kb",
        "physmem": f"{hardware.memory_bytes >> 10}kb",
        "ncpus": hardware.cores,
        "loadave": f"{node.load.average:.2f}",
        "state": "free",
        "version": one_line(hardware.version),
        "pid": node.pid,
        "rectime": int(node.reported_wall),
    }
    return ",".join(f"{name}={value}" for name, value in status.items())
