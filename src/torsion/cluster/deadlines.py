"""What the passing of time decides, so that no passing state lasts for ever."""

from heapq import heappop

from torsion.cluster import (
    api_tokens,
    checkpoints,
    enrolment,
    fast_failures,
    jobs,
    node_faults,
    reserving,
    restarts,
    runs,
    service,
    setbacks,
    targets,
)
from torsion.cluster.events import Notice
from torsion.cluster.state import Cluster, LiveNode, LiveRun, Part
from torsion.model.job import Job
from torsion.model.run import Ending, RunPhase

# A node that has said nothing for this long after a deletion is taken not to have heard it.
_DELETE_ANSWER_S = 1.25
_ASK_AGAIN_S = 0.15
# Beyond `kill_delay`, for processes that are slow to die.
_STOP_PATIENCE_S = 60.0
# A daemon that is only being restarted is back by then, with the job's true exit status.
_RESTART_PATIENCE_S = 120.0
_CHECK_NODES_EVERY_S = 1.0
_MISSED_REPORTS = 3
# A user look-up, a prologue and staging each have the node's set-up limit.
_SETUP_STEPS = 3
# So many silent nodes point to the network, not to the nodes.
_MANY_NODES, _MANY_SHARE = 2, 0.3


def tick(cluster: Cluster) -> None:
    for live in list(cluster.stopping.values()):
        _check_stop(cluster, live)
    while cluster.alarms and cluster.alarms[0][0] <= cluster.now.wall:
        if job := cluster.jobs.get(heappop(cluster.alarms)[1]):
            jobs.refresh(cluster, job)
    now = cluster.now.uptime
    elapsed_s = now - cluster.nodes_checked_at
    if elapsed_s < _CHECK_NODES_EVERY_S:
        return
    cluster.nodes_checked_at = now
    enrolment.expire(cluster)
    api_tokens.expire(cluster)
    setbacks.bring_back_due(cluster)
    fast_failures.tick(cluster)
    node_faults.expire(cluster)
    reserving.expire(cluster)
    # Priorities, limits on time and reservations all move with the clock.
    scheduler = cluster.scheduler
    scheduler.note_memory_changes()
    has_room = cluster.capacity.open or scheduler.preemptible
    cluster.needs_scheduling |= bool(scheduler.waiting.lines and has_room)
    checkpoints.take_due(cluster)
    lagging_after_s = max(2.0, _MISSED_REPORTS * service.report_every_s(cluster))
    for host in cluster.hosts.values():
        service.wake_if_rested(cluster, host)
        if host.link is not None and now - host.heard_at > lagging_after_s:
            service.set_lagging(cluster, host, True)
        if host.link is not None and now - host.heard_at > cluster.server.node_check_rate:
            service.drop_link(cluster, host, f"it has been silent for {now - host.heard_at:.0f} s")
    for node in cluster.nodes.values():
        service.count_time(cluster, node)
    for live in list(cluster.preparing.values()):
        _check_preparation(cluster, live)
    _check_silent_nodes(cluster, elapsed_s)


def _check_preparation(cluster: Cluster, live: LiveRun) -> None:
    now, timeout_s = cluster.now.uptime, cluster.server.job_start_timeout
    waited_s = now - live.phase_since
    if waited_s <= timeout_s:
        return
    failures = []
    for part in live.parts.values():
        node = part.node
        limit_s = timeout_s + _SETUP_STEPS * service.setup_limit_s(cluster, node)
        if not part.answered or now - node.heard_at > timeout_s:
            service.set_lagging(cluster, node, True)
            failures.append((node, f"it did not answer within {timeout_s} s"))
        elif not part.prepared and waited_s > limit_s:
            failures.append((node, f"it was not ready within {limit_s} s"))
    for node, why in failures:
        trouble = f"job {live.record.number} could not start: {why}"
        if node.lagging:
            service.rest(cluster, node, trouble)
        else:
            # The node answers, and what took so long may be the job's own staging or prologue.
            setbacks.note_failed_start(cluster, node, cluster.jobs[live.record.number], trouble)
    if failures:
        node, why = failures[0]
        runs.undo(cluster, live, f"did not start on {node.record.name}: {why}")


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
            service.set_lagging(cluster, node, True)
            overdue = True
        elif run.stop_reason and min(quiet_s, now - node.asked_at) > _ASK_AGAIN_S:
            # Each Stop is answered, which tells a node that is busy killing from one that is gone.
            node.asked_at = now
            runs.order_stop(cluster, part)
    if not overdue:
        return
    if not runs.will_rerun(cluster, run):
        runs.complete_unconfirmed(cluster, live)
    elif run.result and run.result.never_began:
        runs.undo(cluster, live, run.result.note)
    elif now - live.phase_since > cluster.server.node_lost_timeout:
        why = f"{runs.why_stopping(run)}, and not all its nodes confirmed that it is gone"
        saved = run.result is not None and run.result.ending is Ending.CHECKPOINTED
        safe = saved or _may_overlap(cluster, job)
        interrupted = run.preempted or bool(run.rerun_reason)
        if interrupted and not safe:
            # Preemption and qrerun must not cost a job more than a wait.
            targets.set_holds(targets.Target.of_run(job, run), "u", held=True)
        runs.disown(cluster, live, why, requeue=safe or interrupted)


