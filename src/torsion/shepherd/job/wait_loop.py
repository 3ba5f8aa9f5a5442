"""The loop in which a run waits for its processes, while it obeys requests and keeps its limits."""

import math
import signal
from collections.abc import Callable
from contextlib import suppress

from torsion.pbs import exit_status
from torsion.shepherd import messages
from torsion.shepherd.channel import UpwardChannel
from torsion.shepherd.job.process_tree import ProcessTree
from torsion.shepherd.job.suspend import Freezer
from torsion.shepherd.messages import NO_EXTRA_OUTPUT, ExtraOutput, KillReason
from torsion.shepherd.progress import ProgressRecorder
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.shepherd.tasks.attach import TaskServers
from torsion.shepherd.tasks.task_server import TaskDefaults
from torsion.system.clock import boot_clock

# The BeganReport waits this long. A run that is over sooner then costs pbs_mom and the server one
# message instead of two.
_REPORT_BEGINNING_AFTER_S = 0.05
# A signal that came before the script started waits this long, so that the script can set traps.
_SIGNALS_AFTER_S = 0.25
_ENFORCE_SUSPENSION_EVERY_S = 2.0

# It returns the seconds until it is due again, and a reason to kill the run if there is one.
RegularCheck = Callable[[], tuple[float, KillReason | None]]


def walltime_kill_reason(order: RunOrder, used_s: float) -> KillReason:
    note = f"job killed: walltime {int(used_s)} exceeded limit {order.walltime_s}"
    return KillReason(exit_status.OVER_WALLTIME, note, order.kill_delay_s)


