"""Ending a run. Its job's fate and the clean-up on each of its nodes are separate facts."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, Outcome
from torsion.model.ranges import Ranges
from torsion.model.run import Ending, Run, RunEnd, RunPhase, Usage
from torsion.model.states import set_phase
from torsion.pbs import exit_status
from torsion.pbs.escaping import listed
from torsion.protocol.node_messages import Stop
from torsion.rules.checkpoint import restart_from_image
from torsion.rules.events import RunSettled
from torsion.rules.jobs import lifecycle, mail_events
from torsion.rules.runs import output_delivery, output_location, sister_releases
from torsion.rules.state import Cluster, LiveRun, RunPart

_NO_USAGE = Usage()
# Each of a wide job's nodes may have something different to say.
_LONGEST_NOTE = 1000


def note_usage(part: RunPart, usage: Usage | None) -> None:
    """Keeps the peaks, which a restarted node has forgotten."""
    live, run = part.live, part.live.record
    if usage is None or (run.outcome and len(run.allotments) > 1):
        return
    if part.rank == 0:
        run.usage = usage.with_peaks_of(run.usage)
    else:
        earlier, part.usage = part.usage, usage.with_peaks_of(part.usage)
        total = live.running_sisters_usage or _NO_USAGE
        live.running_sisters_usage = total.plus(part.usage).plus(earlier, -1)


def note_script_ended(cluster: Cluster, live: LiveRun) -> None:
    """Its epilogue and its files may take long, and what befalls a sister then changes nothing."""
    if not live.record.script_ended:
        live.record.script_ended = True
        cluster.save_run(live.record)
        for part in live.parts.values():
            if part.rank:
                order_stop(cluster, part)


def delete(cluster: Cluster, live: LiveRun, reason: str) -> None:
    live.record.stop_reason, live.phase_since = reason, cluster.now.uptime
    stop(cluster, live)


def stop(cluster: Cluster, live: LiveRun, result: RunEnd | None = None) -> None:
    run = live.record
    run.result = run.result or result
    cluster.save_run(run)
    if run.phase is RunPhase.ACTIVE:
        _enter(cluster, live, RunPhase.STOPPING)
        cluster.stopping[cluster.run_id(run)] = live
        _order_stops(cluster, live)
        if run.suspension:
            lifecycle.refresh(cluster, cluster.jobs[run.number])


def order_stop(cluster: Cluster, part: RunPart) -> None:
    run, node = part.live.record, part.node
    delay = cluster.kill_delay(cluster.jobs.get(run.number), run)
    requeues = will_rerun(cluster, run) if run.phase <= RunPhase.STOPPING else not run.outcome
    cluster.tell(node, Stop(cluster.next_serial(node), cluster.run_id(run), delay, requeues))


def end_part(cluster: Cluster, part: RunPart, report: RunEnd) -> None:
    """The part's node has said that nothing of the run is left there."""
    live, run = part.live, part.live.record
    note_usage(part, report.usage)
    _release(cluster, part)
    if part.rank == 0:
        run.session = report.session or run.session
        output_delivery.note_end(cluster, run, report)
        # The run's own fields hold that from here on, and a later delivery changes them.
        report = restart_from_image.as_meant(run, replace(report, output_note="", output_loss=""))
    # A sister's processes may be killed for memory before their node can say so.
    if part.rank and run.script_ended and not _ran_out(report) and 0 in live.parts:
        sister_releases.save(cluster, part)
        return
    if report.ending is not Ending.FINISHED and is_dispensable(cluster, part) and 0 in live.parts:
        note = f"it goes on without {part.node.record.name}: {report.note}"
        cluster.record(HistoryKind.NOTED, run, note)
        if not run.lost_sisters:
            run.lost_sisters = note.replace("goes on", "went on", 1)
            cluster.save_run(run)
        sister_releases.save(cluster, part)
        if run.suspension:  # It no longer waits for that node's slots.
            lifecycle.refresh(cluster, cluster.jobs[run.number])
        return
    earlier_result = run.result
    if run.phase <= RunPhase.STOPPING:
        run.result = _result(run, part, report)
    if not live.parts:
        _end(cluster, live)
    elif run.phase is RunPhase.ACTIVE and run.result and run.result.never_began:
        undo(cluster, live, run.result.note)
    elif part.rank and run.phase is not RunPhase.ACTIVE and run.result == earlier_result:
        sister_releases.save(cluster, part)
    else:
        stop(cluster, live)


