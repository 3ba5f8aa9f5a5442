"""What becomes of the runs on a silent node. The server never guesses that a run has died.

A job whose runs may overlap is requeued after `node_lost_timeout`. Any other job waits until its
walltime has passed. `nodes.silence` keeps each node's timer.
"""

from itertools import takewhile

from torsion.model.job import Job
from torsion.model.run import Ending, RunPhase
from torsion.rules.checkpoint import restart_from_image
from torsion.rules.jobs import selection
from torsion.rules.nodes import silence
from torsion.rules.runs import end_run, run_result
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun, RunPart

# A pbs_mom that is only being restarted is back within this time, with the job's true exit status.
_MOM_RESTART_S = 120.0
_MAX_PARTS_PER_TICK = 250


def begin_round(cluster: Cluster) -> None:
    """Queues the silent nodes whose runs may be due, unless the last round is still under way."""
    silences = cluster.silences
    if silences.unchecked:
        return
    for name in silences.watched:
        node = cluster.nodes[name]
        if node.parts and silence.timer_s(cluster, node) > _shortest_wait_s(cluster):
            silences.unchecked.append(name)


def continue_round(cluster: Cluster) -> None:
    """Checks the runs of a few queued nodes, so that a large outage does not stall the server."""
    unchecked = cluster.silences.unchecked
    parts_left = _MAX_PARTS_PER_TICK
    while unchecked and parts_left > 0:
        if node := cluster.nodes.get(unchecked.popleft()):
            parts_left -= len(node.parts)
            for part in list(node.parts.values()):
                _check_part(cluster, part, silence.timer_s(cluster, node))


def check_unconfirmed(cluster: Cluster) -> None:
    """Disowns the runs whose kill has been unconfirmed for too long.

    Even a node that answers may never confirm a kill, if a process is stuck in the kernel.
    """
    due_before = cluster.now.uptime - cluster.server.node_lost_timeout
    oldest_first = cluster.runs.unconfirmed.values()
    for live in list(takewhile(lambda live: live.phase_since < due_before, oldest_first)):
        if _has_waited_enough(cluster, live):
            end_run.disown(cluster, live, "not all its nodes confirmed that it is gone")


def check_rerun(cluster: Cluster, live: LiveRun) -> None:
    """Decides about a run that is overdue in stopping, and whose job is to run again afterwards."""
    if not _has_waited_enough(cluster, live):
        return
    run = live.record
    why = f"{run_result.why_stopping(run)}, and not all its nodes confirmed that it is gone"
    is_checkpointed = run.result is not None and run.result.ending is Ending.CHECKPOINTED
    if is_checkpointed or _may_overlap(cluster, cluster.jobs[run.number]):
        end_run.disown(cluster, live, why, requeue=True)
    elif run.preempted or run.rerun_reason:
        _requeue_with_hold(cluster, live, why)
    else:
        end_run.disown(cluster, live, why)


def why_no_deadline(cluster: Cluster, part: RunPart) -> str:
    """Says why the server will wait for this part's node for ever. It is empty if it will not."""
    run = part.live.record
    if not _is_needed(cluster, part):
        return ""
    if part.node.record.must_rejoin:
        return "its node cannot answer until it joins again"
    if _may_overlap(cluster, cluster.jobs[run.number]):
        return ""
    if not run.walltime_s:
        return "it has no walltime"
    # Operators suspend jobs so that the jobs outlast work on the network.
    if run.suspension and not run.suspension.resumable:
        return "its walltime stands still while an operator has it suspended"
    return ""


def _check_part(cluster: Cluster, part: RunPart, timer_s: float) -> None:
    """Gives up the part's run if its node's timer has run for long enough."""
    live, node = part.live, part.node
    run = live.record
    if timer_s <= _shortest_wait_s(cluster) or run.phase is RunPhase.DISOWNED:
        return
    job = cluster.jobs[run.number]
    timed_out = timer_s > cluster.server.node_lost_timeout
    why = f"{node.record.name} has been silent for {silence.silent_s(cluster, node):.0f} s"
    if run.phase is RunPhase.UNCONFIRMED and timed_out:
        end_run.disown(cluster, live, why)
    elif not _is_needed(cluster, part) or why_no_deadline(cluster, part):
        return
    elif _may_overlap(cluster, job):
        if timed_out:
            end_run.disown(cluster, live, why, requeue=True)
    elif run.suspension:
        # The run gets as long as it would have had if it had not been suspended.
        if timed_out and run.used_before_s + timer_s > run.walltime_s:
            _give_up_suspended(cluster, live, f"{why}, so the suspended job cannot resume")
    # A silent sister decides nothing, because the first node will still say how the script ends.
    elif part.rank == 0 and _is_past_walltime(cluster, live, timer_s):
        why += ", and the walltime has passed"
        end_run.disown(cluster, live, why, requeue=restart_from_image.can_restart(cluster, run))


def _is_needed(cluster: Cluster, part: RunPart) -> bool:
    """Whether the part belongs to a run that is under way, and that cannot do without the part."""
    run = part.live.record
    if run.phase is not RunPhase.ACTIVE or not run.launched:
        return False
    # A suspended run resumes on all its nodes at once.
    return run.suspension is not None or not end_run.is_dispensable(cluster, part)


def _is_past_walltime(cluster: Cluster, live: LiveRun, timer_s: float) -> bool:
    """Whether the walltime is over. Only time that has surely passed counts, as clocks may jump."""
    run = live.record
    surely_used_s = max(run.used_s(cluster.now.trusted), run.used_before_s + timer_s)
    used_s = min(run.used_s(cluster.now.wall), surely_used_s)
    if live.began_at is not None and not run.used_before_s:
        used_s = min(used_s, cluster.now.uptime - live.began_at)
    return used_s > run.walltime_s + cluster.kill_delay(cluster.jobs[run.number])


def _give_up_suspended(cluster: Cluster, live: LiveRun, why: str) -> None:
    if cluster.jobs[live.record.number].rerunnable is False:
        end_run.disown(cluster, live, why)
    else:
        _requeue_with_hold(cluster, live, why)


def _requeue_with_hold(cluster: Cluster, live: LiveRun, why: str) -> None:
    """Requeues an interrupted job with a user hold, because its run may still exist.

    An interruption must not cost the job, but only its owner knows whether two runs may overlap.
    """
    run = live.record
    target = selection.SelectedJob.of_run(cluster.jobs[run.number], run)
    selection.set_holds(target, "u", held=True)
    end_run.disown(cluster, live, why, requeue=True)


def _has_waited_enough(cluster: Cluster, live: LiveRun) -> bool:
    """Whether a run that was told to stop has waited `node_lost_timeout` for its nodes."""
    timeout_s = cluster.server.node_lost_timeout
    nodes = [part.node for part in live.parts.values()]
    if cluster.now.uptime - live.phase_since > timeout_s:
        return not all(silence.is_paused(cluster, node) for node in nodes)
    # How long the run waited under earlier servers is not stored, but its nodes' silence is.
    is_adopted = live.phase_since <= cluster.started_at
    return is_adopted and any(silence.timer_s(cluster, node) > timeout_s for node in nodes)


def _shortest_wait_s(cluster: Cluster) -> float:
    return min(cluster.server.node_lost_timeout, _MOM_RESTART_S)


def _may_overlap(cluster: Cluster, job: Job) -> bool:
    """Whether the job may start again while its old run may still exist."""
    if job.rerunnable is None:
        return cluster.server.requeue_all_rerunnable
    return job.rerunnable
