"""Wrapping a run up when its processes are gone: user epilogues, stage-out, output and TMPDIR."""

import math
import os

from torsion.pbs import exit_status
from torsion.pbs.spool import PARTIAL_SUFFIX, run_suffix
from torsion.shepherd import messages
from torsion.shepherd.files.tmpdir_and_staging import TmpdirNotRemoved
from torsion.shepherd.job.prologue_epilogue import OWN_EPILOGUE, USER_EPILOGUE
from torsion.shepherd.job.run_context import RunContext
from torsion.shepherd.records import NEVER_BEGAN_ENDINGS, Ending, RunEnd
from torsion.shepherd.run_end import with_notes

_SETUP_FAILURES = (exit_status.SETUP_FAILED, exit_status.NO_SHELL)


def wrap_up(run: RunContext, end: RunEnd) -> RunEnd:
    """Does everything that comes after the script, and returns the completed end."""
    order = run.order
    ran = end.usage is not None
    # In both cases, a later run takes up this run's files from an image.
    continues_later = end.ending is Ending.CHECKPOINTED or (run.restart_image and not ran)
    run.stage_in_by = math.inf
    if ran and (OWN_EPILOGUE in order.hooks or USER_EPILOGUE in order.hooks):
        _run_user_epilogues(run, end)
    if not run.process_tree.empty:
        run.notes.append(exit_status.UNKILLABLE_NOTE)
    os.chdir("/")
    end = with_notes(end, *run.notes)
    run.notes.clear()
    stopped_to_requeue = run.loop.stop_requeues and end.exit_status == exit_status.DELETED
    requeued = stopped_to_requeue or order.runs_again_after(end)
    if _shepherd_concludes_first(run):
        extra = _await_conclusion(run, end)
        if not continues_later:
            run.add_extra_output(extra)
        requeued = requeued or extra.requeued
    elif run.output.may_be_slow:
        run.progress.record_conclusion(end)
    return deliver_files(run, end, stages_out=ran and not continues_later, requeued=requeued)


def deliver_files(run: RunContext, end: RunEnd, *, stages_out: bool, requeued: bool) -> RunEnd:
    """Stages files out, delivers the output and removes TMPDIR. Returns the completed end."""
    run.expect_step()
    if stages_out and run.order.staged_files:
        for failure in run.workspace.stage_out(run.transfers):
            run.output.losses.append(failure)
            run.output.error.append(f"PBS: {failure}\n".encode())
    run.workspace.unlock()
    # The server holds a job whose restart could not be set up, and the job keeps its image.
    restart_failed = (
        run.restart_image is not None
        and end.exit_status in _SETUP_FAILURES
        and not run.script.began
    )
    if end.ending in NEVER_BEGAN_ENDINGS or restart_failed:
        run.output.discard()
    elif end.ending is Ending.CHECKPOINTED:
        run.output.deliver(PARTIAL_SUFFIX)
    else:
        suffix = run_suffix(run.order.start_count) if requeued else b""
        run.output.deliver(suffix, may_restart=end.ending is Ending.LOST)
    run.report_shared_directories()
    end = run.output.added_to(end)
    if not run.keeps_files:
        try:
            run.workspace.remove()
        except TmpdirNotRemoved as failure:
            run.notes.append(f"cannot remove its TMPDIR: {failure}")
    return with_notes(end, *run.notes)


def _run_user_epilogues(run: RunContext, end: RunEnd) -> None:
    if end.ending is Ending.CHECKPOINTED:
        run.output.deliver(PARTIAL_SUFFIX)  # Now, so that no epilogue can add to the output.
    elif failure := run.run_user_hook(OWN_EPILOGUE, end).failure:
        run.tell_user(failure)
    run.notes.append(run.run_user_hook(USER_EPILOGUE, end).failure)
    run.process_tree.terminate(0)


def _shepherd_concludes_first(run: RunContext) -> bool:
    """Whether the executor must wait for its shepherd before it delivers the files.

    The shepherd may add an epilogue's output or news of a kill for memory. It also journals the
    end, in case the delivery is interrupted.
    """
    order = run.order
    if not order.needs_executor:
        return False
    return bool(order.hooks or order.staged_files or run.spec.memory_bytes or run.output.spooled)


def _await_conclusion(run: RunContext, end: RunEnd) -> messages.ExtraOutput:
    run.progress.expect_progress_within(math.inf)  # The shepherd's epilogue has its own limit.
    run.channel.send(messages.ConcludedReport(end))
    while run.loop.closing_output is None:
        run.loop.pause(math.inf)
    return run.loop.closing_output