def is_dispensable(cluster: Cluster, part: RunPart) -> bool:
    """Whether the job can do without this node."""
    run = part.live.record
    if not part.rank or not run.launched or run.phase > RunPhase.STOPPING:
        return False
    return run.script_ended or cluster.jobs[run.number].shape.fault_tolerant


def undo(cluster: Cluster, live: LiveRun, why: str) -> None:
    """Requeues the job at once: its script has not begun, and now never can."""
    _uncount_start(cluster.jobs[live.record.number], live.record)
    disown(cluster, live, why, requeue=True)


def will_rerun(cluster: Cluster, run: Run) -> bool:
    """Whether the job is to be requeued once this run is gone from every node."""
    result = run.result
    if run.stop_reason or not (result or run.rerun_reason):
        return False
    ending = result.ending if result else None
    if result and (result.never_began or ending is Ending.CHECKPOINTED):
        return True
    if result and result.node_out_of_memory and not run.rerun_reason:
        return cluster.jobs[run.number].may_requeue_on_oom(run.element)
    if result and ending is Ending.FINISHED and run.preempted and not result.node_out_of_memory:
        if result.exit_status != exit_status.DELETED:
            return False  # It ended by itself first.
    elif ending is Ending.LOST and restart_from_image.can_restart(cluster, run):
        return True
    cut_short = bool(run.rerun_reason) or ending is Ending.REBOOTED
    return cut_short and cluster.jobs[run.number].rerunnable is not False


def why_stopping(run: Run) -> str:
    note = run.result.note if run.result else ""
    if run.result and run.result.ending is Ending.CHECKPOINTED:
        why = run.demand.reason if run.demand and not run.checkpoint_failure else ""
        note = "; ".join(filter(None, (f"checkpointed {why or 'as its pbs_mom stopped'}", note)))
    return run.stop_reason or run.rerun_reason or note or "the script has ended"


def complete_unconfirmed(cluster: Cluster, live: LiveRun) -> None:
    """Completes a job although some of its nodes do not answer. Its slots there stay taken."""
    run = live.record
    job = cluster.jobs[run.number]
    _enter(cluster, live, RunPhase.UNCONFIRMED)
    cluster.unconfirmed[cluster.run_id(run)] = live
    job.unconfirmed_kills += 1
    parts = live.parts.values()
    silent = [part for part in parts if not part.node.answering] or parts
    names = listed([part.node.record.name for part in silent])
    _conclude(cluster, job, live, f"kill unconfirmed: no word from {names}")
    lifecycle.refresh(cluster, job)


def disown(cluster: Cluster, live: LiveRun, why: str, *, requeue: bool = False) -> None:
    """Stops waiting for silent nodes' word. The run is killed there if they return."""
    run, phase = live.record, live.record.phase
    job = cluster.jobs[run.number]
    _enter(cluster, live, RunPhase.DISOWNED)
    _order_stops(cluster, live)
    if phase is RunPhase.UNCONFIRMED:
        job.unconfirmed_kills -= 1
    elif requeue:
        _requeue(cluster, job, live, why)
    else:
        run.result = RunEnd(Ending.LOST, f"lost: {why}")
        _conclude(cluster, job, live)
    _let_go(cluster, job, run)


def _order_stops(cluster: Cluster, live: LiveRun) -> None:
    for part in live.parts.values():
        order_stop(cluster, part)


