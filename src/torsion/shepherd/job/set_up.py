"""Setting a run up: its TMPDIR, staged files, output and user prologues, or its restored image."""

import math
import os

from torsion.pbs import exit_status
from torsion.pbs.escaping import describe_error, one_line
from torsion.shepherd import messages
from torsion.shepherd.files.tmpdir_and_staging import StageInFailed
from torsion.shepherd.job import prologue_epilogue
from torsion.shepherd.job.run_context import RunAbandoned, RunContext
from torsion.shepherd.records import Ending, Image, Mechanism, RunEnd
from torsion.shepherd.run_end import STOPPED_BEFORE_BEGINNING
from torsion.shepherd.tasks import x11
from torsion.system import switch_user
from torsion.system.clock import boot_clock


def set_up(run: RunContext, prologue_output: messages.ExtraOutput) -> None:
    """Does everything that comes before the login. Raises RunAbandoned or OSError."""
    spec, image = run.spec, run.restart_image
    _make_tmpdir(run)
    run.workspace.lock()
    os.umask(spec.umask)
    _check_home_directory(run)
    restarts_on_same_node = image is not None and image.node == spec.first_node
    if run.order.staged_files and not restarts_on_same_node:
        _stage_in(run)
    if spec.rank:
        _run_user_prologue(run)
        run.progress.record_beginning(math.inf)  # A sister's walltime starts with its first task.
        _report_prepared(run)
        return
    if spec.parallel:
        _report_prepared(run)
        # The output is not touched before this, because a run that is undone may already have a
        # successor that writes there.
        _await_launch(run)
    run.output.find_destinations()
    run.expect_step()  # A probe may have allowed itself more time than the next step gets.
    run.report_shared_directories()
    if image:
        # The output goes on where it stopped, so the prologue runs before that is opened.
        _run_user_prologue(run)
        _restore(run, image)
        return
    _open_output(run, prologue_output)
    if spec.forwards_x11:
        _open_display(run)
    _run_user_prologue(run)
    if prologue_epilogue.OWN_PROLOGUE in run.order.hooks:
        _run_own_prologue(run)


def _make_tmpdir(run: RunContext) -> None:
    image = run.restart_image
    if image and image.in_place:
        return  # The earlier run's TMPDIR is still there.
    if image is None or image.mechanism is Mechanism.SIGNAL:
        run.workspace.create()
        return
    try:
        run.workspace.recreate()
    except OSError as error:
        note = f"cannot make its TMPDIR again: {describe_error(error)}"
        raise RunAbandoned(RunEnd(Ending.UNRESTORED, note)) from None


def _check_home_directory(run: RunContext) -> None:
    """Refuses a run that would otherwise lack its profile, or start in the wrong directory."""
    spec, home = run.spec, run.account.home
    if spec.start_dir and not spec.logs_in:
        return
    try:
        os.chdir(home)
    except OSError as error:
        note = f"cannot enter the home directory of {spec.user}, {one_line(home)}: {error.strerror}"
        raise RunAbandoned(RunEnd(Ending.USER_NOT_VALID, note)) from None


def _stage_in(run: RunContext) -> None:
    run.stage_in_by = boot_clock() + run.spec.setup_limit_s
    try:
        run.workspace.stage_in(run.transfers)
    except StageInFailed as failure:
        note = f"stagein failed: {failure}"
        raise RunAbandoned(RunEnd(Ending.FINISHED, note, exit_status.SETUP_FAILED)) from None
    run.stage_in_by = math.inf
    run.expect_step()


def _report_prepared(run: RunContext) -> None:
    run.progress.expect_progress_within(math.inf)  # The server limits the wait for other nodes.
    run.channel.send(messages.PreparedReport())


def _await_launch(run: RunContext) -> None:
    run.loop.wait_until(lambda: run.loop.may_launch)
    if run.loop.kill_reason:
        raise RunAbandoned(STOPPED_BEFORE_BEGINNING)
    run.expect_step()


def _open_output(run: RunContext, prologue_output: messages.ExtraOutput) -> None:
    """Opens the job's streams, and writes what the user must see before the script's output."""
    run.output.open()
    if run.spec.interactive:
        master, slave = os.openpty()
        run.loop.task_servers.terminal = master
        run.output.use_terminal(slave)
    run.add_extra_output(prologue_output)
    if run.spec.caveat:
        run.tell_user(run.spec.caveat)
    if note := switch_user.describe_missing_groups(run.spec.server_groups):
        run.tell_user(note)


def _open_display(run: RunContext) -> None:
    try:
        display, variables = x11.open_display(run.order.tmpdir)
    except OSError as error:
        run.tell_user(f"X11 is not forwarded: {describe_error(error)}")
    else:
        run.loop.task_servers.display = display
        run.order.variables.update(variables)


def _run_user_prologue(run: RunContext) -> None:
    """Runs the site's prologue.user."""
    result = run.run_user_hook(prologue_epilogue.USER_PROLOGUE, None)
    if result.failure:
        raise RunAbandoned(result.end_after_failed_prologue())


def _run_own_prologue(run: RunContext) -> None:
    """Runs the job's `-l prologue=`.

    That is the user's own code, so the run has now begun, and a failure is not the node's fault.
    """
    run.progress.record_beginning(math.inf)
    result = run.run_user_hook(prologue_epilogue.OWN_PROLOGUE, None)
    if not result.failure:
        return
    run.tell_user(result.failure)
    if reason := run.loop.stop_reason:
        raise RunAbandoned(RunEnd(Ending.FINISHED, reason.note, reason.exit_status))
    raise RunAbandoned(RunEnd(Ending.FINISHED, "", exit_status.SETUP_FAILED))


def _restore(run: RunContext, image: Image) -> None:
    """Has the shepherd restore the image, and then opens the output where it stopped."""
    if run.spec.needs_namespaces:
        run.process_tree.terminate(0)  # What a prologue left could have a pid that the job needs.
    run.restored_pid, failure = _request_restore(run)
    if failure is None:
        try:
            run.output.resume(image.outputs)
        except OSError as error:
            failure = RunEnd(Ending.UNRESTORED, describe_error(error))
    if failure is not None:
        run.process_tree.note_other_child()
        run.process_tree.kill()
        if not image.in_place:
            run.output.remove_spooled_files()
        raise RunAbandoned(failure)
    run.keeps_files = False


def _request_restore(run: RunContext) -> messages.RestoreResult:
    loop = run.loop
    run.progress.expect_progress_within(math.inf)  # The shepherd has its own limit for a restore.
    run.channel.send(messages.RestoreRequest(run.order.tmpdir))
    # This wait reaps nothing, because the job may end before its pid is known here.
    while not loop.checkpoint_steps and (run.channel.connected or not loop.stop_reason):
        loop.pause(math.inf)
    run.expect_step()
    if not loop.checkpoint_steps:
        return messages.RestoreResult(0, STOPPED_BEFORE_BEGINNING)
    result = loop.checkpoint_steps.pop(0)
    assert isinstance(result, messages.RestoreResult)  # No checkpoint begins before the restore.
    return result
