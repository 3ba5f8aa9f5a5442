"""The executor's side of a checkpoint: bringing the job to the point where its image can be taken.

`coordinator` lists the steps. The walltime and requests to stop apply throughout.
"""

import os
import signal
from collections.abc import Callable

from torsion.pbs import exit_status
from torsion.shepherd import messages
from torsion.shepherd.channel import UpwardChannel
from torsion.shepherd.checkpoint.worker import CheckpointFailure
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.shepherd.records import Image, Mechanism
from torsion.shepherd.run_order import CheckpointMethod, RunOrder
from torsion.system import processes
from torsion.system.clock import boot_clock
from torsion.system.processes import Process

# A job creates the file that this variable names, to say that its work is complete.
FINISHED_VARIABLE = b"TORSION_FINISHED_FILE"

# A job that has only just started gets this long to install its signal handler.
_HANDLER_WITHIN_S = 10.0
_POLL_S = 0.02
_SLOW_POLL_S = 0.2
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)


class Quiescer:
    """Waits for a script that can be checkpointed, and takes the executor's part in checkpoints."""

    def __init__(
        self,
        channel: UpwardChannel,
        loop: WaitLoop,
        method: CheckpointMethod,
        order: RunOrder,
        state: messages.ExecutorState,
        save_output: Callable[[], dict[str, bytes]],
    ) -> None:
        self._channel = channel
        self._loop = loop
        self._method = method
        self._order = order
        self._state = state
        self._save_output = save_output
        self._job_saves_itself = method.mechanism is Mechanism.SIGNAL
        self._saving: list[Process] = []  # The processes that were signalled to save their state.
        self.note = ""  # Why the job's exit after the signal did not count as a checkpoint.

    def run(self) -> Image | None:
        """Returns the image if the run stops at one, and None when the script is otherwise over."""
        loop = self._loop
        handler_due_at = boot_clock() + _HANDLER_WITHIN_S
        while True:
            loop.wait_until(lambda: self._script_has_exited() or loop.checkpoint_steps)
            if self._script_is_over():
                self._wait_for_late_savers()
                return None
            if not isinstance(loop.checkpoint_steps.pop(0), messages.QuiesceRequest):
                continue
            obstacle = ""
            try:
                self._require_ready(handler_due_at)
            except CheckpointFailure as failure:
                obstacle = str(failure)
            if self._script_is_over():
                return None
            self._channel.send(messages.QuiesceReport(obstacle, self._state))
            if not obstacle and (image := self._follow_checkpoint()):
                return image

    def _script_has_exited(self) -> bool:
        return self._loop.process_tree.leader_status is not None

    def _script_is_over(self) -> bool:
        """Whether the script has exited, or is about to be killed."""
        return self._script_has_exited() or self._loop.kill_reason is not None

    def _require_ready(self, handler_due_at: float) -> None:
        """Waits until the job can be checkpointed. Raises CheckpointFailure if it cannot."""
        loop, number = self._loop, self._method.signal
        if loop.suspended:
            raise CheckpointFailure("it is suspended")
        if not self._job_saves_itself:
            return
        # Without a handler, the signal would only kill the job.
        loop.wait_for_leader(loop.signals_from)
        while not self._script_is_over():
            # The check is made twice, because a shell blocks signals for a moment as it forks.
            earlier_pids = {process.pid for process in _processes_handling(loop, number)}
            loop.wait_for_leader(boot_clock() + _POLL_S)
            if earlier_pids & {process.pid for process in _processes_handling(loop, number)}:
                return
            if boot_clock() > handler_due_at:
                name = _signal_name(number)
                raise CheckpointFailure(
                    f"none of its processes handles {name}, so that was not sent"
                )

    def _wait_for_late_savers(self) -> None:
        """Waits for programs that are still saving their state, which a kill could ruin."""
        loop = self._loop
        while self._any_is_still_saving() and not loop.kill_reason:
            loop.wait_until(lambda: loop.checkpoint_steps, boot_clock() + _SLOW_POLL_S)
            if not loop.checkpoint_steps:
                continue
            if isinstance(loop.checkpoint_steps.pop(0), messages.QuiesceRequest):
                obstacle = "it has yet to exit after the last signal"
                self._channel.send(messages.QuiesceReport(obstacle, self._state))

    def _follow_checkpoint(self) -> Image | None:
        """Obeys the shepherd until the checkpoint is over. Returns the image if the run stops."""
        loop = self._loop
        while True:
            loop.wait_until(lambda: loop.checkpoint_steps)
            if not loop.checkpoint_steps:
                return None
            step = loop.checkpoint_steps.pop(0)
            if isinstance(step, messages.DumpResult):
                return step.final_image
            self._answer_exit_request()

    def _answer_exit_request(self) -> None:
        loop = self._loop
        failure = ""
        if self._job_saves_itself:
            try:
                self._have_job_save_and_exit()
            except CheckpointFailure as error:
                failure = str(error)
        if loop.kill_reason:
            return  # The run's end is the answer.
        outputs = self._state.outputs
        if not failure:
            loop.process_tree.kill()
            if self._job_saves_itself:
                outputs = self._save_output()
        status = self._exit_status() if self._job_saves_itself else 0
        self._channel.send(messages.ExitReport(failure, outputs, status))

    def _have_job_save_and_exit(self) -> None:
        """Signals the job. Raises CheckpointFailure unless it then exits in order to restart."""
        self._loop.process_tree.reap()
        if self._script_has_exited():
            raise CheckpointFailure("it had finished")
        self._signal_and_await_exit()
        status = self._exit_status()
        if os.path.lexists(self._order.variables[FINISHED_VARIABLE]):
            raise CheckpointFailure("it has finished")
        fatal_signal = status - exit_status.SIGNAL_BASE
        if fatal_signal in _CRASH_SIGNALS:
            crash = f"it crashed with {_signal_name(fatal_signal)}"
            self.note = f"{crash} after {_signal_name(self._method.signal)}, so it is not restarted"
            raise CheckpointFailure(crash)
        # A job that exited with another status at its last checkpoint means success by 0.
        last_image = self._order.restart_image
        if status == 0 and last_image and last_image.exit_status != 0:
            raise CheckpointFailure("it has finished")

    def _signal_and_await_exit(self) -> None:
        loop, method = self._loop, self._method
        self._saving = _processes_handling(loop, method.signal)
        task_server_pids = loop.task_servers.pids()
        for process in loop.process_tree.own_members():
            if process.pid not in task_server_pids:
                processes.send(process, method.signal)
        give_up_at = boot_clock() + method.limit_s
        loop.wait_for_leader(give_up_at)
        # The script may die of the signal at once, while its program is still saving.
        while self._any_is_still_saving() and not loop.kill_reason and boot_clock() < give_up_at:
            loop.wait_until(lambda: False, boot_clock() + _POLL_S)
        if self._script_has_exited() and not self._saving:
            return
        if not self._script_has_exited():
            self._saving.clear()  # The job will end with its script, as usual.
        name = _signal_name(method.signal)
        raise CheckpointFailure(f"it did not exit within {method.limit_s} s of {name}")

    def _any_is_still_saving(self) -> bool:
        self._saving = [
            process for process in self._saving if processes.find(process.pid, process.start_ticks)
        ]
        return bool(self._saving)

    def _exit_status(self) -> int:
        code = os.waitstatus_to_exitcode(self._loop.process_tree.leader_status or 0)
        return exit_status.from_exit_code(code)


def _processes_handling(loop: WaitLoop, number: int) -> list[Process]:
    """Returns the job's own processes that catch or block the signal."""
    return [
        process
        for process in loop.process_tree.own_members()
        if not process.is_helper and not process.dead and _handles(process, number)
    ]


def _handles(process: Process, number: int) -> bool:
    status = processes.status(process.pid)
    signal_bit = 1 << (number - 1)
    masks = [int(status[name][0], 16) for name in (b"SigCgt", b"SigBlk") if name in status]
    return any(mask & signal_bit for mask in masks)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
