"""Why a job is not running. Worked out when someone asks, never stored."""

from collections.abc import Iterable

from msgspec.structs import replace

from torsion.cluster import dependencies, enrolment, jobs, quotas, runs
from torsion.cluster.state import Cluster, LiveNode, LiveRun
from torsion.model.job import Job
from torsion.model.request import Chunk, Request, Shape
from torsion.model.run import RunPhase
from torsion.pbs.text import counted, listed, one_line
from torsion.pbs.units import format_duration, format_size
from torsion.scheduler.placement import allowed, fits_when_idle, memory_by_chunk, place

_HOLD_NAMES = {"s": "system", "o": "operator", "u": "user"}
_MOST_NAMED = 3
_PLUS_HINT = "; `+` asks for another node, and `:` for another property"


def why_waiting(
    cluster: Cluster, job: Job, holds: str, throttled: bool, known: dict[Shape, str] | None = None
) -> str:
    """`known` spares a listing from working out the same reason again."""
    if holds:
        names = " and ".join(_HOLD_NAMES[kind] for kind in holds)
        flag = "" if holds == "u" else f" -h {holds}"
        return f"Not Running: it has a {names} hold; release it with qrls{flag}"
    if job.awaits:
        more = " and more" if len(job.awaits) > _MOST_NAMED else ""
        awaited = dependencies.describe(cluster, job.awaits[:_MOST_NAMED])
        return f"Not Running: it waits for {awaited}{more}"
    if job.expects:
        awaited = counted(job.expects, "more job")
        return f"Not Running: it waits for {awaited} to name it in a `before` dependency"
    if job.not_before and jobs.is_early(cluster, job):
        left = format_duration(job.not_before - cluster.now.wall)
        return f"Not Running: its Execution_Time comes in {left}"
    if job.number in cluster.deferred:
        return "Not Running: its start has failed again, so other jobs go first for a moment"
    if throttled and job.array and job.array.limit:
        return f"Not Running: its array may run {counted(job.array.limit, 'element')} at a time"
    known = {} if known is None else known
    if job.shape not in known:
        known[job.shape] = f"Not Running: {_why_not_placed(cluster, job.shape)}"
    return known[job.shape]


def about_run(cluster: Cluster, live: LiveRun) -> str:
    """Empty when all is well."""
    run, parts = live.record, live.parts.values()
    if run.phase is RunPhase.STOPPING:
        nodes = listed([part.node.record.name for part in parts])
        return f"{runs.why_stopping(run)}; its processes are being killed on {nodes}"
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
    everything = cluster.capacity.rooms.values()
    if fits_when_idle(request, everything):
        return ""
    for names in request.among:
        if all(room.names.isdisjoint(names) for room in everything):
            return f"no node has the name or property {' or '.join(names)}"
    if not (rooms := allowed(request, everything)):
        return "no node has all of its features, and is in its lists of hosts"
    for chunk, needed in zip(request.chunks, memory_by_chunk(request), strict=True):
        named = [room for room in rooms if room.names.issuperset(chunk.names)]
        if not named:
            bare = chunk == Chunk(names=chunk.names) and chunk != request.chunks[0]
            names_text = " and ".join(chunk.names)
            return f"no node has the name or property {names_text}{_PLUS_HINT * bare}"
        widest = max(room.slots for room in named)
        if chunk.slots > widest:
            return f"it needs {chunk.slots} slots on one node, and the most is {widest}"
        if chunk.gpus > (most_gpus := max(room.gpus for room in named)):
            return f"it needs {counted(chunk.gpus, 'GPU')} on one node, and the most is {most_gpus}"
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
    cause = (
        f"it needs {wanted} that suit it, and it has {counted(len(rooms), 'node')} to choose from"
    )
    if len(request.chunks) > 1 and (last := request.chunks[-1]) == Chunk(names=last.names):
        cause += _PLUS_HINT * bool(last.names)
    return cause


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


def _why_not_placed(cluster: Cluster, shape: Shape) -> str:
    if cluster.queues[shape.queue].routes:
        return f"it waits to be routed: {cluster.unrouted.get(shape, 'its turn is about to come')}"
    if not cluster.server.scheduling:
        return "scheduling is turned off on the server"
    return quotas.why_no_start(cluster, shape) or why_no_room(cluster, shape)


def why_no_room(cluster: Cluster, shape: Shape) -> str:
    request, user = shape.request, shape.user
    if not cluster.nodes:
        return "no node is defined"
    if cause := why_impossible(cluster, request):
        return cause
    usable = [room for room in cluster.capacity.in_service() if user not in room.shunned]
    if fits_when_idle(request, usable):
        return _what_is_taken(cluster, request, user)
    suitable = [
        cluster.nodes[room.name]
        for room in allowed(request, cluster.capacity.rooms.values())
        if any(room.names.issuperset(chunk.names) for chunk in request.chunks)
    ]
    out = [node for node in suitable if not node.in_service or user in node.shunned]
    named = [f"{it.record.name} is {_why_closed(cluster, it, user)}" for it in out[:_MOST_NAMED]]
    return "; ".join(named) + (" and more are out" if len(out) > _MOST_NAMED else "")


def _what_is_taken(cluster: Cluster, request: Request, user: str) -> str:
    """Finds out by asking for less and less."""

    def fits(chunks: Iterable[Chunk], memory_bytes: int = 0, exclusive: bool = False) -> bool:
        lesser = replace(
            request, chunks=tuple(chunks), memory_bytes=memory_bytes, exclusive=exclusive
        )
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
