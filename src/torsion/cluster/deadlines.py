"""What the passing of time decides, so that no passing state lasts for ever."""

from torsion.cluster import runs, service
from torsion.cluster.state import Cluster, LiveNode, LiveRun
from torsion.model.run import RunPhase

REPORT_EVERY_S = 5.0
SILENT_AFTER_S = 30.0
# A node that has said nothing for this long after a stop order is taken not to have heard it.
_STOP_ANSWER_S = 1.0
# Beyond `kill_delay`, for processes that are slow to die.
_STOP_PATIENCE_S = 60.0
# A daemon that is only being restarted is back by then, with the job's true exit status.
_RESTART_PATIENCE_S = 120.0
_CHECK_NODES_EVERY_S = 1.0


def tick(cluster: Cluster) -> None:
    now = cluster.now.uptime
    for live in list(cluster.stopping.values()):
        _check_stop(cluster, live)
    if now - cluster.nodes_checked_at < _CHECK_NODES_EVERY_S:
        return
    cluster.nodes_checked_at = now
    for node in cluster.nodes.values():
        service.wake_if_rested(cluster, node)
        if node.link is not None and now - node.heard_at > SILENT_AFTER_S:
            service.drop_link(cluster, node, f"it has been silent for {SILENT_AFTER_S:.0f} s")
        if not node.ready:
            for live in list(node.runs.values()):
                _check_silence(cluster, node, live)


def _check_stop(cluster: Cluster, live: LiveRun) -> None:
    run, now = live.record, cluster.now.uptime
    node = cluster.node_of(run)
    unheard = not live.stop_heard and now - max(live.phase_since, node.heard_at) > _STOP_ANSWER_S
    patience_s = cluster.kill_delay(cluster.jobs[run.number]) + _STOP_PATIENCE_S
    if unheard or now - live.phase_since > patience_s:
        runs.complete_unconfirmed(cluster, live)


def _check_silence(cluster: Cluster, node: LiveNode, live: LiveRun) -> None:
    run, timeout_s = live.record, cluster.server.node_lost_timeout
    silent_s = cluster.now.uptime - node.heard_at
    why = f"{node.record.name} has been silent for {silent_s:.0f} s"
    if run.phase is RunPhase.UNCONFIRMED and silent_s > timeout_s:
        runs.disown(cluster, live, why)
    elif run.phase is RunPhase.ACTIVE:
        job = cluster.jobs[run.number]
        walltime_s = job.shape.request.walltime_s
        overdue = cluster.now.wall > run.started_at + walltime_s + cluster.kill_delay(job)
        if job.rerunnable:
            if silent_s > timeout_s:
                runs.disown(cluster, live, why, requeue=True)
        elif walltime_s and overdue and silent_s > min(timeout_s, _RESTART_PATIENCE_S):
            runs.disown(cluster, live, f"{why}, and the walltime has passed")
