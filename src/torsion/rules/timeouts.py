"""What the passing of time decides, so that no passing state lasts for ever."""

from heapq import heappop
from itertools import takewhile

from torsion.rules.admin import admin_reservations, api_tokens
from torsion.rules.checkpoint import checkpoint_requests
from torsion.rules.jobs import lifecycle
from torsion.rules.nodes import fast_failures, join_cluster, node_faults, node_state, silence
from torsion.rules.runs import end_run, silent_runs, start_failures
from torsion.rules.state import Cluster, LiveRun

# A node that has said nothing for this long after a deletion is taken not to have heard it.
_DELETE_ANSWER_S = 1.25
_ASK_AGAIN_S = 0.15
# Beyond `kill_delay`, for processes that are slow to die.
_STOP_PATIENCE_S = 60.0
_CHECK_NODES_EVERY_S = 1.0
_MISSED_REPORTS = 3
# A user look-up, a prologue and staging each have the node's set-up limit.
_SETUP_STEPS = 3


def tick(cluster: Cluster) -> None:
    while cluster.alarms and cluster.alarms[0][0] <= cluster.now.wall:
        if job := cluster.jobs.get(heappop(cluster.alarms)[1]):
            lifecycle.refresh(cluster, job)
    elapsed_s = cluster.now.uptime - cluster.nodes_checked_at
    if elapsed_s >= _CHECK_NODES_EVERY_S:
        cluster.nodes_checked_at = cluster.now.uptime
        _check_each_second(cluster, elapsed_s)
    for live in list(cluster.stopping.values()):
        _check_stop(cluster, live)
    silent_runs.check_some(cluster)


def carry_over(old: Cluster, new: Cluster) -> None:
    """Keeps the timers running when the server reads its state again without being restarted."""
    for name, host in old.linked_hosts.items():
        if name in new.linked_hosts:
            new.linked_hosts[name].heard_at = host.heard_at
            new.linked_hosts.move_to_end(name)
    silence.carry_over(old, new)
    for earlier, present in (
        (old.preparing, new.preparing),
        (old.stopping, new.stopping),
        (old.unconfirmed, new.unconfirmed),
    ):
        for run_id in earlier.keys() & present.keys():
            present[run_id].phase_since = earlier[run_id].phase_since
    new.unconfirmed = dict(sorted(new.unconfirmed.items(), key=lambda item: item[1].phase_since))


def _check_each_second(cluster: Cluster, elapsed_s: float) -> None:
    """Looks only at what has a deadline or has changed, so idle nodes cost nothing."""
    join_cluster.expire(cluster)
    api_tokens.expire(cluster)
    start_failures.bring_back_due(cluster)
    fast_failures.tick(cluster)
    node_faults.expire(cluster)
    admin_reservations.expire(cluster)
    # Priorities, limits on time and reservations all move with the clock.
    cluster.scheduler.tick()
    cluster.needs_scheduling |= cluster.scheduler.may_start_later
    checkpoint_requests.take_due(cluster)
    for node in list(cluster.resting_nodes.values()):
        node_state.wake_if_rested(cluster, node)
    _check_links(cluster)
    node_state.count_changed_nodes(cluster)
    for live in list(cluster.preparing.values()):
        _check_preparation(cluster, live)
    silence.tick(cluster, elapsed_s, node_state.report_every_s(cluster))
    silent_runs.check_unconfirmed(cluster)
    silent_runs.begin_round(cluster)


def _check_links(cluster: Cluster) -> None:
    now, drop_after_s = cluster.now.uptime, cluster.server.node_check_rate
    lagging_after_s = max(2.0, _MISSED_REPORTS * node_state.report_every_s(cluster))
    late_before = now - min(lagging_after_s, drop_after_s)
    late = takewhile(lambda host: host.heard_at < late_before, cluster.linked_hosts.values())
    for host in list(late):
        if now - host.heard_at > lagging_after_s:
            node_state.set_lagging(cluster, host, True)
        if now - host.heard_at > drop_after_s:
            node_state.drop_link(
                cluster, host, f"it has been silent for {now - host.heard_at:.0f} s"
            )


def _check_preparation(cluster: Cluster, live: LiveRun) -> None:
    now, timeout_s = cluster.now.uptime, cluster.server.job_start_timeout
    waited_s = now - live.phase_since
    if waited_s <= timeout_s:
        return
    failures = []
    for part in live.parts.values():
        node = part.node
        limit_s = timeout_s + _SETUP_STEPS * node_state.setup_limit_s(cluster, node)
        quiet_s = max(now - node.heard_at, silence.silent_s(cluster, node))
        if not part.answered or quiet_s > timeout_s:
            node_state.set_lagging(cluster, node, True)
            failures.append((node, f"it did not answer within {timeout_s} s"))
        elif not part.prepared and waited_s > limit_s:
            failures.append((node, f"it was not ready within {limit_s} s"))
    for node, why in failures:
        trouble = f"job {live.record.number} could not start: {why}"
        if node.lagging:
            node_state.rest(cluster, node, trouble)
        else:
            # The node answers, and what took so long may be the job's own staging or prologue.
            start_failures.note_failed_start(
                cluster, node, cluster.jobs[live.record.number], trouble
            )
    if failures:
        node, why = failures[0]
        end_run.undo(cluster, live, f"did not start on {node.record.name}: {why}")


def _check_stop(cluster: Cluster, live: LiveRun) -> None:
    run, now = live.record, cluster.now.uptime
    job = cluster.jobs[run.number]
    answer_s = _DELETE_ANSWER_S if run.stop_reason else cluster.server.job_start_timeout
    patience_s = cluster.kill_delay(job, run) + _STOP_PATIENCE_S
    overdue = now - live.phase_since > patience_s
    for part in live.parts.values():
        node = part.node
        quiet_s = now - max(live.phase_since, node.heard_at)
        if quiet_s > answer_s:
            node_state.set_lagging(cluster, node, True)
            overdue = True
        elif run.stop_reason and min(quiet_s, now - node.asked_at) > _ASK_AGAIN_S:
            # Each Stop is answered, which tells a node that is busy killing from one that is gone.
            node.asked_at = now
            end_run.order_stop(cluster, part)
    if not overdue:
        return
    if not end_run.will_rerun(cluster, run):
        end_run.complete_unconfirmed(cluster, live)
    elif run.result and run.result.never_began:
        end_run.undo(cluster, live, run.result.note)
    else:
        silent_runs.check_rerun(cluster, live)
