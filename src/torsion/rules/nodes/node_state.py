"""Adding, configuring and removing hosts, and keeping track of which nodes may be given work."""

from torsion.model.settings import RUNS_COMMANDS, Node
from torsion.pbs.units import parse_size
from torsion.protocol.api_types import ServerHost
from torsion.protocol.node_messages import NodeSettings, Welcome
from torsion.rules.checkpoint import images, mechanisms
from torsion.rules.events import DisconnectNode, LogNotice
from torsion.rules.nodes import silence
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import Incident, LiveNode
from torsion.scheduler.placement.node_exclusions import NodeAccess

_MIN_BACK_OFF_S = 1.0
_MAX_BACK_OFF_S = 30.0
_MAX_REPORT_INTERVAL_S = 5.0


# Hosts and their settings.


def define(cluster: Cluster, record: Node) -> LiveNode:
    """Adds a host to the server's memory, or applies the host's changed record."""
    node = cluster.hosts.define(record, cluster.now.uptime)
    if not record.submit_only:
        abilities = mechanisms.abilities(cluster.server, record)
        if not (record.hardware and record.hardware.version.startswith("0.1.")):
            abilities += (RUNS_COMMANDS,)
        cluster.resources.define(record, abilities)
        cluster.routing.unblock_all()
    review(cluster, node)
    configure(cluster, node)
    return node


def save(cluster: Cluster, record: Node) -> LiveNode:
    """Stores a host's new or changed record, and applies it."""
    cluster.changes.nodes[record.name] = record
    return define(cluster, record)


def remove(cluster: Cluster, node: LiveNode) -> None:
    """Deletes a host that has no runs, and gives up the files that it was yet to delete."""
    name = node.record.name
    disconnect(cluster, node, "it was deleted")
    if name in cluster.nodes:
        for user in node.restrictions:
            cluster.scheduler.exclusions.set(cluster.resources.nodes[name], user, NodeAccess.OPEN)
        cluster.resources.remove(name)
        silence.forget(cluster, name)
    images.note_purged(cluster, name, cluster.pending_deletions.of(name).values())
    cluster.hosts.remove(node)
    cluster.changes.nodes[name] = None


def configure(cluster: Cluster, node: LiveNode) -> None:
    """Sends a connected host its settings, unless it has them already."""
    if node.connection_id is None:
        return
    settings = _settings_for(cluster, node)
    if settings != node.settings:
        node.settings = settings
        cluster.send_order(
            node, Welcome(cluster.next_serial(node), settings, protocol=node.protocol)
        )


def note_servers(cluster: Cluster, servers: list[ServerHost]) -> None:
    """Takes the list of the leader and its standbys, and tells the hosts of any change in it."""
    retired_ids = {server.id for server in cluster.server.retired_servers}
    earlier_addresses = cluster.standby_addresses
    cluster.servers = [server for server in servers if server.id not in retired_ids]
    if cluster.standby_addresses != earlier_addresses:
        for host in cluster.hosts.values():
            configure(cluster, host)


def report_every_s(cluster: Cluster) -> float:
    """Returns the interval of nodes' reports. Several reports fit within each timeout."""
    server = cluster.server
    return min(_MAX_REPORT_INTERVAL_S, server.node_check_rate / 6, server.job_start_timeout / 4)


def setup_limit_s(cluster: Cluster, node: LiveNode) -> int:
    """Returns the time limit on each step of setting a run up, such as its prologue."""
    return node.record.prologalarm or cluster.server.prologalarm


def _settings_for(cluster: Cluster, node: LiveNode) -> NodeSettings:
    """Returns a host's own settings, with the server's in place of those that it lacks."""
    server, record = cluster.server, node.record
    min_disk = record.min_free_disk or server.min_free_disk
    checkpoint_script, restart_script = mechanisms.scripts_of(server, record)
    return NodeSettings(
        report_every_s=report_every_s(cluster),
        silent_after_s=server.node_check_rate,
        slots=record.slots,
        gpus=record.gpu_count,
        tmpdir=record.tmpdir or server.tmpdir,
        usecp=record.usecp + server.usecp,
        setup_limit_s=setup_limit_s(cluster, node),
        check_script=record.node_check_script or server.node_check_script,
        check_every_s=record.node_check_interval or server.node_check_interval,
        min_memory_bytes=parse_size(record.min_free_memory or server.min_free_memory),
        min_disk_bytes=None if min_disk is None else parse_size(min_disk),
        keep_logs_days=server.log_keep_days,
        checkpoint_limit_s=server.checkpoint_timeout,
        checkpoint_script=checkpoint_script,
        restart_script=restart_script,
        standbys=cluster.standby_addresses,
        check_at=record.node_check_at or server.node_check_at,
        spool_dir=record.spool_dir or server.spool_dir,
        retired_servers=server.retired_servers,
    )


# Going in and out of service.


