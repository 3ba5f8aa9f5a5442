"""What the nodes and the counted resources lack for a job."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from torsion.model.resource_request import Chunk, ResourceRequest
from torsion.pbs.escaping import counted, one_line
from torsion.pbs.units import format_size
from torsion.rules.nodes import join_cluster, node_faults
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.scheduler.placement.fit import allowed, amounts, fits_when_idle, memory_by_chunk, place
from torsion.scheduler.placement.node_resources import NodeResources, exactly
from torsion.scheduler.policy import usage_limits
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.usage_limits import LimitUsage, Work

_MOST_NAMED = 3
UNRESERVED_USE = "in use by jobs without mem= and by other programs"
_PLUS_HINT = "; `+` asks for another node, and `:` for another property"


def why_impossible(cluster: Cluster, request: ResourceRequest) -> str:
    """Empty if the defined nodes, up or down, could satisfy the request."""
    everything = cluster.capacity.rooms.values()
    if fits_when_idle(request, everything):
        return ""
    for names in request.among:
        if all(room.names.isdisjoint(names) for room in everything):
            if names[0].startswith("("):
                return f"no node has {' or '.join(it.strip('()') for it in names)}"
            return f"no node has the name or property {' or '.join(names)}"
    if not (rooms := allowed(request, everything)):
        return "no node has all of its features, and is in its lists of hosts"
    for chunk, needed in zip(request.chunks, memory_by_chunk(request), strict=True):
        named = [room for room in rooms if chunk.suits(room.names)]
        if not named and (gone := [it for it in chunk.names if it.startswith(exactly(""))]):
            return f"it needs {gone[0][1:]}, which has been deleted or suits it no longer"
        if not named and chunk.without:
            return f"no node that suits it is without {' and '.join(chunk.without)}"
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
    if node.record.must_rejoin and not node.ready:
        return "down (it must join again, because the certificate authority was replaced)"
    if not node.ready and name in cluster.hosts.refusals:
        return f"down ({join_cluster.describe_refusal(cluster, name)})"
    if not node.answering:
        failure = f"; {one_line(node.trouble)}" if node.rest_s else ""
        if node.ready:
            return f"silent (for {silent_s:.0f} s{failure})"
        if cluster.server.shared and node.record.key is None:
            return "down (it has not joined yet)"
        return f"down (its pbs_mom is not connected{failure})"
    if node.load.trouble:
        return f"withdrawn ({one_line(node.load.trouble)})"
    if node.withdrawal:
        return f"withdrawn ({node.withdrawal[1]})"
    return f"resting ({one_line(node.trouble)})" if node.resting_until is not None else ""


def why_closed(cluster: Cluster, node: LiveNode, user: str) -> str:
    if node.record.offline:
        return f"offline ({one_line(node.record.note)})" if node.record.note else "offline"
    if node.well and user in node.shunned:
        return f"unable to run it ({one_line(node.shunned[user][1])})"
    return why_unwell(cluster, node)


def remarks(cluster: Cluster, node: LiveNode) -> str:
    """Why the node is unwell, and whose jobs have failed on it in the last day."""
    return "; ".join(filter(None, (why_unwell(cluster, node), node_faults.summary(cluster, node))))


def beyond_any_limit(terms: EffectivePolicy) -> str:
    excess = LimitUsage().excess(
        terms.limits.running, Work(terms, terms.nodes, terms.duration_s), 0
    )
    return usage_limits.describe(excess) if excess and excess.hard else ""


def why_none_counted(cluster: Cluster, terms: EffectivePolicy) -> str:
    for name, count in terms.request.counted:
        if (pool := cluster.scheduler.context(cluster.now.wall).pools.get(name)) is None:
            return f"there is no counted resource {name}"
        if pool.running_slots + count > pool.slots:
            taken = f"{pool.running_slots} of {pool.slots} are in use"
            return f"it waits for {count} of the counted resource {name}: {taken}"
    return ""


def why_no_room(cluster: Cluster, terms: EffectivePolicy) -> str:
    """Empty if the nodes have enough free, whatever is planned for them."""
    request, user = terms.request, terms.user
    if not cluster.nodes:
        return "no node is defined"
    if cause := why_impossible(cluster, request):
        return cause
    usable = [room for room in cluster.capacity.in_service() if user not in room.shunned]
    if fits_when_idle(request, usable):
        lack = _what_is_taken(cluster, terms)
        return "; ".join(filter(None, (lack, lack and _why_excluded(cluster, terms))))
    suitable = [
        cluster.nodes[room.name]
        for room in allowed(request, cluster.capacity.rooms.values())
        if any(chunk.suits(room.names) for chunk in request.chunks)
    ]
    out = [node for node in suitable if not node.in_service or user in node.shunned]
    named = [f"{it.record.name} is {why_closed(cluster, it, user)}" for it in out[:_MOST_NAMED]]
    return "; ".join(named) + (" and more are out" if len(out) > _MOST_NAMED else "")


def _why_excluded(cluster: Cluster, terms: EffectivePolicy) -> str:
    """About a node that has room, but on which the user's jobs have failed."""
    user, closed = terms.user, cluster.scheduler.exclusions.closed_to(terms)
    restricted = cluster.scheduler.exclusions.by_user.get(user, ())
    for room in allowed(terms.request, [room for room in restricted if room.is_open]):
        if not any(chunk.suits(room.names) for chunk in terms.request.chunks):
            continue
        node = cluster.nodes[room.name]
        if user in node.shunned:
            return f"{room.name} is {why_closed(cluster, node, user)}"
        if room in closed:
            return f"{room.name} is left out for now, because {user}'s jobs fail at once there"
    return ""


