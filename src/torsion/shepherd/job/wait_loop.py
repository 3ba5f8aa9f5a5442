"""Waiting for a run's processes, orders and walltime, while calls to it are answered."""

import math
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torsion.pbs import exit_status
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.channel import Channel
from torsion.shepherd.job.process_tree import ProcessTree
from torsion.shepherd.job.suspend import Freezer
from torsion.shepherd.progress import ProgressRecorder
from torsion.shepherd.run_order import (
    LaunchSpec,
    RunOrder,
)
from torsion.shepherd.tasks.task_server import TaskDefaults, TaskServer, set_size
from torsion.shepherd.tasks.x11 import Display
from torsion.shepherd.untyped_messages import AttachRequest, KillReason, Remarks
from torsion.system import processes
from torsion.system.clock import boot_clock
from torsion.system.descriptors import close_all_but

# A run that is over sooner costs pbs_mom and the server one message, not two.
_ANNOUNCE_AFTER_S = 0.05
# A signal that came before the script leaves it this long to set its traps.
_SIGNALS_AFTER_S = 0.25
_ENFORCE_EVERY_S = 2.0
_OF_CHECKPOINTS = (messages.POSE, messages.LEAVE, messages.SAVED, messages.RESTORE)


def walltime_verdict(task: RunOrder, used_s: float) -> KillReason:
    note = f"job killed: walltime {int(used_s)} exceeded limit {task.walltime_s}"
    return KillReason(exit_status.OVER_WALLTIME, note, task.kill_delay_s)


