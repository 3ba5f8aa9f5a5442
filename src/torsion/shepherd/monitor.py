"""One run in a deputy's hands, as its shepherd sees it: from outside the job's uid and cgroup."""

import math
import time
from contextlib import suppress
from typing import Any

from torsion.model.user import UserAccount
from torsion.pbs import exit_status
from torsion.pbs.escaping import describe_error, one_line
from torsion.pbs.output_paths import STAGE_OUT
from torsion.pbs.units import format_size
from torsion.protocol.msgpack_lite import pack
from torsion.shepherd import journal, progress
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.channel import Channel
from torsion.shepherd.checkpoint.coordinator import CheckpointCoordinator
from torsion.shepherd.executor import Executor
from torsion.shepherd.job import out_of_memory, prologue_epilogue
from torsion.shepherd.job.process_tree import ProcessTree
from torsion.shepherd.job.wait_loop import walltime_verdict
from torsion.shepherd.run_order import (
    LaunchSpec,
    RunOrder,
)
from torsion.shepherd.untyped_messages import EndFields, KillReason, Remarks
from torsion.system.cgroups import Cgroup, OomCause
from torsion.system.clock import boot_clock

# How long the deputy has to act by itself, before the shepherd takes over.
_WALLTIME_GRACE_S = 0.5
_STOP_GRACE_S = 1.5
# So that a stop and continue of the whole system harms nothing.
_STOPPED_GRACE_S = 1.0
_LOOK_EVERY_S = 0.25
_REPORT_EVERY_LOOKS = 8
_SETUP_MARGIN_S = 2.0


