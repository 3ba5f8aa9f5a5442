"""Which nodes exist, and which may be given work."""

from torsion.cluster.events import CloseLink, Notice
from torsion.cluster.state import Cluster, LiveNode
from torsion.model.settings import Node

_FIRST_REST_S = 1.0
_LONGEST_REST_S = 30.0


def define(cluster: Cluster, record: Node) -> LiveNode:
    """Adds a node, or applies its changed record."""
    node = cluster.nodes.setdefault(record.name, LiveNode(record, heard_at=cluster.now.uptime))
    node.record = record
    memory_bytes = record.hardware.memory_bytes if record.hardware else None
    cluster.capacity.define(record.name, record.slots, memory_bytes, record.properties)
    review(cluster, node)
    return node


def save(cluster: Cluster, record: Node) -> LiveNode:
    cluster.changes.nodes[record.name] = record
    return define(cluster, record)


def remove(cluster: Cluster, node: LiveNode) -> None:
    drop_link(cluster, node, "it was deleted")
    cluster.capacity.remove(node.record.name)
    del cluster.nodes[node.record.name]
    cluster.changes.nodes[node.record.name] = None


def review(cluster: Cluster, node: LiveNode) -> None:
    cluster.capacity.set_in_service(node.record.name, node.in_service)
    cluster.needs_scheduling = True


def drop_link(cluster: Cluster, node: LiveNode, why: str) -> None:
    if node.link is not None:
        cluster.effects += (CloseLink(node.link), Notice(f"node {node.record.name} is down: {why}"))
    node.link, node.ready = None, False
    review(cluster, node)


def rest(cluster: Cluster, node: LiveNode, trouble: str) -> None:
    """Keeps a node that cannot start jobs from swallowing the queue. Each rest is longer."""
    if node.resting_until is None:
        node.rest_s = min(node.rest_s * 2 or _FIRST_REST_S, _LONGEST_REST_S)
        node.resting_until = cluster.now.uptime + node.rest_s
        node.trouble = trouble
        text = f"node {node.record.name} gets no work for {node.rest_s:.0f} s: {trouble}"
        cluster.effects.append(Notice(text))
        review(cluster, node)


def wake_if_rested(cluster: Cluster, node: LiveNode) -> None:
    if node.resting_until is not None and node.resting_until <= cluster.now.uptime:
        node.resting_until = None
        review(cluster, node)
