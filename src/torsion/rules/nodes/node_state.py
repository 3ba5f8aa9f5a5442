"""Which hosts exist, what they are set to, and which nodes may be given work."""

from torsion.model.settings import Node
from torsion.pbs.units import parse_size
from torsion.protocol.api_types import ServerHost
from torsion.protocol.node_messages import NodeSettings, Welcome
from torsion.rules.checkpoint import images, mechanisms
from torsion.rules.events import DisconnectNode, LogNotice
from torsion.rules.nodes import silence
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import Incident, LiveNode
from torsion.scheduler.placement.node_exclusions import NodeAccess

_FIRST_REST_S = 1.0
_LONGEST_REST_S = 30.0
_LONGEST_BETWEEN_REPORTS_S = 5.0


def define(cluster: Cluster, record: Node) -> LiveNode:
    """Adds a host, or applies its changed record."""
    node = cluster.hosts.define(record, cluster.now.uptime)
    if not record.submit_only:
        cluster.capacity.define(record, mechanisms.abilities(cluster.server, record))
        cluster.routing.unblock_all()
    review(cluster, node)
    configure(cluster, node)
    return node


def save(cluster: Cluster, record: Node) -> LiveNode:
    cluster.changes.nodes[record.name] = record
    return define(cluster, record)


def remove(cluster: Cluster, node: LiveNode) -> None:
    name = node.record.name
    drop_link(cluster, node, "it was deleted")
    if name in cluster.nodes:
        for user in node.restrictions:
            cluster.scheduler.exclusions.set(cluster.capacity.rooms[name], user, NodeAccess.OPEN)
        cluster.capacity.remove(name)
        silence.forget(cluster, name)
    images.note_purged(cluster, name, cluster.pending_deletions.of(name).values())
    cluster.hosts.remove(node)
    cluster.changes.nodes[name] = None


def report_every_s(cluster: Cluster) -> float:
    server = cluster.server
    return min(_LONGEST_BETWEEN_REPORTS_S, server.node_check_rate / 6, server.job_start_timeout / 4)


def setup_limit_s(cluster: Cluster, node: LiveNode) -> int:
    return node.record.prologalarm or cluster.server.prologalarm


def configure(cluster: Cluster, node: LiveNode) -> None:
    """Tells a connected host its settings, unless it has them."""
    if node.link is None:
        return
    server, record = cluster.server, node.record
    least_disk = record.min_free_disk or server.min_free_disk
    checkpoint_script, restart_script = mechanisms.scripts_of(server, record)
    settings = NodeSettings(
        report_every_s=report_every_s(cluster),
        silent_after_s=server.node_check_rate,
        slots=record.slots,
        gpus=record.gpu_count,
        tmpdir=record.tmpdir or server.tmpdir,
        usecp=record.usecp + server.usecp,
        setup_limit_s=setup_limit_s(cluster, node),
        check_script=record.node_check_script or server.node_check_script,
        check_every_s=record.node_check_interval or server.node_check_interval,
        least_memory_bytes=parse_size(record.min_free_memory or server.min_free_memory),
        least_disk_bytes=None if least_disk is None else parse_size(least_disk),
        keep_logs_days=server.log_keep_days,
        checkpoint_limit_s=server.checkpoint_timeout,
        checkpoint_script=checkpoint_script,
        restart_script=restart_script,
        standbys=cluster.standby_addresses,
        check_at=record.node_check_at or server.node_check_at,
        spool_dir=record.spool_dir or server.spool_dir,
        retired_servers=server.retired_servers,
    )
    if settings != node.settings:
        node.settings = settings
        cluster.tell(node, Welcome(cluster.next_serial(node), settings, protocol=node.protocol))


def note_servers(cluster: Cluster, servers: list[ServerHost]) -> None:
    retired = {server.id for server in cluster.server.retired_servers}
    earlier_addresses = cluster.standby_addresses
    cluster.servers = [server for server in servers if server.id not in retired]
    if cluster.standby_addresses != earlier_addresses:
        for host in cluster.hosts.values():
            configure(cluster, host)