class WaitLoop:
    def __init__(
        self, channel: Channel, task: RunOrder, ledger: ProgressRecorder, template: LaunchSpec
    ) -> None:
        self._channel = channel
        self._task = task
        self._ledger = ledger
        self.flock = ProcessTree(self.pause)
        self.verdict: KillReason | None = None
        self.stop_order: KillReason | None = None
        self.requeues = False  # The job is to run again after that stop.
        self.may_go = False
        self._check: Callable[[], tuple[float, KillReason | None]] | None = None
        self._check_at = math.inf
        self.remarks: Remarks | None = None
        self.began_at = self._announce_at = math.inf
        # Calls are answered once there is a setting for tasks. The server repeats the others.
        self.setting: Callable[[], TaskDefaults] | None = None
        self.terminal: int | None = None  # The master, until a keeper has it.
        self.display: Display | None = None  # Likewise.
        self.terminal_keeper: int | None = None
        self._signals: list[tuple[int, bool]] = []  # And whether each is for the shell alone.
        self.signals_from = math.inf
        self.cues: list[Any] = []  # What its shepherd has said about a checkpoint.
        self._warning = template.walltime_warning
        self._warns_shell_only = template.warns_shell_only
        self._warned_through_s = task.used_before_s
        self._turn = 0
        self._pause_order: tuple[int, list[int]] | None = None
        self._freezer: Freezer | None = None
        self._suspended_at = self._enforce_at = math.inf
        self._keepers: dict[bytes, tuple[int, int]] = {}  # Pid and pipe, by session.

    def begin(self, at: float) -> None:
        self.began_at = at
        self._ledger.begin(at)

    def follow(self, pid: int, *, is_script: bool) -> None:
        self.flock.follow(pid)
        now = boot_clock()
        self._announce_at = now + _ANNOUNCE_AFTER_S
        if is_script:
            self.signals_from = now + _SIGNALS_AFTER_S
        self._ledger.spawned(pid)

    def check_regularly(
        self, check: Callable[[], tuple[float, KillReason | None]], first_s: float
    ) -> None:
        """`check` returns how soon to call it again, and why the run must be ended, if it must."""
        self._check, self._check_at = check, boot_clock() + first_s

    def admit_signals(self) -> None:
        """For a sister, which has no script to wait for."""
        self.signals_from = 0.0

    def until_leader_exits(self, moment: float = math.inf) -> None:
        self.until(lambda: self.flock.leader_status is not None, moment)

    def until(self, done: Callable[[], object], moment: float = math.inf) -> None:
        """Also returns when there is a verdict, or at that moment."""
        now = boot_clock()
        while not done() and not self.verdict and now < moment:
            if not self.stop_order:
                self.pause(min(moment, self._next_duty_at()) - now)
            self.flock.reap()
            now, task = boot_clock(), self._task
            if done():
                break
            # Only now, so that a script which ended by itself keeps its own exit status.
            self.verdict = self.stop_order
            if now >= self._announce_at:
                self._announce_at = math.inf
                self._channel.send(messages.BEGAN, self.flock.leader, self.began_at)
            if self._pause_order or self._freezer:
                self._obey_pause(now)
            used_s = self.used_s(now)
            if self._warning and self._warn_at_s() <= used_s:
                self._warned_through_s = used_s
                self._signals.append((self._warning[0], self._warns_shell_only))
            while self._signals and now >= self.signals_from:
                number, shell_only = self._signals.pop(0)
                if shell_only:
                    self.flock.signal_leader(number)
                else:
                    self.flock.deliver(number, self.keeper_pids())
            if self._check and now >= self._check_at and not self.verdict:
                again_s, self.verdict = self._check()
                self._check_at = now + again_s
            if 0 < task.walltime_s <= used_s and not self.verdict:
                self.verdict = walltime_verdict(task, used_s)
            if self.terminal_keeper in self.flock.ended and not self.verdict:
                note = "job killed: its terminal was hung up"
                self.verdict = KillReason(exit_status.HUNG_UP, note, task.kill_delay_s)

    @property
    def suspended(self) -> bool:
        return self._freezer is not None

    def used_s(self, now: float) -> float:
        return max(0.0, min(now, self._suspended_at) - self.began_at)

    def keeper_pids(self) -> list[int]:
        return [pid for pid, _ in self._keepers.values()]

    def pause(self, seconds: float) -> None:
        channel = self._channel
        channel.wait(seconds)
        if self._task.needs_executor and not channel.connected:
            # Without its shepherd, nothing would record this run or hold it to its limits.
            self.stop_order, self.remarks = KillReason(exit_status.LOST, "", 0), Remarks()
        while channel.inbox:
            kind, *fields = channel.inbox.pop(0)
            if kind == messages.STOP:
                self.stop_order = self.stop_order or KillReason(*fields)
            elif kind == messages.REQUEUE:
                self.requeues = True
            elif kind == messages.GO:
                self.may_go = True
            elif kind == messages.SIGNAL:
                if not self._freezer or fields[0] != signal.SIGCONT:
                    self._signals.append((fields[0], False))
            elif kind == messages.PAUSE and fields[0] > self._turn:
                self._turn, self._pause_order = fields[0], (fields[0], fields[1])
            elif kind in _OF_CHECKPOINTS:
                self.cues.append((kind, *fields))
            elif kind == messages.AMEND:
                self._task = self._task._replace(walltime_s=fields[0])
                if not self._task.needs_executor:
                    channel.confirm_walltime(fields[0])
            elif kind == messages.FINISH:
                self.remarks = Remarks(*fields)
            elif kind == messages.CALL and self.setting and (fields[2] or not self._freezer):
                with suppress(OSError):
                    self._answer(AttachRequest(*fields), self.setting)

    def close(self) -> None:
        while self._keepers:
            os.close(self._keepers.popitem()[1][1])
        if self.terminal is not None:
            os.close(self.terminal)
        if self.display:
            os.close(self.display.listener)

    def _next_duty_at(self) -> float:
        if self._pause_order and self.signals_from < math.inf:
            return 0.0
        limit_s = self._task.walltime_s or math.inf
        deadline = self.began_at + (min(limit_s, self._warn_at_s()) if self._warning else limit_s)
        signal_at = self.signals_from if self._signals else math.inf
        deadline = self._enforce_at if self._freezer else deadline
        return min(deadline, self._announce_at, signal_at, self._check_at)

    def _warn_at_s(self) -> float:
        """Once for each walltime, even across a restart."""
        assert self._warning is not None
        at_s = self._task.walltime_s - self._warning[1]
        return at_s if at_s > self._warned_through_s else math.inf

    def _obey_pause(self, now: float) -> None:
        if self._freezer:  # At each wake-up, for a child that is continued causes one.
            self._freezer.enforce()
            self._enforce_at = now + _ENFORCE_EVERY_S
        # A login that was stopped would run out of time.
        if not self._pause_order or self.signals_from == math.inf:
            return
        (turn, cpus), self._pause_order = self._pause_order, None
        used_s = self.used_s(now)
        if turn % 2 and not self._freezer:
            self._ledger.set_clock(math.inf, used_s)
            self._suspended_at, self._enforce_at = now, now + _ENFORCE_EVERY_S
            self._freezer = Freezer(self.terminal_keeper)
            self._freezer.freeze()
        elif not turn % 2:
            freezer, self._freezer = self._freezer or Freezer(None), None
            freezer.thaw([] if cpus == self._task.cpus else cpus)
            self._task = self._task._replace(cpus=cpus)
            self.began_at += now - min(now, self._suspended_at)
            self._suspended_at = math.inf
            self._ledger.set_clock(self.began_at, used_s)
        self._channel.stand(messages.PAUSE, turn, used_s, now)

    def _answer(self, call: AttachRequest, setting: Callable[[], TaskDefaults]) -> None:
        if self.began_at == math.inf:
            self.begin(boot_clock() - call.elapsed_s)  # A sister's walltime is the first node's.
            self._warned_through_s = call.elapsed_s  # Too late for an earlier warning.
        for session, (pid, pipe) in list(self._keepers.items()):
            if pid in self.flock.ended:
                os.close(pipe)
                del self._keepers[session]
                if pid != self.terminal_keeper:
                    self.flock.watched.discard(pid)
                    self.flock.ended.discard(pid)
        if call.session not in self._keepers:
            if call.terminal and self.terminal is None:
                return
            self._start_keeper(call, setting())
        os.write(self._keepers[call.session][1], call.ticket)

    def _start_keeper(self, call: AttachRequest, setting: TaskDefaults) -> None:
        terminal, display = (self.terminal, self.display) if call.terminal else (None, None)
        if call.terminal and terminal is not None:
            set_size(terminal, *call.terminal)
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            if (pid := os.fork()) == 0:
                _be_keeper(setting, reading, terminal, display)
        except OSError:
            os.close(writing)
            raise
        finally:
            os.close(reading)
        self._keepers[call.session] = (pid, writing)
        self.flock.watched.add(pid)
        self.flock.empty = False
        if terminal is not None:
            os.close(terminal)
            self.terminal, self.terminal_keeper = None, pid
        if display:
            os.close(display.listener)
            self.display = None


def _be_keeper(
    setting: TaskDefaults, tickets: int, terminal: int | None, display: Display | None
) -> NoReturn:
    try:
        close_all_but(
            tickets, -1 if terminal is None else terminal, display.listener if display else -1
        )
        processes.rename(processes.TASK_SERVER_NAME)
        TaskServer(setting, tickets, terminal, display).serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
