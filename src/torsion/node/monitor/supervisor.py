"""Runs that shepherds have: following them, re-attaching after a restart, and taking over."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import assert_never

import msgspec

from torsion.daemon.daemonize import DaemonContext
from torsion.model.run import Ending, Image, RunEnd, RunId, Usage
from torsion.node import state_machine
from torsion.node.host_info import HostInfo
from torsion.node.launch.launch_queue import MOST_HELD_SIGNALS, LaunchQueue
from torsion.node.launch.shepherd_pool import ShepherdConnection, ShepherdPool
from torsion.node.monitor import find_survivors, process_usage
from torsion.node.monitor.cleanup import RunCleaner
from torsion.node.monitor.journals import JournalClaim, JournalContents, JournalReader
from torsion.protocol.node_messages import (
    AttachRun,
    Launch,
    SetSuspension,
    SetWalltime,
    SignalRun,
    TakeCheckpoint,
)
from torsion.shepherd import messages
from torsion.shepherd.files import inode_cache
from torsion.system import cgroups, processes
from torsion.system.clock import boot_clock

log = logging.getLogger(__name__)
_SAMPLE_EVERY_S = 1.0
_TIDY_EVERY_S = 5.0
_CLEARED_WITHIN_S = 1.0
# However many processes there are, measuring them takes no more than this share of the time.
_SAMPLING_SHARE = 0.02


class _Tended(msgspec.Struct):
    claim: JournalClaim
    shepherd: ShepherdConnection | None  # None while it is not connected.
    since: float
    halt: state_machine.StopRun | None = None
    seen_stopped: bool = False
    began: bool = False
    held_signals: tuple[int, ...] = ()
    wanted_walltime_s: int | None = None
    standing: dict[type, SetSuspension | TakeCheckpoint] = {}  # For each shepherd's connection.
    suspended_after_s: float | None = None
    saving_for_shutdown: bool = False


class Supervisor:
    def __init__(
        self,
        surroundings: DaemonContext,
        site: HostInfo,
        tell: Callable[[state_machine.Event], None],
    ) -> None:
        self._site = site
        self._leftovers = RunCleaner()
        self._tidy_at = 0.0
        self._tell = tell
        self.claims = JournalReader(surroundings.home.journal)
        self.pool = ShepherdPool(surroundings)
        self.launching = LaunchQueue(
            site,
            self.claims,
            self.pool,
            self._handed_over,
            self._ended,
            lambda: self._leftovers.busy,
        )
        self.tended: dict[RunId, _Tended] = {}
        self._sweeps: dict[RunId, asyncio.Task[None]] = {}

    def recover(self) -> list[state_machine.RunFound]:
        """Call it after `recovery.await_journals`."""
        found = []
        survivors = find_survivors.Survivors(self._site.home)
        for run, boot, progress in self.claims.recover():
            claim, end = progress.claim, progress.end
            if self.claims.is_since_reboot(boot):
                _warn_of_damage(run, progress)
                if boot != self.claims.boot and end is None and survivors.has(run, claim):
                    boot = self.claims.boot  # Only the journal's identity was lost.
            if end is None and boot == self.claims.boot:
                self.tended[run] = _Tended(claim, None, progress.began_at or boot_clock())
                self._site.pinning.restore(run, claim.cpus)
            elif end is None:
                self._leftovers.remove(progress)
                end = progress.concluded or RunEnd(Ending.REBOOTED, "the node was rebooted")
            found.append(state_machine.RunFound(run, boot, claim.limits, end, progress.image))
        with suppress(OSError):
            self.claims.repair()
        return found

    def halt(self, halt: state_machine.StopRun) -> None:
        if tended := self.tended.get(halt.run):
            tended.halt = halt
            self._send_halt(tended)
        else:
            self.launching.cancel(halt.run, "it was stopped before it began")

    def go(self, order: Launch) -> None:
        self._pass_on(order.run, messages.LaunchPermit(order.expires_at))

    def amend(self, order: SetWalltime) -> None:
        if tended := self.tended.get(order.run):
            tended.wanted_walltime_s = order.walltime_s
            self._pass_on(order.run, messages.WalltimeRequest(order.walltime_s))
        elif self.launching.amend(order.run, order.walltime_s):
            self._tell(state_machine.WalltimeChanged(order.run, order.walltime_s))

    def signal(self, order: SignalRun) -> None:
        """Nobody repeats it, so it waits for a shepherd."""
        tended = self.tended.get(order.run)
        if tended is None:
            self.launching.signal(order.run, order.number)
        elif tended.shepherd:
            tended.shepherd.send_request(messages.SignalRequest(order.number))
        elif len(tended.held_signals) < MOST_HELD_SIGNALS:
            tended.held_signals += (order.number,)

    def insist(self, order: SetSuspension | TakeCheckpoint) -> None:
        if tended := self.tended.get(order.run):
            tended.standing[type(order)] = order
            self._send_standing(tended, order)
        else:
            self.launching.hold_back(order)

    async def save_for_shutdown(self) -> None:
        """The shepherds go on with it, however soon this daemon is killed."""
        saving = [it for it in self.tended.items() if it[1].claim.saves_at_shutdown]
        for run, tended in saving:
            tended.saving_for_shutdown = True
            self.insist(TakeCheckpoint(0, run, 0, stop=True))
        for patience_s, awaited in (
            (self._site.settings.checkpoint_limit_s, lambda it: it.saving_for_shutdown),
            (_CLEARED_WITHIN_S, lambda it: True),
        ):
            give_up_at = boot_clock() + patience_s
            while boot_clock() < give_up_at and any(
                run in self.tended and awaited(it) for run, it in saving
            ):
                await asyncio.sleep(0.02)

    def call(self, call: AttachRun) -> None:
        request = messages.AttachRequest(call.ticket, call.session, call.terminal, call.elapsed_s)
        self._pass_on(call.run, request)

    def sweep(self, sweep: state_machine.KillRun) -> None:
        if sweep.run in self.tended:
            self._sweeps[sweep.run] = asyncio.create_task(self._sweep(sweep.run, sweep.end))
        else:
            self.launching.cancel(sweep.run, sweep.end.note)

    def claim_of(self, run: RunId) -> JournalClaim:
        if tended := self.tended.get(run):
            return tended.claim
        if os.path.exists(self.claims.path(run)):
            return self.claims.read(run).claim
        return self.launching.intended_claim(run) or JournalClaim()

    def attends(self, run: RunId) -> bool:
        return run in self.tended and self.tended[run].shepherd is not None

    def at_rest(self) -> bool:
        return not self.tended and not self.pool.has_surplus()

    def tick(self) -> None:
        for run, tended in list(self.tended.items()):
            claim = tended.claim
            if tended.shepherd or processes.find(claim.shepherd_pid, claim.shepherd_start_ticks):
                continue
            self._tell(state_machine.ShepherdFailed(run, "killed"))
        self.launching.tick()
        self._leftovers.reap()
        if boot_clock() >= self._tidy_at:
            self._tidy_at = boot_clock() + _TIDY_EVERY_S
            self.claims.drop_spares()
            with suppress(OSError):
                if self._site.cgroups:
                    cgroups.tidy(self._site.cgroups)
                inode_cache.remove_abandoned_spares(self._site.home.scripts)
                inode_cache.remove_abandoned_spares(self._site.home.node_files)

    async def sample_forever(self) -> None:
        pause_s = _SAMPLE_EVERY_S
        while True:
            await asyncio.sleep(pause_s)
            ripe_before = boot_clock() - _SAMPLE_EVERY_S / 2
            ripe = [run for run, tended in self.tended.items() if tended.since < ripe_before]
            began = time.process_time()
            if ripe:
                self._sample(ripe, await process_usage.survey())
            pause_s = max(_SAMPLE_EVERY_S, min(10, (time.process_time() - began) / _SAMPLING_SHARE))

    def shepherd_said(self, shepherd: ShepherdConnection, report: messages.FromShepherd) -> None:
        if isinstance(report, messages.ShepherdHello):
            self._attach(shepherd, report.journal_name, report.changed_walltime_s)
            return
        run = shepherd.run
        if run is None or run in self._sweeps or run not in self.tended:
            return
        match report:
            case messages.EndReport():
                end = msgspec.convert(report.end, RunEnd)
                if report.reusable:
                    self.claims.note_closed(run)
                    self.pool.put(shepherd)
                else:
                    shepherd.close()
                self._ended(run, end)
                self.launching.dispatch()
            case messages.BeganReport():
                self._began(run, report.session, report.at)
            case messages.PreparedReport():
                self._tell(state_machine.RunPrepared(run))
            case messages.ScriptEndedReport():
                self._tell(state_machine.ScriptEnded(run))
            case messages.SharedDirectoryReport():
                self._site.note_shared(self.tended[run].claim.user, report.host, report.directory)
            case messages.UsageReport():
                self._tell(state_machine.UsageSampled(run, Usage(*report.usage), vouched=True))
            case messages.WalltimeReport():
                self._tell(state_machine.WalltimeChanged(run, report.walltime_s))
            case messages.SuspensionReport():
                self._paused(run, report.turn, report.used_s, report.at)
            case messages.CheckpointReport():
                image = msgspec.convert(report.image, Image) if report.image else None
                self._answered(run, report.number, report.failure, image)
            case _:
                assert_never(report)

    def shepherd_left(self, shepherd: ShepherdConnection) -> None:
        self.pool.remove(shepherd)
        tended = self.tended.get(shepherd.run) if shepherd.run else None
        if tended and tended.shepherd is shepherd:
            tended.shepherd = None

    def _attach(
        self, shepherd: ShepherdConnection, journal_name: bytes | None, amended_s: int | None
    ) -> None:
        if journal_name is None:
            self.pool.welcome(shepherd)
            self.launching.dispatch()
            return
        run, _ = self.claims.run_named(os.fsdecode(journal_name)) or (None, None)
        tended = self.tended.get(run) if run else None
        if not run or not tended or tended.claim.shepherd_pid != shepherd.process.pid:
            shepherd.close()
            return
        shepherd.run, tended.shepherd = run, shepherd
        self._send_halt(tended)
        walltime_s = tended.claim.limits.walltime_s if amended_s is None else amended_s
        self._tell(state_machine.WalltimeChanged(run, walltime_s))
        if tended.wanted_walltime_s is not None and tended.wanted_walltime_s != walltime_s:
            shepherd.send_request(messages.WalltimeRequest(tended.wanted_walltime_s))
        for number in tended.held_signals:
            shepherd.send_request(messages.SignalRequest(number))
        tended.held_signals = ()
        for order in tended.standing.values():
            self._send_standing(tended, order)
        progress = self.claims.read(run)
        if progress.prepared:
            self._tell(state_machine.RunPrepared(run))
        if progress.leader:
            self._began(run, progress.leader[0], progress.leader[1])

    def _began(self, run: RunId, session: int, at: float) -> None:
        self.tended[run].since, self.tended[run].began = at, True
        self._tell(state_machine.RunBegan(run, session, at))

    def _paused(self, run: RunId, turn: int, used_s: float, at: float) -> None:
        tended = self.tended[run]
        tended.since, tended.suspended_after_s = at - used_s, used_s if turn % 2 else None
        self._tell(state_machine.SuspensionChanged(run, turn, at - used_s))

    def _answered(self, run: RunId, number: int, failure: str, image: Image | None) -> None:
        self.tended[run].saving_for_shutdown = False
        if failure:
            log.warning(
                "job %s: its checkpoint failed: %s", run.number, failure, extra={"run": run}
            )
        self._tell(state_machine.CheckpointAnswered(run, number, failure, image))

    def _send_standing(self, tended: _Tended, order: SetSuspension | TakeCheckpoint) -> None:
        if isinstance(order, TakeCheckpoint):
            self._pass_on(order.run, messages.ImageRequest(order.number, order.stop))
        else:
            pinning = self._site.pinning
            cpus = pinning.move(order.run, order.turn, order.slots) if tended.claim.pinned else []
            self._pass_on(order.run, messages.SuspensionRequest(order.turn, cpus))

    def _pass_on(self, run: RunId, request: messages.ToShepherd) -> None:
        """What finds no shepherd is dropped. The server repeats it."""
        if (tended := self.tended.get(run)) and tended.shepherd:
            tended.shepherd.send_request(request)

    def _handed_over(
        self,
        run: RunId,
        claim: JournalClaim,
        shepherd: ShepherdConnection,
        held_back: Iterable[SetSuspension | TakeCheckpoint],
    ) -> None:
        shepherd.run = run
        self.tended[run] = _Tended(claim, shepherd, boot_clock())
        for order in held_back:
            self.insist(order)

    def _ended(self, run: RunId, end: RunEnd) -> None:
        self.tended.pop(run, None)
        self._site.pinning.release(run)
        self._tell(state_machine.RunEnded(run, end))

    def _send_halt(self, tended: _Tended) -> None:
        if tended.shepherd and (halt := tended.halt):
            verdict = messages.KillReason(halt.exit_status, halt.note, halt.kill_delay_s)
            if halt.requeues:
                tended.shepherd.send_request(messages.RequeueNotice())
            tended.shepherd.send_request(messages.StopRequest(verdict))

    def _sample(self, runs: list[RunId], everyone: dict[int, processes.Process]) -> None:
        family, now = processes.ProcessTable(everyone.values()), boot_clock()
        for run in runs:
            tended = self.tended.get(run)
            shepherd = tended and everyone.get(tended.claim.shepherd_pid)
            if (
                not tended
                or not shepherd
                or shepherd.start_ticks != tended.claim.shepherd_start_ticks
            ):
                continue
            # Twice in a row, so that a stop and continue of the whole system harms nothing.
            if shepherd.state == b"T" and tended.seen_stopped:
                self._tell(state_machine.ShepherdFailed(run, "stopped"))
            tended.seen_stopped = shepherd.state == b"T"
            claim, members = (
                tended.claim,
                process_usage.members_beneath(family, shepherd.pid, tended.claim),
            )
            limit = 0 if claim.contained else claim.limits.memory_bytes
            # Before it is known to have begun, it may only be waiting.
            used_s = tended.suspended_after_s or (now - tended.since if tended.began else 0.0)
            usage = process_usage.measure(members, used_s, limit)
            held_bytes = usage.memory_kb << 10
            if claim.contained:
                usage = msgspec.structs.replace(usage, memory_kb=0)  # Its shepherd knows better.
            if claim.limits.memory_bytes:
                held_bytes = process_usage.held_bytes(members, claim, self._site.cgroups)
            self._tell(state_machine.UsageSampled(run, usage, held_bytes=held_bytes))

    async def _sweep(self, run: RunId, presumed: RunEnd) -> None:
        claim = self.tended[run].claim
        shepherd = process_usage.stop_shepherd(claim)
        progress = self.claims.read(run)
        cleared = True
        if shepherd or not progress.end:
            belongs = find_survivors.recogniser(self._site.home, run, claim)
            cleared = await process_usage.kill_run(claim, progress.leader, belongs)
            progress = self.claims.read(run)
            self._leftovers.remove(progress)
        journalled = progress.end or progress.concluded
        began = progress.began_at is not None or self.tended[run].began
        end = state_machine.end_after_sweep(journalled, began, presumed, progress.damage)
        if not cleared:
            end = msgspec.structs.replace(
                end, note=f"{end.note}; some processes could not be killed"
            )
        if not progress.end:
            self.claims.record_end(run, end)
            log.warning(
                "job %s: took over from its shepherd: %s", run.number, end.note, extra={"run": run}
            )
        if progress.image:
            self._tell(state_machine.CheckpointAnswered(run, 0, "", progress.image))
        del self._sweeps[run]
        self._ended(run, end)


def _warn_of_damage(run: RunId, progress: JournalContents) -> None:
    """The warning does not name the run, so it reaches `torsion doctor` as the node's own."""
    if progress.damage:
        log.warning("the journal of job %s is damaged: it is %s", run.number, progress.damage)
    elif progress.was_rewritten:
        log.warning("the journal of job %s was damaged, and its shepherd rewrote it", run.number)
