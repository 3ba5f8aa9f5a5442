"""The node's rules: what to do about each order and event, and what to tell the server.

The rules are pure. `NodeStateMachine.apply` takes an event (see `events`) and the time on the boot
clock, and returns the effects to perform (see `effects`).
"""

from collections.abc import Iterable
from typing import assert_never

from msgspec import Struct, structs

from torsion.model.run import Ending, RunEnd, RunId
from torsion.node.effects import DiscardRun, DropConnection, Effect, KillRun, StopRun, TryStandbys
from torsion.node.events import (
    CheckpointAnswered,
    ClearRequested,
    Event,
    FilesDeleted,
    NodeTick,
    ReportNow,
    RunBegan,
    RunEnded,
    RunEvent,
    RunFound,
    RunPrepared,
    ScriptEnded,
    ServerConnected,
    ServerDisconnected,
    ShepherdFailed,
    SuspensionChanged,
    UsageSampled,
    WalltimeChanged,
)
from torsion.node.monitor.memory_and_cpu_limits import RunLimits, find_exceeded_limit, limits_of
from torsion.pbs import exit_status
from torsion.pbs.units import format_size
from torsion.protocol import node_messages
from torsion.protocol.node_messages import Hello, NodeLoad, Report, RunStatus, Start, Update

# A shepherd begins and ends its run. If it takes longer than this, the node kills both.
_BEGIN_WITHIN_S = 330.0
_END_WITHIN_S = 40.0
# After a longer gap between two ticks, pbs_mom itself has stalled, and may have unread reports.
_MAX_TICK_GAP_S = 10.0
_WELCOME_WITHIN_S = 30.0
_SERVER_ANSWER_WITHIN_S = 2.0


class _LocalRun(Struct):
    """A run that this node has, from its Start order until the server's Forget."""

    status: RunStatus  # What the server is told.
    limits: RunLimits
    deadline: float | None  # When the node kills the run, if it has not ended by then.
    end_at_deadline: RunEnd = RunEnd(Ending.LOST, "it did not begin; is a file system hung?")
    stop_requested: bool = False  # There has been a StopRun effect.
    kill_requested: bool = False  # There has been a KillRun effect.
    began_at: float | None = None
    reserved_bytes: int = 0
    held_bytes: int = 0
    memory_was_reported: bool = False  # A Report has had the status's `recent_memory_kb`.

    @property
    def is_suspended(self) -> bool:
        return self.status.suspension_serial % 2 == 1


