"""Saying what the nodes and the generic resources lack for a job, and why a node gets no work."""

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

UNRESERVED_USE = "in use by jobs without mem= and by other programs"
_MAX_NODES_SHOWN = 3
# This is for a user who wrote `nodes=1+gpu`, and meant `nodes=1:gpu`.
_PLUS_HINT = "; `+` asks for another node, and `:` for another property"


# Why a node gets no work. Each text completes the sentence "The node is ...".


def why_unhealthy(cluster: Cluster, node: LiveNode) -> str:
    """Says in what way a node is unhealthy."""
    if not node.answering:
        return _why_not_answering(cluster, node)
    if node.load.trouble:
        return f"withdrawn ({one_line(node.load.trouble)})"
    if node.withdrawal:
        _, cause = node.withdrawal
        return f"withdrawn ({cause})"
    if node.back_off_until is not None:
        return f"backing off ({one_line(node.back_off_reason)})"
    return ""


def _why_not_answering(cluster: Cluster, node: LiveNode) -> str:
    record = node.record
    last_failure = f"; {one_line(node.back_off_reason)}" if node.back_off_s else ""
    if node.ready:
        return f"silent (for {cluster.now.uptime - node.heard_at:.0f} s{last_failure})"
    if record.must_rejoin:
        return "down (it must join again, because the certificate authority was replaced)"
    if record.name in cluster.hosts.refusals:
        return f"down ({join_cluster.describe_refusal(cluster, record.name)})"
    if cluster.server.shared and record.key is None:
        return "down (it has not joined yet)"
    return f"down (its pbs_mom is not connected{last_failure})"


def why_closed(cluster: Cluster, node: LiveNode, user: str) -> str:
    """Says why a node gets none of one user's jobs."""
    if node.record.offline:
        return f"offline ({one_line(node.record.note)})" if node.record.note else "offline"
    if node.healthy and user in node.excluded_users:
        _, cause = node.excluded_users[user]
        return f"unable to run it ({one_line(cause)})"
    return why_unhealthy(cluster, node)


def remarks(cluster: Cluster, node: LiveNode) -> str:
    """Says why the node is unhealthy, and whose jobs have failed on it in the last day."""
    return join_reasons(why_unhealthy(cluster, node), node_faults.summary(cluster, node))


def join_reasons(*reasons: str) -> str:
    """Joins the reasons that are not empty into one text."""
    return "; ".join(filter(None, reasons))


# Why a job can never start.


def why_impossible(cluster: Cluster, request: ResourceRequest) -> str:
    """Says why the defined nodes could not satisfy a request, even if all were up and idle."""
    all_nodes = cluster.resources.nodes.values()
    if fits_when_idle(request, all_nodes):
        return ""
    for names in request.among:
        if all(node.names.isdisjoint(names) for node in all_nodes):
            # A name in parentheses is an ability, such as a mechanism for checkpoints.
            if names[0].startswith("("):
                return f"no node has {' or '.join(name.strip('()') for name in names)}"
            return f"no node has the name or property {' or '.join(names)}"
    nodes = allowed(request, all_nodes)
    if not nodes:
        return "no node both has all of its features and is in its lists of hosts"
    for chunk, memory_bytes in zip(request.chunks, memory_by_chunk(request), strict=True):
        suitable = [node for node in nodes if chunk.suits(node.names)]
        if not suitable:
            return _why_no_node_suits(request, chunk)
        if cause := _why_chunk_too_large(chunk, memory_bytes, suitable):
            return cause
    return _why_too_few_nodes(request, nodes)


def _why_no_node_suits(request: ResourceRequest, chunk: Chunk) -> str:
    exact_prefix = exactly("")
    for name in chunk.names:
        if name.startswith(exact_prefix):
            node_name = name.removeprefix(exact_prefix)
            return f"it needs {node_name}, which has been deleted or no longer suits it"
    if chunk.without:
        return f"every node that would suit it has {' or '.join(chunk.without)}, which it avoids"
    cause = f"no node has the name or property {' and '.join(chunk.names)}"
    if _has_only_names(chunk) and chunk != request.chunks[0]:
        cause += _PLUS_HINT
    return cause


