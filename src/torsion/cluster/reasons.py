"""Why a job is not running. Worked out when someone asks, never stored."""

from collections.abc import Iterable

from msgspec.structs import replace

from torsion.cluster import dependencies, enrolment
from torsion.cluster.state import Cluster, LiveNode, LiveRun
from torsion.model.job import Job
from torsion.model.request import Chunk, Request
from torsion.model.run import RunPhase
from torsion.pbs.text import counted, listed, one_line
from torsion.pbs.units import format_size
from torsion.scheduler.placement import fits_when_idle, memory_of, place

_HOLD_NAMES = {"s": "system", "o": "operator", "u": "user"}
_MOST_NAMED = 3


def why_waiting(cluster: Cluster, job: Job, holds: str, throttled: bool) -> str:
    if holds:
        names = " and ".join(_HOLD_NAMES[kind] for kind in holds)
        flag = "" if holds == "u" else f" -h {holds}"
        return f"Not Running: it has a {names} hold; release it with qrls{flag}"
    if job.awaits:
        more = " and more" if len(job.awaits) > _MOST_NAMED else ""
        awaited = dependencies.describe(cluster, job.awaits[:_MOST_NAMED])
        return f"Not Running: it waits for {awaited}{more}"
    if job.number in cluster.deferred:
        return "Not Running: its start has failed again, so other jobs go first for a moment"
    if throttled and job.array and job.array.limit:
        return f"Not Running: its array may run {counted(job.array.limit, 'element')} at a time"
    return f"Not Running: {_why_not_placed(cluster, job)}"


def about_run(cluster: Cluster, live: LiveRun) -> str:
    """Empty when all is well."""
    run, parts = live.record, live.parts.values()
    if run.phase is RunPhase.STOPPING:
        why = run.stop_reason or (run.result and run.result.note) or "the script has ended"
        nodes = listed([part.node.record.name for part in parts])
        return f"{why}; its processes are being killed on {nodes}"
    if not run.launched:
        awaited = listed([part.node.record.name for part in parts if not part.prepared])
        return f"Starting: it waits for {awaited} to be ready"
    silent = [part.node for part in parts if not part.node.answering]
    if not silent:
        return ""
    silent_s = cluster.now.uptime - silent[0].heard_at
    names = listed([node.record.name for node in silent])
    verb = "has" if len(silent) == 1 else "have"
    return f"{names} {verb} been silent for {silent_s:.0f} s; the job may still be running"


def why_impossible(cluster: Cluster, request: Request) -> str:
    """Empty if the defined nodes, up or down, could satisfy the request."""
    rooms = cluster.capacity.rooms.values()
    if fits_when_idle(request, rooms):
        return ""
    for chunk in request.chunks:
        named = [room for room in rooms if room.names.issuperset(chunk.names)]
        if not named:
            return f"no node has the name or property {' and '.join(chunk.names)}"
        widest = max(room.slots for room in named)
        if chunk.slots > widest:
            return f"it needs {chunk.slots} slots on one node, and the most is {widest}"
        if chunk.gpus > (most_gpus := max(room.gpus for room in named)):
            return f"it needs {counted(chunk.gpus, 'GPU')} on one node, and the most is {most_gpus}"
        needed = memory_of(request, chunk)
        if not any(room.has_in_all(chunk.slots, needed, 0) for room in named):
            most_mb = (
                max(room.memory_bytes or 0 for room in named if room.slots >= chunk.slots) >> 20
            )
            return f"it needs {format_size(needed)} on one node, and the most is {most_mb}mb"
    if not all(chunk.scattered for chunk in request.chunks):
        slots = sum(room.slots for room in rooms)
        return (
            f"it needs {counted(request.slots, 'slot')} that suit it, and there are {slots} in all"
        )
    wanted = counted(sum(chunk.count for chunk in request.chunks), "different node")
    return f"it needs {wanted} that suit it, and the cluster has {counted(len(rooms), 'node')}"


def why_unwell(cluster: Cluster, node: LiveNode) -> str:
    name, silent_s = node.record.name, cluster.now.uptime - node.heard_at
    if not node.ready and name in cluster.refusals:
        return f"down ({enrolment.describe_refusal(cluster, name)})"
    if not node.answering:
        failure = f"; {one_line(node.trouble)}" if node.rest_s else ""
        if node.ready:
            return f"silent (for {silent_s:.0f} s{failure})"
        if cluster.server.shared and node.record.key is None:
            return "down (it has not joined yet)"
        return f"down (its pbs_mom is not connected{failure})"
    if node.load.trouble:
        return f"withdrawn ({one_line(node.load.trouble)})"
    return f"resting ({one_line(node.trouble)})" if node.resting_until is not None else ""


def _why_closed(cluster: Cluster, node: LiveNode, user: str) -> str:
    if node.record.offline:
        return f"offline ({one_line(node.record.note)})" if node.record.note else "offline"
    if node.well and user in node.shunned:
        return f"unable to run it ({one_line(node.shunned[user][1])})"
    return why_unwell(cluster, node)


def _why_not_placed(cluster: Cluster, job: Job) -> str:
    request, user, queue = job.shape.request, job.shape.user, cluster.queues[job.shape.queue]
    if not cluster.server.scheduling:
        return "scheduling is turned off on the server"
    if not queue.started:
        return f"queue {queue.name} is stopped"
    if not cluster.nodes:
        return "no node is defined"
    if cause := why_impossible(cluster, request):
        return cause
    usable = [room for room in cluster.capacity.in_service() if user not in room.shunned]
    if fits_when_idle(request, usable):
        return _what_is_taken(cluster, request, user)
    out = [
        node
        for name, node in cluster.nodes.items()
        if (not node.in_service or user in node.shunned)
        and any(cluster.capacity.rooms[name].names.issuperset(it.names) for it in request.chunks)
    ]
    named = [f"{it.record.name} is {_why_closed(cluster, it, user)}" for it in out[:_MOST_NAMED]]
    return "; ".join(named) + (" and more are out" if len(out) > _MOST_NAMED else "")


def _what_is_taken(cluster: Cluster, request: Request, user: str) -> str:
    """Finds out by asking for less and less."""

    def fits(chunks: Iterable[Chunk], memory_bytes: int = 0, exclusive: bool = False) -> bool:
        lesser = Request(tuple(chunks), memory_bytes, exclusive=exclusive)
        return place(lesser, cluster.capacity.open, user) is not None

    if fits(request.chunks, request.memory_bytes, request.exclusive):
        return "it is about to start, unless earlier jobs take the free slots"
    if fits(request.chunks, request.memory_bytes):
        return "it waits for nodes that it can have to itself"
    if fits(replace(chunk, memory_bytes=0) for chunk in request.chunks):
        by_chunk = sum(chunk.count * chunk.memory_bytes for chunk in request.chunks)
        return f"it waits for {format_size(request.memory_bytes or by_chunk)} of memory to be free"
    if fits(replace(chunk, memory_bytes=0, gpus=0) for chunk in request.chunks):
        return f"it waits for {counted(request.gpus, 'GPU')} to be free"
    return f"it waits for {counted(request.slots, 'slot')} to be free"
