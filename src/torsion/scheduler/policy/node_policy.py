"""Applies NODECFG and the reservations to the nodes."""

from torsion.model.scheduler_records import Reservation
from torsion.scheduler.config.keys import DEFAULT
from torsion.scheduler.config.parameters import NEAREST_SUPPORTED
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.placement.node_resources import (
    ClusterResources,
    NodePolicy,
    NodeResources,
    Occupancy,
)


def apply_to_nodes(
    resources: ClusterResources, policy: Policy, reservations: list[Reservation]
) -> None:
    """Gives each node its policy, and enters the reservations on its timeline.

    The runs must be off the timelines, because their sharing constraints are not counted again.
    """
    reserved = _reserved_by_node(resources.nodes, reservations)
    for name, node in resources.nodes.items():
        node.reserved = tuple(reserved[name])
        node.policy = _node_policy(policy, name)
        node.restricts = 1 if _constrains_sharing(node) else 0
        node.version += 1
    resources.has_load_limits = any(node.policy.max_load for node in resources.nodes.values())


def _reserved_by_node(
    nodes: dict[str, NodeResources], reservations: list[Reservation]
) -> dict[str, list[Occupancy]]:
    reserved: dict[str, list[Occupancy]] = {name: [] for name in nodes}
    for reservation in reservations:
        names = nodes if reservation.nodes is None else reservation.nodes
        for node in filter(None, map(nodes.get, names)):
            is_whole = not 0 < reservation.slots < node.slots
            slots = node.slots if is_whole else reservation.slots
            occupancy = Occupancy(
                reservation.end,
                reservation.start,
                slots,
                exclusive=is_whole,
                reservation=reservation,
            )
            reserved[node.name].append(occupancy)
    return reserved


def _constrains_sharing(node: NodeResources) -> bool:
    policy = node.policy
    if policy.single_job or policy.single_user or policy.max_jobs or policy.max_jobs_per_user:
        return True
    # How much a partial or a recurring reservation takes from a job depends on the job.
    return any(
        not occupancy.exclusive or (occupancy.reservation and occupancy.reservation.series)
        for occupancy in node.reserved
    )


def _node_policy(policy: Policy, name: str) -> NodePolicy:
    own = policy.section("NODECFG", name) or policy.section("NODECFG", name.partition(".")[0])
    attributes = policy.section("NODECFG", DEFAULT) | own
    access = attributes.get("ACCESS", policy.node_access)
    return NodePolicy(
        single_job=NEAREST_SUPPORTED.get(access, access) == "SINGLEJOB",
        single_user=access == "SINGLEUSER",
        max_jobs=attributes.get("MAXJOB", 0),
        max_jobs_per_user=attributes.get("MAXJOBPERUSER", 0),
        max_load=attributes.get("MAXLOAD", policy.max_load),
        priority=attributes.get("PRIORITY", 0.0),
        speed=attributes.get("SPEED", 1.0),
        formula=attributes.get("PRIORITYF", NodePolicy().formula),
    )