def _why_chunk_too_large(chunk: Chunk, memory_bytes: int, nodes: list[NodeResources]) -> str:
    max_slots = max(node.slots for node in nodes)
    if chunk.slots > max_slots:
        return f"it needs {chunk.slots} slots on one node, and the most is {max_slots}"
    max_gpus = max(node.gpus for node in nodes)
    if chunk.gpus > max_gpus:
        return f"it needs {counted(chunk.gpus, 'GPU')} on one node, and the most is {max_gpus}"
    if not any(node.has_in_all(chunk.slots, memory_bytes, 0) for node in nodes):
        max_mb = max(node.memory_bytes or 0 for node in nodes if node.slots >= chunk.slots) >> 20
        return f"it needs {format_size(memory_bytes)} on one node, and the most is {max_mb}mb"
    return ""


def _why_too_few_nodes(request: ResourceRequest, nodes: Collection[NodeResources]) -> str:
    """Explains a request each of whose chunks would fit, but not all of them together."""
    if not all(chunk.scattered for chunk in request.chunks):
        needed = counted(request.slots, "slot")
        total = sum(node.slots for node in nodes)
        return f"it needs {needed} that suit it, and there are {total} in all"
    needed = counted(sum(chunk.count for chunk in request.chunks), "different node")
    available = counted(len(nodes), "node")
    cause = f"it needs {needed} that suit it, and it has {available} to choose from"
    last = request.chunks[-1]
    if len(request.chunks) > 1 and last.names and _has_only_names(last):
        cause += _PLUS_HINT
    return cause


def _has_only_names(chunk: Chunk) -> bool:
    return chunk == Chunk(names=chunk.names)


def beyond_any_limit(job_policy: EffectivePolicy) -> str:
    """Names a hard limit on running jobs that this job would exceed even if nothing else ran."""
    work = Work(job_policy, job_policy.nodes, job_policy.duration_s)
    excess = LimitUsage().excess(job_policy.limits.running, work, 0)
    return usage_limits.describe(excess) if excess and excess.hard else ""


