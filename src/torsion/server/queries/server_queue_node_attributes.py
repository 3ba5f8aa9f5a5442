"""Answering `GetAttributes` and `ListTokens`: the server, its queues, its nodes and join tokens.

Attributes have the names and the order that TORQUE's qmgr and pbsnodes show.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Generator, Iterator

from torsion import __version__
from torsion.model.run import RunPhase
from torsion.model.settings import NO_CRIU, Node, Queue, Server, Token
from torsion.pbs import errors, unsupported_settings
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import format_id, names_server
from torsion.protocol.replies import AttributesPage, ObjectAttributes, Tokens
from torsion.protocol.requests import GetAttributes
from torsion.rules import permissions
from torsion.rules.admin import qmgr_attributes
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
from torsion.server.queries.job_counts import CountsByQueue, QueueCounts

_STATE_NAMES = {
    "T": "Transit",
    "Q": "Queued",
    "H": "Held",
    "W": "Waiting",
    "R": "Running",
    "E": "Exiting",
    "C": "Complete",
}
# These attributes need all the jobs to be counted.
_COUNTED_ATTRIBUTES = {"total_jobs", "state_count", "resources_assigned"}
_OBJECTS_PER_STEP = 50
# A page of nodes ends at this many nodes, or at this many runs on them.
_PAGE_NODES = 200
_PAGE_RUNS = 2000


def get_attributes(
    engine: Engine, request: GetAttributes, now: float
) -> Generator[None, None, AttributesPage]:
    """Returns the attributes of the server, of queues or of hosts. It works in steps."""
    cluster = engine.cluster
    wanted = {name.lower() for name in request.attributes}
    kind = "node" if request.kind == "login" else request.kind
    for name in wanted:
        qmgr_attributes.check_known(kind, name)

    resume = None
    if request.kind == "login":
        hosts = list(cluster.hosts.values())
        described = (_describe_node(cluster, host) for host in hosts if host.record.submit_only)
    elif request.kind == "node":
        nodes, resume = _page_of_nodes(cluster, request)
        described = (_describe_node(cluster, node) for node in nodes)
    else:
        records = _queues_or_server(cluster, request)
        counts: CountsByQueue = defaultdict(QueueCounts)
        if not wanted or any(name.partition(".")[0] in _COUNTED_ATTRIBUTES for name in wanted):
            counts = yield from job_counts.count_jobs(engine, now)
        described = (_describe_queue_or_server(record, counts) for record in records)
    objects = yield from _collect_in_steps(described, wanted)

    notices = []
    if kind != "node":
        for name in sorted(wanted):
            if notice := unsupported_settings.notice(kind, name):
                notices.append(notice)
    if not notices and not request.resume:
        notices = _alerts(cluster)
    return AttributesPage(objects, notices, resume)


def _collect_in_steps(
    described: Iterator[ObjectAttributes], wanted: set[str]
) -> Generator[None, None, list[ObjectAttributes]]:
    """Collects the objects, with only the `wanted` attributes unless that set is empty."""
    objects: list[ObjectAttributes] = []
    for item in described:
        if wanted:
            item.attributes = [row for row in item.attributes if _is_wanted(row[0], wanted)]
            item.settings = [row for row in item.settings if _is_wanted(row[0], wanted)]
        objects.append(item)
        if len(objects) % _OBJECTS_PER_STEP == 0:
            yield
    return objects


def _is_wanted(attribute: str, wanted: set[str]) -> bool:
    return attribute.lower() in wanted or attribute.partition(".")[0] in wanted


def _alerts(cluster: Cluster) -> list[str]:
    """Returns what an admin should know that is not in any node's own attributes."""
    alerts = [
        join_cluster.describe_refusal(cluster, name)
        for name in cluster.hosts.refusals
        if name not in cluster.nodes or cluster.nodes[name].ready
    ]
    if alert := silence.alert(cluster):
        alerts.append(alert)
    return alerts


def _settings_of(
    record: Server | Queue | Node,
) -> tuple[list[tuple[str, str]], list[tuple[str, str, str]]]:
    """Returns a record's settings as qmgr's `list` shows them, and as its `print` does."""
    values = []
    assignments = []
    for name, items in qmgr_attributes.shown(record):
        values.append((name, ",".join(items)))
        for position, item in enumerate(items):
            assignments.append((name, "+=" if position else "=", item))
    return values, assignments


# The server and queues


def _queues_or_server(cluster: Cluster, request: GetAttributes) -> list[Server | Queue]:
    if request.kind == "queue":
        return [find_queue(cluster, name) for name in request.names or sorted(cluster.queues)]
    if not all(names_server(name, cluster.server.name) for name in request.names):
        raise errors.refusal(errors.BAD_REQUEST, f"this server is {cluster.server.name}")
    return [cluster.server]


