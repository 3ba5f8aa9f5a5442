"""Figures about the whole cluster.

Their cost grows with the number of nodes, runs, request groups or jobs whose starts have failed,
but never with that of the waiting jobs.
"""

from collections import Counter

from torsion.model.resource_request import RequestGroup
from torsion.protocol.api_types import NodeState, QueueLoad
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.jobs import queued_count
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
    """Returns, for each queue, how many jobs and elements `qstat -t` shows in the state Q.

    It misses those of a user whose account is closed, which only a search of all jobs would find.
    """
    counts = cluster.routing.queued.copy()
    by_group: dict[RequestGroup, list[PendingQueue]] = {}
    for pending in cluster.scheduler.pending_queues():
        group = pending.request_group
        if group.placeholder is None:
            counts[group.queue] += pending.size
            by_group.setdefault(group, []).append(pending)
    # The pending queues do not have these jobs, or have only some of their elements.
    for number in {*cluster.placeholders, *cluster.jobs.start_failures}:
        job = cluster.jobs[number]
        group = job.request_group
        if not cluster.queues[group.queue].routes:
            counted = sum(pending.size_of(job) for pending in by_group.get(group, ()))
            counts[group.queue] += queued_count(job) - counted
    return counts


def queue_loads(cluster: Cluster) -> list[QueueLoad]:
    """Returns, for each queue, how many jobs are running, queued, kept back and suspended."""
    running: Counter[str] = Counter()
    suspended: Counter[str] = Counter()
    for number, runs in cluster.runs.items():
        if job := cluster.jobs.get(number):
            name = job.request_group.queue
            suspended_count = len(cluster.runs.suspended.of(number))
            suspended[name] += suspended_count
            running[name] += sum(not live.record.outcome for live in runs.values())
            running[name] -= suspended_count
    waiting = queued(cluster)
    loads = []
    for name in sorted(cluster.queues):
        accounted_for = running[name] + suspended[name] + waiting[name]
        kept_back = max(0, cluster.jobs.unfinished.of(name) - accounted_for)
        loads.append(QueueLoad(name, running[name], waiting[name], kept_back, suspended[name]))
    return loads


def longest_wait_s(cluster: Cluster) -> float:
    """Returns the longest wait so far of any job that is first in its pending queue."""
    now = cluster.now.wall
    eligible_times = [pending.head.eligible_at or now for pending in pending_queues(cluster)]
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


def pending_queues(cluster: Cluster) -> list[PendingQueue]:
    """Returns the pending queues, except those in which a suspended run waits to resume."""
    return [pending for pending in cluster.scheduler.pending_queues() if not _is_resuming(pending)]


def _is_resuming(pending: PendingQueue) -> bool:
    placeholder = pending.request_group.placeholder
    return placeholder is not None and placeholder.suspended
