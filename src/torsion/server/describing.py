"""The server, queues and nodes, as qmgr and pbsnodes show them."""

from collections import Counter

from torsion import __version__
from torsion.cluster import attributes, reasons
from torsion.cluster.management import find_node, find_queue
from torsion.cluster.state import Cluster, LiveNode
from torsion.model.settings import Queue, Server
from torsion.pbs import errors
from torsion.pbs.ids import format_id, names_server
from torsion.pbs.text import one_line
from torsion.server.engine import Engine
from torsion.server.job_views import slot_list
from torsion.wire.requests import Describe, Description, Descriptions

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
        attributes.check_known(request.kind, name)
    objects = _objects(engine, request, now)
    for each in objects if wanted else ():
        each.attributes, each.settings = (
            [pair for pair in pairs if wanted & {pair[0], pair[0].partition(".")[0]}]
            for pairs in (each.attributes, each.settings)
        )
    return Descriptions(objects)


def _objects(engine: Engine, request: Describe, now: float) -> list[Description]:
    cluster = engine.cluster
    if request.kind == "node":
        return [_node(cluster, node) for node in _nodes(cluster, request.names)]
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
        f"{slot_list(run.allotments[0].slots)}/{format_id(run.number, server, run.element)}"
        for run in (live.record for live in node.runs.values())
    )
    shown = {
        "state": _node_state(cluster, node),
        "power_state": "Running",
        "np": str(record.slots),
        "properties": ",".join(record.properties),
        "ntype": "cluster",
        "jobs": ",".join(jobs),
        "status": _status(node),
        "note": record.note,
        "comment": "" if record.offline else reasons.why_out_of_service(node),
    }
    return Description(record.name, [(key, text) for key, text in shown.items() if text], settings)


def _node_state(cluster: Cluster, node: LiveNode) -> str:
    room = cluster.capacity.rooms[node.record.name]
    states = {
        "down": not node.ready or node.resting_until is not None,
        "offline": node.record.offline,
        "job-exclusive": len(room.taken) >= room.slots,
    }
    return ",".join(name for name, holds in states.items() if holds) or "free"


def _status(node: LiveNode) -> str:
    hardware = node.record.hardware
    if not node.ready or hardware is None:
        return ""
    status = {
        "opsys": "linux",
        "uname": one_line(hardware.uname).replace(",", ""),
        "nsessions": len(node.runs),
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
