"""What `torsion doctor` says when queued jobs cannot start without nodes that are offline."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.model.resource_request import ResourceRequest
from torsion.pbs.escaping import counted, listed
from torsion.protocol.api_types import Finding
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.explain import cluster_statistics, scheduler_reason
from torsion.rules.state import Cluster
from torsion.scheduler.placement import fit
from torsion.scheduler.placement.node_resources import NodeResources, Shares

# The search is not cut into steps, so it stops at this effort, which is counted in nodes tried.
_MAX_EFFORT = 50_000
_EFFORT_PER_PENDING_QUEUE = 2
_MAX_NODES_SHOWN = 3

_Nodes = Collection[NodeResources]


def findings(cluster: Cluster, caller: Caller) -> Iterator[Finding]:
    """Yields one finding for all such jobs, if there are any."""
    offline = {name for name, node in cluster.nodes.items() if node.record.offline}
    # During a review, working out the jobs' policies here would hold up the server.
    if not offline or cluster.scheduler.is_reviewing:
        return
    pending_queues = cluster_statistics.pending_queues(cluster)
    if not pending_queues:
        return
    search = _Search(cluster, offline)
    needed: set[str] = set()
    job_count = 0
    example: Job | None = None
    at_least = ""
    for pending in pending_queues:
        if search.effort > _MAX_EFFORT:
            at_least = "at least "
            break
        job_policy = cluster.effective_policy(pending.request_group)
        if not job_policy.refusal and (names := search.offline_nodes_for(job_policy.request)):
            needed.update(names)
            job_count += pending.size
            if example is None and permissions.may_see(cluster.server, caller, pending.head):
                example = pending.head
    if not needed:
        return
    jobs = f"{at_least}{counted(job_count, 'queued job')} cannot start"
    if example:
        title = scheduler_reason.title(cluster, example)
        jobs += f" ({title})" if job_count == 1 else f" (such as {title})"
    names = sorted(needed)
    if len(offline) == len(cluster.nodes):
        subject, cause = "nodes", f"every node is offline, so {jobs}"
    else:
        subject = listed(names, _MAX_NODES_SHOWN)
        cause = f"{jobs} while {'it is' if len(names) == 1 else 'they are'} offline"
    command = f"pbsnodes -c {' '.join(names[:_MAX_NODES_SHOWN])}"
    remedy = f"`pbsnodes -l -n` shows why; when that is over, run `{command}`"
    if len(names) > _MAX_NODES_SHOWN:
        remedy += ", and likewise for the others"
    yield Finding(True, subject, cause, remedy)


class _Search:
    """Finds the offline nodes that requests need, and counts the effort that this takes.

    A node that is down but not offline counts as usable, because it has a finding of its own.
    """

    def __init__(self, cluster: Cluster, offline: set[str]) -> None:
        self.effort = 0
        nodes = cluster.resources.nodes.values()
        self._offline = offline
        offline_nodes = [node for node in nodes if node.name in offline]
        self._offline_names = frozenset(chain.from_iterable(node.names for node in offline_nodes))
        usable = _kinds_in_turn(cluster, (node for node in nodes if node.name not in offline))
        self._everywhere = (usable, [*usable, *_kinds_in_turn(cluster, offline_nodes)])
        # By a request's lists of names: the usable nodes that they allow, and all that they allow.
        self._allowed: dict[object, tuple[_Nodes, _Nodes]] = {((), ()): self._everywhere}
        self._answers: dict[object, list[str]] = {}

    def offline_nodes_for(self, request: ResourceRequest) -> list[str]:
        """Returns offline nodes with which the request would fit, if it does not fit without."""
        self.effort += _EFFORT_PER_PENDING_QUEUE
        shape = (request.chunks, request.memory_bytes, request.among, request.avoided)
        if shape not in self._answers:
            self._answers[shape] = self._search(request) if self._may_use_offline(request) else []
        return self._answers[shape]

    def _may_use_offline(self, request: ResourceRequest) -> bool:
        names = self._offline_names
        if any(map(names.isdisjoint, request.among)):
            return False
        return any(names.issuperset(chunk.names) for chunk in request.chunks)

    def _search(self, request: ResourceRequest) -> list[str]:
        lists = (request.among, request.avoided)
        if lists not in self._allowed:
            allowed = fit.allowed(request, self._everywhere[1])
            usable = [node for node in allowed if node.name not in self._offline]
            self._allowed[lists] = (usable, allowed)
            self.effort += len(self._everywhere[1])
        usable_nodes, all_nodes = self._allowed[lists]
        request = replace(request, among=(), avoided=())
        if self._fit(request, usable_nodes) is not None:
            return []
        shares = self._fit(request, all_nodes) or {}
        return [node.name for node in shares if node.name in self._offline]

    def _fit(self, request: ResourceRequest, nodes: _Nodes) -> Shares | None:
        shares = fit.amounts(request, nodes, NodeResources.has_in_all)
        first, *others = request.chunks
        if shares is None or others:
            self.effort += len(nodes)
        else:
            # A job that names its host goes through the list until it comes to that host.
            names_host = any(node.name in first.names for node in shares)
            self.effort += len(nodes) if names_host else first.count
        return shares


def _kinds_in_turn(cluster: Cluster, nodes: Iterable[NodeResources]) -> list[NodeResources]:
    """Puts one node of each kind first, so that a request soon finds even a rare kind."""
    seen: Counter[object] = Counter()

    def turn(node: NodeResources) -> int:
        properties = tuple(cluster.nodes[node.name].record.properties)
        kind = (properties, node.slots, node.gpus, (node.memory_bytes or 0) >> 30)
        seen[kind] += 1
        return seen[kind]

    return sorted(nodes, key=turn)
