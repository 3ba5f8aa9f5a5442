"""Giving rooms what the policy and the reservations say of them."""

from torsion.model.scheduler_records import Reservation
from torsion.scheduler.config.maui_parser import DEFAULT
from torsion.scheduler.config.parameters import NEAREST
from torsion.scheduler.config.policy import Policy
from torsion.scheduler.placement.node_resources import (
    ClusterResources,
    NodePolicy,
    NodeResources,
    Span,
)


def furnish(capacity: ClusterResources, policy: Policy, reservations: list[Reservation]) -> None:
    rooms = capacity.rooms
    reserved: dict[str, list[Span]] = {name: [] for name in rooms}
    for it in reservations:
        for room in filter(None, map(rooms.get, rooms if it.nodes is None else it.nodes)):
            whole = not 0 < it.slots < room.slots
            slots = room.slots if whole else it.slots
            reserved[room.name].append(
                Span(it.end, it.start, slots, exclusive=whole, reservation=it)
            )
    for name, room in rooms.items():
        room.reserved, room.rules = tuple(reserved[name]), (rules := _node_rules(policy, name))
        sharing = (rules.single_job, rules.single_user, rules.most_jobs, rules.most_jobs_per_user)
        # Either may be more, or less, than a plain obstacle to a given job.
        unusual = (
            not it.exclusive or (it.reservation and it.reservation.series) for it in room.reserved
        )
        room.restricts = int(any(sharing) or any(unusual))
        room.version += 1
    capacity.has_load_limits = any(room.rules.most_load for room in rooms.values())


def make_pools(policy: Policy) -> dict[str, NodeResources]:
    pools = {name: NodeResources(name) for name in policy.counted}
    for name, pool in pools.items():
        pool.slots = policy.counted[name]
    return pools


def _node_rules(policy: Policy, name: str) -> NodePolicy:
    own = policy.section("NODECFG", name) or policy.section("NODECFG", name.partition(".")[0])
    attributes = policy.section("NODECFG", DEFAULT) | own
    access = attributes.get("ACCESS", policy.node_access)
    return NodePolicy(
        NEAREST.get(access, access) == "SINGLEJOB",
        access == "SINGLEUSER",
        attributes.get("MAXJOB", 0),
        attributes.get("MAXJOBPERUSER", 0),
        attributes.get("MAXLOAD", policy.most_load),
        attributes.get("PRIORITY", 0.0),
        attributes.get("SPEED", 1.0),
        attributes.get("PRIORITYF", NodePolicy().formula),
    )
