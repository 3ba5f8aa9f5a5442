"""Stopping and ending a run.

What becomes of the job and the clean-up on each node are separate facts. Normally a run stops, and
ends when the last of its nodes reports that nothing is left there. If some node does not answer,
the job can complete or be requeued without it. The run is then unconfirmed or disowned, and keeps
its slots on that node.
"""

from msgspec.structs import replace

from torsion.model import totals
from torsion.model.changes import HistoryKind
from torsion.model.job import Job, Outcome
from torsion.model.ranges import Ranges
from torsion.model.run import (
    Deletion,
    Disowned,
    Ended,
    Ending,
    Run,
    RunEnd,
    RunPhase,
    RunState,
    Stopping,
    Termination,
    Unconfirmed,
    Usage,
)
from torsion.pbs import exit_status
from torsion.pbs.escaping import listed
from torsion.protocol.node_messages import Stop
from torsion.rules.checkpoint import restart_from_image
from torsion.rules.events import RunSettled
from torsion.rules.jobs import lifecycle, mail_events, retries, waiting_retries
from torsion.rules.runs import output_delivery, output_location, run_result, sister_releases
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun, RunPart

_NO_USAGE = Usage()


def note_usage(cluster: Cluster, part: RunPart, usage: Usage | None) -> None:
    """Takes a node's figures for its part. It keeps the peaks, which a restarted node forgets."""
    live = part.live
    run = live.record
    if usage is None or (len(run.allocations) > 1 and run.outcome):
        return
    if run.outcome:
        # The node was silent when the run was counted, and has only now said what it used.
        counted = totals.of_run(run, run.started_at)
        run.usage = usage.with_peaks_of(run.usage)
        difference = totals.of_run(run, run.started_at).minus(counted)
        cluster.changes.add_totals(run.outcome.at, run.number, difference)
        cluster.save_run(run)
    elif part.rank == 0:
        run.usage = usage.with_peaks_of(run.usage)
    else:
        earlier = part.usage
        part.usage = usage.with_peaks_of(earlier)
        total = live.running_sisters_usage or _NO_USAGE
        live.running_sisters_usage = total.plus(part.usage).plus(earlier, -1)


def note_script_ended(cluster: Cluster, live: LiveRun) -> None:
    """Stops the sister nodes while the first node runs the epilogue and copies the files.

    That may take long, and the loss of a sister node meanwhile must not change the outcome.
    """
    if live.record.script_ended:
        return
    live.record.script_ended = True
    cluster.save_run(live.record)
    for part in live.parts.values():
        if part.rank:
            order_stop(cluster, part)


def stop(cluster: Cluster, live: LiveRun, result: RunEnd) -> None:
    """Stops a run for a reason that the server has found itself, such as a limit."""
    termination = live.record.termination_or_blank()
    termination.result = termination.result or result
    _stop(cluster, live, termination)


def delete(cluster: Cluster, live: LiveRun, deletion: Deletion) -> None:
    """Stops a run because its job is deleted. The run may be stopping already."""
    termination = live.record.termination_or_blank()
    termination.deletion = deletion
    live.phase_since = cluster.now.uptime
    _stop(cluster, live, termination)


def stop_for_rerun(cluster: Cluster, live: LiveRun, reason: str, *, force: bool = False) -> None:
    """Stops a run so that its job runs again. With `force` the job does not wait for the nodes."""
    termination = live.record.termination_or_blank()
    termination.rerun_reason = reason
    if not live.record.launched:
        _undo(cluster, live, termination, reason)
    elif force:
        _disown(cluster, live, termination, reason, requeue=True)
    else:
        _stop(cluster, live, termination)


def undo(cluster: Cluster, live: LiveRun, why: str) -> None:
    """Requeues the job at once, because its script has not begun and never can begin."""
    _undo(cluster, live, live.record.termination_or_blank(), why)


