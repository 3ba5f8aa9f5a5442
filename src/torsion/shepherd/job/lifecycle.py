"""The lifecycle of one run on one node: set it up, run its script, kill what is left, wrap it up.

This module has the middle two stages. The other two are in `set_up` and `wrap_up`.
"""

import errno
import math
import os
import resource
import signal
import time

from torsion.pbs import exit_status
from torsion.pbs.escaping import counted, describe_error
from torsion.shepherd.checkpoint.quiesce import Quiescer
from torsion.shepherd.job import out_of_memory, output_readers
from torsion.shepherd.job.out_of_memory import OomEvidence, OomFinding
from torsion.shepherd.job.process_tree import UNKILLABLE_AFTER_S
from torsion.shepherd.job.run_context import DEADLINE_MARGIN_S, RunAbandoned, RunContext
from torsion.shepherd.job.set_up import set_up
from torsion.shepherd.job.start_script import ScriptNotStarted
from torsion.shepherd.job.wrap_up import deliver_files, wrap_up
from torsion.shepherd.messages import ExecutorState, ExtraOutput
from torsion.shepherd.records import NEVER_BEGAN_ENDINGS, Ending, Image, RunEnd, Usage
from torsion.shepherd.run_order import CheckpointMethod
from torsion.shepherd.tasks.task_server import TaskDefaults
from torsion.state_directory import StateDirectory
from torsion.system.clock import boot_clock
from torsion.system.launch_process import tightened

_TERMINAL_CONNECTS_WITHIN_S = 60.0