class NodeStateMachine:
    """The state of a node's runs and of its connection to the server."""

    def __init__(
        self, hello: Hello, found: Iterable[RunFound], now: float, term: tuple[str, int] = ("", 0)
    ) -> None:
        """`term` is that of the last server that this node obeyed."""
        self._hello = hello
        self._term = term
        self._runs: dict[RunId, _LocalRun] = {}
        self._load = NodeLoad()
        self._last_tick_at = now
        self._connected = False
        self._welcome: node_messages.Welcome | None = None  # None until the server has sent one.
        self._serial = 0  # The highest number of any order on this connection.
        self._heard_at = now
        self._next_report_at = now
        self._unanswered_since: float | None = None  # When the oldest unanswered report was sent.
        for entry in found:
            end = entry.end
            if end is None and entry.boot != hello.boot:
                end = RunEnd(Ending.REBOOTED, "the node was rebooted")
            self._runs[entry.run] = _LocalRun(
                RunStatus(entry.run, end=end, image=entry.image),
                entry.limits,
                deadline=now + _BEGIN_WITHIN_S,
                reserved_bytes=entry.limits.memory_bytes,
            )

    def apply(self, event: Event, now: float) -> list[Effect]:
        """Updates the state for one event, and returns the effects to perform, in order."""
        match event:
            case node_messages.Order():
                return self._handle_order(event, now)
            case NodeTick():
                return self._tick(event.load, now)
            case ReportNow():
                return self._report(now)
            case ServerConnected():
                self._reset_connection(now, connected=True)
                return [self._hello]
            case ServerDisconnected():
                self._reset_connection(now, connected=False)
                return []
            case FilesDeleted():
                return [node_messages.Purged(event.deletions)] if self._welcome else []
            case _:
                return self._apply_run_event(event, now)

    def is_stale(self, welcome: node_messages.Welcome) -> bool:
        """Returns whether the Welcome is from an earlier leader than one this node has obeyed."""
        incarnation, epoch = welcome.term
        known_incarnation, known_epoch = self._term
        return incarnation == known_incarnation and epoch < known_epoch

    def statuses(self) -> list[RunStatus]:
        """Returns a copy of each run's status."""
        return [structs.replace(run.status) for run in self._runs.values()]

    # Orders from the server.

    def _handle_order(self, order: node_messages.ToNode, now: float) -> list[Effect]:
        # Dropping late orders is what lets the server conclude that an absent run never began.
        if not self._connected or order.serial <= self._serial:
            return []
        if isinstance(order, node_messages.Welcome) and self.is_stale(order):
            self._connected = False
            return [DropConnection("that server no longer leads")]
        self._serial = order.serial
        self._heard_at = now
        self._unanswered_since = None
        match order:
            case Start():
                return self._start(order, now)
            case node_messages.Forget():
                return self._forget(order.runs)
            case node_messages.Ping():
                return []
            case node_messages.Stop():
                return self._handle_stop(order, now)
            case node_messages.Launch():
                return [order] if self._may_launch(order, now) else []
            case (
                node_messages.SetWalltime()
                | node_messages.SignalRun()
                | node_messages.SetSuspension()
                | node_messages.TakeCheckpoint()
            ):
                return [order] if self._is_live(order.run) else []
            case node_messages.Purge():
                return [order]
            case node_messages.Deliver():
                # A run that the server has given up on may still be live. In that case its own
                # shepherd delivers the output.
                return [] if self._is_live(order.run) else [order]
            case node_messages.Welcome():
                self._term = order.term
                self._welcome = order
                return self._report(now)
            case node_messages.Refuse():
                why = f"the server refused this host: {order.cause}"
                return [DropConnection(why, refused=True)]
            case _:
                assert_never(order)

    def _start(self, order: Start, now: float) -> list[Effect]:
        """Records a new run, and either starts it or ends it as never begun."""
        if order.run in self._runs or order.boot != self._hello.boot:
            return []
        status = RunStatus(order.run, walltime_s=order.walltime_s)
        run = _LocalRun(status, limits_of(order), deadline=now + _BEGIN_WITHIN_S)
        self._runs[order.run] = run
        if now > order.expires_at:
            return self._end(run, RunEnd(Ending.NEVER_BEGAN, "the order to start it came too late"))
        if self._load.trouble:
            return self._end(run, RunEnd(Ending.NEVER_BEGAN, self._load.trouble))
        wanted_bytes = order.allocations[order.rank].memory_bytes
        if wanted_bytes and not self._has_free_memory(wanted_bytes):
            note = f"{format_size(wanted_bytes)} of memory was no longer free there"
            end = RunEnd(Ending.NEVER_BEGAN, note, node_out_of_memory=True)
            # The report comes first, or the server would send the job here again at once.
            return self._report(now) + self._end(run, end)
        run.reserved_bytes = wanted_bytes
        if len(order.allocations) > 1:
            # The server waits to hear from each node of a parallel run.
            return [order, *self._update(run)]
        return [order]

    def _forget(self, run_ids: list[RunId]) -> list[Effect]:
        effects: list[Effect] = []
        for run_id in run_ids:
            run = self._runs.get(run_id)
            if run and run.status.end:
                del self._runs[run_id]
                effects.append(DiscardRun(run_id))
        return effects

    def _handle_stop(self, order: node_messages.Stop, now: float) -> list[Effect]:
        run = self._runs.get(order.run)
        if run is None:
            return []
        run.status.stopping = True
        stop = StopRun(order.run, exit_status.DELETED, "", order.kill_delay_s, order.requeues)
        return self._update(run) + self._stop(run, stop, now)

    def _may_launch(self, order: node_messages.Launch, now: float) -> bool:
        """Returns whether a parallel run is still waiting for this order to start its script."""
        run = self._runs.get(order.run)
        if run is None or run.stop_requested or run.status.session or run.status.end:
            return False
        return now <= order.expires_at

    def _is_live(self, run_id: RunId) -> bool:
        run = self._runs.get(run_id)
        return run is not None and not run.status.end

    # Events about one run.

    def _apply_run_event(self, event: RunEvent, now: float) -> list[Effect]:
        run = self._runs.get(event.run)
        if run is None or run.status.end:
            return []
        status = run.status
        match event:
            case RunEnded():
                return self._end(run, event.end)
            case RunBegan():
                status.session = event.session
                run.began_at = event.at
                self._set_walltime_deadline(run, now)
                return self._update(run)
            case UsageSampled():
                return self._record_usage(run, event, now)
            case RunPrepared():
                status.prepared = True
                return self._update(run)
            case ScriptEnded():
                if status.script_ended:
                    return []
                status.script_ended = True
                return self._update(run)
            case WalltimeChanged():
                status.walltime_s = event.walltime_s
                run.limits = structs.replace(run.limits, walltime_s=event.walltime_s)
                self._set_walltime_deadline(run, now)
                return self._update(run)
            case SuspensionChanged():
                status.suspension_serial = event.suspension_serial
                if run.began_at is not None:
                    run.began_at = event.began_at
                self._set_walltime_deadline(run, now)
                return self._update(run)
            case CheckpointAnswered():
                status.image = event.image
                # Number 0 is the node's own request, for which the server awaits no answer.
                if event.number:
                    status.answer = max(status.answer, (event.number, event.failure))
                return self._update(run)
            case ClearRequested():
                status.stopping = True
                stop = StopRun(event.run, exit_status.DELETED, event.note, run.limits.kill_delay_s)
                return self._stop(run, stop, now)
            case ShepherdFailed():
                return self._kill(run, RunEnd(Ending.LOST, f"its shepherd was {event.how}"))
            case _:
                assert_never(event)

    def _set_walltime_deadline(self, run: _LocalRun, now: float) -> None:
        """Sets the time at which the node kills a run whose shepherd has not enforced walltime."""
        if run.stop_requested or run.began_at is None:
            return
        limits = run.limits
        if not limits.walltime_s or run.is_suspended:
            run.deadline = None
            return
        note = f"job killed: walltime exceeded limit {limits.walltime_s}"
        run.end_at_deadline = RunEnd(Ending.FINISHED, note, exit_status.OVER_WALLTIME)
        # The shepherd gets time to act even if the limit was cut to less than the run has used.
        used_up_at = max(run.began_at + limits.walltime_s, now)
        run.deadline = used_up_at + limits.kill_delay_s + _END_WITHIN_S

    def _record_usage(self, run: _LocalRun, sample: UsageSampled, now: float) -> list[Effect]:
        """Records a sample, and stops the run if it has exceeded a limit."""
        _update_status(run, sample)
        if sample.held_bytes is not None:
            run.held_bytes = sample.held_bytes
        limits = run.limits
        if sample.from_shepherd:
            # A shepherd that reports is still at work, so it gets more time.
            if run.deadline is not None:
                run.deadline = max(run.deadline, now + _END_WITHIN_S)
            # A shepherd's figure for memory is from a cgroup, which enforces that limit itself.
            limits = structs.replace(limits, memory_bytes=0)
        exceeded = find_exceeded_limit(sample.usage, limits)
        if exceeded is None:
            return []
        note = f"job killed: {exceeded.description}"
        stop = StopRun(run.status.run, exceeded.exit_status, note, limits.kill_delay_s)
        return self._stop(run, stop, now)

    # The three ways in which a run is brought to its end.

    def _stop(self, run: _LocalRun, stop: StopRun, now: float) -> list[Effect]:
        """Asks the shepherd to end the run, once, and sets a deadline for that."""
        if run.stop_requested or run.status.end:
            return []
        run.stop_requested = True
        run.deadline = now + stop.kill_delay_s + _END_WITHIN_S
        run.end_at_deadline = RunEnd(Ending.FINISHED, stop.note, stop.exit_status)
        return [stop]

    def _kill(self, run: _LocalRun, presumed_end: RunEnd) -> list[Effect]:
        """Has the node itself kill the run and its shepherd, once."""
        if run.kill_requested:
            return []
        run.kill_requested = True
        return [KillRun(run.status.run, presumed_end)]

    def _end(self, run: _LocalRun, end: RunEnd) -> list[Effect]:
        """Records how the run has ended. The run is kept until the server sends Forget."""
        if sampled := run.status.usage:
            end = structs.replace(end, usage=(end.usage or sampled).with_peaks_of(sampled))
        run.status.end = end
        return self._update(run)

    # Memory.

    def _reserved_memory(self) -> tuple[int, int]:
        """Returns the bytes that live runs have reserved, and how many of those they hold."""
        runs = [run for run in self._runs.values() if run.reserved_bytes and not run.status.end]
        reserved_bytes = sum(run.reserved_bytes for run in runs)
        held_bytes = sum(min(run.held_bytes, run.reserved_bytes) for run in runs)
        return reserved_bytes, held_bytes

    def _has_free_memory(self, wanted_bytes: int) -> bool:
        available_bytes = self._load.available_bytes
        if not available_bytes:  # The amount is not known.
            return True
        reserved_bytes, held_bytes = self._reserved_memory()
        return wanted_bytes <= available_bytes - (reserved_bytes - held_bytes)

    def _load_to_report(self) -> NodeLoad:
        """Returns the latest load, with the memory that is in use outside any reservation."""
        if not self._load.available_bytes:
            return self._load
        used_bytes = self._hello.hardware.memory_bytes - self._load.available_bytes
        _, held_bytes = self._reserved_memory()
        return structs.replace(self._load, unreserved_bytes=max(0, used_bytes - held_bytes))

    # The connection to the server. The node sends only Hello until the server has welcomed it.

    def _reset_connection(self, now: float, *, connected: bool) -> None:
        self._connected = connected
        self._welcome = None
        self._serial = 0
        self._heard_at = now
        self._unanswered_since = now

    def _update(self, run: _LocalRun) -> list[Effect]:
        """Tells the server one run's status."""
        return [Update(structs.replace(run.status))] if self._welcome else []

    def _report(self, now: float) -> list[Effect]:
        """Tells the server the node's load and the status of every run."""
        if self._welcome is None:
            return []
        if self._unanswered_since is None:
            self._unanswered_since = now
        self._next_report_at = now + self._welcome.settings.report_every_s
        for run in self._runs.values():
            run.memory_was_reported = True
        return [Report(self._serial, now, self._load_to_report(), self.statuses())]

    # The passing of time.

    def _tick(self, load: NodeLoad, now: float) -> list[Effect]:
        if load.trouble != self._load.trouble:
            self._next_report_at = now
        self._load = load
        return self._kill_overdue_runs(now) + self._check_connection(now)

    def _kill_overdue_runs(self, now: float) -> list[Effect]:
        has_stalled = now - self._last_tick_at > _MAX_TICK_GAP_S
        self._last_tick_at = now
        effects: list[Effect] = []
        for run in self._runs.values():
            if run.deadline is None or run.status.end:
                continue
            if has_stalled:
                run.deadline = max(run.deadline, now + _END_WITHIN_S)
            elif now > run.deadline:
                effects += self._kill(run, run.end_at_deadline)
        return effects

    def _check_connection(self, now: float) -> list[Effect]:
        """Gives up on a silent server, and sends the periodic report."""
        if not self._connected:
            return []
        timeout_s = self._welcome.settings.silent_after_s if self._welcome else _WELCOME_WITHIN_S
        if now - self._heard_at > timeout_s:
            return [DropConnection(f"the server has been silent for {timeout_s:.0f} s")]
        effects: list[Effect] = []
        since = self._unanswered_since
        if since is not None and now - since > _SERVER_ANSWER_WITHIN_S:
            effects.append(TryStandbys())
        if now >= self._next_report_at:
            effects += self._report(now)
        return effects