def disown(cluster: Cluster, live: LiveRun, why: str, *, requeue: bool = False) -> None:
    """Stops waiting for a run's silent nodes. They are told to kill the run if they return.

    Unless the job is requeued or already has its outcome, it ends as lost.
    """
    _disown(cluster, live, live.record.termination_or_blank(), why, requeue=requeue)


def complete_unconfirmed(cluster: Cluster, live: LiveRun) -> None:
    """Completes the job of a stopping run although some nodes have not confirmed the kill."""
    run = live.record
    job = cluster.jobs[run.number]
    nodes = [part.node for part in live.parts.values()]
    awaited = [node for node in nodes if not node.answering] or nodes
    names = listed([node.record.name for node in awaited])
    outcome = _make_outcome(cluster, job, live, f"kill unconfirmed: no word from {names}")
    _change_state(cluster, live, Unconfirmed(run.termination_or_blank(), outcome))
    job.unconfirmed_kills += 1
    _give_outcome_to_job(cluster, job, run, outcome)
    lifecycle.refresh(cluster, job)


def order_stop(cluster: Cluster, part: RunPart) -> None:
    run, node = part.live.record, part.node
    delay_s = cluster.kill_delay(cluster.jobs.get(run.number), run)
    if run.phase <= RunPhase.STOPPING:
        requeues = run_result.will_rerun(cluster, run)
    else:
        requeues = run.outcome is None
    cluster.send_order(node, Stop(cluster.next_serial(node), part.live.id, delay_s, requeues))


def end_part(cluster: Cluster, part: RunPart, report: RunEnd) -> None:
    """Takes a node's report that nothing of the run is left on that node."""
    live = part.live
    run = live.record
    note_usage(cluster, part, report.usage)
    cluster.runs.release_part(part)
    cluster.scheduler.release(live.running_job, part.rank)
    cluster.needs_scheduling = True
    if part.rank == 0:
        run.session = report.session or run.session
        output_delivery.note_run_end(cluster, run, report)
        # These facts are kept in `run.output` alone, because a later delivery changes them.
        report = replace(report, output_note="", output_loss="", output_suffixes={})
        report = restart_from_image.recognise_failed_restart(run, report)
    elif 0 in live.parts:
        # A sister's processes may be killed for memory before their node can say so, and then
        # the script ends first. So that report still counts after the script has ended.
        if run.script_ended and not run_result.is_over_memory(report):
            sister_releases.save(cluster, part)
            return
        if report.ending is not Ending.FINISHED and is_dispensable(cluster, part):
            _continue_without(cluster, part, report)
            return
    _apply_report(cluster, part, report)


def is_dispensable(cluster: Cluster, part: RunPart) -> bool:
    """Whether the job can go on without this part's node."""
    run = part.live.record
    if part.rank == 0 or not run.launched or run.phase > RunPhase.STOPPING:
        return False
    return run.script_ended or cluster.jobs[run.number].request_group.fault_tolerant


def _continue_without(cluster: Cluster, part: RunPart, report: RunEnd) -> None:
    """Notes that a run has lost a sister node that it can do without."""
    run = part.live.record
    loss = f"{part.node.record.name}: {report.note}"
    cluster.record(HistoryKind.NOTED, run, f"it goes on without {loss}")
    if run.released.loss_note is None:
        run.released = replace(run.released, loss_note=f"it went on without {loss}")
        cluster.save_run(run)
    sister_releases.save(cluster, part)
    if run.suspension:
        # The job must stop waiting for that node's slots.
        lifecycle.refresh(cluster, cluster.jobs[run.number])


def _apply_report(cluster: Cluster, part: RunPart, report: RunEnd) -> None:
    """Ends the run if this was its last part, and otherwise stops the other parts."""
    live = part.live
    run = live.record
    phase = run.phase
    termination = run.termination_or_blank()
    earlier_result = termination.result
    if phase <= RunPhase.STOPPING:
        termination.result = run_result.after_report(part, report)
    result = termination.result
    if not live.parts:
        _end(cluster, live, termination)
    elif phase is RunPhase.ACTIVE and result and result.never_began:
        _undo(cluster, live, termination, result.note)
    elif part.rank and phase is not RunPhase.ACTIVE and result == earlier_result:
        sister_releases.save(cluster, part)
    else:
        _stop(cluster, live, termination)


