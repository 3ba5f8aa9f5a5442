"""Comparing what a node says about its runs with the server's records.

Each difference becomes an order, or a change to a record. All the orders are safe to repeat, so a
lost message costs nothing but the time until the node's next report.
"""

from torsion.model.run import Ending, RunEnd, RunId, RunPhase
from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.protocol.node_messages import Forget, Report, RunStatus, Stop
from torsion.rules.checkpoint import checkpoint_requests
from torsion.rules.events import LogNotice
from torsion.rules.nodes import fast_failures
from torsion.rules.runs import end_run, record_usage, start_failures, start_run, suspend_run
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode
from torsion.rules.tables.runs import RunPart

_SHORT_OF_MEMORY_S = 2


def compare_report(cluster: Cluster, node: LiveNode, report: Report) -> None:
    """Takes a report that lists all the node's runs, so a run that it omits is not there."""
    take_statuses(cluster, node, report.runs)
    _note_strays(cluster, node, report.runs)
    reported = {status.run for status in report.runs}
    for run_id, part in list(node.parts.items()):
        # A Start order with a higher serial number may still be on its way.
        if run_id not in reported and part.serial <= report.serial:
            _handle_absent_part(cluster, part)


def take_statuses(cluster: Cluster, node: LiveNode, statuses: list[RunStatus]) -> None:
    """Takes a node's news of some runs. A node is believed only about its own parts."""
    ended: list[RunId] = []
    for status in statuses:
        part = node.parts.get(status.run)
        if part is None:
            _take_unknown_run(cluster, node, status)
        else:
            _take_status(cluster, part, status)
        if status.end:
            ended.append(status.run)
    if ended:
        cluster.send_order(node, Forget(cluster.next_serial(node), ended))


def _take_status(cluster: Cluster, part: RunPart, status: RunStatus) -> None:
    checkpoints = part.live.record.checkpoints
    if checkpoints and part.rank == 0:
        end_run.note_usage(cluster, part, status.usage)
        checkpoint_requests.take_status(cluster, part, checkpoints, status)
    end = status.end
    if end is None:
        _take_progress(cluster, part, status)
        return
    if part.live.record.usage_series and part.rank == 0:
        end_run.note_usage(cluster, part, end.usage)
        record_usage.take_last_report(cluster, part, status)
    _note_evidence_on_node(cluster, part, end, was_stopped=status.stopping)
    end_run.end_part(cluster, part, end)
    if end.node_out_of_memory and end.never_began:
        _note_memory_refusal(cluster, part)


def _take_unknown_run(cluster: Cluster, node: LiveNode, status: RunStatus) -> None:
    """Has a run killed that the server has no record of on this node.

    A run from before the store was restored is left alone, because it may be all that is left of
    its job.
    """
    if status.run.incarnation == cluster.server.incarnation:
        if not status.end and not status.stopping:
            order = Stop(cluster.next_serial(node), status.run, cluster.server.kill_delay)
            cluster.send_order(node, order)
    elif status.end:
        job = f"job {status.run.number}, from before the store was restored,"
        how = one_line(status.end.note) or f"exit status {status.end.exit_status}"
        cluster.effects.append(LogNotice(f"{job} has ended on {node.record.name}: {how}"))


def _note_strays(cluster: Cluster, node: LiveNode, statuses: list[RunStatus]) -> None:
    """Lists the runs on the node that a restored store knows nothing of, and logs the new ones."""
    earlier_strays = node.strays
    strays = []
    for status in statuses:
        is_foreign = status.run.incarnation != cluster.server.incarnation
        if is_foreign and not status.end and status.run not in node.parts:
            strays.append(status.run)
    node.strays = tuple(strays)
    for run_id in strays:
        if run_id not in earlier_strays:
            text = (
                f"{node.record.name} runs job {run_id.number}, which the restored store does not"
                " know to be running; it is left alone"
            )
            cluster.effects.append(LogNotice(text, warning=True))