def _release(cluster: Cluster, part: RunPart) -> None:
    live, run = part.live, part.live.record
    del live.parts[part.rank], part.node.parts[cluster.run_id(run)]
    cluster.scheduler.release(live.claim, part.rank)
    cluster.changed_nodes[part.node.record.name] = part.node
    cluster.needs_scheduling = True
    if live.parts:
        run.released |= Ranges.single(part.rank)
    if part.usage and live.running_sisters_usage:
        live.running_sisters_usage = live.running_sisters_usage.plus(part.usage, -1)
        run.sisters_usage = (run.sisters_usage or _NO_USAGE).plus(part.usage)


def _result(run: Run, part: RunPart, report: RunEnd) -> RunEnd | None:
    """The first end decides, for the later ones mostly follow from it."""
    name, earlier = part.node.record.name, run.result
    finished = report.ending is Ending.FINISHED
    if not part.rank and (report.ending is Ending.CHECKPOINTED or report.failed_to_restore):
        return report
    as_ordered = report.exit_status == exit_status.DELETED and run.phase is RunPhase.STOPPING
    if finished and as_ordered and (part.rank or earlier):
        return _with_note(earlier, report.note)
    if earlier:
        first_to_run_out = part.rank and _ran_out(report) and not _ran_out(earlier)
        cause = first_to_run_out and earlier.ending is not Ending.CHECKPOINTED
        scripts_own = finished and not part.rank and run.launched
        # The first node keeps the walltime. A script's success says nothing of a lost node's work.
        stands = earlier.exit_status == exit_status.OVER_WALLTIME
        if not (cause or (scripts_own and stands)):
            return earlier
    if finished:
        return replace(report, note=f"on {name}: {report.note}") if part.rank else report
    if not run.launched or (report.never_began and part.rank == 0):
        return RunEnd(Ending.NEVER_BEGAN, f"did not start on {name}: {report.note}")
    ending = Ending.REBOOTED if report.ending is Ending.REBOOTED else Ending.LOST
    return RunEnd(ending, f"lost on {name}: {report.note}")


def _ran_out(report: RunEnd) -> bool:
    return report.ending is Ending.FINISHED and report.exit_status == exit_status.OVER_MEMORY


def _with_note(result: RunEnd | None, note: str) -> RunEnd | None:
    if result is None or note in result.note or len(result.note) > _LONGEST_NOTE:
        return result
    return replace(result, note="; ".join(filter(None, (result.note, note))))


def _end(cluster: Cluster, live: LiveRun) -> None:
    run, phase = live.record, live.record.phase
    _enter(cluster, live, RunPhase.ENDED)
    sister_releases.drop(cluster, live.releases)
    if phase is RunPhase.DISOWNED:
        _confirm(cluster, run)
        return
    job = cluster.jobs[run.number]
    if phase is RunPhase.UNCONFIRMED:
        job.unconfirmed_kills -= 1
        _confirm(cluster, run)
    elif will_rerun(cluster, run):
        if run.result and run.result.never_began:
            _uncount_start(job, run)
        _requeue(cluster, job, live, why_stopping(run))
    else:
        _conclude(cluster, job, live)
    _let_go(cluster, job, run)
    if run.image and not run.outcome:
        restart_from_image.go_on(cluster, job, run)


def _enter(cluster: Cluster, live: LiveRun, phase: RunPhase) -> None:
    run = live.record
    if run.phase is RunPhase.STOPPING:
        del cluster.stopping[cluster.run_id(run)]
    elif run.phase is RunPhase.UNCONFIRMED:
        cluster.unconfirmed.pop(cluster.run_id(run), None)
    elif run.phase is RunPhase.ACTIVE and not run.launched:
        del cluster.preparing[cluster.run_id(run)]
    if run.phase is RunPhase.ACTIVE and (run.checkpointing or run.suspension):
        cluster.checkpointable.pop(cluster.run_id(run), None)
        cluster.forget_suspension(run)
    if run.demand or run.turn:
        cluster.effects.append(RunSettled(run.number))
    set_phase(run, phase)
    live.phase_since = cluster.now.uptime
    cluster.save_run(run)


