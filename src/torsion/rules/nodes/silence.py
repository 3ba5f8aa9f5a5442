"""For how long each node has been silent, and the pause for nodes that fell silent together.

A silence begins when a node stops answering, and ends only with its next report. It is measured
in the server's uptime, and is stored now and then, so that a restart does not begin it anew.
"""

from bisect import bisect_right
from collections.abc import Iterator

from torsion.model.run import RunPhase
from torsion.model.settings import Node
from torsion.pbs.units import format_duration
from torsion.rules.events import LogNotice
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.silences import Silence

# So many nodes that fall silent together point to the network, not to the nodes.
_MANY_NODES, _MANY_SHARE = 2, 0.3
# These are in units of `node_lost_timeout`. If every node fell silent at once, the pause may be
# longer, because a job that is given up would have nowhere to run.
_LONGEST_PAUSE, _LONGEST_PAUSE_OF_ALL = 2, 6
_SAVE_EVERY = 0.1
# A node that has noticed the loss of its link finds the server within this time.
_RECONNECT_S = 10


def note_state(cluster: Cluster, node: LiveNode) -> None:
    """Begins or ends the node's silence, if it has stopped or started answering."""
    record, silences = node.record, cluster.silences
    earlier = silences.by_node.get(record.name)
    has_rejoined = earlier is not None and earlier.shut_out and not record.must_rejoin
    if node.answering or has_rejoined:
        forget(cluster, record.name)
        if record.silence_s:
            record.silence_s = None
            cluster.changes.nodes[record.name] = record
    if node.answering:
        return
    if record.name not in silences.by_node:
        # A server that stood still notices a silence late. That time is not the node's fault.
        since = max(node.heard_at, cluster.now.uptime - cluster.server.node_check_rate)
        earlier_s, excused_s = record.silence_s or (0.0, 0.0)
        silence = Silence(since - earlier_s, excused_s)
        silences.by_node[record.name] = silences.watched[record.name] = silence
    silences.by_node[record.name].shut_out = record.must_rejoin


def forget(cluster: Cluster, name: str) -> None:
    cluster.silences.by_node.pop(name, None)
    cluster.silences.watched.pop(name, None)


def carry_over(old: Cluster, new: Cluster) -> None:
    """The timers in memory are further on than the stored ones."""
    for name, silence in new.silences.by_node.items():
        if earlier := old.silences.by_node.get(name):
            silence.since, silence.excused_s = earlier.since, earlier.excused_s
            silence.paused = earlier.paused
    new.silences.paused_count = old.silences.paused_count
    new.silences.longest_pause_s = old.silences.longest_pause_s


def note_declared_dead(cluster: Cluster, node: LiveNode) -> None:
    """From now on the node is like one that died long ago, which pauses no other node's timer."""
    if silence := cluster.silences.watched.get(node.record.name):
        silence.since = min(silence.since, cluster.now.uptime - _longest_wait_s(cluster))


def silent_s(cluster: Cluster, node: LiveNode) -> float:
    silence = cluster.silences.by_node.get(node.record.name)
    return cluster.now.uptime - silence.since if silence else 0.0


def timer_s(cluster: Cluster, node: LiveNode) -> float:
    """The part of the node's silence that counts against its runs. It is 0 while none may."""
    silence = cluster.silences.by_node.get(node.record.name)
    if silence is None or silence.paused or node.ready or not _nodes_had_time(cluster):
        return 0.0
    return cluster.now.uptime - silence.since - silence.excused_s


def is_paused(cluster: Cluster, node: LiveNode) -> bool:
    silence = cluster.silences.by_node.get(node.record.name)
    return silence is not None and silence.paused


def alert(cluster: Cluster) -> str:
    """Empty unless timers are paused."""
    if not (count := cluster.silences.paused_count):
        return ""
    longest = format_duration(cluster.silences.longest_pause_s)
    return f"{count} nodes are silent together, so their timers are paused, for at most {longest}"