class WaitLoop:
    """Does all of a run's waiting.

    `pause` only collects requests. `wait_until` also reaps processes, delivers signals, suspends
    and resumes the run, and sets `kill_reason` when the run must end.
    """

    def __init__(
        self, channel: UpwardChannel, spec: LaunchSpec, order: RunOrder, progress: ProgressRecorder
    ) -> None:
        self._channel = channel
        self._order = order
        self._progress = progress
        self.process_tree = ProcessTree(self.pause)
        self.kill_reason: KillReason | None = None  # Why the run is being ended.

        # What the shepherd or pbs_mom has said.
        self.stop_reason: KillReason | None = None  # It becomes the kill reason in `wait_until`.
        self.stop_requeues = False  # The job will run again after that stop.
        self.may_launch = False
        self.closing_output: ExtraOutput | None = None  # From the FinishRequest.
        self.checkpoint_steps: list[messages.CheckpointStep] = []

        # The walltime's start, which moves forward by the length of each suspension.
        self._began_at = math.inf
        self._report_beginning_at = math.inf
        self._check: RegularCheck | None = None
        self._check_at = math.inf

        self.task_servers = TaskServers(self.process_tree)
        # Attach requests are served only while this is set. The server repeats the others.
        self.task_defaults: Callable[[], TaskDefaults] | None = None

        self._signals: list[tuple[int, bool]] = []  # Each with whether it is for the shell alone.
        self.signals_from = math.inf
        self._walltime_warning = spec.walltime_warning
        self._warns_shell_only = spec.warns_shell_only
        self._warned_through_s = order.used_before_s

        self._suspension_serial = 0
        self._suspension_request: messages.SuspensionRequest | None = None
        self._freezer: Freezer | None = None  # While the run is suspended.
        self._suspended_at = math.inf
        self._enforce_suspension_at = math.inf

    @property
    def suspended(self) -> bool:
        return self._freezer is not None

    def used_s(self, now: float) -> float:
        """Returns the walltime that the run has used."""
        return max(0.0, min(now, self._suspended_at) - self._began_at)

    def begin(self, at: float) -> None:
        """Starts the walltime."""
        self._began_at = at
        self._progress.record_beginning(at)

    def follow(self, pid: int, *, is_script: bool) -> None:
        """Makes the login shell or the script, which has just started, the run's leader."""
        self.process_tree.set_leader(pid)
        now = boot_clock()
        self._report_beginning_at = now + _REPORT_BEGINNING_AFTER_S
        if is_script:
            self.signals_from = now + _SIGNALS_AFTER_S
        self._progress.record_leader(pid)

    def check_regularly(self, check: RegularCheck, first_after_s: float) -> None:
        self._check = check
        self._check_at = boot_clock() + first_after_s

    def admit_signals(self) -> None:
        """Lets signals and suspensions through on a sister, which has no script to wait for."""
        self.signals_from = 0.0

    def wait_for_leader(self, give_up_at: float = math.inf) -> None:
        self.wait_until(lambda: self.process_tree.leader_status is not None, give_up_at)

    def wait_until(self, is_done: Callable[[], object], give_up_at: float = math.inf) -> None:
        """Waits until the condition holds, there is a kill reason, or the time has come."""
        now = boot_clock()
        while not is_done() and not self.kill_reason and now < give_up_at:
            if not self.stop_reason:
                self.pause(min(give_up_at, self._next_work_at()) - now)
            self.process_tree.reap()
            now = boot_clock()
            if is_done():
                break
            # This comes after the reaping, so a script that has ended keeps its own exit status.
            self.kill_reason = self.stop_reason
            self._do_due_work(now)

    def pause(self, seconds: float) -> None:
        """Waits for a message or a child's end, for at most so long, and takes the messages."""
        channel = self._channel
        channel.wait(seconds)
        if self._order.needs_executor and not channel.connected:
            # Without its shepherd, nothing would record this run or hold it to its limits.
            self.stop_reason = KillReason(exit_status.LOST, "", 0)
            self.closing_output = NO_EXTRA_OUTPUT
        while channel.inbox:
            self._take(channel.inbox.pop(0))

    def _take(self, message: messages.Downward) -> None:
        match message:
            case messages.FinishRequest():
                self.closing_output = message.extra_output
            case messages.StopRequest():
                self.stop_reason = self.stop_reason or message.reason
            case messages.RequeueNotice():
                self.stop_requeues = True
            case messages.LaunchPermit() | messages.LaunchRequest():
                self.may_launch = True
            case messages.SignalRequest():
                if not (self.suspended and message.number == signal.SIGCONT):
                    self._signals.append((message.number, False))
            case messages.SuspensionRequest():
                if message.suspension_serial > self._suspension_serial:
                    self._suspension_serial = message.suspension_serial
                    self._suspension_request = message
            case messages.WalltimeRequest():
                self._order = self._order._replace(walltime_s=message.walltime_s)
                if not self._order.needs_executor:  # Otherwise the shepherd has reported it.
                    self._channel.send_lasting(messages.WalltimeReport(message.walltime_s))
            case messages.AttachRequest():
                # A suspended run starts no tasks, but its terminal may connect again.
                if self.task_defaults and (message.terminal or not self.suspended):
                    with suppress(OSError):
                        self._attach(message, self.task_defaults)
            case (
                messages.QuiesceRequest()
                | messages.ExitRequest()
                | messages.DumpResult()
                | messages.RestoreResult()
            ):
                self.checkpoint_steps.append(message)

    def _attach(
        self, request: messages.AttachRequest, defaults: Callable[[], TaskDefaults]
    ) -> None:
        if self._began_at == math.inf:
            # This is a sister's first task. Its walltime is the first node's, and a warning that
            # was due earlier is not sent.
            self.begin(boot_clock() - request.elapsed_s)
            self._warned_through_s = request.elapsed_s
        self.task_servers.attach(request, defaults)

    def _next_work_at(self) -> float:
        """Returns when `_do_due_work` next has something to do."""
        if self._suspension_request and self.signals_from < math.inf:
            return 0.0
        if self.suspended:
            limit_at = self._enforce_suspension_at
        else:
            limit_s = self._order.walltime_s or math.inf
            limit_at = self._began_at + min(limit_s, self._warning_due_s())
        signal_at = self.signals_from if self._signals else math.inf
        return min(limit_at, self._report_beginning_at, signal_at, self._check_at)

    def _do_due_work(self, now: float) -> None:
        if now >= self._report_beginning_at:
            self._report_beginning_at = math.inf
            self._channel.send(messages.BeganReport(self.process_tree.leader, self._began_at))
        if self._freezer:
            # This happens at each wake-up, because a child that someone continues causes one.
            self._freezer.enforce()
            self._enforce_suspension_at = now + _ENFORCE_SUSPENSION_EVERY_S
        # A suspension waits for the script, because a stopped login would run out of time.
        if self._suspension_request and self.signals_from < math.inf:
            self._change_suspension(self._suspension_request, now)
        used_s = self.used_s(now)
        if self._walltime_warning and self._warning_due_s() <= used_s:
            self._warned_through_s = used_s
            self._signals.append((self._walltime_warning[0], self._warns_shell_only))
        if now >= self.signals_from:
            self._deliver_signals()
        if not self.kill_reason:
            self.kill_reason = self._find_kill_reason(now, used_s)

    def _warning_due_s(self) -> float:
        """Returns the used walltime at which the warning is due, or infinity if none is.

        There is one warning for each walltime limit, even across a restart.
        """
        if not self._walltime_warning:
            return math.inf
        due_s = self._order.walltime_s - self._walltime_warning[1]
        return due_s if due_s > self._warned_through_s else math.inf

    def _deliver_signals(self) -> None:
        while self._signals:
            number, shell_only = self._signals.pop(0)
            if shell_only:
                self.process_tree.signal_leader(number)
            else:
                self.process_tree.signal_job(number, spared_pids=self.task_servers.pids())

    def _find_kill_reason(self, now: float, used_s: float) -> KillReason | None:
        order = self._order
        if self._check and now >= self._check_at:
            again_after_s, reason = self._check()
            self._check_at = now + again_after_s
            if reason:
                return reason
        if 0 < order.walltime_s <= used_s:
            return walltime_kill_reason(order, used_s)
        if self.task_servers.terminal_has_closed:
            note = "job killed: its terminal was hung up"
            return KillReason(exit_status.HUNG_UP, note, order.kill_delay_s)
        return None

    def _change_suspension(self, request: messages.SuspensionRequest, now: float) -> None:
        self._suspension_request = None
        used_s = self.used_s(now)
        if not request.suspends:
            self._resume(request.cpus, now, used_s)
        elif not self.suspended:
            self._suspend(now, used_s)
        self._channel.send_lasting(
            messages.SuspensionReport(request.suspension_serial, used_s, now)
        )

    def _suspend(self, now: float, used_s: float) -> None:
        self._progress.record_clock(math.inf, used_s)
        self._suspended_at = now
        self._enforce_suspension_at = now + _ENFORCE_SUSPENSION_EVERY_S
        self._freezer = Freezer(spared_pid=self.task_servers.terminal_server_pid)
        self._freezer.freeze()

    def _resume(self, cpus: list[int], now: float, used_s: float) -> None:
        # A run that never saw its suspension may still have to move to other CPUs.
        freezer = self._freezer or Freezer(spared_pid=None)
        self._freezer = None
        freezer.thaw([] if cpus == self._order.cpus else cpus)
        self._order = self._order._replace(cpus=cpus)
        self._began_at += now - min(now, self._suspended_at)
        self._suspended_at = math.inf
        self._progress.record_clock(self._began_at, used_s)
