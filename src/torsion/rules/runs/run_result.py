"""Reading the reports of a run's end: which report counts, and whether the job runs again."""

from msgspec.structs import replace

from torsion.model.run import Ending, Run, RunEnd, RunPhase
from torsion.pbs import exit_status
from torsion.rules.checkpoint import restart_from_image
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import RunPart

# Each node of a wide job may have something different to say.
_MAX_NOTE_LENGTH = 1000


def after_report(part: RunPart, report: RunEnd) -> RunEnd | None:
    """Returns the run's result once one more of its parts has ended.

    The first end usually decides, because the later ones mostly follow from it.
    """
    run = part.live.record
    earlier = run.result
    is_sister = part.rank > 0
    finished = report.ending is Ending.FINISHED
    if not is_sister and (report.ending is Ending.CHECKPOINTED or report.failed_to_restore):
        return report
    stopped_as_ordered = (
        finished and report.exit_status == exit_status.DELETED and run.phase is RunPhase.STOPPING
    )
    if stopped_as_ordered and (is_sister or earlier):
        return _with_note(earlier, report.note)
    if earlier and not _overrules(part, report, earlier):
        return earlier
    if finished and not is_sister:
        return report
    node_name = part.node.record.name
    if finished:
        return replace(report, note=f"on {node_name}: {report.note}")
    if not run.launched or (report.never_began and not is_sister):
        return RunEnd(Ending.NEVER_BEGAN, f"did not start on {node_name}: {report.note}")
    ending = Ending.REBOOTED if report.ending is Ending.REBOOTED else Ending.LOST
    return RunEnd(ending, f"lost on {node_name}: {report.note}")


def is_over_memory(report: RunEnd) -> bool:
    return report.ending is Ending.FINISHED and report.exit_status == exit_status.OVER_MEMORY


def will_rerun(cluster: Cluster, run: Run) -> bool:
    """Whether the job is to be requeued once this run is gone from every node."""
    termination = run.state.termination
    if termination is None or termination.deletion:
        return False
    result = termination.result
    is_interrupted = termination.rerun_reason is not None
    if result:
        if result.never_began or result.ending is Ending.CHECKPOINTED:
            return True
        if result.node_out_of_memory and not is_interrupted:
            return cluster.jobs[run.number].may_requeue_on_oom(run.element)
        if run.preempted and _ended_by_itself(result):
            return False
        if result.ending is Ending.LOST and restart_from_image.can_restart(cluster, run):
            return True
        is_interrupted = is_interrupted or result.ending is Ending.REBOOTED
    return is_interrupted and cluster.jobs[run.number].rerunnable is not False


def why_stopping(run: Run) -> str:
    """Says why a run is no longer active."""
    if run.deletion:
        return run.deletion.reason
    if run.rerun_reason:
        return run.rerun_reason
    result = run.result
    if result and result.ending is Ending.CHECKPOINTED:
        return _joined(f"checkpointed {_why_checkpointed(run)}", result.note)
    return result.note if result and result.note else "the script has ended"


def outcome_comment(run: Run, doubt: str = "") -> str:
    """Returns the comment for a run's outcome. `doubt` says what is unconfirmed about its end."""
    termination = run.termination_or_blank()
    result, deletion = termination.result, termination.deletion
    shows_note = result is not None and (result.ending is Ending.FINISHED or not deletion)
    return _joined(
        deletion.reason if deletion else None,
        result.note if result and shows_note else None,
        run.released.loss_note,
        doubt,
        run.output.loss,
        run.output.note,
    )


def _overrules(part: RunPart, report: RunEnd, earlier: RunEnd) -> bool:
    """Whether a part's report says more about the run's end than the earlier result does."""
    if part.rank:
        # A sister that ran out of memory is the likely cause of an end that was heard first.
        is_first_over_memory = is_over_memory(report) and not is_over_memory(earlier)
        return is_first_over_memory and earlier.ending is not Ending.CHECKPOINTED
    # The first node keeps the walltime, so it overrules a sister about that. It overrules nothing
    # else, because a script's success says nothing about the work of a lost node.
    script_finished = report.ending is Ending.FINISHED and part.live.record.launched
    return script_finished and earlier.exit_status == exit_status.OVER_WALLTIME


def _ended_by_itself(result: RunEnd) -> bool:
    """Whether the script finished before anything killed it."""
    if result.ending is not Ending.FINISHED or result.node_out_of_memory:
        return False
    return result.exit_status != exit_status.DELETED


def _why_checkpointed(run: Run) -> str:
    checkpoints = run.checkpoints
    if checkpoints and checkpoints.last_request and not checkpoints.last_failure:
        return checkpoints.last_request.reason
    return "as its pbs_mom stopped"


def _with_note(result: RunEnd | None, note: str) -> RunEnd | None:
    if result is None or note in result.note or len(result.note) > _MAX_NOTE_LENGTH:
        return result
    return replace(result, note=_joined(result.note, note))


def _joined(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))
