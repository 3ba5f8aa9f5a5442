"""Keeping hosts connected when the server reads its state again, after a fault in its rules."""

from torsion.rules import timeouts
from torsion.rules.events import DisconnectNode
from torsion.rules.nodes import node_state
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode

# All that only a host's connection can tell the server.
_OF_THE_CONNECTION = (
    "link",
    "serial",
    "ready",
    "boot",
    "pid",
    "protocol",
    "view",
    "seen",
    "lagging",
    "clock_offset",
    "reported_wall",
    "load",
    "incidents",
)


def keep_connections(old: Cluster, new: Cluster) -> None:
    """The orders that were lost with the old state are made up for by each host's next report."""
    new.counts, new.started_at, new.has_sendmail = old.counts, old.started_at, old.has_sendmail
    new.servers = old.servers
    for name, earlier in old.hosts.items():
        if earlier.link is None:
            continue
        host = new.hosts.get(name)
        if host and (host.record.key, host.record.hardware) == (
            earlier.record.key,
            earlier.record.hardware,
        ):
            _keep_connection(new, earlier, host)
        else:
            # What it said as it connected was never committed, so it must say that again.
            new.effects.append(DisconnectNode(earlier.link))
    timeouts.carry_over(old, new)


def _keep_connection(cluster: Cluster, earlier: LiveNode, host: LiveNode) -> None:
    for field in _OF_THE_CONNECTION:
        setattr(host, field, getattr(earlier, field))
    for part in host.parts.values():
        # Its start order may still be on its way, so only a later report can show it absent.
        part.serial = host.serial
    cluster.hosts.note_heard(host, cluster.now.uptime)
    if not host.record.submit_only:
        name, unreserved_bytes = host.record.name, host.load.unreserved_bytes
        cluster.capacity.set_load(name, host.load.average)
        cluster.capacity.set_unreserved(name, unreserved_bytes, cluster.now.uptime)
    node_state.review(cluster, host)
    node_state.configure(cluster, host)
