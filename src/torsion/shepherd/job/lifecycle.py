"""One run on one node, as its user: set it up, run it, clear it away and deliver its files."""

import errno
import math
import os
import resource
import signal
import time

from torsion.model.user import UserAccount
from torsion.pbs import exit_status
from torsion.pbs.escaping import counted, describe_error, one_line
from torsion.pbs.spool import PARTIAL_SUFFIX, run_suffix
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.channel import Channel
from torsion.shepherd.checkpoint import quiesce
from torsion.shepherd.files.inode_cache import SpareFolder
from torsion.shepherd.files.job_output import JobOutput
from torsion.shepherd.files.tmpdir_and_staging import Workspace
from torsion.shepherd.files.transfer_client import TransferClient, TransferSource
from torsion.shepherd.job import out_of_memory, output_readers, prologue_epilogue
from torsion.shepherd.job.process_tree import UNKILLABLE_AFTER_S
from torsion.shepherd.job.start_script import Script, ScriptNotStarted, starting_variables
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.shepherd.progress import ProgressRecorder
from torsion.shepherd.records import Image
from torsion.shepherd.run_order import (
    CheckpointMethod,
    LaunchSpec,
    RunOrder,
)
from torsion.shepherd.tasks import x11
from torsion.shepherd.tasks.task_server import TaskDefaults
from torsion.shepherd.untyped_messages import EndFields, ExecutorState, Remarks
from torsion.state_directory import StateDirectory
from torsion.system import switch_user
from torsion.system.clock import boot_clock
from torsion.system.launch_process import tightened

_TERMINAL_WITHIN_S = 60.0
# So that a step's own limit, which knows more about the cause, comes before the shepherd's.
_LEASE_MARGIN_S = 5.0
# The longest that one attempt to reach a courier can take.
_REACH_MARGIN_S = 45.0
_NOT_SET_UP = (exit_status.SETUP_FAILED, exit_status.NO_SHELL)
_STOPPED = EndFields(messages.NEVER_BEGAN, "it was stopped before it began")


class _Abandoned(Exception):
    """The run ends before its script, as `end` says."""

    def __init__(self, end: EndFields) -> None:
        self.end = end


