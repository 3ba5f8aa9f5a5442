"""What follows when a user's jobs fail on one node: its exclusions, and the record of the day."""

from collections.abc import Hashable

from torsion.model.node_fault import NodeFault
from torsion.pbs.escaping import counted, listed, one_line
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Finding
from torsion.rules.events import LogNotice
from torsion.rules.nodes import node_state
from torsion.rules.state import Cluster
from torsion.rules.tables.failures import NodeStanding
from torsion.rules.tables.hosts import LiveNode
from torsion.scheduler.placement.node_exclusions import NodeAccess

REMEMBERED_S = 24 * 3600
# So many users' jobs must fail on a node before it is taken from everyone.
SEVERAL_USERS = 3
_WITHDRAWN_S = 600
_PROBLEM_FOR_S = 3600
_MOST_SHOWN = 3


def restrict(
    cluster: Cluster, node: LiveNode, user: str, source: Hashable, access: NodeAccess
) -> None:
    """Sets what one source of evidence asks for. The strictest of a user's counts."""
    sources = node.restrictions.setdefault(user, {})
    before = max(sources.values(), default=NodeAccess.OPEN)
    sources[source] = access
    if access is NodeAccess.OPEN:
        del sources[source]
    if not sources:
        del node.restrictions[user]
    after = max(sources.values(), default=NodeAccess.OPEN)
    name = node.record.name
    if after is not before and cluster.nodes.get(name) is node:
        cluster.scheduler.exclusions.set(cluster.capacity.rooms[name], user, after)
        cluster.needs_scheduling = True


def record(cluster: Cluster, node: LiveNode, user: str, fault: NodeFault) -> None:
    """A node has one entry for each user. A doubtful fault does not replace a certain one."""
    earlier = node.faults.get(user)
    if earlier and earlier.confirmed and not (earlier.mended or fault.confirmed):
        return
    node.faults[user] = fault
    cluster.hosts.faulty.add(node)
    _save(cluster, node)
    if fault.confirmed:
        _withdraw_if_several(cluster, node)


def retract(cluster: Cluster, node: LiveNode, user: str, source: str) -> None:
    """The node turns out not to be the cause."""
    fault = node.faults.get(user)
    if fault and fault.source == source:
        del node.faults[user]
        _save(cluster, node)


def note_mended(cluster: Cluster, node: LiveNode, user: str, source: str) -> None:
    if (fault := node.faults.get(user)) and fault.source == source and not fault.mended:
        fault.mended = True
        _save(cluster, node)


def reinstate(cluster: Cluster, node: LiveNode) -> None:
    """An operator says that the node is repaired, so every user's jobs try it again."""
    now = cluster.now.uptime
    for fault in node.faults.values():
        fault.mended = True
        _save(cluster, node)
    for series in cluster.series.failing:
        results = series.failing.get(node.record.name)
        if results and results.phase is NodeStanding.EXCLUDED:
            results.phase = NodeStanding.AWAITING_TRIAL
            restrict(cluster, node, series.user, series.key, NodeAccess.OPEN)
    for user in node.shunned:
        node.shunned[user] = (now, "")
    node.withdrawal = None
    if node.resting_until is not None:
        node.resting_until = now
    node_state.wake_if_rested(cluster, node)
    node_state.review(cluster, node)


def expire(cluster: Cluster) -> None:
    now, oldest_at = cluster.now.uptime, cluster.now.ago(REMEMBERED_S)
    for node in list(cluster.hosts.faulty.values()):
        if node.withdrawal and node.withdrawal[0] <= now:
            node.withdrawal = None
            node_state.review(cluster, node)
        for user in [user for user, fault in node.faults.items() if fault.at < oldest_at]:
            del node.faults[user]
            _save(cluster, node)
        if not (node.faults or node.withdrawal):
            cluster.hosts.faulty.discard(node)


def is_kept_off(node: LiveNode, user: str) -> bool:
    return user in node.shunned or NodeAccess.IF_NEEDED in node.restrictions.get(user, {}).values()


def describe(cluster: Cluster, node: LiveNode, user: str) -> str:
    fault = node.faults[user]
    ago = format_duration(max(0, cluster.now.wall - fault.at))
    text = f"{fault.text} ({ago} ago)"
    if is_kept_off(node, user):
        return f"{text}, so {user}'s jobs go to other nodes for now"
    return f"{text}; it seems to be repaired" if fault.mended else text


def summary(cluster: Cluster, node: LiveNode) -> str:
    """The latest faults of the last day, in one line. Empty if there were none."""
    users = sorted(node.faults, key=lambda user: -node.faults[user].at)
    parts = [describe(cluster, node, user) for user in users[:_MOST_SHOWN]]
    if len(users) > _MOST_SHOWN:
        parts.append(f"and likewise for {counted(len(users) - _MOST_SHOWN, 'other user')}")
    return "; ".join(parts)


def finding(cluster: Cluster, node: LiveNode, user: str) -> Finding:
    fault, name = node.faults[user], node.record.name
    recent = cluster.now.wall - fault.at < _PROBLEM_FOR_S
    serious = is_kept_off(node, user) or (recent and not fault.mended)
    remedy = fault.remedy
    if fault.mended and not serious:
        remedy = f"nothing; `torsion history --failed --node {name}` lists any jobs to submit again"
    return Finding(serious, name, describe(cluster, node, user), remedy)


def _save(cluster: Cluster, node: LiveNode) -> None:
    cluster.changes.nodes[node.record.name] = node.record


def _withdraw_if_several(cluster: Cluster, node: LiveNode) -> None:
    """A node on which anyone's job has done well since is of use, and stays in service."""
    faults = {
        user: fault
        for user, fault in node.faults.items()
        if fault.confirmed and not fault.mended and fault.since > node.faults_count_from
    }
    if len(faults) < SEVERAL_USERS or node.withdrawal:
        return
    why = f"the jobs of {listed(sorted(map(one_line, faults)))} fail at once there, not elsewhere"
    node.withdrawal = (cluster.now.uptime + _WITHDRAWN_S, why)
    node.faults_count_from = cluster.now.wall
    text = f"node {node.record.name} gets no work for {_WITHDRAWN_S} s: {why}"
    cluster.effects.append(LogNotice(text, warning=True))
    node_state.review(cluster, node)