class RunMonitor:
    """`deputy` is the one to use if it suits, and afterwards the one that can be used again."""

    def __init__(
        self,
        mom: Channel,
        template: LaunchSpec,
        task: RunOrder,
        writer: journal.JournalWriter,
        deputy: Executor | None,
    ) -> None:
        self._mom = mom
        self._template = template
        self._task = task
        self._journal = writer
        self.deputy = deputy
        self._inbox: list[Any] = []
        self._stop_order: KillReason | None = None
        self._requeues = False  # The job is to run again after that stop.
        self._verdict: KillReason | None = None  # The one that the deputy was given.
        self._act_by = math.inf
        self._amended_at = 0.0
        self._handed_over = False  # Until then, the board is an earlier run's.
        self._went = not template.parallel or template.rank > 0
        self._look_at, self._looks = boot_clock() + _LOOK_EVERY_S, 0
        self._peak_bytes, self._cpu_s = 0, 0.0
        self._oom_cause: OomCause | None = None
        self._concluded: EndFields | None = None
        self._notes: list[str] = []
        self._precancel_remarks = Remarks()
        self._session = 0  # As the node sees it. An enclosed deputy has pids of its own.
        self._saver = None
        if template.checkpoint_method and not template.rank:
            self._saver = CheckpointCoordinator(
                mom, template, task, writer, self._pause, lambda: self._stop_order
            )

    def run(self, packed_task: bytes) -> EndFields:
        try:
            refusal = self._hand_over(packed_task)
        except OSError as error:
            self._dismiss()
            return EndFields(messages.NEVER_BEGAN, describe_error(error))
        if refusal:
            return refusal._replace(output=messages.DELIVERED)  # There is none to look for.
        assert self.deputy is not None
        return self._follow(self.deputy)

    def _hand_over(self, packed_task: bytes) -> EndFields | None:
        """Returns how the run ends, if it gets no further."""
        template, task = self._template, self._task
        if self.deputy and not self.deputy.suits(template):
            self._dismiss()
        if not self.deputy and (refusal := self._enlist(contained=True)):
            return refusal
        assert self.deputy and self.deputy.account
        deputy = self.deputy
        self._hooks = prologue_epilogue.Hooks(template, task, self.deputy.account, self._pause)
        outcome, remarks = self._hooks.run_as_daemon(
            prologue_epilogue.PROLOGUE, None, lambda: self._stop_order
        )
        if refusal := outcome.as_prologue():
            return refusal
        if cgroup := deputy.cgroup:
            cgroup.pin(task.cpus)
            cgroup.limit_memory(
                template.memory_bytes and template.memory_bytes + _allowance(cgroup)
            )
        if self._went:
            self._journal.add(journal.BEGAN, boot_clock())
        deputy.board.reset(template.setup_limit_s + _SETUP_MARGIN_S)
        deputy.order(messages.RUN, template, packed_task, remarks)
        self._handed_over = True
        return None

    def _enlist(self, *, contained: bool) -> EndFields | None:
        """Returns how the run ends, if there is to be no deputy."""
        limit_s = self._template.setup_limit_s
        self.deputy = deputy = Executor(self._mom.waiter, self._template, contained=contained)
        give_up_at = boot_clock() + limit_s
        while deputy.channel.connected and not deputy.channel.inbox and boot_clock() < give_up_at:
            if self._stop_order and contained:
                break
            self._pause(give_up_at - boot_clock())
        late = f"looking up {self._template.user} did not finish within {limit_s} s"
        kind, fields = (
            deputy.channel.inbox or [(messages.ENDED, EndFields(messages.UNWELCOME, late))]
        )[0]
        if kind == messages.ENDED:
            self._dismiss()
            return EndFields(*fields)
        deputy.channel.inbox.clear()
        deputy.account = UserAccount(*fields)
        return None

    def _dismiss(self) -> None:
        if self.deputy:
            deputy, self.deputy = self.deputy, None
            deputy.dismiss(self._pause)

    def _follow(self, deputy: Executor) -> EndFields:
        board, stopped_since = deputy.board, math.inf
        while True:
            self._pass_orders_on(deputy)
            if not deputy.channel.inbox:
                self._pause(self._deadline(board) - boot_clock())
            while deputy.channel.inbox:
                kind, *fields = deputy.channel.inbox.pop(0)
                if kind == messages.ENDED:
                    return self._finish(deputy, EndFields(*fields[0]), reusable=fields[-1])
                self._take_news(deputy, kind, fields)
            now, fault = boot_clock(), deputy.fault()
            stopped_since = min(stopped_since, now) if fault == "stopped" else math.inf
            if fault == "killed" or now - stopped_since > _STOPPED_GRACE_S:
                return self._take_over(deputy, f"its shepherd was {fault}")
            # An order that has just come may extend the walltime.
            if now >= self._deadline(board) and not self._has_amendment():
                limit_s = self._template.setup_limit_s
                return self._take_over(
                    deputy, f"it was stuck for {limit_s} s; is a file system hung?"
                )
            if not self._verdict and board.stage != progress.ENDING:
                self._give_verdict(deputy, self._out_of_memory(deputy))

    def _has_amendment(self) -> bool:
        return any(message[0] == messages.AMEND for message in self._inbox)

    def _deadline(self, board: progress.SharedProgress) -> float:
        if board.stage == progress.ENDING or self._concluded:
            return board.lease
        used_up_at = board.began_at + (self._task.walltime_s or math.inf)
        overdue_at = max(used_up_at, self._amended_at) + _WALLTIME_GRACE_S
        return min(board.lease, overdue_at, self._act_by)

    def _pause(self, seconds: float) -> None:
        """Takes pbs_mom's orders, measures the run, and lets pbs_mom know that all is in hand."""
        self._mom.wait(min(seconds, self._look_at - boot_clock()))
        while self._mom.inbox:
            kind, *fields = message = self._mom.inbox.pop(0)
            if kind == messages.STOP:
                self._stop_order = self._stop_order or KillReason(*fields)
            elif kind == messages.REQUEUE:
                self._requeues = True
            elif len(self._inbox) < 1024:
                self._inbox.append(message)
        if (now := boot_clock()) < self._look_at:
            return
        self._look_at, self._looks = now + _LOOK_EVERY_S, self._looks + 1
        deputy = self.deputy
        leads = self._template.parallel and not self._template.rank
        if leads and deputy and deputy.board.stage == progress.ENDING and self._handed_over:
            self._mom.send(messages.SCRIPT_ENDED)
        if deputy and deputy.cgroup and self._looks % 2:
            self._peak_bytes = max(self._peak_bytes, deputy.cgroup.memory_bytes())
        if self._looks % _REPORT_EVERY_LOOKS == 3:
            used_s = deputy.board.used_s(now) if deputy and self._handed_over else 0.0
            self._mom.send(messages.USAGE, self._measured((used_s, 0.0, 0, 0)))

    def _pass_orders_on(self, deputy: Executor) -> None:
        saver, later = self._saver, []
        while self._inbox:
            kind, *fields = message = self._inbox.pop(0)
            if kind in (messages.CALL, messages.SIGNAL):
                deputy.channel.send(kind, *fields)
            elif kind == messages.CHECKPOINT and saver:
                saver.want(*fields)
            elif kind == messages.PAUSE and saver and saver.busy:
                later = [message]
            elif kind == messages.PAUSE:
                if deputy.cgroup and not fields[0] % 2:
                    deputy.cgroup.pin(fields[1])
                deputy.channel.send(kind, *fields)
            elif kind == messages.AMEND:
                self._task = self._task._replace(walltime_s=fields[0])
                self._amended_at = boot_clock()
                # The deputy reads its orders before it acts on a deadline.
                deputy.channel.send(kind, *fields)
                self._mom.confirm_walltime(fields[0])
            elif kind == messages.GO and not self._went and boot_clock() <= fields[0]:
                self._go(deputy)
        self._inbox += later
        if saver and not self._stop_order:
            saver.prompt(deputy)
        if self._stop_order and not self._verdict and not self._concluded:
            if deputy.board.stage == progress.RUNNING and not self._stop_order.note:
                end = EndFields(
                    messages.FINISHED, "", exit_status.DELETED, session=self._leader(deputy)
                )
                _, self._precancel_remarks = self._hooks.run_as_daemon(
                    prologue_epilogue.PRECANCEL, end
                )
            self._give_verdict(deputy, self._stop_order)

    def _go(self, deputy: Executor) -> None:
        """A script whose beginning cannot be journalled must not begin."""
        self._went = True
        try:
            self._journal.add(journal.BEGAN, boot_clock())
        except OSError as error:
            self._notes.append(f"cannot write its journal: {error.strerror}")
            self._stop_order = self._stop_order or KillReason(exit_status.SETUP_FAILED, "", 0)
        else:
            deputy.channel.send(messages.GO)

    def _give_verdict(self, deputy: Executor, verdict: KillReason | None) -> None:
        if verdict:
            self._verdict, self._act_by = verdict, boot_clock() + _STOP_GRACE_S
            deputy.channel.send(messages.STOP, *verdict)

    def _take_news(self, deputy: Executor, kind: str, fields: list[Any]) -> None:
        if kind == messages.CONCLUDED:
            deputy.channel.send(messages.FINISH, *self._conclude(deputy, EndFields(*fields[0])))
            return
        if kind in (messages.POSE, messages.RESTORE, messages.LEAVE):
            if self._saver:
                self._saver.take_cue(deputy, kind, fields)
                self._amended_at = boot_clock()  # The deputy gets its turn to act on a deadline.
            return
        if kind == messages.PAUSE:
            self._mom.stand(kind, *fields)
            return
        if kind == messages.BEGAN:
            fields[0] = self._session = deputy.outer_pid(fields[0])
        with suppress(OSError):
            if kind == messages.PREPARED:
                self._journal.add(journal.PREPARED, True)
            elif kind == messages.BEGAN:
                self._journal.add(journal.SPAWNED, (fields[0], boot_clock()))
        self._mom.send(kind, *fields)

    def _leader(self, deputy: Executor) -> int:
        if not deputy.enclosed:
            return deputy.board.leader
        return self._session or deputy.outer_pid(deputy.board.leader)

    def _conclude(self, deputy: Executor, end: EndFields, *, last: bool = False) -> Remarks:
        """Settles the exit status, and runs the epilogue. `last`: nothing else is left to do."""
        told = b""
        killed = self._out_of_memory(deputy)
        if killed and end.usage:
            end = end._replace(node_out_of_memory=self._oom_cause is OomCause.NODE)
        if killed and end.exit_status != exit_status.OVER_MEMORY and end.usage:
            end = end._replace(ending=messages.FINISHED, exit_status=killed.exit_status)
            self._notes.append(killed.note)
            told = f"=>> PBS: {killed.note}\n".encode()
        if deputy.enclosed and end.session:
            end = end._replace(session=self._leader(deputy))
        self._concluded = end = end._replace(usage=end.usage and self._measured(end.usage))
        if not last:
            with suppress(OSError):
                self._journal.add(journal.CONCLUDED, self._if_cut_short(end.noting(*self._notes)))
        try:
            outcome, after = self._hooks.run_as_daemon(prologue_epilogue.EPILOGUE, end)
        except OSError as error:
            outcome, after = (
                prologue_epilogue.HookResult(None, f"the epilogue cannot be run: {error}"),
                Remarks(),
            )
        self._notes.append(outcome.failure)
        before = self._precancel_remarks
        requeued = self._requeues and end.exit_status == exit_status.DELETED
        requeued = requeued or (end.node_out_of_memory and self._task.requeue_on_oom)
        return Remarks(before.output + after.output, told + before.error + after.error, requeued)

    def _if_cut_short(self, end: EndFields) -> EndFields:
        """How the run ends if this shepherd gets no further. pbs_mom then keeps TMPDIR."""
        stages_out = any(key.startswith(STAGE_OUT) for key in self._task.staged_files)
        if not stages_out or not end.usage or end.ending == messages.CHECKPOINTED:
            return end
        node = one_line(self._template.first_node.encode())
        kept = f"on {node}, its TMPDIR is kept as {one_line(self._task.variables[b'TMPDIR'])}"
        return end._replace(output_loss=f"stageout may not have finished; {kept}")

    def _finish(self, deputy: Executor, end: EndFields, *, reusable: bool) -> EndFields:
        if not self._concluded:
            self._conclude(deputy, end, last=True)
        assert self._concluded is not None
        deputy.cpu_s = self._cpu_s or deputy.cpu_s
        # After the kernel has killed for memory, a fresh cgroup starts from a clean count.
        reusable = reusable and not self._oom_cause and end.ending == messages.FINISHED
        reusable = reusable and not deputy.enclosed
        if not reusable:
            self._dismiss()
        return self._concluded._replace(note=end.note).with_output_of(end).noting(*self._notes)

    def _take_over(self, deputy: Executor, trouble: str) -> EndFields:
        board, task, now = deputy.board, self._task, boot_clock()
        verdict = self._verdict or self._out_of_memory(deputy)
        if not verdict and task.walltime_s and board.used_s(now) >= task.walltime_s:
            verdict = walltime_verdict(task, board.used_s(now))
        deputy.kill()
        flock = ProcessTree(self._pause)
        flock.look_for_more()
        flock.clear(verdict.kill_delay_s if verdict else 0)
        self._notes.append("" if flock.empty else "some of its processes could not be killed")
        usage = (board.used_s(boot_clock()), flock.cpu_s, 0, 0)
        end = EndFields(messages.LOST, trouble, exit_status.LOST, time.time(), board.leader, usage)
        restored = self._saver and self._saver.restored
        if self._concluded:
            end = self._concluded.noting(f"its files may be incomplete: {trouble}")
        elif image := self._saver and self._saver.final_image:
            end = end._replace(ending=messages.CHECKPOINTED, note="", exit_status=0)
            self._task = task._replace(restart_image=image, staged_files={})
        elif board.stage == progress.ENDING:
            note = verdict.note if verdict else ""
            end = end._replace(ending=messages.FINISHED, note=note, exit_status=board.status)
        elif board.stage == progress.SETTING_UP and not restored and not (verdict and verdict.note):
            end = EndFields(messages.NEVER_BEGAN, trouble)
        elif verdict:
            end = end._replace(ending=messages.FINISHED, note=verdict.note)
            end = end._replace(exit_status=verdict.exit_status)
        remarks = Remarks() if self._concluded else self._conclude(deputy, end)
        assert self._concluded is not None
        self._dismiss()
        if end.ending == messages.CHECKPOINTED:
            remarks = Remarks()
        elif end.note:
            remarks = remarks._replace(error=f"=>> PBS: {end.note}\n".encode() + remarks.error)
        salvaged = self._salvage(remarks, end.ending, began=board.stage != progress.SETTING_UP)
        end = self._concluded._replace(note=end.note).with_output_of(salvaged)
        return end.noting(*self._notes, salvaged.note)

    def _salvage(self, remarks: Remarks, ending: int, *, began: bool) -> EndFields:
        """Has another deputy deliver the output and remove TMPDIR. The note says what failed."""
        failure = EndFields(ending, "its TMPDIR may be left on the node")
        task = self._task if began else self._task._replace(streams={}, staged_files={})
        if self._enlist(contained=False) or not (deputy := self.deputy):
            return failure
        deputy.board.reset(self._template.setup_limit_s)
        deputy.order(messages.SALVAGE, self._template, pack(task), remarks, ending)
        while not (deputy.channel.inbox or deputy.fault() or boot_clock() > deputy.board.lease):
            self._pause(deputy.board.lease - boot_clock())
        news = deputy.channel.inbox
        self._dismiss()
        return EndFields(*news[0][1]) if news else failure

    def _out_of_memory(self, deputy: Executor) -> KillReason | None:
        """The kernel kills only the largest process, and the script may well go on without it."""
        if deputy.cgroup and not self._oom_cause:
            self._oom_cause = deputy.cgroup.oom_cause()
        if self._oom_cause is not OomCause.OWN_LIMIT:
            return out_of_memory.NODE_RAN_OUT if self._oom_cause else None
        limit = self._template.memory_bytes
        self._peak_bytes = max(self._peak_bytes, limit)
        note = f"job killed: it ran out of memory: mem exceeded limit {format_size(limit)}"
        return KillReason(exit_status.OVER_MEMORY, note, 0)

    def _measured(self, usage: tuple[float, float, int, int]) -> tuple[float, float, int, int]:
        walltime_s, cpu_s, memory_kb, virtual_kb = usage
        if self.deputy and self.deputy.cgroup:
            self._cpu_s = self.deputy.cgroup.cpu_s()
            cpu_s = max(cpu_s, self._cpu_s - self.deputy.cpu_s)
        return walltime_s, cpu_s, max(memory_kb, self._peak_bytes >> 10), virtual_kb


def _allowance(cgroup: Cgroup) -> int:
    """The deputy is in the cgroup too, and must not come out of the job's memory."""
    return ((cgroup.memory_bytes() >> 20) + 3) << 20