def why_too_large_when_idle(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Says that the job needs memory which the nodes use for other things even without jobs."""

    def has_when_idle(node: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        needed_bytes = memory_bytes + node.base_bytes if memory_bytes else 0
        return node.has_in_all(slots, needed_bytes, gpus)

    request, nodes = job_policy.request, cluster.resources.in_service()
    if not job_policy.memory_bytes or amounts(request, nodes, has_when_idle) is not None:
        return ""
    shares = amounts(request, nodes, NodeResources.has_in_all)
    if shares is None:
        return ""
    example = next(node for node, share in shares.items() if not has_when_idle(node, *share))
    total_mb = (example.memory_bytes or 0) >> 20
    used_mb = example.base_bytes >> 20
    return (
        f"no node has that much free even without jobs: on {example.name}, the system and other"
        f" programs use {used_mb}mb of {total_mb}mb"
    )


# Why a job does not fit now.


def why_generic_resources_lack(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Names a generic resource, such as a licence, of which too few are free for the job."""
    for name, count in job_policy.request.generic:
        pool = cluster.scheduler.context(cluster.now.wall).pools.get(name)
        if pool is None:
            return f"there is no generic resource {name}"
        if pool.running_slots + count > pool.slots:
            in_use = f"{pool.running_slots} of {pool.slots} are in use"
            return f"it waits for {count} of the generic resource {name}: {in_use}"
    return ""


def why_no_fit_now(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Says why the nodes do not have enough free for the job. It ignores all reservations."""
    request, user = job_policy.request, job_policy.user
    if not cluster.nodes:
        return "no node is defined"
    if cause := why_impossible(cluster, request):
        return cause
    usable = [node for node in cluster.resources.in_service() if user not in node.excluded_users]
    if not fits_when_idle(request, usable):
        return _describe_closed_nodes(cluster, request, user)
    shortage = _what_is_in_use(cluster, job_policy)
    if not shortage:
        return ""
    return join_reasons(shortage, _describe_exclusion(cluster, job_policy))


def _describe_closed_nodes(cluster: Cluster, request: ResourceRequest, user: str) -> str:
    """Names the first few nodes that would suit the job but are closed to it, and says why."""
    suitable = [
        cluster.nodes[resources.name]
        for resources in allowed(request, cluster.resources.nodes.values())
        if _suits_some_chunk(resources, request)
    ]
    closed = [node for node in suitable if not node.in_service or user in node.excluded_users]
    shown = closed[:_MAX_NODES_SHOWN]
    reasons = [f"{node.record.name} is {why_closed(cluster, node, user)}" for node in shown]
    if len(closed) > len(shown):
        reasons.append("more nodes are unavailable too")
    return "; ".join(reasons)


def _describe_exclusion(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Names a node that has slots free, but on which the user's jobs have failed."""
    request, user = job_policy.request, job_policy.user
    exclusions = cluster.scheduler.exclusions
    closed = exclusions.closed_to(job_policy)
    restricted = [resources for resources in exclusions.by_user.get(user, ()) if resources.is_open]
    for resources in allowed(request, restricted):
        if not _suits_some_chunk(resources, request):
            continue
        name = resources.name
        node = cluster.nodes[name]
        if user in node.excluded_users:
            return f"{name} is {why_closed(cluster, node, user)}"
        if resources in closed:
            return f"{name} is left out for now, because {user}'s jobs fail at once there"
    return ""


def _suits_some_chunk(node: NodeResources, request: ResourceRequest) -> bool:
    return any(chunk.suits(node.names) for chunk in request.chunks)


def _what_is_in_use(cluster: Cluster, job_policy: EffectivePolicy) -> str:
    """Says which resource the job waits for. It asks for less and less, until the job would fit."""
    request = job_policy.request
    nodes = cluster.scheduler.exclusions.offered(job_policy, cluster.resources.open)

    def fits(chunks: Iterable[Chunk], memory_bytes: int = 0, exclusive: bool = False) -> bool:
        smaller = replace(
            request, chunks=tuple(chunks), memory_bytes=memory_bytes, exclusive=exclusive
        )
        return place(smaller, nodes, job_policy.user) is not None

    if fits(request.chunks, request.memory_bytes, request.exclusive):
        return ""
    if fits(request.chunks, request.memory_bytes):
        return "it waits for nodes that it can have to itself"
    if fits(replace(chunk, memory_bytes=0) for chunk in request.chunks):
        chunks_bytes = sum(chunk.count * chunk.memory_bytes for chunk in request.chunks)
        size = format_size(request.memory_bytes or chunks_bytes)
        detail = _what_uses_memory(cluster, job_policy, nodes)
        return join_reasons(f"it waits for {size} of memory to be free", detail)
    if fits(replace(chunk, memory_bytes=0, gpus=0) for chunk in request.chunks):
        return f"it waits for {counted(request.gpus, 'GPU')} to be free"
    return f"it waits for {counted(request.slots, 'slot')} to be free"


def _what_uses_memory(
    cluster: Cluster, job_policy: EffectivePolicy, nodes: Collection[NodeResources]
) -> str:
    """Says where memory that no job has reserved is in use, if that is what keeps the job out."""
    if cause := why_too_large_when_idle(cluster, job_policy):
        return cause

    def has_unreserved(node: NodeResources, slots: int, memory_bytes: int, gpus: int) -> bool:
        if job_policy.user in node.excluded_users or not node.has_free(slots, 0, gpus):
            return False
        needed_bytes = memory_bytes + node.taken_bytes if memory_bytes else 0
        return node.has_in_all(0, needed_bytes, 0)

    shares = amounts(job_policy.request, nodes, has_unreserved) or {}
    for node, share in shares.items():
        if not node.has_free(*share):
            free_mb = max(0, (node.memory_bytes or 0) - node.unavailable_bytes) >> 20
            used_mb = node.unreserved_bytes >> 20
            return f"{node.name} has {free_mb}mb, because {used_mb}mb is {UNRESERVED_USE}"
    return ""