def _conclude(cluster: Cluster, job: Job, live: LiveRun, doubt: str = "") -> None:
    run, result, now = live.record, live.record.result, cluster.now.wall
    if not run.launched or (result and result.never_began):
        _uncount_start(job, run)
    if result and result.ending is Ending.FINISHED:
        status, ended_at = result.exit_status, result.at or now
    else:
        status, ended_at = exit_status.DELETED if run.stop_reason else exit_status.LOST, now
    run.usage = live.usage()
    comment = _comment(run, doubt)
    # A node's clock is believed only as far as it is possible.
    run.outcome = Outcome(min(now, max(ended_at, run.started_at)), status, comment)
    output_location.tally(job, run, 1)
    if job.array and run.usage:
        job.array.login_s += run.login_s
        job.array.ran_s += run.usage.walltime_s
    lifecycle.count_outcome(cluster, job, run.element, run.outcome)
    cluster.record(HistoryKind.ENDED, run, comment)
    cluster.counts.succeeded += status == 0
    cluster.counts.lost += status == exit_status.LOST
    cluster.counts.failed += status not in (0, exit_status.LOST)
    mail_events.note_run_end(cluster, job, run)


def _comment(run: Run, doubt: str = "") -> str:
    result = run.result
    told = (
        result.note if result and (result.ending is Ending.FINISHED or not run.stop_reason) else ""
    )
    output = (run.output_loss, run.output_note)
    return "; ".join(filter(None, (run.stop_reason, told, run.lost_sisters, doubt, *output)))


def _requeue(cluster: Cluster, job: Job, live: LiveRun, why: str) -> None:
    run = live.record
    if job.array and run.element is not None:
        job.array.requeue(job.array.position(run.element))
        if run.start_count:
            job.array.earlier_starts[run.element] = run.start_count
    if run.result and run.result.node_out_of_memory and not run.result.never_began:
        job.oom_requeued |= Ranges.single(run.element or 0)
    if run.output_trouble:
        cluster.record(HistoryKind.NOTED, run, run.output_trouble)
    job.setback = "" if restart_from_image.note_requeue(cluster, job, live) else why
    saved = run.result and run.result.ending is Ending.CHECKPOINTED
    cluster.record(HistoryKind.CHECKPOINTED if saved else HistoryKind.REQUEUED, run, why)


def _uncount_start(job: Job, run: Run) -> None:
    job.starts -= 1
    run.start_count -= 1


def _confirm(cluster: Cluster, run: Run) -> None:
    """The exit status stands. Only the doubt about the clean-up is withdrawn."""
    cluster.record(HistoryKind.NOTED, run, "its nodes confirmed that the run is gone")
    if run.outcome:
        run.outcome = replace(run.outcome, comment=_comment(run))


def _let_go(cluster: Cluster, job: Job, run: Run) -> None:
    """The job no longer waits for word of this run."""
    runs = cluster.runs_of[job.number]
    claim, now = runs.pop(run.element).claim, cluster.now.wall
    ended_at, cpu_s = run.outcome.at if run.outcome else now, (run.usage or _NO_USAGE).cpu_s
    if run.origin and run.outcome:
        cpu_s -= run.origin.usage.cpu_s
    finished = bool(run.outcome and run.result and run.result.ending is Ending.FINISHED)
    finished = finished and not run.used_before_s
    cluster.scheduler.finish(claim, now, ended_at, cpu_s, typical=finished)
    cluster.needs_scheduling = True
    if not runs:
        del cluster.runs_of[job.number]
    for element in dict.fromkeys((run.element, None)):
        lifecycle.announce(cluster, job, element, run)
    lifecycle.refresh(cluster, job)