def _check_silent_nodes(cluster: Cluster, elapsed_s: float) -> None:
    silent = [node for node in cluster.nodes.values() if not node.answering]
    _watch_for_mass_silence(cluster, silent)
    for node in silent:
        if cluster.mass_silence:
            node.excused_s += min(elapsed_s, cluster.now.uptime - node.heard_at)
        elif not node.ready:
            for part in list(node.parts.values()):
                _check_silence(cluster, part)


def _watch_for_mass_silence(cluster: Cluster, silent: list[LiveNode]) -> None:
    """Nodes that are offline, or were given up before, do not count."""
    timeout_s = cluster.server.node_lost_timeout
    count = sum(
        not node.record.offline
        and bool(node.seen or node.parts)
        and (bool(node.excused_s) or _silent_s(cluster, node) <= timeout_s)
        for node in silent
    )
    many = count >= max(_MANY_NODES, _MANY_SHARE * (count + len(cluster.nodes) - len(silent)))
    # Nodes take a moment to find a server that has just started.
    settled = cluster.now.uptime - cluster.started_at > 2 * service.report_every_s(cluster)
    count = count if many and settled else 0
    if count and not cluster.mass_silence:
        text = f"ALERT: {count} nodes are silent together, so no job is given up for lost"
        cluster.effects.append(Notice(text, warning=True))
    elif cluster.mass_silence and not count:
        cluster.effects.append(Notice("the nodes are no longer silent together"))
    cluster.mass_silence = count


def _check_silence(cluster: Cluster, part: Part) -> None:
    live, run, node = part.live, part.live.record, part.node
    silent_s, timeout_s = _silent_s(cluster, node), cluster.server.node_lost_timeout
    why = f"{node.record.name} has been silent for {cluster.now.uptime - node.heard_at:.0f} s"
    if run.phase is RunPhase.UNCONFIRMED and silent_s > timeout_s:
        runs.disown(cluster, live, why)
    elif run.phase is RunPhase.ACTIVE and run.launched and not runs.is_dispensable(cluster, part):
        job = cluster.jobs[run.number]
        walltime_s = run.walltime_s
        ran_s = run.used_s(cluster.now.wall)
        if live.began_at is not None and not run.used_before_s:
            ran_s = min(ran_s, cluster.now.uptime - live.began_at)
        overdue = walltime_s and ran_s > walltime_s + cluster.kill_delay(job)
        if _may_overlap(cluster, job):
            if silent_s > timeout_s:
                runs.disown(cluster, live, why, requeue=True)
        # While the first node answers, it will tell how the script ends.
        elif overdue and part.rank == 0 and silent_s > min(timeout_s, _RESTART_PATIENCE_S):
            why += ", and the walltime has passed"
            runs.disown(cluster, live, why, requeue=restarts.can_restart(cluster, run))


def _silent_s(cluster: Cluster, node: LiveNode) -> float:
    return cluster.now.uptime - node.heard_at - node.excused_s


def _may_overlap(cluster: Cluster, job: Job) -> bool:
    if job.rerunnable is None:
        return cluster.server.requeue_all_rerunnable
    return job.rerunnable
