"""What follows when a user's jobs fail on one node: restricted access, and a recorded fault.

The evidence comes from `fast_failures` and from `rules.runs.start_failures`. A fault is stored with
the node for a day, and is shown by pbsnodes, checknode, `torsion why` and `torsion doctor`.
"""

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
# The jobs of this many users must fail on a node before it is taken out of service for everyone.
SEVERAL_USERS = 3
_WITHDRAWAL_S = 600
_SERIOUS_FOR_S = 3600
_MAX_FAULTS_SHOWN = 3


def restrict(
    cluster: Cluster, node: LiveNode, user: str, source: Hashable, access: NodeAccess
) -> None:
    """Sets a user's access to a node, according to one source of evidence. The strictest wins."""
    by_source = node.restrictions.setdefault(user, {})
    before = max(by_source.values(), default=NodeAccess.OPEN)
    if access is NodeAccess.OPEN:
        by_source.pop(source, None)
    else:
        by_source[source] = access
    if not by_source:
        del node.restrictions[user]
    after = max(by_source.values(), default=NodeAccess.OPEN)
    name = node.record.name
    if after is not before and cluster.nodes.get(name) is node:
        cluster.scheduler.exclusions.set(cluster.resources.nodes[name], user, after)
        cluster.needs_scheduling = True


def record(cluster: Cluster, node: LiveNode, user: str, fault: NodeFault) -> None:
    """Stores a fault in place of the user's earlier one on that node.

    An unconfirmed fault does not replace a confirmed one, unless the node has been repaired since.
    """
    earlier = node.faults.get(user)
    if earlier and earlier.confirmed and not earlier.repaired and not fault.confirmed:
        return
    node.faults[user] = fault
    cluster.hosts.faulty.add(node)
    _save(cluster, node)
    if fault.confirmed:
        _withdraw_if_several_users_fail(cluster, node)


def retract(cluster: Cluster, node: LiveNode, user: str, source: str) -> None:
    """Removes the fault that this source recorded, because the node was not the cause after all."""
    fault = node.faults.get(user)
    if fault and fault.source == source:
        del node.faults[user]
        _save(cluster, node)


def note_repaired(cluster: Cluster, node: LiveNode, user: str, source: str) -> None:
    """Marks the fault that this source recorded as repaired."""
    fault = node.faults.get(user)
    if fault and fault.source == source and not fault.repaired:
        fault.repaired = True
        _save(cluster, node)


def reinstate(cluster: Cluster, node: LiveNode) -> None:
    """Lets every user's jobs try a node again, because an operator says that it is repaired."""
    now = cluster.now.uptime
    for fault in node.faults.values():
        fault.repaired = True
        _save(cluster, node)
    for series in cluster.series.failing:
        results = series.failing.get(node.record.name)
        if results and results.standing is NodeStanding.EXCLUDED:
            results.standing = NodeStanding.AWAITING_TRIAL
            restrict(cluster, node, series.user, series.key, NodeAccess.OPEN)
    for user in node.excluded_users:
        node.excluded_users[user] = (now, "")
    node.withdrawal = None
    if node.back_off_until is not None:
        node.back_off_until = now
    node_state.end_expired_back_off(cluster, node)
    node_state.review(cluster, node)


def expire(cluster: Cluster) -> None:
    """Ends the withdrawals whose time is up, and removes the faults that are over a day old."""
    oldest_kept_at = cluster.now.ago(REMEMBERED_S)
    for node in list(cluster.hosts.faulty.values()):
        if node.withdrawal:
            until, _ = node.withdrawal
            if until <= cluster.now.uptime:
                node.withdrawal = None
                node_state.review(cluster, node)
        for user, fault in list(node.faults.items()):
            if fault.at < oldest_kept_at:
                del node.faults[user]
                _save(cluster, node)
        if not (node.faults or node.withdrawal):
            cluster.hosts.faulty.discard(node)


def is_kept_off(node: LiveNode, user: str) -> bool:
    """Whether the user is excluded from the node, for failed starts or for fast failures."""
    return (
        user in node.excluded_users
        or NodeAccess.IF_NEEDED in node.restrictions.get(user, {}).values()
    )


def describe(cluster: Cluster, node: LiveNode, user: str) -> str:
    """Says how one user's jobs have failed on the node, and what has followed from that."""
    fault = node.faults[user]
    ago = format_duration(max(0, cluster.now.wall - fault.at))
    text = f"{fault.text} ({ago} ago)"
    if is_kept_off(node, user):
        return f"{text}, so {user}'s jobs go to other nodes for now"
    return f"{text}; it seems to be repaired" if fault.repaired else text


def summary(cluster: Cluster, node: LiveNode) -> str:
    """Describes the node's latest faults in one line, which is empty if it has none."""
    users = sorted(node.faults, key=lambda user: -node.faults[user].at)
    texts = [describe(cluster, node, user) for user in users[:_MAX_FAULTS_SHOWN]]
    if len(users) > _MAX_FAULTS_SHOWN:
        texts.append(f"and likewise for {counted(len(users) - _MAX_FAULTS_SHOWN, 'other user')}")
    return "; ".join(texts)


def finding(cluster: Cluster, node: LiveNode, user: str) -> Finding:
    """Returns what `torsion doctor` says about one user's fault on the node."""
    fault, name = node.faults[user], node.record.name
    is_recent = cluster.now.wall - fault.at < _SERIOUS_FOR_S
    is_serious = is_kept_off(node, user) or (is_recent and not fault.repaired)
    remedy = fault.remedy
    if fault.repaired and not is_serious:
        remedy = f"nothing; `torsion history --failed --node {name}` lists any jobs to submit again"
    return Finding(is_serious, name, describe(cluster, node, user), remedy)


def _save(cluster: Cluster, node: LiveNode) -> None:
    cluster.changes.nodes[node.record.name] = node.record


def _withdraw_if_several_users_fail(cluster: Cluster, node: LiveNode) -> None:
    """Takes the node out of service for a while, if several users have confirmed faults on it.

    A fault does not count if anyone has had a good run there since, because the node is of use.
    """
    users = [
        user
        for user, fault in node.faults.items()
        if fault.confirmed and not fault.repaired and fault.since > node.faults_count_from
    ]
    if len(users) < SEVERAL_USERS or node.withdrawal:
        return
    why = f"the jobs of {listed(sorted(map(one_line, users)))} fail at once there, not elsewhere"
    node.withdrawal = (cluster.now.uptime + _WITHDRAWAL_S, why)
    node.faults_count_from = cluster.now.wall
    text = f"node {node.record.name} gets no work for {_WITHDRAWAL_S} s: {why}"
    cluster.effects.append(LogNotice(text, warning=True))
    node_state.review(cluster, node)
