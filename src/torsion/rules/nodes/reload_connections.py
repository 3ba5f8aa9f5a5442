"""Keeping hosts connected when the server reads its state again, after a fault in its rules."""

from torsion.model.settings import Node
from torsion.rules import timeouts
from torsion.rules.events import DisconnectNode
from torsion.rules.nodes import node_state
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode


def keep_connections(old: Cluster, new: Cluster) -> None:
    """Moves hosts' connections, the timers and the statistics to a cluster that was just loaded.

    Orders that were lost with the old state are sent again after each host's next report.
    """
    new.counts = old.counts
    new.started_at = old.started_at
    new.has_sendmail = old.has_sendmail
    new.servers = old.servers
    for name, old_host in old.hosts.items():
        if old_host.connection_id is None:
            continue
        host = new.hosts.get(name)
        if host and _is_same_host(host.record, old_host.record):
            _keep_connection(new, old_host, host)
        else:
            # What the host said when it connected was never committed, so it must connect again.
            new.effects.append(DisconnectNode(old_host.connection_id))
    timeouts.carry_over(old, new)


def _is_same_host(record: Node, other: Node) -> bool:
    return record.key == other.key and record.hardware == other.hardware


def _keep_connection(cluster: Cluster, old_host: LiveNode, host: LiveNode) -> None:
    _copy_connection_state(old_host, host)
    for part in host.parts.values():
        # The start order may still be on its way, so only a later report can show the run absent.
        part.serial = host.serial
    cluster.hosts.note_heard(host, cluster.now.uptime)
    if not host.record.submit_only:
        name = host.record.name
        cluster.resources.set_load(name, host.load.average)
        cluster.resources.set_unreserved(name, host.load.unreserved_bytes, cluster.now.uptime)
    node_state.review(cluster, host)
    node_state.configure(cluster, host)


def _copy_connection_state(old: LiveNode, new: LiveNode) -> None:
    """Copies everything that the server can learn only from the host's connection."""
    new.connection_id = old.connection_id
    new.serial = old.serial
    new.ready = old.ready
    new.boot = old.boot
    new.pid = old.pid
    new.protocol = old.protocol
    new.filesystem_view = old.filesystem_view
    new.seen = old.seen
    new.lagging = old.lagging
    new.clock_offset = old.clock_offset
    new.reported_wall = old.reported_wall
    new.load = old.load
    new.incidents = old.incidents