def _note_evidence_on_node(
    cluster: Cluster, part: RunPart, end: RunEnd, *, was_stopped: bool
) -> None:
    """Counts the end of a part for or against its node's ability to run jobs."""
    run, node = part.live.record, part.node
    if end.ending is Ending.FINISHED:
        may_not_have_begun = end.exit_status in (exit_status.DELETED, exit_status.SETUP_FAILED)
        if not may_not_have_begun and not part.live.began:
            start_failures.note_good_start(cluster, node, run)
        fast_failures.note_end(cluster, part, end)
        return
    if was_stopped or run.phase is not RunPhase.ACTIVE or end.node_out_of_memory:
        return
    if end.ending is Ending.USER_NOT_VALID:
        job = cluster.jobs[run.number]
        start_failures.note_failed_start(cluster, node, job, end.note, is_invalid_user=True)
    elif end.ending is Ending.NEVER_BEGAN and not node.load.trouble:
        start_failures.note_failed_start(cluster, node, cluster.jobs[run.number], end.note)


def _note_memory_refusal(cluster: Cluster, part: RunPart) -> None:
    """Keeps the job from coming straight back, even if the node's reports show enough memory."""
    wanted_bytes = part.live.record.allocations[part.rank].memory_bytes
    cluster.resources.note_refusal(part.node.record.name, wanted_bytes)
    part.node.short_of_memory_until = cluster.now.uptime + _SHORT_OF_MEMORY_S


def _take_progress(cluster: Cluster, part: RunPart, status: RunStatus) -> None:
    """Takes the status of a part that has not ended, and repeats any order that it has missed."""
    live = part.live
    run = live.record
    part.answered = True
    if status.session and part.rank == 0 and run.launched:
        _take_running_script(cluster, part, status)
    end_run.note_usage(cluster, part, status.usage)
    if status.usage:
        record_usage.take_report(cluster, part, status, status.usage)
    if run.phase is not RunPhase.ACTIVE:
        if not status.stopping:
            end_run.order_stop(cluster, part)
        return
    if status.walltime_s not in (None, run.walltime_s):
        start_run.order_walltime(cluster, part)
    if status.suspension_serial or run.was_ever_suspended:
        suspend_run.take_suspension_serial(cluster, part, status.suspension_serial)
    if status.script_ended and part.rank == 0:
        end_run.note_script_ended(cluster, live)
    elif status.prepared and not live.began:
        start_run.note_prepared(cluster, part)
    elif len(run.allocations) > 1:
        _check_cpu_time(cluster, part)


def _take_running_script(cluster: Cluster, first_part: RunPart, status: RunStatus) -> None:
    live = first_part.live
    if not live.began:
        for part in live.parts.values():
            start_failures.note_good_start(cluster, part.node, live.record)
    walltime_s = status.usage.walltime_s if status.usage else 0.0
    start_run.note_begun(cluster, live, status.session, walltime_s)
    fast_failures.note_progress(cluster, live)


def _check_cpu_time(cluster: Cluster, part: RunPart) -> None:
    """Enforces `cput` on a parallel run. Each node checks its own part, and sees no sum."""
    live = part.live
    limit_s = cluster.jobs[live.record.number].request_group.request.process_limits.cpu_s
    usage = live.usage() if limit_s else None
    if usage and usage.cpu_s > limit_s:
        note = f"job killed: cput {usage.cpu_s:.0f} exceeded limit {limit_s}"
        end_run.stop(cluster, live, RunEnd(Ending.FINISHED, note, exit_status.OVER_CPU_TIME))


def _handle_absent_part(cluster: Cluster, part: RunPart) -> None:
    """Ends a part that its node does not have, or orders it again if that is safe."""
    run, node = part.live.record, part.node
    is_recent = cluster.now.wall - run.started_at < cluster.server.job_start_timeout
    if run.boots[part.rank] != node.boot:
        end = RunEnd(Ending.REBOOTED, "the node was rebooted")
    elif run.incarnation:
        end = RunEnd(Ending.LOST, "it ended after the restored backup was taken")
    elif _was_on_its_node(part):
        end = RunEnd(Ending.LOST, "the node has no record of it")
    elif run.phase is RunPhase.ACTIVE and is_recent and node.in_service:
        start_run.order_start(cluster, part)
        return
    else:
        end = RunEnd(Ending.NEVER_BEGAN, "the order did not reach the node")
    end_run.end_part(cluster, part, end)


def _was_on_its_node(part: RunPart) -> bool:
    """Whether the server knows that the node once had the part."""
    run = part.live.record
    all_parts_were_prepared = run.launched and len(run.allocations) > 1
    return part.live.began or bool(run.session) or part.prepared or all_parts_were_prepared
