"""Following the runs that shepherds have, on behalf of the state machine.

The supervisor passes orders on to shepherds and turns their reports into events. It reattaches to
the shepherds after a restart of pbs_mom, and ends a run itself if the run's shepherd fails.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import assert_never

import msgspec

from torsion.daemon.daemonize import DaemonContext
from torsion.model.run import Ending, Image, RunEnd, RunId, Usage
from torsion.node import events
from torsion.node.effects import KillRun, StopRun
from torsion.node.host_info import HostInfo
from torsion.node.launch.launch_queue import MAX_HELD_SIGNALS, LaunchQueue, StandingOrder
from torsion.node.launch.shepherd_pool import ShepherdConnection, ShepherdPool
from torsion.node.monitor import find_survivors, run_processes
from torsion.node.monitor.cleanup import RunCleaner
from torsion.node.monitor.journals import (
    JournalClaim,
    JournalContents,
    JournalDirectory,
    parse_journal_name,
)
from torsion.node.monitor.supervised_run import SupervisedRun
from torsion.node.state_machine import end_after_kill
from torsion.protocol.node_messages import AttachRun, Launch, SetWalltime, SignalRun, TakeCheckpoint
from torsion.shepherd import messages
from torsion.shepherd.files import inode_cache
from torsion.system import cgroups
from torsion.system.clock import boot_clock

log = logging.getLogger(__name__)

_REMOVE_SPARES_EVERY_S = 5.0
_END_AFTER_CHECKPOINT_WITHIN_S = 1.0
_SHUTDOWN_POLL_S = 0.02


class Supervisor:
    """Follows each run from the launch queue, through its shepherd, to its RunEnded event."""

    def __init__(
        self, context: DaemonContext, host: HostInfo, emit: Callable[[events.Event], None]
    ) -> None:
        """`emit` gives an event to the state machine."""
        self._host = host
        self._emit = emit
        self._cleaner = RunCleaner()
        self._takeovers: dict[RunId, asyncio.Task[None]] = {}
        self._remove_spares_at = 0.0
        self.runs: dict[RunId, SupervisedRun] = {}
        self.journals = JournalDirectory(context.state_dir.journal)
        self.pool = ShepherdPool(context)
        self.launch_queue = LaunchQueue(
            host,
            self.journals,
            self.pool,
            on_handed_over=self._on_handed_over,
            on_ended=self._on_ended,
            is_cleaning_up=self._cleaner.is_busy,
        )

    def claim_of(self, run_id: RunId) -> JournalClaim:
        """Returns what is known about a run, whether it is waiting, running or over."""
        if run := self.runs.get(run_id):
            return run.claim
        if os.path.exists(self.journals.path(run_id)):
            return self.journals.read(run_id).claim
        return self.launch_queue.intended_claim(run_id) or JournalClaim()

    def has_connected_shepherd(self, run_id: RunId) -> bool:
        return run_id in self.runs and self.runs[run_id].shepherd is not None

    def is_idle(self) -> bool:
        return not self.runs and not self.pool.has_surplus()

    # Orders for a run. A run that is not in `runs` may still be in the launch queue.

    def stop(self, stop: StopRun) -> None:
        if run := self.runs.get(stop.run):
            run.stop = stop
            _send_stop(run)
        else:
            self.launch_queue.cancel(stop.run, "it was stopped before it began")

    def kill(self, kill: KillRun) -> None:
        if kill.run in self.runs:
            self._takeovers[kill.run] = asyncio.create_task(self._take_over(kill.run, kill.end))
        else:
            self.launch_queue.cancel(kill.run, kill.end.note)

    def permit_launch(self, order: Launch) -> None:
        """Lets the script of a parallel run start."""
        self._send(order.run, messages.LaunchPermit(order.expires_at))

    def set_walltime(self, order: SetWalltime) -> None:
        if run := self.runs.get(order.run):
            run.wanted_walltime_s = order.walltime_s
            self._send(order.run, messages.WalltimeRequest(order.walltime_s))
        elif self.launch_queue.set_walltime(order.run, order.walltime_s):
            self._emit(events.WalltimeChanged(order.run, order.walltime_s))

    def signal(self, order: SignalRun) -> None:
        """Signals a run. The server never repeats a signal, so it is kept until it can be sent."""
        run = self.runs.get(order.run)
        if run is None:
            self.launch_queue.hold_signal(order.run, order.number)
        elif run.shepherd:
            run.shepherd.send_request(messages.SignalRequest(order.number))
        elif len(run.held_signals) < MAX_HELD_SIGNALS:
            run.held_signals += (order.number,)

    def add_standing_order(self, order: StandingOrder) -> None:
        """Suspends, resumes or checkpoints a run, and repeats that if the shepherd reconnects."""
        if run := self.runs.get(order.run):
            run.standing_orders[type(order)] = order
            self._send_standing_order(run, order)
        else:
            self.launch_queue.hold_standing_order(order)

    def attach_client(self, request: AttachRun) -> None:
        """Asks a run to serve a client, such as `pbsdsh` or `qsub -I`, that waits at the server."""
        attach = messages.AttachRequest(
            request.ticket, request.session, request.terminal, request.elapsed_s
        )
        self._send(request.run, attach)

    def _send(self, run_id: RunId, request: messages.ToShepherd) -> None:
        """Sends a request if the shepherd is connected. Otherwise the server will repeat it."""
        run = self.runs.get(run_id)
        if run and run.shepherd:
            run.shepherd.send_request(request)

    def _send_standing_order(self, run: SupervisedRun, order: StandingOrder) -> None:
        if isinstance(order, TakeCheckpoint):
            self._send(order.run, messages.ImageRequest(order.number, order.stop))
            return
        cpus = []
        if run.claim.pinned:
            cpus = self._host.pinning.suspend_or_resume(
                order.run, order.suspension_serial, order.slots
            )
        self._send(order.run, messages.SuspensionRequest(order.suspension_serial, cpus))

    # Reports from shepherds and from the launch queue.

    def on_shepherd_report(
        self, shepherd: ShepherdConnection, report: messages.FromShepherd
    ) -> None:
        if isinstance(report, messages.ShepherdHello):
            self._on_hello(shepherd, report)
            return
        run_id = shepherd.run
        if run_id is None or run_id in self._takeovers or run_id not in self.runs:
            return
        match report:
            case messages.EndReport():
                self._on_end_report(run_id, shepherd, report)
            case messages.BeganReport():
                self._on_began(run_id, report.session, report.at)
            case messages.PreparedReport():
                self._emit(events.RunPrepared(run_id))
            case messages.ScriptEndedReport():
                self._emit(events.ScriptEnded(run_id))
            case messages.SharedDirectoryReport():
                user = self.runs[run_id].claim.user
                self._host.note_shared_directory(user, report.host, report.directory)
            case messages.UsageReport():
                self._emit(events.UsageSampled(run_id, Usage(*report.usage), from_shepherd=True))
            case messages.WalltimeReport():
                self._emit(events.WalltimeChanged(run_id, report.walltime_s))
            case messages.SuspensionReport():
                self._on_suspension_report(run_id, report)
            case messages.CheckpointReport():
                self._on_checkpoint_report(run_id, report)
            case _:
                assert_never(report)

    def on_shepherd_disconnected(self, shepherd: ShepherdConnection) -> None:
        self.pool.remove(shepherd)
        run = self.runs.get(shepherd.run) if shepherd.run else None
        if run and run.shepherd is shepherd:
            run.shepherd = None

    def _on_hello(self, shepherd: ShepherdConnection, hello: messages.ShepherdHello) -> None:
        """Puts a new shepherd into the pool, or reattaches to one that already has a run."""
        if hello.journal_name is None:
            self.pool.add_new(shepherd)
            self.launch_queue.dispatch()
            return
        run_id, _ = parse_journal_name(os.fsdecode(hello.journal_name)) or (None, None)
        if run_id in self.runs and self.runs[run_id].claim.shepherd_pid == shepherd.process.pid:
            self._reattach(run_id, shepherd, hello.changed_walltime_s)
        else:
            shepherd.close()

    def _on_handed_over(
        self,
        run_id: RunId,
        claim: JournalClaim,
        shepherd: ShepherdConnection,
        held_orders: Iterable[StandingOrder],
    ) -> None:
        shepherd.run = run_id
        self.runs[run_id] = SupervisedRun(claim, shepherd, since=boot_clock())
        for order in held_orders:
            self.add_standing_order(order)

    def _on_began(self, run_id: RunId, session: int, at: float) -> None:
        run = self.runs[run_id]
        run.since = at
        run.has_begun = True
        self._emit(events.RunBegan(run_id, session, at))

    def _on_suspension_report(self, run_id: RunId, report: messages.SuspensionReport) -> None:
        run = self.runs[run_id]
        run.since = report.at - report.used_s
        is_suspended = report.suspension_serial % 2 == 1
        run.walltime_at_suspension_s = report.used_s if is_suspended else None
        self._emit(events.SuspensionChanged(run_id, report.suspension_serial, run.since))

    def _on_checkpoint_report(self, run_id: RunId, report: messages.CheckpointReport) -> None:
        image = msgspec.convert(report.image, Image) if report.image else None
        self.runs[run_id].awaits_shutdown_checkpoint = False
        if report.failure:
            _warn_about(run_id, f"its checkpoint failed: {report.failure}")
        self._emit(events.CheckpointAnswered(run_id, report.number, report.failure, image))

    def _on_end_report(
        self, run_id: RunId, shepherd: ShepherdConnection, report: messages.EndReport
    ) -> None:
        end = msgspec.convert(report.end, RunEnd)
        if report.reusable:
            self.journals.note_closed(run_id)
            self.pool.put(shepherd)
        else:
            shepherd.close()
        self._on_ended(run_id, end)
        self.launch_queue.dispatch()

    def _on_ended(self, run_id: RunId, end: RunEnd) -> None:
        self.runs.pop(run_id, None)
        self._host.pinning.release(run_id)
        self._emit(events.RunEnded(run_id, end))

    # Shepherds that fail.

    def tick(self) -> None:
        """Notices shepherds that have died, and does the periodic work of the launch queue."""
        for run_id, run in list(self.runs.items()):
            if run.shepherd is None and not run.claim.find_shepherd():
                self._emit(events.ShepherdFailed(run_id, "killed"))
        self.launch_queue.tick()
        self._cleaner.reap()
        if boot_clock() >= self._remove_spares_at:
            self._remove_spares_at = boot_clock() + _REMOVE_SPARES_EVERY_S
            self._remove_spares()

    def _remove_spares(self) -> None:
        """Removes the files and cgroups that were kept for reuse and are not needed any more."""
        self.journals.remove_spares()
        with suppress(OSError):
            if self._host.cgroups:
                cgroups.tidy(self._host.cgroups)
            inode_cache.remove_abandoned_spares(self._host.state_dir.scripts)
            inode_cache.remove_abandoned_spares(self._host.state_dir.node_files)

    async def _take_over(self, run_id: RunId, presumed_end: RunEnd) -> None:
        """Kills a run and its shepherd, cleans up, and works out from the journal how it ended."""
        run = self.runs[run_id]
        shepherd = run_processes.stop_shepherd(run.claim)
        journal = self.journals.read(run_id)
        all_killed = True
        if shepherd or not journal.end:
            belongs = find_survivors.membership_test(self._host.state_dir, run_id, run.claim)
            all_killed = await run_processes.kill_all(run.claim, journal.leader, belongs)
            journal = self.journals.read(run_id)
            self._cleaner.clean_up(journal)
        began = journal.began_at is not None or run.has_begun
        end = end_after_kill(journal.end or journal.concluded, began, presumed_end, journal.damage)
        if not all_killed:
            note = f"{end.note}; some processes could not be killed"
            end = msgspec.structs.replace(end, note=note)
        if not journal.end:
            self.journals.record_end(run_id, end)
            _warn_about(run_id, f"took over from its shepherd: {end.note}")
        if journal.image:
            self._emit(events.CheckpointAnswered(run_id, 0, "", journal.image))
        del self._takeovers[run_id]
        self._on_ended(run_id, end)

    # Stopping and restarting pbs_mom.

    async def checkpoint_for_shutdown(self) -> None:
        """Checkpoints and stops the runs that asked for that at shutdown, and waits for them.

        The shepherds finish the checkpoints however soon pbs_mom is killed.
        """
        run_ids = [run_id for run_id, run in self.runs.items() if run.claim.saves_at_shutdown]
        for run_id in run_ids:
            self.runs[run_id].awaits_shutdown_checkpoint = True
            self.add_standing_order(TakeCheckpoint(serial=0, run=run_id, number=0, stop=True))

        def unfinished() -> list[SupervisedRun]:
            return [self.runs[run_id] for run_id in run_ids if run_id in self.runs]

        def any_checkpointing() -> bool:
            return any(run.awaits_shutdown_checkpoint for run in unfinished())

        await _wait_while(any_checkpointing, self._host.settings.checkpoint_limit_s)
        await _wait_while(unfinished, _END_AFTER_CHECKPOINT_WITHIN_S)

    def recover(self) -> list[events.RunFound]:
        """Reads the journals that an earlier pbs_mom left, and supervises their live runs again.

        Call `find_survivors.wait_for_journals` first.
        """
        found = []
        survivors = find_survivors.Survivors(self._host.state_dir)
        for run_id, boot, journal in self.journals.recover():
            claim, end = journal.claim, journal.end
            if self.journals.is_since_reboot(boot):
                _warn_of_damage(run_id, journal)
                if boot != self.journals.boot and end is None and survivors.has(run_id, claim):
                    boot = self.journals.boot  # Only the journal directory's identity was lost.
            if end is None and boot == self.journals.boot:
                self.runs[run_id] = SupervisedRun(claim, None, journal.began_at or boot_clock())
                self._host.pinning.restore(run_id, claim.cpus)
            elif end is None:
                self._cleaner.clean_up(journal)
                end = journal.concluded or RunEnd(Ending.REBOOTED, "the node was rebooted")
            found.append(events.RunFound(run_id, boot, claim.limits, end, journal.image))
        with suppress(OSError):
            self.journals.repair()
        return found

    def _reattach(
        self, run_id: RunId, shepherd: ShepherdConnection, changed_walltime_s: int | None
    ) -> None:
        """Sends a shepherd the orders that it has missed, and catches up on its run's progress."""
        run = self.runs[run_id]
        run.shepherd = shepherd
        shepherd.run = run_id
        _send_stop(run)
        walltime_s = run.claim.limits.walltime_s
        if changed_walltime_s is not None:
            walltime_s = changed_walltime_s
        self._emit(events.WalltimeChanged(run_id, walltime_s))
        if run.wanted_walltime_s is not None and run.wanted_walltime_s != walltime_s:
            shepherd.send_request(messages.WalltimeRequest(run.wanted_walltime_s))
        for number in run.held_signals:
            shepherd.send_request(messages.SignalRequest(number))
        run.held_signals = ()
        for order in run.standing_orders.values():
            self._send_standing_order(run, order)
        journal = self.journals.read(run_id)
        if journal.prepared:
            self._emit(events.RunPrepared(run_id))
        if journal.leader:
            session, began_at = journal.leader
            self._on_began(run_id, session, began_at)


def _send_stop(run: SupervisedRun) -> None:
    """Tells the shepherd to end the run, if that has been ordered and the shepherd is connected."""
    stop = run.stop
    if stop and run.shepherd:
        if stop.requeues:
            run.shepherd.send_request(messages.RequeueNotice())
        reason = messages.KillReason(stop.exit_status, stop.note, stop.kill_delay_s)
        run.shepherd.send_request(messages.StopRequest(reason))


async def _wait_while(condition: Callable[[], object], timeout_s: float) -> None:
    give_up_at = boot_clock() + timeout_s
    while boot_clock() < give_up_at and condition():
        await asyncio.sleep(_SHUTDOWN_POLL_S)


def _warn_about(run_id: RunId, text: str) -> None:
    """Logs a warning that the server will attribute to this run."""
    log.warning("job %s: %s", run_id.number, text, extra={"run": run_id})


def _warn_of_damage(run_id: RunId, journal: JournalContents) -> None:
    # These are not attributed to the run, so that `torsion doctor` shows them as the node's own.
    number = run_id.number
    if journal.damage:
        log.warning("the journal of job %s is damaged: it is %s", number, journal.damage)
    elif journal.was_rewritten:
        log.warning("the journal of job %s was damaged, and its shepherd rewrote it", number)