def _stop(cluster: Cluster, live: LiveRun, termination: Termination) -> None:
    run = live.record
    cluster.save_run(run)
    if run.phase is RunPhase.ACTIVE:
        _change_state(cluster, live, Stopping(termination))
        _order_stops(cluster, live)
        # An array stays in its state, unless it has to drop this element's resume placeholder.
        if run.element is None or run.suspension:
            lifecycle.refresh(cluster, cluster.jobs[run.number])


def _undo(cluster: Cluster, live: LiveRun, termination: Termination, why: str) -> None:
    _uncount_start(cluster.jobs[live.record.number], live.record)
    _disown(cluster, live, termination, why, requeue=True)


def _disown(
    cluster: Cluster, live: LiveRun, termination: Termination, why: str, *, requeue: bool
) -> None:
    run = live.record
    job = cluster.jobs[run.number]
    was_unconfirmed = run.phase is RunPhase.UNCONFIRMED
    _change_state(cluster, live, Disowned(termination, run.outcome))
    if not was_unconfirmed and not requeue:
        # The outcome comes first, because the Stop orders say whether the job runs again.
        termination.result = RunEnd(Ending.LOST, f"lost: {why}")
        run.set_outcome(_make_outcome(cluster, job, live))
    _order_stops(cluster, live)
    if was_unconfirmed:
        job.unconfirmed_kills -= 1
    elif outcome := run.outcome:
        _give_outcome_to_job(cluster, job, run, outcome)
    else:
        _requeue(cluster, job, live, why)
    _detach_from_job(cluster, job, live)


def _end(cluster: Cluster, live: LiveRun, termination: Termination) -> None:
    """Ends a run of which nothing is left on any node."""
    run = live.record
    earlier_phase = run.state.phase
    _change_state(cluster, live, Ended(termination, run.state.outcome))
    if live.releases:
        sister_releases.drop(cluster, live.releases)
    if earlier_phase is RunPhase.DISOWNED:
        _note_confirmed(cluster, run)
        return
    job = cluster.jobs[run.number]
    if earlier_phase is RunPhase.UNCONFIRMED:
        job.unconfirmed_kills -= 1
        _note_confirmed(cluster, run)
    elif run_result.will_rerun(cluster, run):
        if termination.result and termination.result.never_began:
            _uncount_start(job, run)
        _requeue(cluster, job, live, run_result.why_stopping(run))
    elif retries.is_due(job, run):
        _requeue(cluster, job, live, retries.prepare(cluster, job, live))
    else:
        _complete(cluster, job, live)
    _detach_from_job(cluster, job, live)
    if run.checkpoints and run.checkpoints.last_image and not run.own_end:
        restart_from_image.restart_at_once(cluster, job, run)


def _change_state(cluster: Cluster, live: LiveRun, state: RunState) -> None:
    run = live.record
    cluster.runs.set_state(live, state, cluster.now.uptime)
    # A command may be waiting for a checkpoint, suspension or resumption that will never come.
    if (run.checkpoints and run.checkpoints.last_request) or run.was_ever_suspended:
        cluster.effects.append(RunSettled(run.number))
    cluster.save_run(run)


def _order_stops(cluster: Cluster, live: LiveRun) -> None:
    for part in live.parts.values():
        order_stop(cluster, part)


def _complete(cluster: Cluster, job: Job, live: LiveRun) -> None:
    """Gives the job or element its outcome from a run that has just ended."""
    outcome = _make_outcome(cluster, job, live)
    live.record.set_outcome(outcome)
    _give_outcome_to_job(cluster, job, live.record, outcome)