def _what_is_taken(cluster: Cluster, terms: EffectivePolicy) -> str:
    """Finds out by asking for less and less."""
    request, user = terms.request, terms.user
    rooms = cluster.scheduler.exclusions.offered(terms, cluster.capacity.open)

    def fits(chunks: Iterable[Chunk], memory_bytes: int = 0, exclusive: bool = False) -> bool:
        lesser = replace(
            request, chunks=tuple(chunks), memory_bytes=memory_bytes, exclusive=exclusive
        )
        return place(lesser, rooms, user) is not None

    if fits(request.chunks, request.memory_bytes, request.exclusive):
        return ""
    if fits(request.chunks, request.memory_bytes):
        return "it waits for nodes that it can have to itself"
    if fits(replace(chunk, memory_bytes=0) for chunk in request.chunks):
        by_chunk = sum(chunk.count * chunk.memory_bytes for chunk in request.chunks)
        lack = f"it waits for {format_size(request.memory_bytes or by_chunk)} of memory to be free"
        return "; ".join(filter(None, (lack, _what_uses_memory(cluster, terms, rooms))))
    if fits(replace(chunk, memory_bytes=0, gpus=0) for chunk in request.chunks):
        return f"it waits for {counted(request.gpus, 'GPU')} to be free"
    return f"it waits for {counted(request.slots, 'slot')} to be free"


def why_too_large_when_idle(cluster: Cluster, terms: EffectivePolicy) -> str:
    """Empty unless the job needs memory that even empty nodes are found to use for other things."""
    rooms = cluster.capacity.in_service()

    def has_when_idle(room: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        return room.has_in_all(slots, memory_bytes and memory_bytes + room.base_bytes, gpus)

    if not terms.memory_bytes or amounts(terms.request, rooms, has_when_idle) is not None:
        return ""
    if (shares := amounts(terms.request, rooms, NodeResources.has_in_all)) is None:
        return ""
    room = next(room for room in shares if not has_when_idle(room, *shares[room]))
    total_mb, used_mb = (room.memory_bytes or 0) >> 20, room.base_bytes >> 20
    return (
        f"no node has that much free even without jobs: on {room.name}, the system and other"
        f" programs use {used_mb}mb of {total_mb}mb"
    )


def _what_uses_memory(
    cluster: Cluster, terms: EffectivePolicy, rooms: Collection[NodeResources]
) -> str:
    """Empty if the memory is lacking only because other jobs have reserved it."""
    if cause := why_too_large_when_idle(cluster, terms):
        return cause

    def has_unless_used(room: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        usable = terms.user not in room.shunned and room.has_free(slots, 0, gpus)
        return usable and room.has_in_all(0, memory_bytes and memory_bytes + room.taken_bytes, 0)

    shares = amounts(terms.request, rooms, has_unless_used) or {}
    for room in shares:
        if not room.has_free(*shares[room]):
            free_mb = max(0, (room.memory_bytes or 0) - room.unavailable_bytes) >> 20
            return (
                f"{room.name} has {free_mb}mb, because {room.unreserved_bytes >> 20}mb is"
                f" {UNRESERVED_USE}"
            )
    return ""