def review(cluster: Cluster, node: LiveNode) -> None:
    if not node.record.submit_only:
        cluster.capacity.set_in_service(node.record.name, node.in_service)
        cluster.needs_scheduling = True
        cluster.hosts.changed.add(node)
        silence.note_state(cluster, node)


def mauis_state(cluster: Cluster, node: LiveNode) -> str:
    if not node.in_service:
        return "Down" if not node.well else "Draining" if node.parts else "Drained"
    return (
        "Busy"
        if cluster.capacity.rooms[node.record.name].full
        else "Running"
        if node.parts
        else "Idle"
    )


def count_changed_nodes(cluster: Cluster) -> None:
    for node in cluster.hosts.changed.values():
        count_time(cluster, node)
    cluster.hosts.changed.clear()


def count_time(cluster: Cluster, node: LiveNode) -> None:
    """Brings checknode's times up to date. The node has been as it was last seen until now."""
    elapsed_s, state = cluster.now.uptime - node.counted_at, mauis_state(cluster, node)
    node.known_s += elapsed_s
    if node.last_state not in ("", "Down"):
        node.up_s += elapsed_s
    if node.was_busy:
        node.active_s += elapsed_s
    node.in_state_s = node.in_state_s + elapsed_s if state == node.last_state else 0
    node.counted_at, node.last_state, node.was_busy = cluster.now.uptime, state, bool(node.parts)


def drop_link(cluster: Cluster, node: LiveNode, why: str) -> None:
    if node.link is not None:
        cluster.effects += (
            DisconnectNode(node.link),
            LogNotice(f"host {node.record.name} is down: {why}"),
        )
        node.note(Incident(cluster.now.wall, "down", why))
        # Whoever was refused under its name while it was connected is not why it is down.
        cluster.hosts.refusals.discard(node.record.name)
    cluster.hosts.disconnect(node)
    review(cluster, node)


def set_lagging(cluster: Cluster, node: LiveNode, lagging: bool) -> None:
    if node.lagging != lagging:
        node.lagging = lagging
        review(cluster, node)


def longer_pause_s(last_pause_s: float) -> float:
    return min(last_pause_s * 2 or _FIRST_REST_S, _LONGEST_REST_S)


def rest(cluster: Cluster, node: LiveNode, trouble: str) -> None:
    """Keeps a node that cannot start jobs from swallowing the queue. Each rest is longer."""
    if node.resting_until is None:
        node.rest_s = longer_pause_s(node.rest_s)
        node.resting_until = cluster.now.uptime + node.rest_s
        node.trouble = trouble
        cluster.hosts.backing_off.add(node)
        text = f"node {node.record.name} gets no work for {node.rest_s:.0f} s: {trouble}"
        cluster.effects.append(LogNotice(text, warning=True))
        review(cluster, node)


def shun(cluster: Cluster, node: LiveNode, user: str, why: str, for_s: float) -> None:
    """Keeps one user's jobs off a node for a while. Others' are none the worse."""
    if user not in node.shunned:
        text = f"node {node.record.name} gets none of {user}'s jobs for {for_s:.0f} s: {why}"
        cluster.effects.append(LogNotice(text, warning=True))
    node.shunned[user] = (cluster.now.uptime + for_s, why)
    cluster.hosts.backing_off.add(node)
    cluster.capacity.set_shunned(node.record.name, user, True)


def clear(cluster: Cluster, node: LiveNode, user: str) -> None:
    """Lets a user back, whose failed start turns out to have been the job's fault."""
    if user in node.shunned:
        node.shunned[user] = (cluster.now.uptime, "")
    wake_if_rested(cluster, node)


def wake_if_rested(cluster: Cluster, node: LiveNode) -> None:
    now = cluster.now.uptime
    if node.resting_until is not None and node.resting_until <= now:
        node.resting_until = None
        review(cluster, node)
    for user in [user for user, (until, _) in node.shunned.items() if until <= now]:
        del node.shunned[user]
        cluster.capacity.set_shunned(node.record.name, user, False)
        cluster.needs_scheduling = True
    if node.resting_until is None and not node.shunned:
        cluster.hosts.backing_off.discard(node)