def review(cluster: Cluster, node: LiveNode) -> None:
    """Tells the scheduler whether the node is in service. Call it when that may have changed."""
    if not node.record.submit_only:
        cluster.resources.set_in_service(node.record.name, node.in_service)
        cluster.needs_scheduling = True
        cluster.hosts.changed.add(node)
        silence.note_state(cluster, node)


def disconnect(cluster: Cluster, node: LiveNode, why: str) -> None:
    """Closes the host's connection, if it has one, and marks the host as down."""
    name = node.record.name
    if node.connection_id is not None:
        cluster.effects.append(DisconnectNode(node.connection_id))
        cluster.effects.append(LogNotice(f"host {name} is down: {why}"))
        node.note(Incident(cluster.now.wall, "down", why))
        # Another host may have been refused under this name while this one was connected. That
        # refusal must not be shown as the reason why this host is down.
        cluster.hosts.refusals.discard(name)
    cluster.hosts.disconnect(node)
    review(cluster, node)


def set_lagging(cluster: Cluster, node: LiveNode, lagging: bool) -> None:
    """Notes whether an answer from the node is overdue. A lagging node gets no work."""
    if node.lagging != lagging:
        node.lagging = lagging
        review(cluster, node)


# Back-offs and exclusions, which follow failed starts.


def longer_pause_s(last_s: float) -> float:
    """Returns the length of the next back-off or exclusion. `last_s` is 0 before the first."""
    return min(2 * last_s, _MAX_BACK_OFF_S) if last_s else _MIN_BACK_OFF_S


def back_off(cluster: Cluster, node: LiveNode, why: str) -> None:
    """Gives a node no work for a while, so that job after job does not fail to start on it."""
    if node.back_off_until is not None:
        return
    node.back_off_s = longer_pause_s(node.back_off_s)
    node.back_off_until = cluster.now.uptime + node.back_off_s
    node.back_off_reason = why
    cluster.hosts.backing_off.add(node)
    text = f"node {node.record.name} gets no work for {node.back_off_s:.0f} s: {why}"
    cluster.effects.append(LogNotice(text, warning=True))
    review(cluster, node)


def exclude_user(cluster: Cluster, node: LiveNode, user: str, why: str, duration_s: float) -> None:
    """Keeps one user's jobs off a node for a while. Other users' jobs still go there."""
    name = node.record.name
    if user not in node.excluded_users:
        text = f"node {name} gets none of {user}'s jobs for {duration_s:.0f} s: {why}"
        cluster.effects.append(LogNotice(text, warning=True))
    node.excluded_users[user] = (cluster.now.uptime + duration_s, why)
    cluster.hosts.backing_off.add(node)
    cluster.resources.set_excluded(name, user, True)


def clear(cluster: Cluster, node: LiveNode, user: str) -> None:
    """Ends a user's exclusion early, because the failed start was the job's fault after all."""
    if user in node.excluded_users:
        node.excluded_users[user] = (cluster.now.uptime, "")
    end_expired_back_off(cluster, node)


def end_expired_back_off(cluster: Cluster, node: LiveNode) -> None:
    """Ends the node's back-off and its users' exclusions, if their time is up."""
    now = cluster.now.uptime
    if node.back_off_until is not None and node.back_off_until <= now:
        node.back_off_until = None
        review(cluster, node)
    for user, (until, _) in list(node.excluded_users.items()):
        if until <= now:
            del node.excluded_users[user]
            cluster.resources.set_excluded(node.record.name, user, False)
            cluster.needs_scheduling = True
    if node.back_off_until is None and not node.excluded_users:
        cluster.hosts.backing_off.discard(node)


# The state and the times that checknode shows.


def maui_state(cluster: Cluster, node: LiveNode) -> str:
    """Returns Maui's name for the node's state."""
    if not node.healthy:
        return "Down"
    if node.record.offline:
        return "Draining" if node.parts else "Drained"
    if cluster.resources.nodes[node.record.name].full:
        return "Busy"
    return "Running" if node.parts else "Idle"


def count_changed_nodes(cluster: Cluster) -> None:
    """Brings checknode's times up to date for each node whose state may have changed."""
    for node in cluster.hosts.changed.values():
        count_time(cluster, node)
    cluster.hosts.changed.clear()


def count_time(cluster: Cluster, node: LiveNode) -> None:
    """Brings checknode's times up to date. The time since the last call was in the old state."""
    elapsed_s = cluster.now.uptime - node.counted_at
    state = maui_state(cluster, node)
    node.known_s += elapsed_s
    if node.last_state not in ("", "Down"):
        node.up_s += elapsed_s
    if node.was_busy:
        node.active_s += elapsed_s
    node.in_state_s = node.in_state_s + elapsed_s if state == node.last_state else 0
    node.counted_at = cluster.now.uptime
    node.last_state = state
    node.was_busy = bool(node.parts)