def _update_status(run: _LocalRun, sample: UsageSampled) -> None:
    """Puts a sample into the figures that the server is told."""
    status, usage = run.status, sample.usage
    memory_kb = sample.memory_kb
    if sample.from_shepherd and (earlier := status.usage):
        if 0 < earlier.memory_kb < usage.memory_kb:
            # A shepherd looks more often, so it may have seen a peak that pbs_mom has missed.
            memory_kb = usage.memory_kb
        if not usage.cpu_s and earlier.cpu_s and earlier.walltime_s:
            # Without a cgroup it knows no CPU time, and its later walltime would distort the rate.
            usage = structs.replace(usage, walltime_s=earlier.walltime_s)
    status.usage = usage.with_peaks_of(status.usage)
    if memory_kb and run.memory_was_reported:
        run.memory_was_reported = False
        status.recent_memory_kb = memory_kb
    else:
        status.recent_memory_kb = max(status.recent_memory_kb or 0, memory_kb)


def end_after_kill(
    journalled: RunEnd | None, began: bool, presumed: RunEnd, damage: str = ""
) -> RunEnd:
    """Decides how a run has ended, once the node has killed what was left of it.

    `journalled` is the end in the run's journal, and must have passed its checksum. A shepherd
    writes "began" to the journal before it starts anything, so a sound journal without that record
    proves that the run never began. A journal with `damage`, such as "empty", proves nothing.
    """
    if journalled:
        return journalled
    if damage and presumed.ending is Ending.LOST:
        return RunEnd(Ending.LOST, f"its journal there was {damage}, so how it ended is unknown")
    if began or damage:
        return presumed
    return RunEnd(Ending.NEVER_BEGAN, presumed.note or "it was stopped")