class JobLifecycle:
    """Takes one run through its stages, in a process that is the job's user."""

    def __init__(self, context: RunContext, oom_evidence: OomEvidence | None) -> None:
        """`oom_evidence` is None if the run has a cgroup, which its shepherd watches."""
        self._run = context
        self._oom_evidence = oom_evidence

    def run(self, prologue_output: ExtraOutput) -> RunEnd:
        """Executes the run from its set-up to the delivery of its files, and returns its end."""
        run = self._run
        try:
            set_up(run, prologue_output)
            end = self._serve_tasks() if run.spec.rank else self._run_script()
        except RunAbandoned as abandoned:
            end = abandoned.end
        except OSError as error:
            if run.script.began:
                raise
            # These two errors concern only this user, so the node can still run other users' jobs.
            concerns_user = error.errno in (errno.EACCES, errno.EDQUOT)
            ending = Ending.USER_NOT_VALID if concerns_user else Ending.NEVER_BEGAN
            end = RunEnd(ending, describe_error(error))
        run.loop.task_defaults = None
        run.process_tree.terminate(0)
        run.loop.task_servers.close()
        return wrap_up(run, end)

    def salvage(self, extra: ExtraOutput, ending: Ending) -> RunEnd:
        """Delivers the files of a run whose executor was killed."""
        run = self._run
        os.umask(run.spec.umask)
        run.output.keeps_spooled_files = run.keeps_files
        run.output.reopen()
        run.add_extra_output(extra)
        if not (run.order.streams or run.spec.rank or run.keeps_files):
            run.output.remove_spooled_files()
        began = ending not in NEVER_BEGAN_ENDINGS
        return deliver_files(run, RunEnd(ending), stages_out=began, requeued=extra.requeued)

    def _serve_tasks(self) -> RunEnd:
        """Runs a sister node's part of the run, which has only the tasks that the script starts."""
        loop = self._run.loop
        loop.task_defaults = self._task_defaults
        loop.admit_signals()
        loop.wait_until(lambda: False)
        assert loop.kill_reason is not None
        return self._end_processes(loop.kill_reason.exit_status)

    def _run_script(self) -> RunEnd:
        run, loop, spec = self._run, self._run.loop, self._run.spec
        loop.begin(boot_clock() - run.order.used_before_s)
        run.progress.expect_progress_within(math.inf)
        loop.task_defaults = self._task_defaults
        loop.check_regularly(run.output.check, run.output.next_check_s())
        try:
            if spec.interactive:
                self._await_terminal()
            if run.restored_pid:
                run.script.adopt(run.restored_pid)
            else:
                run.script.start()
        except ScriptNotStarted as failure:
            run.tell_user(failure.note)
            return self._end_processes(failure.status)
        if not spec.checkpoint_method:
            loop.wait_for_leader()
        elif final_image := self._run_with_checkpoints(spec.checkpoint_method):
            return self._end_at_checkpoint(final_image)
        return self._end_after_script()

    def _await_terminal(self) -> None:
        loop, limit_s = self._run.loop, _TERMINAL_CONNECTS_WITHIN_S
        loop.wait_until(lambda: loop.task_servers.terminal_server_pid, boot_clock() + limit_s)
        if not loop.task_servers.terminal_server_pid and not loop.kill_reason:
            note = f"its qsub -I did not connect within {limit_s:.0f} s"
            raise ScriptNotStarted(exit_status.SETUP_FAILED, note)

    def _run_with_checkpoints(self, method: CheckpointMethod) -> Image | None:
        """Waits for the script while serving checkpoints. Returns an image if it stops at one."""
        run = self._run
        state = ExecutorState(run.process_tree.leader, run.order.tmpdir, run.output.paths())
        quiescer = Quiescer(run.channel, run.loop, method, run.order, state, self._save_output)
        final_image = quiescer.run()
        if quiescer.note:
            run.tell_user(quiescer.note)
        return final_image

    def _save_output(self) -> dict[str, bytes]:
        paths = self._run.output.save_partial()
        self._run.progress.expect_progress_within(math.inf)  # Taking the image has its own limit.
        return paths

    def _end_at_checkpoint(self, image: Image) -> RunEnd:
        run = self._run
        run.keeps_files = image.in_place
        run.output.keeps_spooled_files = image.in_place
        run.progress.expect_progress_within(UNKILLABLE_AFTER_S + DEADLINE_MARGIN_S)
        run.process_tree.kill()
        return self._end_processes(0)._replace(ending=Ending.CHECKPOINTED)

    def _end_after_script(self) -> RunEnd:
        """Ends the run when its script has exited, or when there is a reason to kill it."""
        run, loop = self._run, self._run.loop
        if not (loop.kill_reason or run.process_tree.empty or run.spec.interactive):
            run.process_tree.end_attached()  # An attached process could be taken for a reader.
            output_readers.wait_for_readers(loop, run.spec.setup_limit_s)
        if not loop.kill_reason:
            loop.kill_reason = run.output.kill_reason_if_spool_filled()
        if loop.kill_reason:
            return self._end_processes(loop.kill_reason.exit_status)
        code = os.waitstatus_to_exitcode(run.process_tree.leader_status or 0)
        status = exit_status.from_exit_code(code)
        if self._was_killed_for_memory(status):
            loop.kill_reason = out_of_memory.NODE_RAN_OUT
            return self._end_processes(exit_status.OVER_MEMORY)._replace(node_out_of_memory=True)
        if code < 0:
            program = "command" if run.order.command else "script"
            run.tell_user(f"the {program} was ended by signal {-code} ({signal.strsignal(-code)})")
        return self._end_processes(status)

    def _was_killed_for_memory(self, status: int) -> bool:
        if self._oom_evidence is None:
            return False
        finding = self._oom_evidence.examine(status, self._run.loop.used_s(boot_clock()))
        if finding is OomFinding.POSSIBLY_KILLED:
            self._run.notes.append(out_of_memory.POSSIBLY_KILLED_NOTE)
        return finding is OomFinding.KILLED

    def _end_processes(self, status: int) -> RunEnd:
        """Kills whatever is left of the job, and returns an end with this exit status."""
        run, loop, process_tree = self._run, self._run.loop, self._run.process_tree
        reason = loop.kill_reason
        loop.task_defaults = None
        ended_at = time.time()
        walltime_s = loop.used_s(boot_clock())
        if reason and reason.note:
            run.output.check_for_loss()
            run.tell_user(reason.note, "=>> PBS: ")
        kill_delay_s = reason.kill_delay_s if reason else run.order.kill_delay_s
        run.progress.record_exit_status(status)
        run.progress.expect_progress_within(kill_delay_s + UNKILLABLE_AFTER_S + DEADLINE_MARGIN_S)
        if run.spec.interactive:
            # This closes the terminal. Once nothing holds it open, its task server sends the last
            # bytes and exits.
            run.output.deliver()
        process_tree.end_attached()
        process_tree.terminate(kill_delay_s, hang_up=run.spec.interactive)
        run.output.check_for_loss()
        if reason:  # A job that is killed runs until its last process is gone.
            ended_at = time.time()
            walltime_s = loop.used_s(boot_clock())
        elif process_tree.leftover_count:
            leftovers = counted(process_tree.leftover_count, "process")
            run.notes.append(f"killed {leftovers} that the script left running")
        usage = Usage(walltime_s, process_tree.cpu_s, self._largest_process_kb())
        leader, login_s = process_tree.leader, run.script.login_s
        return RunEnd(Ending.FINISHED, "", status, ended_at, leader, usage, login_s=login_s)

    def _largest_process_kb(self) -> int:
        """Returns the peak memory of the job's largest process, or 0 if it is too small to tell.

        The kernel starts the peak of each new process at the peak of the process that spawned it.
        """
        own_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        largest_kb = self._run.process_tree.largest_kb
        return largest_kb if largest_kb > own_kb + 1024 else 0

    def _task_defaults(self) -> TaskDefaults:
        run, spec = self._run, self._run.spec
        state_directory = StateDirectory(spec.state_directory)
        script_is_running = run.script.began and run.process_tree.leader_status is None
        return TaskDefaults(
            socket_path=state_directory.client_socket,
            variables=spec.final_variables | run.order.variables | spec.named_variables,
            commands_directory=os.fsencode(state_directory.commands),
            home_directory=run.account.home,
            limits=tightened((), spec.limits),
            niceness=spec.niceness,
            job_context=run.script.job_context() if spec.rank or script_is_running else None,
        )
