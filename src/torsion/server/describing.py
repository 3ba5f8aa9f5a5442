"""The server, queues and nodes, as qmgr and pbsnodes show them."""

from collections import Counter

from torsion import __version__
from torsion.cluster import attributes, enrolment, mechanisms, obstacles, rights
from torsion.cluster.events import Caller
from torsion.cluster.management import find_node, find_queue
from torsion.cluster.state import Cluster, LiveNode
from torsion.model.job import Job, JobState
from torsion.model.run import RunPhase
from torsion.model.settings import NO_CRIU, Node, Queue, Server
from torsion.pbs import errors, obsolete
from torsion.pbs.ids import format_id, names_server
from torsion.pbs.text import one_line
from torsion.server.engine import Engine
from torsion.server.job_attributes import slot_list
from torsion.wire.replies import Description, Descriptions, Tokens
from torsion.wire.requests import Describe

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
    kind = "node" if request.kind == "login" else request.kind
    for name in wanted:
        attributes.check_known(kind, name)
    objects = _objects(engine, request, now)
    for each in objects if wanted else ():
        each.attributes = [it for it in each.attributes if _is_among(it[0], wanted)]
        each.settings = [it for it in each.settings if _is_among(it[0], wanted)]
    notices = [obsolete.notice(kind, name) for name in sorted(wanted) if kind != "node"]
    return Descriptions(objects, list(filter(None, notices)) or _alerts(engine.cluster))


def _is_among(attribute: str, wanted: set[str]) -> bool:
    return not wanted.isdisjoint((attribute.lower(), attribute.partition(".")[0]))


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
    return Tokens([*addresses, *cluster.standby_addresses], fingerprint, rows)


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
    counts = _job_counts(engine, now)
    if request.kind == "queue":
        queues = [find_queue(cluster, name) for name in request.names or sorted(cluster.queues)]
        return [_with_counts(cluster, queue, counts) for queue in queues]
    if not all(names_server(name, cluster.server.name) for name in request.names):
        raise errors.refusal(errors.BAD_REQUEST, f"this server is {cluster.server.name}")
    server = _with_counts(cluster, cluster.server, counts)
    state = "Active" if cluster.server.scheduling else "Idle"
    server.attributes = [("server_state", state), *server.attributes, ("pbs_version", __version__)]
    return [server]


def _job_counts(engine: Engine, now: float) -> Counter[tuple[str, str]]:
    """By queue and state. An array counts by its elements."""
    cluster = engine.cluster
    finished_after = {name: now - cluster.listed_for_s(name) for name in ("", *cluster.queues)}
    counts = Counter(engine.store.job_counts(finished_after))
    for job in engine.store.listed_arrays(finished_after):
        counts.update({(job.shape.queue, state): count for state, count in _by_state(job).items()})
    return counts


def _by_state(job: Job) -> dict[str, int]:
    array = job.array
    assert array is not None
    ready = 0 if job.dependent else len(array.ready())
    if array.limit:
        ready = min(ready, max(0, array.limit - array.running))
    return {
        "W" if job.state is JobState.WAITING else "Q": ready,
        "H": len(array.waiting) - ready,
        "R": array.running,
        "C": len(array.every) - job.unfinished,
    }


def _with_counts(
    cluster: Cluster, record: Server | Queue, counts: Counter[tuple[str, str]]
) -> Description:
    def is_own(queue: str) -> bool:
        return isinstance(record, Server) or queue == record.name

    by_state: Counter[str] = Counter()
    for (queue, state), count in counts.items():
        by_state["R" if state == "S" else state] += count * is_own(queue)
    state_count = "".join(f"{name}:{by_state[state]} " for state, name in _STATE_NAMES.items())
    values, settings = _settings(record)
    first = 1 + any(name == "Priority" for name, _ in values)
    values[first:first] = [("total_jobs", str(by_state.total())), ("state_count", state_count)]
    allotments = [
        allotment
        for number, runs in cluster.runs_of.items()
        if is_own(cluster.jobs[number].shape.queue)
        for live in runs.values()
        for allotment in live.record.allotments
    ]
    facts = {
        "mtime": isinstance(record, Queue) and int(record.modified_at),
        "resources_assigned.nodect": len(allotments),
        "resources_assigned.mem": sum(allotment.memory_bytes for allotment in allotments),
    }
    last = len(values) - sum(name in ("enabled", "started") for name, _ in values)
    values[last:last] = [(it, f"{n}{'b' * it.endswith('mem')}") for it, n in facts.items() if n]
    return Description(record.name, values, settings)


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
        "comment": obstacles.remarks(cluster, node),
    }
    shown = dict(shown, **{name: text for name, text in values if name not in shown})
    return Description(record.name, [(key, text) for key, text in shown.items() if text], settings)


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