class JobLifecycle:
    def __init__(
        self,
        channel: Channel,
        template: LaunchSpec,
        task: RunOrder,
        account: UserAccount,
        ledger: ProgressRecorder,
        spare: SpareFolder,
        oom_evidence: out_of_memory.OomEvidence | None,
    ) -> None:
        """There is no `oom_evidence` if a shepherd watches the run's own cgroup."""
        self._oom_evidence = oom_evidence
        self._channel = channel
        self._template = template
        self._task = task
        self._account = account
        self._ledger = ledger
        self._watch = watch = WaitLoop(channel, task, ledger, template)
        self.flock = watch.flock
        self._notes: list[str] = []
        node = template.first_node
        job_id = task.job_id
        sender = TransferSource(
            template.state_directory, node, job_id, task.attempt, template.setup_limit_s
        )
        self._shipping = TransferClient(sender, watch.pause, self._make_progress)
        self._outputs = JobOutput(template, task, self._shipping, self._make_progress)
        self._hooks = prologue_epilogue.Hooks(template, task, account, watch.pause)
        self._script = Script(template, task, account, watch, self._outputs)
        variables = starting_variables(template, account) if task.staged_files else {}
        self._workspace = Workspace(
            task,
            variables,
            template.named_variables,
            template.start_dir or account.home,
            None if template.parallel or template.checkpoint_method else spare,
        )
        self._stage_in_by = math.inf
        self._origin = None if template.rank else task.restart_image
        self._restored_pid = 0
        self._keeps_files = bool(self._origin and self._origin.in_place)

    def run(self, remarks: Remarks) -> EndFields:
        try:
            self._set_up(remarks)
            end = self._serve_tasks() if self._template.rank else self._run_job()
        except _Abandoned as abandoned:
            end = abandoned.end
        except OSError as error:
            if self._script.began:
                raise
            users_own = error.errno in (errno.EACCES, errno.EDQUOT)
            end = EndFields(
                messages.UNWELCOME if users_own else messages.NEVER_BEGAN, describe_error(error)
            )
        self._watch.setting = None
        self.flock.clear(0)
        self._watch.close()
        return self._wrap_up(end)

    def salvage(self, remarks: Remarks, end: EndFields) -> EndFields:
        """Finishes for a deputy that was killed."""
        os.umask(self._template.umask)
        self._outputs.keeps_spool = self._keeps_files
        self._outputs.reopen()
        self._add(remarks)
        if not (self._task.streams or self._template.rank or self._keeps_files):
            self._outputs.remove_spool()
        return self._deliver(end, ran=not end.never_began, requeued=remarks.requeued)

    def _set_up(self, remarks: Remarks) -> None:
        template, watch = self._template, self._watch
        self._make_workspace()
        self._workspace.lock()
        os.umask(template.umask)
        self._check_home()
        moved = not self._origin or self._origin.node != template.first_node
        if self._task.staged_files and moved:
            self._stage_in()
        if template.rank:
            self._run_user_prologue()
            self._ledger.begin(math.inf)
        if template.parallel:
            self._ledger.expect_word_within(math.inf)
            self._channel.send(messages.PREPARED)
        if template.rank:
            return
        if template.parallel:
            # Output is not touched before this, for a run that is undone may have a successor.
            watch.until(lambda: watch.may_go)
            if watch.verdict:
                raise _Abandoned(_STOPPED)
            self._expect_step()
        for host, folder in self._outputs.find_destinations():
            self._channel.send(messages.SHARED, host, folder)
        if self._origin:
            # The output goes on where it stopped, so no prologue writes to it.
            self._run_user_prologue()
            self._restore(self._origin)
            return
        self._outputs.open()
        if template.interactive:
            watch.terminal, slave = os.openpty()
            self._outputs.use_terminal(slave)
        self._add(remarks)
        if template.caveat:
            self._tell_user(template.caveat)
        if missing := switch_user.describe_missing(template.server_groups):
            self._tell_user(missing)
        if template.forwards_x11:
            self._open_display()
        self._run_user_prologue()
        if prologue_epilogue.OWN_PROLOGUE in self._task.hooks:
            self._run_own_prologue()

    def _check_home(self) -> None:
        """Without it the job would lack its profile, or start in the wrong place."""
        template, home = self._template, self._account.home
        if template.start_dir and not template.logs_in:
            return
        try:
            os.chdir(home)
        except OSError as error:
            note = f"cannot enter the home of {template.user}, {one_line(home)}: {error.strerror}"
            raise _Abandoned(EndFields(messages.UNWELCOME, note)) from None

    def _make_workspace(self) -> None:
        origin = self._origin
        if origin is None or (origin.mechanism == messages.OWN_SIGNAL and not origin.in_place):
            self._workspace.create()
        elif not origin.in_place:
            try:
                self._workspace.recreate()
            except OSError as error:
                note = f"cannot make its TMPDIR again: {describe_error(error)}"
                raise _Abandoned(EndFields(messages.UNRESTORED, note)) from None

    def _restore(self, origin: Image) -> None:
        watch = self._watch
        if self._template.needs_namespaces:
            self.flock.clear(0)  # What a prologue left could have a pid that the job needs.
        self._ledger.expect_word_within(math.inf)
        self._channel.send(messages.RESTORE, self._workspace.tmpdir)
        # Nothing is reaped meanwhile, for the job may end before its pid is known.
        while not watch.cues and (self._channel.connected or not watch.stop_order):
            watch.pause(math.inf)
        self._expect_step()
        _, self._restored_pid, refusal = watch.cues.pop(0) if watch.cues else ("", 0, _STOPPED)
        try:
            if not refusal:
                self._outputs.resume(origin.outputs)
        except OSError as error:
            refusal = EndFields(messages.UNRESTORED, describe_error(error))
        if refusal:
            self.flock.look_for_more()
            self.flock.kill()
            if not origin.in_place:
                self._outputs.remove_spool()
            raise _Abandoned(EndFields(*refusal))
        self._keeps_files = False

    def _open_display(self) -> None:
        try:
            self._watch.display, variables = x11.open_display(self._workspace.tmpdir)
        except OSError as error:
            self._tell_user(f"X11 is not forwarded: {describe_error(error)}")
        else:
            self._task.variables.update(variables)

    def _stage_in(self) -> None:
        self._stage_in_by = boot_clock() + self._template.setup_limit_s
        if failure := self._workspace.stage_in(self._shipping):
            raise _Abandoned(EndFields(messages.FINISHED, failure, exit_status.SETUP_FAILED))
        self._stage_in_by = math.inf
        self._expect_step()

    def _make_progress(self) -> None:
        limit_s = self._template.setup_limit_s
        self._ledger.expect_word_within(limit_s + _REACH_MARGIN_S)
        if self._stage_in_by < math.inf and self._watch.stop_order:
            raise _Abandoned(_STOPPED)
        if boot_clock() > self._stage_in_by:
            note = f"stagein did not finish within {limit_s} s"
            raise _Abandoned(EndFields(messages.FINISHED, note, exit_status.SETUP_FAILED))

    def _run_user_prologue(self) -> None:
        if end := self._run_user_hook(prologue_epilogue.USER_PROLOGUE, None).as_prologue():
            raise _Abandoned(end)

    def _run_own_prologue(self) -> None:
        """The user's own code: with it the run has begun, and no failure is the node's."""
        self._ledger.begin(math.inf)
        if failure := self._run_user_hook(prologue_epilogue.OWN_PROLOGUE, None).failure:
            status, note, _ = self._watch.stop_order or (exit_status.SETUP_FAILED, "", 0)
            self._tell_user(failure)
            raise _Abandoned(EndFields(messages.FINISHED, note, status))

    def _run_user_hook(self, role: str, end: EndFields | None) -> prologue_epilogue.HookResult:
        if role not in self._task.hooks:
            return prologue_epilogue.HookResult()
        self._expect_step()
        os.chdir(self._account.home if os.access(self._account.home, os.X_OK) else "/")
        streams = (self._outputs.output.descriptor, self._outputs.error.descriptor)
        outcome = self._hooks.run(role, streams, end, lambda: not end and self._watch.stop_order)
        self.flock.look_for_more()
        return outcome

    def _serve_tasks(self) -> EndFields:
        """A sister runs nothing but what the script starts on it."""
        self._watch.setting = self._task_setting
        self._watch.admit_signals()
        self._watch.until(bool)
        assert self._watch.verdict is not None
        return self._clear_away(self._watch.verdict.exit_status)

    def _run_job(self) -> EndFields:
        watch = self._watch
        watch.begin(boot_clock() - self._task.used_before_s)
        self._ledger.expect_word_within(math.inf)
        watch.setting = self._task_setting
        watch.check_regularly(self._outputs.check, self._outputs.next_check_s())
        try:
            if self._template.interactive:
                self._await_terminal()
            if self._restored_pid:
                self._script.adopt(self._restored_pid)
            else:
                self._script.start()
            if not self._template.checkpoint_method:
                watch.until_leader_exits()
            elif end := self._run_between_checkpoints(self._template.checkpoint_method):
                return end
        except ScriptNotStarted as failure:
            self._tell_user(failure.note)
            return self._clear_away(failure.status)
        if not (watch.verdict or self.flock.empty or self._template.interactive):
            output_readers.let_finish(watch, self._template.setup_limit_s)
        watch.verdict = watch.verdict or self._outputs.has_filled_spool()
        if watch.verdict:
            return self._clear_away(watch.verdict.exit_status)
        code = os.waitstatus_to_exitcode(self.flock.leader_status or 0)
        status = exit_status.from_exit_code(code)
        if self._was_oom_killed(status):
            watch.verdict = out_of_memory.NODE_RAN_OUT
            return self._clear_away(exit_status.OVER_MEMORY)._replace(node_out_of_memory=True)
        if code < 0:
            self._tell_user(f"the script was ended by signal {-code} ({signal.strsignal(-code)})")
        return self._clear_away(status)

    def _was_oom_killed(self, status: int) -> bool:
        if self._oom_evidence is None:
            return False
        killed, doubt = self._oom_evidence.judge(status, self._watch.used_s(boot_clock()))
        self._notes.append(doubt)
        return killed

    def _run_between_checkpoints(self, method: CheckpointMethod) -> EndFields | None:
        """Returns the run's end if it stops at one."""
        holdings = ExecutorState(self.flock.leader, self._workspace.tmpdir, self._outputs.paths())
        own_checkpoints = quiesce.Quiescer(
            self._channel, self._watch, method, self._task, holdings, self._save_output
        )
        image = own_checkpoints.run()
        if own_checkpoints.note:
            self._tell_user(own_checkpoints.note)
        if image is None:
            return None
        self._keeps_files = self._outputs.keeps_spool = image.in_place
        self._ledger.expect_word_within(UNKILLABLE_AFTER_S + _LEASE_MARGIN_S)
        self.flock.kill()
        return self._clear_away(0)._replace(ending=messages.CHECKPOINTED)

    def _save_output(self) -> dict[str, bytes]:
        paths = self._outputs.save_partial()
        self._ledger.expect_word_within(math.inf)  # Taking the image has a limit of its own.
        return paths

    def _await_terminal(self) -> None:
        watch = self._watch
        watch.until(lambda: watch.terminal_keeper, boot_clock() + _TERMINAL_WITHIN_S)
        if not watch.terminal_keeper and not watch.verdict:
            note = f"its qsub -I did not connect within {_TERMINAL_WITHIN_S:.0f} s"
            raise ScriptNotStarted(exit_status.SETUP_FAILED, note)

    def _task_setting(self) -> TaskDefaults:
        template, home = self._template, StateDirectory(self._template.state_directory)
        variables = template.final_variables | self._task.variables | template.named_variables
        limits = tightened((), template.limits)
        commands = os.fsencode(home.commands)
        return TaskDefaults(
            home.client_socket, variables, commands, self._account.home, limits, template.niceness
        )

    def _clear_away(self, status: int) -> EndFields:
        watch, flock, verdict = self._watch, self.flock, self._watch.verdict
        watch.setting = None
        ended_at, walltime_s = time.time(), watch.used_s(boot_clock())
        if verdict and verdict.note:
            self._outputs.check_for_loss()
            self._tell_user(verdict.note, "=>> PBS: ")
        kill_delay_s = (verdict or self._task).kill_delay_s
        self._ledger.ending(status)
        self._ledger.expect_word_within(kill_delay_s + UNKILLABLE_AFTER_S + _LEASE_MARGIN_S)
        if self._template.interactive:
            # Its keeper sends the last bytes and leaves, once nothing holds the terminal open.
            self._outputs.deliver()
        flock.clear(kill_delay_s, hang_up=self._template.interactive)
        self._outputs.check_for_loss()
        if verdict:
            ended_at, walltime_s = time.time(), watch.used_s(boot_clock())
        if flock.stragglers and not verdict:
            left = counted(flock.stragglers, "process")
            self._notes.append(f"killed {left} that the script left running")
        usage = (walltime_s, flock.cpu_s, self._largest_process_kb(), 0)
        login_s = self._script.login_s
        return EndFields(
            messages.FINISHED, "", status, ended_at, flock.leader, usage, login_s=login_s
        )

    def _wrap_up(self, end: EndFields) -> EndFields:
        task, watch = self._task, self._watch
        ran = end.usage is not None
        goes_on = end.ending == messages.CHECKPOINTED or (self._origin and not ran)
        self._stage_in_by = math.inf
        if ran and (
            prologue_epilogue.OWN_EPILOGUE in task.hooks
            or prologue_epilogue.USER_EPILOGUE in task.hooks
        ):
            self._run_user_epilogues(end)
        if not self.flock.empty:
            self._notes.append("some of its processes could not be killed")
        os.chdir("/")
        end, self._notes = end.noting(*self._notes), []
        confers = (
            task.hooks or task.staged_files or self._template.memory_bytes or self._outputs.spooled
        )
        requeued = watch.requeues and end.exit_status == exit_status.DELETED
        requeued = requeued or (end.node_out_of_memory and task.requeue_on_oom)
        if task.needs_executor and confers:
            self._ledger.expect_word_within(math.inf)
            self._channel.send(messages.CONCLUDED, end)
            while watch.remarks is None:
                watch.pause(math.inf)
            self._add(Remarks() if goes_on else watch.remarks)
            requeued = requeued or watch.remarks.requeued
        elif self._outputs.may_be_slow:
            self._ledger.concluded(end)
        return self._deliver(end, ran=ran and not goes_on, requeued=requeued)

    def _run_user_epilogues(self, end: EndFields) -> None:
        if end.ending == messages.CHECKPOINTED:
            self._outputs.deliver(PARTIAL_SUFFIX)  # So that nothing is added to it.
        elif failure := self._run_user_hook(prologue_epilogue.OWN_EPILOGUE, end).failure:
            self._tell_user(failure)
        self._notes.append(self._run_user_hook(prologue_epilogue.USER_EPILOGUE, end).failure)
        self.flock.clear(0)

    def _deliver(self, end: EndFields, *, ran: bool, requeued: bool) -> EndFields:
        self._expect_step()
        if ran and self._task.staged_files:
            for failure in self._workspace.stage_out(self._shipping):
                self._outputs.losses.append(failure)
                self._outputs.error.add(f"PBS: {failure}\n".encode())
        self._workspace.unlock()
        # The server holds a job whose restart could not be set up, and it keeps its image.
        if end.never_began or (
            self._origin and end.exit_status in _NOT_SET_UP and not self._script.began
        ):
            self._outputs.discard()
        elif end.ending == messages.CHECKPOINTED:
            self._outputs.deliver(PARTIAL_SUFFIX)
        else:
            suffix = run_suffix(self._task.start_count) if requeued else b""
            self._outputs.deliver(suffix, may_restart=end.ending == messages.LOST)
        end = self._outputs.added_to(end)
        return end.noting(*self._notes, "" if self._keeps_files else self._workspace.remove())

    def _expect_step(self) -> None:
        self._ledger.expect_word_within(self._template.setup_limit_s + _LEASE_MARGIN_S)

    def _add(self, remarks: Remarks) -> None:
        if remarks.output or remarks.error:
            self._outputs.output.add(remarks.output)
            self._outputs.error.add(remarks.error)

    def _tell_user(self, note: str, prefix: str = "PBS: ") -> None:
        self._notes.append(note)
        self._outputs.error.add(f"{prefix}{note}\n".encode())

    def _largest_process_kb(self) -> int:
        """The kernel counts the shepherd's own peak as that of each process it starts."""
        own_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return self.flock.largest_kb if self.flock.largest_kb > own_kb + 1024 else 0