def _describe_queue_or_server(record: Server | Queue, by_queue: CountsByQueue) -> ObjectAttributes:
    counts = by_queue[job_counts.WHOLE_SERVER if isinstance(record, Server) else record.name]
    values, assignments = _settings_of(record)

    # TORQUE puts the counts after the first attribute, and after `Priority` if that is set.
    state_count = "".join(f"{name}:{counts.states[state]} " for state, name in _STATE_NAMES.items())
    job_totals = [("total_jobs", str(counts.states.total())), ("state_count", state_count)]
    position = 2 if any(name == "Priority" for name, _ in values) else 1
    values[position:position] = job_totals

    # It puts these just before `enabled` and `started`, which come last.
    usage = []
    if isinstance(record, Queue) and int(record.modified_at):
        usage.append(("mtime", str(int(record.modified_at))))
    if counts.nodes:
        usage.append(("resources_assigned.nodect", str(counts.nodes)))
    if counts.memory_bytes:
        usage.append(("resources_assigned.mem", f"{counts.memory_bytes}b"))
    position = len(values) - sum(name in ("enabled", "started") for name, _ in values)
    values[position:position] = usage

    if isinstance(record, Server):
        state = "Active" if record.scheduling else "Idle"
        values = [("server_state", state), *values, ("pbs_version", __version__)]
    return ObjectAttributes(record.name, values, assignments)


# Nodes


def _page_of_nodes(cluster: Cluster, request: GetAttributes) -> tuple[list[LiveNode], str | None]:
    """Returns the nodes, and the name with which the next page begins if there is one."""
    page: list[LiveNode] = []
    if request.names:
        for name in request.names:
            page += _nodes_named(cluster, name)
        return page, None
    names = cluster.resources.names
    if request.resume is None:
        return [cluster.nodes[name] for name in names], None
    run_count = 0
    for position in range(bisect_left(names, request.resume), len(names)):
        if len(page) == _PAGE_NODES or run_count >= _PAGE_RUNS:
            return page, names[position]
        node = cluster.nodes[names[position]]
        page.append(node)
        run_count += len(node.parts)
    return page, None


def _nodes_named(cluster: Cluster, name: str) -> list[LiveNode]:
    """Returns the node with this name, or for `:PROPERTY`, the nodes that have that property."""
    if name.startswith(":"):
        nodes = (cluster.nodes[node_name] for node_name in cluster.resources.names)
        if with_property := [node for node in nodes if name[1:] in node.record.properties]:
            return with_property
    return [find_node(cluster, name)]


def _describe_node(cluster: Cluster, node: LiveNode) -> ObjectAttributes:
    record = node.record
    settings, assignments = _settings_of(record)
    values = {
        "state": _node_state(cluster, node),
        "power_state": "Running",
        "np": "" if record.submit_only else str(record.slots),
        "properties": ",".join(record.properties),
        "ntype": "login" if record.submit_only else "cluster",
        "jobs": ",".join(_jobs_on_slots(cluster, node)),
        "status": _node_status(node),
        "note": record.note,
        "gpus": str(record.gpu_count or ""),
        "containment": one_line(record.hardware.containment) if record.hardware else "",
        "checkpointing": _checkpointing(cluster, record),
        "comment": resource_reason.remarks(cluster, node),
    }
    for name, text in settings:
        values.setdefault(name, text)
    shown = [(name, text) for name, text in values.items() if text]
    return ObjectAttributes(record.name, shown, assignments)


def _jobs_on_slots(cluster: Cluster, node: LiveNode) -> Iterator[str]:
    """Yields `SLOTS/ID` for each run on the node, except those that are suspended."""
    server_name = cluster.server.name
    for part in node.parts.values():
        run = part.live.record
        if not run.suspension or run.phase is not RunPhase.ACTIVE:
            slots = slot_list(run.allocations[part.rank].slots)
            yield f"{slots}/{format_id(run.number, server_name, run.element)}"


def _checkpointing(cluster: Cluster, record: Node) -> str:
    """Says how a node can checkpoint. It does not mention CRIU on the many nodes that lack it."""
    ways = []
    if all(mechanisms.scripts_of(cluster.server, record)):
        ways.append("site scripts")
    hardware = record.hardware
    if hardware and hardware.no_criu != NO_CRIU and not record.submit_only:
        if not hardware.no_criu:
            ways.append("CRIU")
        elif hardware.criu_for_root:
            ways.append(f"CRIU for root's jobs alone: {one_line(hardware.no_criu)}")
        else:
            ways.append(f"no CRIU: {one_line(hardware.no_criu)}")
    return "; ".join(ways)


def _node_state(cluster: Cluster, node: LiveNode) -> str:
    states = []
    if not node.healthy:
        states.append("down")
    if node.record.offline:
        states.append("offline")
    resources = cluster.resources.nodes.get(node.record.name)
    if resources and resources.full:
        states.append("job-exclusive")
    return ",".join(states) or "free"


def _node_status(node: LiveNode) -> str:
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


# Join tokens


def list_tokens(
    cluster: Cluster, caller: Caller, addresses: list[str], fingerprint: bytes
) -> Tokens:
    """Returns the join tokens that can still be used, and what a new token must tell its host."""
    permissions.require(caller, manager=True)
    rows = [
        _token_row(token)
        for token in cluster.tokens.values()
        if not join_cluster.why_spent(token, cluster.now.wall)
    ]
    return Tokens([*addresses, *cluster.standby_addresses], fingerprint, rows)


def _token_row(token: Token) -> tuple[str, ...]:
    names = one_line(token.names)
    if token.rejoin:
        names += " (rejoin)"
    uses = "unlimited" if token.uses is None else str(token.uses)
    expiry = "never" if token.expires_at is None else str(int(token.expires_at))
    return token.name, token.role.value, names, uses, expiry, token.made_by
