"""Why a job is not running. Worked out when someone asks, never stored."""

from torsion.cluster import dependencies
from torsion.cluster.state import Cluster, LiveNode, LiveRun
from torsion.model.job import Job
from torsion.model.request import Request
from torsion.model.run import RunPhase
from torsion.pbs.text import counted, one_line
from torsion.pbs.units import format_size
from torsion.scheduler.placement import fits_when_idle, memory_share, place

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
    if throttled and job.array and job.array.limit:
        return f"Not Running: its array may run {counted(job.array.limit, 'element')} at a time"
    return f"Not Running: {_why_not_placed(cluster, job)}"


def about_run(cluster: Cluster, live: LiveRun) -> str:
    """Empty when all is well."""
    node = cluster.node_of(live.record)
    if live.record.phase is RunPhase.STOPPING:
        return f"{live.record.stop_reason}; its processes are being killed"
    if node.ready:
        return ""
    silent_s = cluster.now.uptime - node.heard_at
    return f"{node.record.name} has been silent for {silent_s:.0f} s; the job may still be running"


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
        needed = memory_share(request, chunk.slots)
        if not any(room.has_in_all(chunk.slots, needed) for room in named):
            most_mb = (
                max(room.memory_bytes or 0 for room in named if room.slots >= chunk.slots) >> 20
            )
            return f"it needs {format_size(needed)} on one node, and the most is {most_mb}mb"
    wanted = counted(sum(chunk.count for chunk in request.chunks), "different node")
    return f"it needs {wanted} that suit it, and the cluster has {counted(len(rooms), 'node')}"


def why_out_of_service(node: LiveNode) -> str:
    if node.record.offline:
        return f"offline ({one_line(node.record.note)})" if node.record.note else "offline"
    if not node.ready:
        return "down (its pbs_mom is not connected)"
    return f"resting ({one_line(node.trouble)})" if node.resting_until is not None else ""


def _why_not_placed(cluster: Cluster, job: Job) -> str:
    request, queue = job.shape.request, cluster.queues[job.shape.queue]
    if not cluster.server.scheduling:
        return "scheduling is turned off on the server"
    if not queue.started:
        return f"queue {queue.name} is stopped"
    if not cluster.nodes:
        return "no node is defined"
    if cause := why_impossible(cluster, request):
        return cause
    if not fits_when_idle(request, cluster.capacity.in_service()):
        out = [node for node in cluster.nodes.values() if not node.in_service]
        named = [f"{node.record.name} is {why_out_of_service(node)}" for node in out[:_MOST_NAMED]]
        return "; ".join(named) + (" and more are out" if len(out) > _MOST_NAMED else "")
    if place(request, cluster.capacity.open.values()):
        return "it is about to start, unless earlier jobs take the free slots"
    if place(Request(request.chunks), cluster.capacity.open.values()):
        return f"it waits for {format_size(request.memory_bytes)} of memory to be free"
    return f"it waits for {counted(request.slots, 'slot')} to be free"
