"""Figures of the whole cluster. Each costs by nodes, runs or shapes, never by waiting jobs."""

from collections import Counter

from torsion.protocol.api_types import NodeState, QueueLoad
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement.node_resources import NodeResources

# Far beyond any kill_delay or epilogue.
_OVERDUE_AFTER_S = 900


def node_state(node: LiveNode, room: NodeResources) -> NodeState:
    if not node.in_service:
        return "offline" if node.record.offline else "down"
    return "full" if room.full else "busy" if room.taken else "free"


def counted_rooms(cluster: Cluster) -> list[NodeResources]:
    return [it for it in cluster.capacity.rooms.values() if it.in_service or it.taken]


def slots(cluster: Cluster) -> tuple[int, int]:
    """How many there are, and how many are used."""
    rooms = counted_rooms(cluster)
    return sum([it.slots for it in rooms]), sum([len(it.taken) for it in rooms])


def queued(cluster: Cluster) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in _lines(cluster):
        counts[line.shape.queue] += line.size
    return counts


def queue_loads(cluster: Cluster) -> list[QueueLoad]:
    running: Counter[str] = Counter()
    for number, runs in cluster.runs.items():
        if job := cluster.jobs.get(number):
            running[job.shape.queue] += sum(not it.record.outcome for it in runs.values())
    waiting = queued(cluster)
    return [
        QueueLoad(
            it,
            running[it],
            waiting[it],
            max(0, cluster.jobs.unfinished.of(it) - running[it] - waiting[it]),
        )
        for it in sorted(cluster.queues)
    ]


def longest_wait_s(cluster: Cluster) -> float:
    now = cluster.now.wall
    return now - min([now, *(line.head.eligible_at or now for line in _lines(cluster))])


def overdue_runs(cluster: Cluster) -> int:
    runs = (live.record for runs in cluster.runs.values() for live in runs.values())
    return sum(0 < it.walltime_s < it.used_s(cluster.now.wall) - _OVERDUE_AFTER_S for it in runs)


def faulty_nodes(cluster: Cluster) -> dict[str, int]:
    return {name: len(node.faults) for name, node in cluster.hosts.faulty.items() if node.faults}


def _lines(cluster: Cluster) -> list[PendingQueue]:
    lines = cluster.scheduler.pending_queues()
    return [it for it in lines if not (it.shape.stand_in and it.shape.stand_in.suspended)]