def _make_outcome(cluster: Cluster, job: Job, live: LiveRun, doubt: str = "") -> Outcome:
    """Makes the run's usage and start count final, and returns the outcome that it should get."""
    run, now = live.record, cluster.now.wall
    result = run.result
    if not run.launched or (result and result.never_began):
        _uncount_start(job, run)
    run.usage = live.usage()
    if result and result.ending is Ending.FINISHED:
        status = result.exit_status
        ended_at = result.at or now
    else:
        status = exit_status.DELETED if run.deletion else exit_status.LOST
        ended_at = now
    # A node's clock may be wrong, so the end is kept between the run's start and the present.
    ended_at = min(now, max(ended_at, run.started_at))
    return Outcome(ended_at, status, run_result.outcome_comment(run, doubt))


def _give_outcome_to_job(cluster: Cluster, job: Job, run: Run, outcome: Outcome) -> None:
    output_location.count_trouble(job, run, 1)
    if job.array and run.usage:
        job.array.login_s += run.login_s
        job.array.ran_s += run.usage.walltime_s
    lifecycle.count_outcome(cluster, job, run.element, outcome, run)
    cluster.record(HistoryKind.ENDED, run, outcome.comment)
    if outcome.exit_status == 0:
        cluster.counts.succeeded += 1
    elif run.deletion:
        cluster.counts.deleted += 1
    elif outcome.exit_status == exit_status.LOST:
        cluster.counts.lost += 1
    else:
        cluster.counts.failed += 1
    mail_events.note_run_end(cluster, job, run)


def _requeue(cluster: Cluster, job: Job, live: LiveRun, why: str) -> None:
    run = live.record
    result = run.result
    if job.array and run.element is not None:
        job.array.requeue(job.array.position(run.element))
        if run.start_count:
            job.array.earlier_starts[run.element] = run.start_count
    if run.retry and not run.was_retried:
        waiting_retries.add(job, run.element, run.retry)
    if result and result.node_out_of_memory and not result.never_began:
        job.oom_requeued |= Ranges.single(run.element or 0)
    if run.output.trouble:
        cluster.record(HistoryKind.NOTED, run, run.output.trouble)
    is_explained_by_checkpoint = restart_from_image.note_requeue(cluster, job, live)
    # One element's retry says nothing about the rest of its array.
    is_element_retry = job.array and run.was_retried
    job.requeue_reason = "" if is_explained_by_checkpoint or is_element_retry else why
    is_checkpointed = result and result.ending is Ending.CHECKPOINTED
    cluster.record(HistoryKind.CHECKPOINTED if is_checkpointed else HistoryKind.REQUEUED, run, why)


def _uncount_start(job: Job, run: Run) -> None:
    """A run whose script never began does not count as a start."""
    job.starts -= 1
    run.start_count -= 1


def _note_confirmed(cluster: Cluster, run: Run) -> None:
    """Removes the doubt about the clean-up from the run's comment. The exit status stands."""
    cluster.record(HistoryKind.NOTED, run, "its nodes confirmed that the run is gone")
    if run.outcome:
        run.set_outcome(replace(run.outcome, comment=run_result.outcome_comment(run)))


def _detach_from_job(cluster: Cluster, job: Job, live: LiveRun) -> None:
    """Lets the job, its dependants and the scheduler stop waiting for this run."""
    run, now = live.record, cluster.now.wall
    cluster.runs.detach_from_job(live)
    ended_at = now
    cpu_s = (run.usage or _NO_USAGE).cpu_s
    ran_from_start_to_finish = False
    if outcome := run.outcome:
        ended_at = outcome.at
        if origin := run.origin:
            cpu_s -= origin.usage.cpu_s
        result = run.result
        finished = result is not None and result.ending is Ending.FINISHED
        ran_from_start_to_finish = finished and not run.used_before_s
    cluster.scheduler.finish(
        live.running_job, now, ended_at, cpu_s, typical=ran_from_start_to_finish
    )
    cluster.needs_scheduling = True
    cluster.dependencies.announce_run(job, run)
    if job.request_group.failure_policy:
        retries.stop_array_if_failing(cluster, job)
    lifecycle.refresh(cluster, job)
