"""The shepherd's loop while an executor has the run: passing messages on, and enforcing deadlines.

The executor enforces the walltime and obeys requests to stop. But it runs as the user, who could
kill or stop it, and a file system could hang it. The shepherd then takes over.
"""

import math
from contextlib import suppress
from typing import assert_never

from torsion.pbs import exit_status
from torsion.pbs.escaping import describe_error
from torsion.protocol.msgpack_lite import pack
from torsion.shepherd import journal, messages
from torsion.shepherd.channel import MomChannel
from torsion.shepherd.checkpoint.coordinator import CheckpointCoordinator
from torsion.shepherd.executor import Executor, ExecutorFault
from torsion.shepherd.job import prologue_epilogue
from torsion.shepherd.job.wait_loop import walltime_kill_reason
from torsion.shepherd.messages import NO_EXTRA_OUTPUT, ExtraOutput, KillReason
from torsion.shepherd.monitor import takeover
from torsion.shepherd.monitor.conclusion import Conclusion
from torsion.shepherd.monitor.usage_meter import UsageMeter
from torsion.shepherd.progress import ENDING, RUNNING, SETTING_UP, SharedProgress
from torsion.shepherd.records import Ending, OutputState, RunEnd, Usage
from torsion.shepherd.run_end import STOPPED_BEFORE_BEGINNING, with_notes
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.system.clock import boot_clock

# How long the executor has to act by itself, before the shepherd takes over.
_WALLTIME_GRACE_S = 0.5
_KILL_GRACE_S = 1.5
_SETUP_GRACE_S = 2.0
# A stopped executor gets this long, so that stopping and continuing the whole system is harmless.
_STOPPED_GRACE_S = 1.0

_TICK_S = 0.25
_TICKS_PER_USAGE_REPORT = 8
_MAX_PENDING_REQUESTS = 1024


