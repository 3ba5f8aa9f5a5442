"""Taking in the messages that hosts send. What they say about runs goes to `runs.reconcile`."""

from typing import assert_never

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.settings import Node
from torsion.pbs.escaping import one_line
from torsion.protocol.framing import agreed_protocol, describe_mismatch
from torsion.protocol.node_messages import Hello, NodeWarning, Ping, Purged, Refuse, Report, Update
from torsion.rules.checkpoint import images
from torsion.rules.events import (
    DisconnectNode,
    LogNotice,
    NodeDisconnected,
    NodeMessageReceived,
    SendOrder,
)
from torsion.rules.nodes import join_cluster, node_state
from torsion.rules.runs import reconcile
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import Incident, LiveNode

_MAX_WARNING_LENGTH = 1000


def receive(cluster: Cluster, event: NodeMessageReceived) -> None:
    """Handles one message. On any but the host's current connection, only a Hello counts."""
    message = event.message
    host = cluster.hosts.get(event.node)
    if host is None or host.connection_id != event.connection_id:
        if isinstance(message, Hello):
            _accept_connection(cluster, event, message)
        return
    if isinstance(message, Hello):
        return
    cluster.hosts.note_heard(host, cluster.now.uptime)
    node_state.set_lagging(cluster, host, False)
    match message:
        case Update():
            reconcile.take_statuses(cluster, host, [message.status])
        case Report():
            _take_report(cluster, host, message)
        case NodeWarning():
            _take_warning(cluster, host, message)
        case Purged():
            images.note_purged(cluster, host.record.name, message.pending_deletions)
        case _:
            assert_never(message)


def note_disconnected(cluster: Cluster, event: NodeDisconnected) -> None:
    host = cluster.hosts.get(event.node)
    if host and host.connection_id == event.connection_id:
        node_state.disconnect(cluster, host, "its pbs_mom disconnected")


def _accept_connection(cluster: Cluster, event: NodeMessageReceived, hello: Hello) -> None:
    """Makes a new connection the host's current one, or refuses it."""
    name = event.node
    protocol = agreed_protocol(hello.oldest_version, hello.version)
    if not protocol:
        _refuse(cluster, event, describe_mismatch(hello.oldest_version, hello.version))
        return
    if cluster.server.shared and (cause := join_cluster.why_unknown(cluster, name, event.key)):
        _refuse(cluster, event, cause)
        return
    cluster.hosts.refusals.discard(name)
    host = cluster.hosts.get(name)
    if host:
        node_state.disconnect(cluster, host, "it connected again")
    if host is None or host.record.hardware != hello.hardware or host.record.must_rejoin:
        record = host.record if host else Node(name)
        host = node_state.save(cluster, replace(record, hardware=hello.hardware, must_rejoin=False))
    host.connection_id = event.connection_id
    host.serial = 0
    host.boot = hello.boot
    host.pid = hello.pid
    host.filesystem_view = hello.filesystem_view
    host.protocol = protocol
    cluster.hosts.note_heard(host, cluster.now.uptime)
    for part in host.parts.values():
        part.serial = 0
    node_state.configure(cluster, host)


def _refuse(cluster: Cluster, event: NodeMessageReceived, cause: str) -> None:
    join_cluster.note_refusal(cluster, event.node, "", cause)
    cluster.effects.append(SendOrder(event.connection_id, Refuse(1, cause)))
    cluster.effects.append(DisconnectNode(event.connection_id))


def _take_report(cluster: Cluster, host: LiveNode, report: Report) -> None:
    """Takes a host's periodic report of its clocks, its load and all its runs."""
    name, now = host.record.name, cluster.now
    health_changed = report.load.trouble != host.load.trouble
    if not host.ready:
        cluster.effects.append(LogNotice(f"host {name} is up"))
        host.note(Incident(now.wall, "up", "it connected"))
    if health_changed:
        _log_health(cluster, host, report.load.trouble)
    host.clock_offset = report.boot_clock - now.uptime
    if report.wall_clock:
        host.clock_skew_s = report.wall_clock - now.wall
    host.load = report.load
    host.reported_wall = now.wall
    if not host.record.submit_only:
        cluster.resources.set_load(name, report.load.average)
        _take_free_memory(cluster, host, report.load.unreserved_bytes)
    if health_changed or not host.ready:
        host.ready = host.seen = True
        node_state.review(cluster, host)
    reconcile.compare_report(cluster, host, report)
    images.order_deletions(cluster, host)
    cluster.send_order(host, Ping(cluster.next_serial(host)))


def _log_health(cluster: Cluster, node: LiveNode, trouble: str) -> None:
    text = f"withdrew itself: {one_line(trouble)}" if trouble else "is healthy again"
    cluster.effects.append(LogNotice(f"node {node.record.name} {text}", warning=bool(trouble)))
    node.note(Incident(cluster.now.wall, "unhealthy" if trouble else "healthy", f"it {text}"))


def _take_free_memory(cluster: Cluster, node: LiveNode, unreserved_bytes: int) -> None:
    """Notes how much memory is in use that no job has reserved.

    This does not ask for a scheduling pass, because there is one every second while jobs wait.
    """
    name, now = node.record.name, cluster.now.uptime
    has_risen = unreserved_bytes > cluster.resources.nodes[name].unreserved_bytes
    if has_risen or now >= node.short_of_memory_until:
        cluster.resources.set_unreserved(name, unreserved_bytes, now)


def _take_warning(cluster: Cluster, host: LiveNode, warning: NodeWarning) -> None:
    """Logs a warning, and files it under the run that it is about, or else under the host."""
    name = host.record.name
    text = one_line(warning.text[:_MAX_WARNING_LENGTH])
    part = host.parts.get(warning.run) if warning.run else None
    if part:
        cluster.record(HistoryKind.NODE_WARNING, part.live.record, f"{name} {text}")
    else:
        at = min(cluster.now.wall, warning.at - host.clock_skew_s)
        host.note(Incident(at, "warning", text))
    cluster.effects.append(LogNotice(f"{name} says: {text}", warning=True))
