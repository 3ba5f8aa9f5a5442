"""The server, queues and nodes, as qmgr and pbsnodes show them."""

from collections import Counter

from torsion import __version__
from torsion.cluster import attributes, enrolment, reasons, rights
from torsion.cluster.events import Caller
from torsion.cluster.management import find_node, find_queue
from torsion.cluster.state import Cluster, LiveNode
from torsion.model.settings import Queue, Server
from torsion.pbs import errors
from torsion.pbs.ids import format_id, names_server
from torsion.pbs.text import one_line
from torsion.server.engine import Engine
from torsion.server.job_views import slot_list
from torsion.wire.requests import Describe, Description, Descriptions, Tokens

_STATE_NAMES = {
    "T": "Transit",
    "Q": "Queued",
    "H": "Held",
    "W": "Waiting",
    "R": "Running",
    "E": "Exiting",
    "C": "Complete",
}


def describe(engine: Engine, request: Describe, now: float) -> Descriptions:
    wanted = {name.lower() for name in request.attributes}
    for name in wanted:
        attributes.check_known("node" if request.kind == "login" else request.kind, name)
    objects = _objects(engine, request, now)
    for each in objects if wanted else ():
        each.attributes, each.settings = (
            [pair for pair in pairs if wanted & {pair[0], pair[0].partition(".")[0]}]
            for pairs in (each.attributes, each.settings)
        )
    return Descriptions(objects, _alerts(engine.cluster))


def tokens(cluster: Cluster, caller: Caller, addresses: list[str], fingerprint: bytes) -> Tokens:
    rights.require(caller, manager=True)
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
        if not enrolment.why_spent(token, cluster.now.wall)
    ]
    return Tokens(addresses, fingerprint, rows)


def _alerts(cluster: Cluster) -> list[str]:
    """What an admin should know that no node's own entry says."""
    alerts = [
        enrolment.describe_refusal(cluster, name)
        for name in cluster.refusals
        if name not in cluster.nodes or cluster.nodes[name].ready
    ]
    if count := cluster.mass_silence:
        alerts.append(f"{count} nodes are silent together, so no job is given up for lost")
    return alerts


def _objects(engine: Engine, request: Describe, now: float) -> list[Description]:
    cluster = engine.cluster
    if request.kind == "node":
        return [_node(cluster, node) for node in _nodes(cluster, request.names)]
    if request.kind == "login":
        return [_node(cluster, it) for it in cluster.hosts.values() if it.record.submit_only]
    counts = engine.store.job_counts(now - cluster.server.keep_completed)
    if request.kind == "queue":
        queues = [find_queue(cluster, name) for name in request.names or sorted(cluster.queues)]
        return [_with_counts(queue, counts) for queue in queues]
    if not all(names_server(name, cluster.server.name) for name in request.names):
        raise errors.refusal(errors.BAD_REQUEST, f"this server is {cluster.server.name}")
    server = _with_counts(cluster.server, counts)
    state = "Active" if cluster.server.scheduling else "Idle"
    server.attributes = [("server_state", state), *server.attributes, ("pbs_version", __version__)]
    return [server]


def _with_counts(record: Server | Queue, counts: dict[tuple[str, str], int]) -> Description:
    by_state: Counter[str] = Counter()
    for (queue, state), count in counts.items():
        if isinstance(record, Server) or queue == record.name:
            by_state[state] += count
    state_count = "".join(f"{name}:{by_state[state]} " for state, name in _STATE_NAMES.items())
    settings = list(attributes.shown(record))
    totals = [("total_jobs", str(by_state.total())), ("state_count", state_count)]
    return Description(record.name, settings[:1] + totals + settings[1:], settings)


def _nodes(cluster: Cluster, names: list[str]) -> list[LiveNode]:
    """A name that starts with a colon is a property."""
    everyone = [cluster.nodes[name] for name in sorted(cluster.nodes)]
    found = []
    for name in names:
        having = [
            node for node in everyone if name[:1] == ":" and name[1:] in node.record.properties
        ]
        found += having or [find_node(cluster, name)]
    return found if names else everyone


def _node(cluster: Cluster, node: LiveNode) -> Description:
    record = node.record
    settings = list(attributes.shown(record))
    server = cluster.server.name
    jobs = (
        f"{slot_list(run.allotments[rank].slots)}/{format_id(run.number, server, run.element)}"
        for run, rank in ((part.live.record, part.rank) for part in node.parts.values())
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
        "comment": reasons.why_unwell(cluster, node)
        or "; ".join(one_line(why) for _, why in node.shunned.values()),
    }
    shown = dict(shown, **{name: text for name, text in settings if name not in shown})
    return Description(record.name, [(key, text) for key, text in shown.items() if text], settings)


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
