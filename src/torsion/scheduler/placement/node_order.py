"""The order in which a job is offered nodes, as NODEALLOCATIONPOLICY sets it."""

from collections.abc import Callable, Mapping, Sequence
from math import inf

from torsion.scheduler.backfill.availability import keeps_out
from torsion.scheduler.placement.node_resources import NodeResources, Occupancy
from torsion.scheduler.policy.job_policy import EffectivePolicy


def preferred_order(
    nodes: list[NodeResources],
    allocation_policy: str,
    job_policy: EffectivePolicy,
    planned: Mapping[NodeResources, Sequence[Occupancy]],
    now: float,
) -> list[NodeResources]:
    """Returns the nodes with the best one first. `nodes` is sorted by name, and is not changed.

    `planned` has the occupancies of the backfill reservations. Whatever the allocation policy, the
    nodes of the reservations that the job may use come first, or last if the job avoids them.
    """
    if len(nodes) < 2:
        return nodes
    if allocation_policy == "FIRSTAVAILABLE" and not job_policy.reservations:
        return nodes

    def next_needed_at(node: NodeResources) -> float:
        occupancies = (*planned.get(node, ()), *node.reserved)
        return min((each.start for each in occupancies if each.start > now), default=inf)

    def negated_score(node: NodeResources) -> float:
        variables = _formula_variables(node) | {"RESAFFINITY": _affinity(node, job_policy, now)}
        return -sum(weight * variables[name] for name, weight in node.policy.formula)

    sort_keys: dict[str, Callable[[NodeResources], float | tuple[float, ...]]] = {
        "LASTAVAILABLE": next_needed_at,
        "MINRESOURCE": _size,
        "CPULOAD": lambda node: max(node.load, len(node.taken)) - node.slots,
        "FASTEST": lambda node: -node.policy.speed,
        "PRIORITY": negated_score,
    }
    if allocation_policy in sort_keys:
        # For these two, Maui goes through its table of nodes backwards, which decides the ties.
        backwards = allocation_policy in ("LASTAVAILABLE", "MINRESOURCE")
        nodes = sorted(reversed(nodes) if backwards else nodes, key=sort_keys[allocation_policy])
    if job_policy.reservations:
        nodes = sorted(nodes, key=lambda node: -_affinity(node, job_policy, now))
    return nodes


def _size(node: NodeResources) -> tuple[int, int, int, int]:
    return node.gpus, node.memory_bytes or 0, node.slots, len(node.free_slots)


def _affinity(node: NodeResources, job_policy: EffectivePolicy, now: float) -> int:
    """Returns 1 if the job would use a reservation that it prefers, and -1 for a last resort."""
    for occupancy in node.reserved:
        reservation = occupancy.reservation
        if not reservation or occupancy.start >= now + job_policy.duration_s:
            continue
        if keeps_out(occupancy, job_policy):
            continue
        if not set(reservation.neutral).isdisjoint(job_policy.credentials):
            return 0
        return 1 if set(reservation.last_resort).isdisjoint(job_policy.credentials) else -1
    return 0


def _formula_variables(node: NodeResources) -> dict[str, float]:
    """Returns the values that PRIORITYF can name, except for the one that depends on the job."""
    memory_mb = (node.memory_bytes or 0) / 2**20
    return {
        "APROCS": len(node.free_slots),
        "CPROCS": node.slots,
        "AMEM": memory_mb - node.taken_bytes / 2**20,
        "CMEM": memory_mb,
        "LOAD": node.load,
        "JOBCOUNT": len(node.running),
        "SPEED": node.policy.speed,
        "PRIORITY": node.policy.priority,
    }
