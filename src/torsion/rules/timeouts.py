"""The periodic tick, which enforces every deadline so that no passing state lasts for ever."""

from itertools import takewhile

from torsion.rules.admin import admin_reservations, api_tokens
from torsion.rules.checkpoint import checkpoint_requests
from torsion.rules.jobs import lifecycle
from torsion.rules.nodes import fast_failures, join_cluster, node_faults, node_state, silence
from torsion.rules.runs import end_run, run_result, silent_runs, start_failures
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.runs import LiveRun

_SLOW_TICK_S = 1.0
# A node that has said nothing for this long after a deletion is taken not to have heard of it.
_DELETE_ANSWER_S = 1.25
_REPEAT_STOP_S = 0.15
# The time beyond `kill_delay` that is allowed for processes that are slow to die.
_STOP_GRACE_S = 60.0
# A host is lagging once it has missed this many reports, and has been silent for this long.
_MISSED_REPORTS = 3
_MIN_LAGGING_S = 2.0
# The user look-up, the prologue and staging may each take as long as the node's set-up limit.
_SETUP_STEPS = 3


def tick(cluster: Cluster) -> None:
    """Acts on whatever has become due. The server calls it many times a second."""
    for job in cluster.jobs.take_due(cluster.now.wall):
        lifecycle.refresh(cluster, job)
    elapsed_s = cluster.now.uptime - cluster.last_slow_tick_at
    if elapsed_s >= _SLOW_TICK_S:
        cluster.last_slow_tick_at = cluster.now.uptime
        _slow_tick(cluster, elapsed_s)
    for live in list(cluster.runs.stopping.values()):
        _check_stopping_run(cluster, live)
    silent_runs.continue_round(cluster)


def carry_over(old: Cluster, new: Cluster) -> None:
    """Keeps the timers running when the server reads its state again without being restarted."""
    new.hosts.copy_timers_from(old.hosts)
    silence.carry_over(old, new)
    new.runs.copy_timers_from(old.runs)


def _slow_tick(cluster: Cluster, elapsed_s: float) -> None:
    """Makes the checks of each second. They use indexes, so idle nodes cost nothing."""
    join_cluster.expire(cluster)
    api_tokens.expire(cluster)
    start_failures.expire(cluster)
    fast_failures.tick(cluster)
    node_faults.expire(cluster)
    admin_reservations.expire(cluster)
    # Priorities, limits on time and reservations all move with the clock.
    cluster.scheduler.tick()
    cluster.needs_scheduling |= cluster.scheduler.may_start_later
    checkpoint_requests.request_periodic(cluster)
    for node in list(cluster.hosts.backing_off.values()):
        node_state.end_expired_back_off(cluster, node)
    _check_connections(cluster)
    node_state.count_changed_nodes(cluster)
    for live in list(cluster.runs.preparing.values()):
        _check_preparing_run(cluster, live)
    silence.tick(cluster, elapsed_s, node_state.report_every_s(cluster))
    silent_runs.check_unconfirmed(cluster)
    silent_runs.begin_round(cluster)


def _check_connections(cluster: Cluster) -> None:
    """Marks the hosts that have missed reports as lagging, and later disconnects them."""
    now = cluster.now.uptime
    drop_after_s = cluster.server.node_check_rate
    lagging_after_s = max(_MIN_LAGGING_S, _MISSED_REPORTS * node_state.report_every_s(cluster))
    late_before = now - min(lagging_after_s, drop_after_s)
    late_hosts = takewhile(lambda host: host.heard_at < late_before, cluster.hosts.connected())
    for host in list(late_hosts):
        silent_s = now - host.heard_at
        if silent_s > lagging_after_s:
            node_state.set_lagging(cluster, host, True)
        if silent_s > drop_after_s:
            node_state.disconnect(cluster, host, f"it has been silent for {silent_s:.0f} s")


def _check_preparing_run(cluster: Cluster, live: LiveRun) -> None:
    """Undoes a parallel run if some of its nodes have not got ready in time."""
    if cluster.now.uptime - live.phase_since <= cluster.server.job_start_timeout:
        return
    late_nodes = _find_late_nodes(cluster, live)
    if not late_nodes:
        return
    job = cluster.jobs[live.record.number]
    for node, why in late_nodes:
        trouble = f"job {job.number} could not start: {why}"
        if node.lagging:
            node_state.back_off(cluster, node, trouble)
        else:
            # The node answers, and what took so long may be the job's own staging or prologue.
            start_failures.note_failed_start(cluster, node, job, trouble)
    node, why = late_nodes[0]
    end_run.undo(cluster, live, f"did not start on {node.record.name}: {why}")


def _find_late_nodes(cluster: Cluster, live: LiveRun) -> list[tuple[LiveNode, str]]:
    """Returns the nodes that hold up a preparing run, and why. Silent ones become lagging."""
    now, timeout_s = cluster.now.uptime, cluster.server.job_start_timeout
    late_nodes = []
    for part in live.parts.values():
        node = part.node
        limit_s = timeout_s + _SETUP_STEPS * node_state.setup_limit_s(cluster, node)
        silent_s = max(now - node.heard_at, silence.silent_s(cluster, node))
        if not part.answered or silent_s > timeout_s:
            node_state.set_lagging(cluster, node, True)
            late_nodes.append((node, f"it did not answer within {timeout_s} s"))
        elif not part.prepared and now - live.phase_since > limit_s:
            late_nodes.append((node, f"it was not ready within {limit_s} s"))
    return late_nodes


def _check_stopping_run(cluster: Cluster, live: LiveRun) -> None:
    """Lets the job of a stopping run move on if its nodes are silent, or take too long."""
    run = live.record
    allowed_s = cluster.kill_delay(cluster.jobs[run.number], run) + _STOP_GRACE_S
    is_overdue = cluster.now.uptime - live.phase_since > allowed_s
    all_nodes_answer = _probe_stopping_nodes(cluster, live)
    if all_nodes_answer and not is_overdue:
        return
    if not run_result.will_rerun(cluster, run):
        end_run.complete_unconfirmed(cluster, live)
    elif run.result and run.result.never_began:
        end_run.undo(cluster, live, run.result.note)
    else:
        silent_runs.check_rerun(cluster, live)


def _probe_stopping_nodes(cluster: Cluster, live: LiveRun) -> bool:
    """Returns whether all the nodes of a stopping run still answer. Silent ones become lagging."""
    now = cluster.now.uptime
    is_deleted = live.record.deletion is not None
    answer_within_s = _DELETE_ANSWER_S if is_deleted else cluster.server.job_start_timeout
    all_answer = True
    for part in live.parts.values():
        node = part.node
        silent_s = now - max(live.phase_since, node.heard_at)
        if silent_s > answer_within_s:
            node_state.set_lagging(cluster, node, True)
            all_answer = False
        elif is_deleted and min(silent_s, now - node.asked_at) > _REPEAT_STOP_S:
            # A node answers each Stop, which tells one that is busy killing from one that is gone.
            node.asked_at = now
            end_run.order_stop(cluster, part)
    return all_answer
