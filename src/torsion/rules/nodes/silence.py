"""Timing how long each node has been silent. `rules.runs.silent_runs` acts on the timers.

A silence begins when a node stops answering, and ends only with the node's next report. It is
measured in the server's uptime, and is stored now and then, so that a restart does not reset it.

If many nodes fall silent together, the network is the likely cause, and their jobs are probably
still running. The timers of those nodes are then paused, but only for a limited time.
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

# Timers are paused if this many nodes, and this share of the working nodes, fall silent together.
_MIN_NODES_TO_PAUSE = 2
_MIN_SHARE_TO_PAUSE = 0.3

# These three are in units of `node_lost_timeout`.
_MAX_PAUSE_TIMEOUTS = 2
# If every node fell silent at once, a job that is given up would have nowhere to run anyway.
_MAX_PAUSE_OF_ALL_TIMEOUTS = 6
_SAVE_EVERY_TIMEOUTS = 0.1

# A node that has noticed the loss of its connection finds the server again within this time.
_RECONNECT_S = 10


def note_state(cluster: Cluster, node: LiveNode) -> None:
    """Begins or ends the node's silence, if the node has stopped or started answering."""
    record, silences = node.record, cluster.silences
    earlier = silences.by_node.get(record.name)
    # A node that had to join again could not answer until it did, so its timer starts over.
    has_rejoined = earlier is not None and earlier.must_rejoin and not record.must_rejoin
    if node.answering or has_rejoined:
        forget(cluster, record.name)
        if record.silence_s:
            record.silence_s = None
            cluster.changes.nodes[record.name] = record
    if node.answering:
        return
    if record.name not in silences.by_node:
        # A server that has stalled notices a silence late. That time does not count for the node.
        since = max(node.heard_at, cluster.now.uptime - cluster.server.node_check_rate)
        stored_s, paused_s = record.silence_s or (0.0, 0.0)
        silence = Silence(since - stored_s, paused_s)
        silences.by_node[record.name] = silence
        silences.watched[record.name] = silence
    silences.by_node[record.name].must_rejoin = record.must_rejoin


def forget(cluster: Cluster, name: str) -> None:
    cluster.silences.by_node.pop(name, None)
    cluster.silences.watched.pop(name, None)


def carry_over(old: Cluster, new: Cluster) -> None:
    """Copies the timers to a cluster that was just loaded, as the stored ones lag behind them."""
    for name, silence in new.silences.by_node.items():
        if earlier := old.silences.by_node.get(name):
            silence.since = earlier.since
            silence.paused_s = earlier.paused_s
            silence.paused = earlier.paused
    new.silences.paused_count = old.silences.paused_count
    new.silences.longest_pause_s = old.silences.longest_pause_s


def note_declared_dead(cluster: Cluster, node: LiveNode) -> None:
    """Treats the node like one that died long ago, so that it pauses no other node's timer."""
    if silence := cluster.silences.watched.get(node.record.name):
        silence.since = min(silence.since, cluster.now.uptime - _max_wait_s(cluster))


def silent_s(cluster: Cluster, node: LiveNode) -> float:
    silence = cluster.silences.by_node.get(node.record.name)
    return cluster.now.uptime - silence.since if silence else 0.0


def timer_s(cluster: Cluster, node: LiveNode) -> float:
    """Returns how much of the node's silence counts against its runs.

    That is 0 while the timer is paused, while the node is connected and merely late, and just after
    the server has started.
    """
    silence = cluster.silences.by_node.get(node.record.name)
    if silence is None or silence.paused or node.ready or not _nodes_could_reconnect(cluster):
        return 0.0
    return cluster.now.uptime - silence.since - silence.paused_s


def is_paused(cluster: Cluster, node: LiveNode) -> bool:
    silence = cluster.silences.by_node.get(node.record.name)
    return silence is not None and silence.paused


def alert(cluster: Cluster) -> str:
    """Says that timers are paused. The text is empty if none are."""
    count = cluster.silences.paused_count
    if not count:
        return ""
    longest = format_duration(cluster.silences.longest_pause_s)
    return f"{count} nodes are silent together, so their timers are paused, for at most {longest}"


def tick(cluster: Cluster, elapsed_s: float, report_every_s: float) -> None:
    """Decides which timers are paused, and stores the timers when that is due."""
    _stop_watching_old_silences(cluster)
    paused_count = _update_pauses(cluster, elapsed_s, report_every_s)
    # Just after the server starts, every node is silent until it has connected. That is no news.
    if cluster.now.uptime - cluster.started_at > 2 * report_every_s:
        _announce_pause(cluster, paused_count)
    _save_if_due(cluster)


