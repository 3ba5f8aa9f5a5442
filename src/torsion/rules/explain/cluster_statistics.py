"""Figures about the whole cluster.

Their cost grows with the number of nodes, runs or request groups, but never with that of the
waiting jobs.
"""

from collections import Counter

from torsion.protocol.api_types import NodeState, QueueLoad
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.placement.node_resources import NodeResources

# A run is overdue this long after its walltime, which is far beyond any kill_delay or epilogue.
_OVERDUE_AFTER_S = 900


def node_state(node: LiveNode, resources: NodeResources) -> NodeState:
    """Returns the node's state as the API names it."""
    if not node.in_service:
        return "offline" if node.record.offline else "down"
    if resources.full:
        return "full"
    return "busy" if resources.taken else "free"


def counted_nodes(cluster: Cluster) -> list[NodeResources]:
    """Returns the nodes that count towards the totals: those in service, and those with jobs."""
    return [node for node in cluster.resources.nodes.values() if node.in_service or node.taken]


def slots(cluster: Cluster) -> tuple[int, int]:
    """Returns how many slots there are, and how many of them are in use."""
    nodes = counted_nodes(cluster)
    total = sum([node.slots for node in nodes])
    used = sum([len(node.taken) for node in nodes])
    return total, used


def queued(cluster: Cluster) -> Counter[str]:
    """Returns, for each queue, how many jobs and elements are waiting only for the scheduler."""
    counts: Counter[str] = Counter()
    for pending in _pending_queues(cluster):
        counts[pending.request_group.queue] += pending.size
    return counts


def queue_loads(cluster: Cluster) -> list[QueueLoad]:
    """Returns, for each queue, how many jobs are running, queued, and kept back, as by holds."""
    running: Counter[str] = Counter()
    for number, runs in cluster.runs.items():
        if job := cluster.jobs.get(number):
            running[job.request_group.queue] += sum(
                not live.record.outcome for live in runs.values()
            )
    waiting = queued(cluster)
    loads = []
    for name in sorted(cluster.queues):
        kept_back = max(0, cluster.jobs.unfinished.of(name) - running[name] - waiting[name])
        loads.append(QueueLoad(name, running[name], waiting[name], kept_back))
    return loads


def longest_wait_s(cluster: Cluster) -> float:
    """Returns the longest wait so far of any job that is first in its pending queue."""
    now = cluster.now.wall
    eligible_times = [pending.head.eligible_at or now for pending in _pending_queues(cluster)]
    return now - min([now, *eligible_times])


def overdue_runs(cluster: Cluster) -> int:
    """Returns how many runs are still there long after their walltime has passed."""
    now = cluster.now.wall
    count = 0
    for runs in cluster.runs.values():
        for live in runs.values():
            run = live.record
            if run.walltime_s and run.used_s(now) - _OVERDUE_AFTER_S > run.walltime_s:
                count += 1
    return count


def faulty_nodes(cluster: Cluster) -> dict[str, int]:
    """Returns, for each node with recorded faults, how many users' jobs have failed on it."""
    return {name: len(node.faults) for name, node in cluster.hosts.faulty.items() if node.faults}


def _pending_queues(cluster: Cluster) -> list[PendingQueue]:
    """Returns the pending queues, except those in which a suspended run waits to resume."""
    return [pending for pending in cluster.scheduler.pending_queues() if not _is_resuming(pending)]


def _is_resuming(pending: PendingQueue) -> bool:
    placeholder = pending.request_group.placeholder
    return placeholder is not None and placeholder.suspended