class RunMonitor:
    """Watches one run in an executor.

    `executor` starts as the shepherd's idle executor, which is used if it suits the run. After
    `run`, it is the executor that can be used again, if there is one.
    """

    def __init__(
        self,
        mom: MomChannel,
        spec: LaunchSpec,
        order: RunOrder,
        writer: journal.JournalWriter,
        executor: Executor | None,
    ) -> None:
        self._mom = mom
        self._spec = spec
        self._order = order
        self._journal = writer
        self.executor = executor
        self._meter = UsageMeter(spec.memory_bytes)
        self._conclusion = Conclusion(spec, writer, self._meter)
        self._pending_requests: list[messages.Downward] = []  # From pbs_mom.
        self._stop_reason: KillReason | None = None  # From pbs_mom's StopRequest.
        self._kill_reason: KillReason | None = None  # The reason that the executor was given.
        self._kill_by = math.inf
        # The last moment before which the executor may have been unable to act on the walltime.
        self._grace_from = 0.0
        self._handed_over = False  # Until then, the executor's progress is an earlier run's.
        self._is_first_of_parallel = spec.parallel and spec.rank == 0
        self._awaits_permit = self._is_first_of_parallel
        self._tick_at = boot_clock() + _TICK_S
        self._tick_count = 0
        self._checkpoints: CheckpointCoordinator | None = None
        if spec.checkpoint_method and spec.rank == 0:
            self._checkpoints = CheckpointCoordinator(
                mom, spec, order, writer, self._pause, self._is_stopping
            )

    def run(self, packed_order: bytes) -> RunEnd:
        """Hands the run to an executor, and follows it to its end."""
        try:
            early_end = self._hand_over(packed_order)
        except OSError as error:
            self._dismiss_executor()
            return RunEnd(Ending.NEVER_BEGAN, describe_error(error))
        if early_end:
            return early_end._replace(output=OutputState.DELIVERED)  # It wrote no output.
        assert self.executor is not None
        return self._follow(self.executor)

    def _hand_over(self, packed_order: bytes) -> RunEnd | None:
        """Runs the prologue and sends the run to an executor. Returns an end if the run fails."""
        spec, order = self._spec, self._order
        if self.executor and not self.executor.suits(spec):
            self._dismiss_executor()
        if not self.executor and (early_end := self._start_executor(runs_jobs=True)):
            return early_end
        executor = self.executor
        assert executor and executor.account
        self._hooks = prologue_epilogue.Hooks(spec, order, executor.account, self._pause)
        result, prologue_output = self._hooks.run_as_daemon(
            prologue_epilogue.PROLOGUE, None, self._is_stopping
        )
        if result.failure:
            return result.end_after_failed_prologue()
        if executor.cgroup:
            executor.cgroup.pin(order.cpus)
            self._meter.apply_memory_limit(executor.cgroup)
        if not self._awaits_permit:
            self._journal.add(journal.BEGAN, boot_clock())
        executor.progress.reset(spec.setup_limit_s + _SETUP_GRACE_S)
        executor.hand_over(spec, messages.ExecuteRequest(packed_order, prologue_output))
        self._handed_over = True
        return None

    def _start_executor(self, *, runs_jobs: bool) -> RunEnd | None:
        """Forks an executor and waits until it is the user. Returns an end if that fails."""
        limit_s = self._spec.setup_limit_s
        executor = self.executor = Executor(self._mom.waiter, self._spec, runs_jobs=runs_jobs)
        channel = executor.channel
        give_up_at = boot_clock() + limit_s
        while channel.connected and not channel.inbox and boot_clock() < give_up_at:
            if self._stop_reason and runs_jobs:
                break
            self._pause(give_up_at - boot_clock())
        report = channel.inbox.pop(0) if channel.inbox else None
        if isinstance(report, messages.ExecutorReady):
            executor.account = report.account
            return None
        self._dismiss_executor()
        if isinstance(report, messages.ExecutorFailed):
            return report.end
        if self._stop_reason and runs_jobs:
            return STOPPED_BEFORE_BEGINNING
        note = f"looking up {self._spec.user} did not finish within {limit_s} s"
        return RunEnd(Ending.USER_NOT_VALID, note)

    def _dismiss_executor(self) -> None:
        executor = self.executor
        if executor:
            self.executor = None  # First, so that `_pause` does not measure it any more.
            executor.dismiss(self._pause)

    def _follow(self, executor: Executor) -> RunEnd:
        progress, inbox = executor.progress, executor.channel.inbox
        stopped_since = math.inf
        while True:
            self._act_on_requests(executor)
            if not inbox:
                self._pause(self._deadline(progress) - boot_clock())
            while inbox:
                report = inbox.pop(0)
                if isinstance(report, messages.EndReport):
                    return self._finish(executor, report)
                self._act_on_report(executor, report)
            now = boot_clock()
            fault = executor.fault()
            stopped_since = min(stopped_since, now) if fault is ExecutorFault.STOPPED else math.inf
            if fault is ExecutorFault.KILLED or now - stopped_since > _STOPPED_GRACE_S:
                return self._take_over(executor, f"its shepherd was {fault}")
            # A request that has just come may extend the walltime.
            if now >= self._deadline(progress) and not self._has_walltime_request():
                trouble = f"it was stuck for {self._spec.setup_limit_s} s; is a file system hung?"
                return self._take_over(executor, trouble)
            is_running = not self._kill_reason and progress.stage != ENDING
            if is_running and (reason := self._meter.oom_kill_reason(executor)):
                self._have_executor_kill(executor, reason)

    def _is_stopping(self) -> bool:
        return self._stop_reason is not None

    def _has_walltime_request(self) -> bool:
        return any(
            isinstance(request, messages.WalltimeRequest) for request in self._pending_requests
        )

    def _deadline(self, progress: SharedProgress) -> float:
        """Returns when the shepherd takes over, unless the executor makes progress first."""
        if progress.stage == ENDING or self._conclusion.end:
            return progress.deadline
        walltime_ends_at = progress.began_at + (self._order.walltime_s or math.inf)
        overdue_at = max(walltime_ends_at, self._grace_from) + _WALLTIME_GRACE_S
        return min(progress.deadline, overdue_at, self._kill_by)

    def _pause(self, seconds: float) -> None:
        """Waits for at most so long, while it collects pbs_mom's requests and measures the run.

        Every wait of the shepherd goes through here, so pbs_mom keeps hearing from the shepherd.
        """
        self._mom.wait(min(seconds, self._tick_at - boot_clock()))
        while self._mom.inbox:
            request = self._mom.inbox.pop(0)
            if isinstance(request, messages.StopRequest):
                self._stop_reason = self._stop_reason or request.reason
            elif isinstance(request, messages.RequeueNotice):
                self._conclusion.stop_requeues = True
            elif len(self._pending_requests) < _MAX_PENDING_REQUESTS:
                self._pending_requests.append(request)
        now = boot_clock()
        if now >= self._tick_at:
            self._tick(now)

    def _tick(self, now: float) -> None:
        self._tick_at = now + _TICK_S
        self._tick_count += 1
        executor = self.executor
        progress = executor.progress if executor and self._handed_over else None
        if self._is_first_of_parallel and progress and progress.stage == ENDING:
            self._mom.send(messages.ScriptEndedReport())
        if executor and executor.cgroup and self._tick_count % 2 == 1:
            self._meter.sample_memory(executor.cgroup)
        if self._tick_count % _TICKS_PER_USAGE_REPORT == 3:
            usage = Usage(progress.used_s(now) if progress else 0.0)
            self._mom.send(messages.UsageReport(self._meter.added_to(usage, executor)))

    def _act_on_requests(self, executor: Executor) -> None:
        checkpoints = self._checkpoints
        postponed: messages.SuspensionRequest | None = None
        while self._pending_requests:
            request = self._pending_requests.pop(0)
            match request:
                case messages.AttachRequest() | messages.SignalRequest():
                    executor.channel.send(request)
                case messages.ImageRequest() if checkpoints:
                    checkpoints.add_request(request)
                case messages.SuspensionRequest() if checkpoints and checkpoints.busy:
                    postponed = request
                case messages.SuspensionRequest():
                    if executor.cgroup and not request.suspends:
                        executor.cgroup.pin(request.cpus)
                    executor.channel.send(request)
                case messages.WalltimeRequest():
                    self._change_walltime(executor, request)
                case messages.LaunchPermit():
                    if self._awaits_permit and boot_clock() <= request.expires_at:
                        self._launch(executor)
        if postponed is not None:
            self._pending_requests.append(postponed)
        if checkpoints and not self._stop_reason:
            checkpoints.begin_if_wanted(executor)
        if self._stop_reason and not self._kill_reason and not self._conclusion.end:
            was_deleted = not self._stop_reason.note
            if was_deleted and executor.progress.stage == RUNNING:
                self._conclusion.run_precancel(self._hooks, executor.leader())
            self._have_executor_kill(executor, self._stop_reason)

    def _change_walltime(self, executor: Executor, request: messages.WalltimeRequest) -> None:
        self._order = self._order._replace(walltime_s=request.walltime_s)
        self._grace_from = boot_clock()
        # The executor reads its messages before it acts on a deadline, so the change holds now.
        executor.channel.send(request)
        self._mom.send_lasting(messages.WalltimeReport(request.walltime_s))

    def _launch(self, executor: Executor) -> None:
        """Starts the script of a parallel run, provided that its beginning can be journalled."""
        self._awaits_permit = False
        try:
            self._journal.add(journal.BEGAN, boot_clock())
        except OSError as error:
            self._conclusion.notes.append(f"cannot write its journal: {error.strerror}")
            self._stop_reason = self._stop_reason or KillReason(exit_status.SETUP_FAILED, "", 0)
        else:
            executor.channel.send(messages.LaunchRequest())

    def _have_executor_kill(self, executor: Executor, reason: KillReason) -> None:
        self._kill_reason = reason
        self._kill_by = boot_clock() + _KILL_GRACE_S
        executor.channel.send(messages.StopRequest(reason))

    def _act_on_report(self, executor: Executor, report: messages.FromExecutor) -> None:
        match report:
            case messages.ConcludedReport():
                extra = self._conclusion.settle(report.end, executor, self._order, self._hooks)
                executor.channel.send(messages.FinishRequest(extra))
            case messages.BeganReport():
                leader = executor.note_leader(report.session)
                with suppress(OSError):
                    self._journal.add(journal.SPAWNED, (leader, boot_clock()))
                self._mom.send(messages.BeganReport(leader, report.at))
            case messages.PreparedReport():
                with suppress(OSError):
                    self._journal.add(journal.PREPARED, True)
                self._mom.send(report)
            case messages.SharedDirectoryReport():
                self._mom.send(report)
            case messages.SuspensionReport():
                self._mom.send_lasting(report)
            case messages.QuiesceReport() | messages.RestoreRequest() | messages.ExitReport():
                self._act_on_checkpoint_report(executor, report)
            case messages.EndReport() | messages.ExecutorReady() | messages.ExecutorFailed():
                pass  # `_follow` and `_start_executor` take these.
            case _:
                assert_never(report)

    def _act_on_checkpoint_report(self, executor: Executor, report: messages.FromExecutor) -> None:
        """Takes a checkpoint or restores an image. An ExitReport that comes here is too late."""
        if self._checkpoints is None:
            return
        if isinstance(report, messages.QuiesceReport):
            self._checkpoints.take_checkpoint(executor, report)
        elif isinstance(report, messages.RestoreRequest):
            self._checkpoints.restore(executor, report.tmpdir)
        self._grace_from = boot_clock()

    def _finish(self, executor: Executor, report: messages.EndReport) -> RunEnd:
        """Completes the end that the executor has reported."""
        end, conclusion = report.end, self._conclusion
        if not conclusion.end:
            conclusion.settle(end, executor, self._order, self._hooks, files_are_done=True)
        if self._meter.cgroup_cpu_s:
            executor.earlier_cpu_s = self._meter.cgroup_cpu_s
        is_reusable = (
            report.reusable
            and end.ending is Ending.FINISHED
            and not executor.has_namespaces
            and not self._meter.oom_cause  # Only a new cgroup counts its kills from zero again.
        )
        if not is_reusable:
            self._dismiss_executor()
        return conclusion.final_end(end.note, end)

    def _take_over(self, executor: Executor, trouble: str) -> RunEnd:
        """Ends the run in place of its executor. `trouble` says what happened to the executor."""
        conclusion = self._conclusion
        reason = self._reason_to_kill(executor)
        process_tree = takeover.kill_processes(executor, reason, self._pause)
        if not process_tree.empty:
            conclusion.notes.append(exit_status.UNKILLABLE_NOTE)
        if conclusion.end:
            end = with_notes(conclusion.end, f"its files may be incomplete: {trouble}")
            extra = NO_EXTRA_OUTPUT
        else:
            final_image = self._checkpoints.final_image if self._checkpoints else None
            end = takeover.presumed_end(
                executor.progress,
                trouble,
                reason,
                process_tree.cpu_s,
                has_final_image=final_image is not None,
                was_restored=bool(self._checkpoints and self._checkpoints.restored),
            )
            if final_image:  # The job will go on from its image, so nothing is staged out.
                self._order = self._order._replace(restart_image=final_image, staged_files={})
            extra = conclusion.settle(end, executor, self._order, self._hooks)
        self._dismiss_executor()
        if end.ending is Ending.CHECKPOINTED:
            extra = NO_EXTRA_OUTPUT
        elif end.note:
            extra = extra._replace(error=f"=>> PBS: {end.note}\n".encode() + extra.error)
        salvaged = self._salvage(extra, end.ending, began=executor.progress.stage != SETTING_UP)
        return with_notes(conclusion.final_end(end.note, salvaged), salvaged.note)

    def _reason_to_kill(self, executor: Executor) -> KillReason | None:
        """Returns why the run had to end anyway, at the moment of a takeover."""
        now = boot_clock()
        if reason := self._kill_reason or self._meter.oom_kill_reason(executor):
            return reason
        used_s = executor.progress.used_s(now)
        if 0 < self._order.walltime_s <= used_s:
            return walltime_kill_reason(self._order, used_s)
        return None

    def _salvage(self, extra: ExtraOutput, ending: Ending, *, began: bool) -> RunEnd:
        """Has a new executor deliver the output and remove TMPDIR.

        The result says what became of the output, and its note says what failed.
        """
        failure = RunEnd(ending, "its TMPDIR may be left on the node")
        order = self._order if began else self._order._replace(streams={}, staged_files={})
        self._start_executor(runs_jobs=False)
        executor = self.executor
        if executor is None:
            return failure
        progress, inbox = executor.progress, executor.channel.inbox
        progress.reset(self._spec.setup_limit_s)
        executor.hand_over(self._spec, messages.SalvageRequest(pack(order), extra, ending))
        while not (inbox or executor.fault() or boot_clock() > progress.deadline):
            self._pause(progress.deadline - boot_clock())
        self._dismiss_executor()
        report = inbox[0] if inbox else None
        return report.end if isinstance(report, messages.EndReport) else failure
