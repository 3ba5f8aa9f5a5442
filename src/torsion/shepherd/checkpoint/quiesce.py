"""A deputy's side of a checkpoint. Walltime and orders to stop hold throughout."""

import os
import signal
from collections.abc import Callable

from torsion.pbs import exit_status
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.channel import Channel
from torsion.shepherd.job import process_tree
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.shepherd.records import Image
from torsion.shepherd.run_order import (
    CheckpointMethod,
    RunOrder,
    read_image,
)
from torsion.shepherd.untyped_messages import ExecutorState
from torsion.system import processes
from torsion.system.clock import boot_clock
from torsion.system.processes import Process

# A job that has only just started gets this long to install its handler.
_HANDLER_WITHIN_S = 10.0
_LOOK_EVERY_S = 0.02
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
FINISHED_VARIABLE = b"TORSION_FINISHED_FILE"


class Quiescer:
    def __init__(
        self,
        channel: Channel,
        watch: WaitLoop,
        method: CheckpointMethod,
        task: RunOrder,
        holdings: ExecutorState,
        save_output: Callable[[], dict[str, bytes]],
    ) -> None:
        self._channel = channel
        self._watch = watch
        self._method = method
        self._task = task
        self._holdings = holdings
        self._save_output = save_output
        self._saving: list[Process] = []  # Those that were signalled to save their state.
        self.note = ""  # Why an exit after the signal was not taken for a checkpoint.

    def run(self) -> Image | None:
        """Until the script ends or there is a verdict, or returns the image at which it stops."""
        watch, method, began_at = self._watch, self._method, boot_clock()
        while True:
            watch.until(lambda: watch.flock.leader_status is not None or watch.cues)
            if watch.flock.leader_status is not None or watch.verdict:
                self._let_them_finish()
                return None
            if watch.cues.pop(0)[0] != messages.POSE:
                continue
            obstacle = "it is suspended" if watch.suspended else ""
            if method.mechanism == messages.OWN_SIGNAL and not obstacle:
                obstacle = _await_handler(watch, method.signal, began_at + _HANDLER_WITHIN_S)
            if watch.flock.leader_status is not None or watch.verdict:
                return None
            self._channel.send(messages.POSE, obstacle, self._holdings)
            if not obstacle and (image := self._pose()):
                return image

    def _let_them_finish(self) -> None:
        """Killing a program that is late with its state could ruin that state."""
        watch = self._watch
        while _any_left(self._saving) and not watch.verdict:
            watch.until(lambda: watch.cues, boot_clock() + 10 * _LOOK_EVERY_S)
            if watch.cues and watch.cues.pop(0)[0] == messages.POSE:
                obstacle = "it has yet to exit after the last signal"
                self._channel.send(messages.POSE, obstacle, self._holdings)

    def _pose(self) -> Image | None:
        watch = self._watch
        while True:
            watch.until(lambda: watch.cues)
            if not watch.cues:
                return None
            kind, *fields = watch.cues.pop(0)
            if kind == messages.SAVED:
                return fields[0] and read_image(fields[0])
            own = self._method.mechanism == messages.OWN_SIGNAL
            failure = self._have_it_save() if own else ""
            if not failure and not watch.verdict:
                watch.flock.kill()
            if not watch.verdict:
                outputs = self._save_output() if own and not failure else self._holdings.outputs
                self._channel.send(messages.LEAVE, failure, outputs, self._status() if own else 0)

    def _have_it_save(self) -> str:
        """Returns why its exit, if it exits, is no checkpoint."""
        watch, number = self._watch, self._method.signal
        watch.flock.reap()
        if watch.flock.leader_status is not None:
            return "it had finished"
        if failure := _have_it_exit(watch, self._method, self._saving):
            return failure
        status, origin = self._status(), self._task.restart_image
        if os.path.lexists(self._task.variables[FINISHED_VARIABLE]):
            return "it has finished"
        if status - exit_status.SIGNAL_BASE in _CRASHES:
            crash = _name(status - exit_status.SIGNAL_BASE)
            self.note = f"it crashed with {crash} after {_name(number)}, so it is not restarted"
            return f"it crashed with {crash}"
        # A job that has told a checkpoint by its exit status means success by 0.
        return "it has finished" if status == 0 and origin and origin.exit_status else ""

    def _status(self) -> int:
        code = os.waitstatus_to_exitcode(self._watch.flock.leader_status or 0)
        return exit_status.from_exit_code(code)


def _any_left(saving: list[Process]) -> bool:
    saving[:] = [it for it in saving if processes.find(it.pid, it.start_ticks)]
    return bool(saving)


def _await_handler(watch: WaitLoop, number: int, give_up_at: float) -> str:
    """Without one, the signal would only kill the job. Returns that objection."""
    watch.until_leader_exits(watch.signals_from)
    while watch.flock.leader_status is None and not watch.verdict:
        # Twice, because a shell blocks signals for a moment as it forks.
        before = {process.pid for process in _handling(number)}
        watch.until_leader_exits(boot_clock() + _LOOK_EVERY_S)
        if before & {process.pid for process in _handling(number)}:
            break
        if boot_clock() > give_up_at:
            return f"none of its processes handles {_name(number)}, so that was not sent"
    return ""


def _have_it_exit(watch: WaitLoop, method: CheckpointMethod, saving: list[Process]) -> str:
    """The script may die of the signal at once, while its program is still saving."""
    saving[:], keepers = _handling(method.signal), watch.keeper_pids()
    for process in process_tree.members():
        if process.pid not in keepers:
            processes.send(process, method.signal)
    give_up_at = boot_clock() + method.limit_s
    watch.until_leader_exits(give_up_at)
    while _any_left(saving) and not watch.verdict and boot_clock() < give_up_at:
        watch.until(bool, boot_clock() + _LOOK_EVERY_S)
    if watch.flock.leader_status is not None and not saving:
        return ""
    if watch.flock.leader_status is None:
        saving.clear()  # The job ends with its script, as usual.
    return f"it did not exit within {method.limit_s} s of {_name(method.signal)}"


def _handling(number: int) -> list[Process]:
    def handles(process: Process) -> bool:
        status = processes.status(process.pid)
        masks = (int(status[name][0], 16) for name in (b"SigCgt", b"SigBlk") if name in status)
        return any(mask >> (number - 1) & 1 for mask in masks)

    return [it for it in process_tree.members() if not it.is_helper and not it.dead and handles(it)]


def _name(number: int) -> str:
    return next((it.name for it in signal.Signals if it == number), f"signal {number}")