def _update_pauses(cluster: Cluster, elapsed_s: float, report_every_s: float) -> int:
    """Pauses the timers of the nodes that fell silent together. Returns how many are paused."""
    silences, server = cluster.silences, cluster.server
    # Nodes that are cut off at the same moment were last heard up to one report interval apart.
    window_s = min(server.node_check_rate, server.node_lost_timeout) + report_every_s
    for silence in silences.watched.values():
        silence.paused = False
    silences.longest_pause_s = 0
    paused_count = 0
    for silence, max_pause_s in _fell_silent_together(cluster, window_s):
        if silence.paused_s < max_pause_s:
            newly_paused_s = min(elapsed_s, cluster.now.uptime - silence.since)
            silence.paused_s = min(silence.paused_s + newly_paused_s, max_pause_s)
        if silence.paused_s < max_pause_s:
            silence.paused = True
            paused_count += 1
            silences.longest_pause_s = max(silences.longest_pause_s, max_pause_s)
    return paused_count


def _fell_silent_together(cluster: Cluster, window_s: float) -> Iterator[tuple[Silence, int]]:
    """Yields the silences that began within a window in which many working nodes fell silent.

    Each comes with the longest pause that it may have, in seconds.
    """
    silences = cluster.silences
    oldest_at = cluster.now.uptime - _max_wait_s(cluster)
    recent = [
        silence
        for name, silence in silences.watched.items()
        if silence.since > oldest_at and _should_answer(cluster.nodes[name].record)
    ]
    recent.sort(key=lambda silence: silence.since)
    start_times = [silence.since for silence in recent]
    answering_count = len(cluster.nodes) - len(silences.by_node)
    yielded_up_to = 0
    # Each silence opens a window, which holds the silences in `recent[first:end]`.
    for first, since in enumerate(start_times):
        end = bisect_right(start_times, since + window_s)
        fell_silent_count = end - first
        working_count = answering_count + len(recent) - first  # As the window opened.
        if fell_silent_count < max(_MIN_NODES_TO_PAUSE, _MIN_SHARE_TO_PAUSE * working_count):
            continue
        all_fell_silent = fell_silent_count == working_count
        timeouts = _MAX_PAUSE_OF_ALL_TIMEOUTS if all_fell_silent else _MAX_PAUSE_TIMEOUTS
        for silence in recent[max(first, yielded_up_to) : end]:
            yield silence, timeouts * cluster.server.node_lost_timeout
        yielded_up_to = end


def _should_answer(record: Node) -> bool:
    """Whether the node's silence is unexpected. A node without hardware has yet to connect."""
    return record.hardware is not None and not (record.offline or record.must_rejoin)


def _announce_pause(cluster: Cluster, paused_count: int) -> None:
    """Logs the beginning and the end of a pause."""
    silences = cluster.silences
    earlier_count = silences.paused_count
    # The pauses of a group run out a few seconds apart, and the last node alone is not reported.
    silences.paused_count = paused_count if paused_count >= _MIN_NODES_TO_PAUSE else 0
    if silences.paused_count and not earlier_count:
        cluster.effects.append(LogNotice(f"ALERT: {alert(cluster)}", warning=True))
    elif earlier_count and not silences.paused_count:
        cluster.effects.append(LogNotice("the pause for nodes that fell silent together is over"))


def _max_wait_s(cluster: Cluster) -> float:
    """Returns the length of silence by which even a timer with the longest pause has run out."""
    return (1 + _MAX_PAUSE_OF_ALL_TIMEOUTS) * cluster.server.node_lost_timeout


def _nodes_could_reconnect(cluster: Cluster) -> bool:
    """Whether a node that came back while the server was down has had time to connect."""
    server = cluster.server
    needed_s = min(server.node_lost_timeout, server.node_check_rate + _RECONNECT_S)
    return cluster.now.uptime - cluster.started_at >= needed_s


def _stop_watching_old_silences(cluster: Cluster) -> None:
    """Spares the tick the nodes that have long been silent, and that no job is waiting for."""
    watched = cluster.silences.watched
    max_wait_s = _max_wait_s(cluster)
    oldest_at = cluster.now.uptime - max_wait_s
    old_names = [name for name, silence in watched.items() if silence.since <= oldest_at]
    for name in old_names:
        node = cluster.nodes[name]
        if all(part.live.record.phase is RunPhase.DISOWNED for part in node.parts.values()):
            watched.pop(name).paused = False
            stored_s, _ = node.record.silence_s or (0.0, 0.0)
            if stored_s < max_wait_s:
                _save(cluster, node)


def _save_if_due(cluster: Cluster) -> None:
    silences, now = cluster.silences, cluster.now.uptime
    # A young server saves more often, so that repeated restarts still let the timers advance.
    save_every_s = min(
        _SAVE_EVERY_TIMEOUTS * cluster.server.node_lost_timeout, (now - cluster.started_at) / 3
    )
    if _nodes_could_reconnect(cluster) and now - silences.saved_at >= save_every_s:
        silences.saved_at = now
        for name in silences.watched:
            _save(cluster, cluster.nodes[name])


def _save(cluster: Cluster, node: LiveNode) -> None:
    record = node.record
    silence = cluster.silences.by_node[record.name]
    record.silence_s = (cluster.now.uptime - silence.since, silence.paused_s)
    cluster.changes.nodes[record.name] = record