def tick(cluster: Cluster, elapsed_s: float, report_every_s: float) -> None:
    silences, server, now = cluster.silences, cluster.server, cluster.now.uptime
    _stop_watching_old_silences(cluster)
    # Nodes that are cut off at one moment were last heard up to a report apart.
    window_s = min(server.node_check_rate, server.node_lost_timeout) + report_every_s
    for silence in silences.watched.values():
        silence.paused = False
    paused_count, silences.longest_pause_s = 0, 0
    for silence, longest_pause_s in _fell_silent_together(cluster, window_s):
        if silence.excused_s < longest_pause_s:
            excused_s = silence.excused_s + min(elapsed_s, now - silence.since)
            silence.excused_s = min(excused_s, longest_pause_s)
        if silence.excused_s < longest_pause_s:
            silence.paused = True
            paused_count += 1
            silences.longest_pause_s = max(silences.longest_pause_s, longest_pause_s)
    # Every node is silent until it has found a server that has just started.
    if now - cluster.started_at > 2 * report_every_s:
        _announce(cluster, paused_count)
    # A server that is restarted again and again still saves most of each uptime.
    save_every_s = min(_SAVE_EVERY * server.node_lost_timeout, (now - cluster.started_at) / 3)
    if _nodes_had_time(cluster) and now - silences.saved_at >= save_every_s:
        silences.saved_at = now
        for name in silences.watched:
            _save(cluster, cluster.nodes[name])


def _longest_wait_s(cluster: Cluster) -> float:
    return (1 + _LONGEST_PAUSE_OF_ALL) * cluster.server.node_lost_timeout


def _nodes_had_time(cluster: Cluster) -> bool:
    """Whether a node that came back while the server was down has had time to say so."""
    server = cluster.server
    needed_s = min(server.node_lost_timeout, server.node_check_rate + _RECONNECT_S)
    return cluster.now.uptime - cluster.started_at >= needed_s


def _stop_watching_old_silences(cluster: Cluster) -> None:
    """A node that has long been silent, and that no job waits for, costs the tick nothing."""
    watched, oldest_at = cluster.silences.watched, cluster.now.uptime - _longest_wait_s(cluster)
    for name in [name for name, silence in watched.items() if silence.since <= oldest_at]:
        node = cluster.nodes[name]
        if all(part.live.record.phase is RunPhase.DISOWNED for part in node.parts.values()):
            watched.pop(name).paused = False
            if not node.record.silence_s or node.record.silence_s[0] < _longest_wait_s(cluster):
                _save(cluster, node)


def _fell_silent_together(cluster: Cluster, window_s: float) -> Iterator[tuple[Silence, int]]:
    """The silences that began within a window in which many of the working nodes fell silent.

    Each comes with the longest pause that it may have, in seconds.
    """
    silences, oldest_at = cluster.silences, cluster.now.uptime - _longest_wait_s(cluster)
    recent = [
        silence
        for name, silence in silences.watched.items()
        if silence.since > oldest_at and _should_answer(cluster.nodes[name].record)
    ]
    recent.sort(key=lambda silence: silence.since)
    times = [silence.since for silence in recent]
    answering = len(cluster.nodes) - len(silences.by_node)
    taken_through = 0
    for first, since in enumerate(times):
        end = bisect_right(times, since + window_s)
        working_then = answering + len(recent) - first
        if end - first >= max(_MANY_NODES, _MANY_SHARE * working_then):
            timeouts = _LONGEST_PAUSE_OF_ALL if end - first == working_then else _LONGEST_PAUSE
            for silence in recent[max(first, taken_through) : end]:
                yield silence, timeouts * cluster.server.node_lost_timeout
            taken_through = end


def _should_answer(record: Node) -> bool:
    """Whether the node's silence is news. One without hardware has yet to connect."""
    return record.hardware is not None and not (record.offline or record.must_rejoin)


def _announce(cluster: Cluster, paused_count: int) -> None:
    silences = cluster.silences
    # The pauses of a group run out a few seconds apart, and its last node is no group.
    count = paused_count if paused_count >= _MANY_NODES else 0
    earlier_count, silences.paused_count = silences.paused_count, count
    if count and not earlier_count:
        cluster.effects.append(LogNotice(f"ALERT: {alert(cluster)}", warning=True))
    elif earlier_count and not count:
        cluster.effects.append(LogNotice("the pause for nodes that fell silent together is over"))


def _save(cluster: Cluster, node: LiveNode) -> None:
    record, silence = node.record, cluster.silences.by_node[node.record.name]
    record.silence_s = (cluster.now.uptime - silence.since, silence.excused_s)
    cluster.changes.nodes[record.name] = record
