"""The node's rules: what to do about each order, and what to tell the server. Pure."""

from collections.abc import Iterable

from msgspec import Struct, structs

from torsion.model.checkpoint import PendingDeletion
from torsion.model.run import Ending, Image, RunEnd, RunId, Usage
from torsion.node.monitor.job_limits import RunLimits, find_excess, limits_of
from torsion.pbs import exit_status
from torsion.pbs.units import format_size
from torsion.protocol import node_messages
from torsion.protocol.node_messages import Hello, NodeLoad, Report, RunStatus, Start, Update

# The shepherd ends a run. These are how long the node lets it try before it takes over.
_BEGIN_WITHIN_S = 330.0
_KILL_WITHIN_S = 40.0
_ABSENCE_S = 10.0  # Between two ticks. After a longer gap, shepherds' news may lie unread.
_WELCOME_WITHIN_S = 30.0
_ANSWER_WITHIN_S = 2.0


class RunFound(Struct):
    """A run in the journal of a node that is starting."""

    run: RunId
    boot: str
    limits: RunLimits
    end: RunEnd | None
    image: Image | None = None


class ServerConnected(Struct):
    pass


class ServerDisconnected(Struct):
    pass


class RunPrepared(Struct):
    run: RunId


class RunBegan(Struct):
    run: RunId
    session: int
    at: float


class WalltimeChanged(Struct):
    """This walltime holds in the run's shepherd, or will be given to it with the run."""

    run: RunId
    walltime_s: int


class SuspensionChanged(Struct):
    """The run has been suspended or resumed."""

    run: RunId
    turn: int
    began_at: float  # As if it had never been suspended.


class CheckpointAnswered(Struct):
    """To a Checkpoint. Number 0 is the node's own."""

    run: RunId
    number: int
    failure: str
    image: Image | None


class FilesDeleted(Struct):
    litter: list[PendingDeletion]


class ScriptEnded(Struct):
    run: RunId


class UsageSampled(Struct):
    run: RunId
    usage: Usage
    vouched: bool = False  # It is from the shepherd, which is therefore still in charge.
    held_bytes: int | None = None  # The memory that it holds just now.


class RunEnded(Struct):
    """Nothing of the run is left."""

    run: RunId
    end: RunEnd


class ShepherdFailed(Struct):
    run: RunId
    how: str


class ClearRequested(Struct):
    """An admin wants the run gone, whatever the server thinks."""

    run: RunId
    note: str


class NodeTick(Struct):
    load: NodeLoad


class ReportNow(Struct):
    pass


Confirmation = WalltimeChanged | SuspensionChanged | CheckpointAnswered
RunEvent = (
    RunPrepared
    | RunBegan
    | ScriptEnded
    | UsageSampled
    | RunEnded
    | ShepherdFailed
    | Confirmation
    | ClearRequested
)
Event = (
    ServerConnected
    | ServerDisconnected
    | node_messages.ToNode
    | RunEvent
    | NodeTick
    | ReportNow
    | FilesDeleted
)


class DropConnection(Struct):
    why: str
    refused: bool = False


class TryStandbys(Struct):
    """The server owes an answer, so another may have taken over."""


class StopRun(Struct):
    """Have the shepherd end the run."""

    run: RunId
    exit_status: int
    note: str
    kill_delay_s: int
    requeues: bool = False


class KillRun(Struct):
    """Kill the shepherd and all of the run. It ends as its journal says, or else as `end`."""

    run: RunId
    end: RunEnd


class DiscardRun(Struct):
    run: RunId


# The server's own orders are for a shepherd. The other messages are to be sent.
Effect = (
    node_messages.FromNode
    | Start
    | node_messages.ForShepherd
    | node_messages.Purge
    | node_messages.Deliver
    | DropConnection
    | TryStandbys
    | StopRun
    | KillRun
    | DiscardRun
)


class _LocalRun(Struct):
    status: RunStatus
    limits: RunLimits
    deadline: float | None  # When to sweep it, if it has not ended by then.
    overdue_end: RunEnd = RunEnd(Ending.LOST, "it did not begin; is a file system hung?")
    halted: bool = False
    sweeping: bool = False
    began_at: float | None = None
    reserved_bytes: int = 0
    held_bytes: int = 0


class NodeStateMachine:
    """Times are on the boot clock."""

    def __init__(
        self, hello: Hello, found: Iterable[RunFound], now: float, term: tuple[str, int] = ("", 0)
    ) -> None:
        self._term = term
        self._asked_at: float | None = None  # Of the first report that is not answered.
        self._hello = hello
        self._runs: dict[RunId, _LocalRun] = {}
        self._linked = False
        self._welcome: node_messages.Welcome | None = None
        self._serial = 0
        self._heard_at = self._report_at = self._checked_at = now
        self._load = NodeLoad()
        for entry in found:
            end = entry.end
            if end is None and entry.boot != hello.boot:
                end = RunEnd(Ending.REBOOTED, "the node was rebooted")
            status = RunStatus(entry.run, end=end, image=entry.image)
            self._runs[entry.run] = run = _LocalRun(status, entry.limits, now + _BEGIN_WITHIN_S)
            run.reserved_bytes = entry.limits.memory_bytes

    def apply(self, event: Event, now: float) -> list[Effect]:
        if isinstance(event, node_messages.Order):
            return self._obey(event, now)
        if isinstance(event, NodeTick):
            if event.load.trouble != self._load.trouble:
                self._report_at = now
            self._load = event.load
            return self._check_runs(now) + self._check_link(now)
        if isinstance(event, ReportNow):
            return self._report(now) if self._welcome else []
        if isinstance(event, ServerConnected | ServerDisconnected):
            self._linked = isinstance(event, ServerConnected)
            self._welcome, self._serial, self._heard_at = None, 0, now
            self._asked_at = now
            return [self._hello] if self._linked else []
        if isinstance(event, FilesDeleted):
            return [node_messages.Purged(event.litter)] if self._welcome else []
        run = self._runs.get(event.run)
        if run is None or run.status.end:
            return []
        if isinstance(event, RunEnded):
            return self._end(run, event.end)
        if isinstance(event, RunBegan):
            run.status.session, run.began_at = event.session, event.at
            self._time(run, now)
            return self._update(run)
        if isinstance(event, RunPrepared):
            run.status.prepared = True
            return self._update(run)
        if isinstance(event, ScriptEnded):
            news, run.status.script_ended = not run.status.script_ended, True
            return self._update(run) if news else []
        if isinstance(event, UsageSampled):
            if event.vouched and run.deadline is not None:
                run.deadline = max(run.deadline, now + _KILL_WITHIN_S)
            return self._sample(run, event, now)
        if isinstance(event, Confirmation):
            self._confirm(run, event, now)
            return self._update(run)
        if isinstance(event, ClearRequested):
            run.status.stopping = True
            halt = StopRun(event.run, exit_status.DELETED, event.note, run.limits.kill_delay_s)
            return self._halt(run, halt, now)
        return self._sweep(run, RunEnd(Ending.LOST, f"its shepherd was {event.how}"))

    def is_stale(self, welcome: node_messages.Welcome) -> bool:
        return welcome.term[0] == self._term[0] and welcome.term < self._term

    def statuses(self) -> list[RunStatus]:
        return [structs.replace(run.status) for run in self._runs.values()]

    def _obey(self, order: node_messages.ToNode, now: float) -> list[Effect]:
        # Dropping late orders is what lets the server conclude that an absent run never began.
        if not self._linked or order.serial <= self._serial:
            return []
        if isinstance(order, node_messages.Welcome):
            if self.is_stale(order):
                self._linked = False
                return [DropConnection("that server no longer leads")]
            self._term = order.term
        self._serial, self._heard_at, self._asked_at = order.serial, now, None
        if isinstance(order, Start):
            return self._start(order, now)
        if isinstance(order, node_messages.Forget):
            known = [run for run in order.runs if run in self._runs and self._runs[run].status.end]
            return [DiscardRun(self._runs.pop(run).status.run) for run in dict.fromkeys(known)]
        if isinstance(order, node_messages.Stop):
            return self._stop(order, now)
        if isinstance(order, node_messages.Launch):
            run = self._runs.get(order.run)
            waiting = run and not (run.halted or run.status.session or run.status.end)
            return [order] if waiting and now <= order.expires_at else []
        if isinstance(
            order,
            node_messages.SetWalltime
            | node_messages.SignalRun
            | node_messages.SetSuspension
            | node_messages.TakeCheckpoint,
        ):
            run = self._runs.get(order.run)
            return [order] if run and not run.status.end else []
        if isinstance(order, node_messages.Purge):
            return [order]
        if isinstance(order, node_messages.Deliver):
            # A run that the server has given up may be going on. Its shepherd then delivers.
            run = self._runs.get(order.run)
            return [] if run and not run.status.end else [order]
        if isinstance(order, node_messages.Welcome):
            self._welcome = order
            return self._report(now)
        if isinstance(order, node_messages.Refuse):
            return [DropConnection(f"the server refused this host: {order.cause}", refused=True)]
        return []

    def _start(self, order: Start, now: float) -> list[Effect]:
        if order.run in self._runs or order.boot != self._hello.boot:
            return []
        status = RunStatus(order.run, walltime_s=order.walltime_s)
        run = _LocalRun(status, limits_of(order), now + _BEGIN_WITHIN_S)
        self._runs[order.run] = run
        if now > order.expires_at:
            return self._end(run, RunEnd(Ending.NEVER_BEGAN, "the order to start it came too late"))
        if self._load.trouble:
            return self._end(run, RunEnd(Ending.NEVER_BEGAN, self._load.trouble))
        if (wanted := order.allotments[order.rank].memory_bytes) and not self._has_free(wanted):
            note = f"{format_size(wanted)} of memory was no longer free there"
            # The report comes first, or the server would send the job here again at once.
            report = self._report(now) if self._welcome else []
            return report + self._end(
                run, RunEnd(Ending.NEVER_BEGAN, note, node_out_of_memory=True)
            )
        run.reserved_bytes = wanted
        # The server waits to hear from each node of a parallel job.
        return [order, *self._update(run)] if len(order.allotments) > 1 else [order]

    def _reserved_memory(self) -> tuple[int, int]:
        """What the runs have reserved, and how much of that they hold."""
        runs = [run for run in self._runs.values() if run.reserved_bytes and not run.status.end]
        held_bytes = sum(min(run.held_bytes, run.reserved_bytes) for run in runs)
        return sum(run.reserved_bytes for run in runs), held_bytes

    def _has_free(self, wanted_bytes: int) -> bool:
        reserved_bytes, held_bytes = self._reserved_memory()
        available_bytes = self._load.available_bytes  # 0 if it is not known.
        return not available_bytes or wanted_bytes <= available_bytes + held_bytes - reserved_bytes

    def _measured_load(self) -> NodeLoad:
        if not (available_bytes := self._load.available_bytes):
            return self._load
        used_bytes = self._hello.hardware.memory_bytes - available_bytes
        unreserved_bytes = max(0, used_bytes - self._reserved_memory()[1])
        return structs.replace(self._load, unreserved_bytes=unreserved_bytes)

    def _stop(self, order: node_messages.Stop, now: float) -> list[Effect]:
        run = self._runs.get(order.run)
        if run is None:
            return []
        run.status.stopping = True
        halt = StopRun(order.run, exit_status.DELETED, "", order.kill_delay_s, order.requeues)
        return self._update(run) + self._halt(run, halt, now)

    def _confirm(self, run: _LocalRun, event: Confirmation, now: float) -> None:
        status = run.status
        if isinstance(event, CheckpointAnswered):
            status.image = event.image
            status.answer = max(status.answer, (event.number, event.failure * bool(event.number)))
            return
        if isinstance(event, WalltimeChanged):
            status.walltime_s = event.walltime_s
            run.limits = structs.replace(run.limits, walltime_s=event.walltime_s)
        else:
            status.turn = event.turn
            run.began_at = None if run.began_at is None else event.began_at
        self._time(run, now)

    def _time(self, run: _LocalRun, now: float) -> None:
        if run.halted or run.began_at is None:
            return
        limits, run.deadline = run.limits, None
        if limits.walltime_s and not run.status.turn % 2:
            note = f"job killed: walltime exceeded limit {limits.walltime_s}"
            run.overdue_end = RunEnd(Ending.FINISHED, note, exit_status.OVER_WALLTIME)
            # The shepherd gets its turn even if the limit was cut to less than is used.
            used_up_at = max(run.began_at + limits.walltime_s, now)
            run.deadline = used_up_at + limits.kill_delay_s + _KILL_WITHIN_S

    def _sample(self, run: _LocalRun, event: UsageSampled, now: float) -> list[Effect]:
        run.status.usage = event.usage.with_peaks_of(run.status.usage)
        if event.held_bytes is not None:
            run.held_bytes = event.held_bytes
        # A shepherd's figure for memory is from a cgroup, which enforces the limit itself.
        limits = structs.replace(run.limits, memory_bytes=0) if event.vouched else run.limits
        if excess := find_excess(event.usage, limits):
            status, what = excess
            halt = StopRun(run.status.run, status, f"job killed: {what}", run.limits.kill_delay_s)
            return self._halt(run, halt, now)
        return []

    def _halt(self, run: _LocalRun, halt: StopRun, now: float) -> list[Effect]:
        if run.halted or run.status.end:
            return []
        run.halted = True
        run.deadline = now + halt.kill_delay_s + _KILL_WITHIN_S
        run.overdue_end = RunEnd(Ending.FINISHED, halt.note, halt.exit_status)
        return [halt]

    def _sweep(self, run: _LocalRun, end: RunEnd) -> list[Effect]:
        if run.sweeping:
            return []
        run.sweeping = True
        return [KillRun(run.status.run, end)]

    def _end(self, run: _LocalRun, end: RunEnd) -> list[Effect]:
        if sampled := run.status.usage:
            end = structs.replace(end, usage=(end.usage or sampled).with_peaks_of(sampled))
        run.status.end = end
        return self._update(run)

    def _update(self, run: _LocalRun) -> list[Effect]:
        return [Update(structs.replace(run.status))] if self._welcome else []

    def _report(self, now: float) -> list[Effect]:
        assert self._welcome is not None
        self._asked_at = now if self._asked_at is None else self._asked_at
        self._report_at = now + self._welcome.settings.report_every_s
        return [Report(self._serial, now, self._measured_load(), self.statuses())]

    def _check_runs(self, now: float) -> list[Effect]:
        effects: list[Effect] = []
        was_absent, self._checked_at = now - self._checked_at > _ABSENCE_S, now
        for run in self._runs.values():
            if run.deadline is None or run.status.end:
                continue
            if was_absent:
                run.deadline = max(run.deadline, now + _KILL_WITHIN_S)
            elif now > run.deadline:
                effects += self._sweep(run, run.overdue_end)
        return effects

    def _check_link(self, now: float) -> list[Effect]:
        if not self._linked:
            return []
        patience_s = self._welcome.settings.silent_after_s if self._welcome else _WELCOME_WITHIN_S
        if now - self._heard_at > patience_s:
            return [DropConnection(f"the server has been silent for {patience_s:.0f} s")]
        doubts: list[Effect] = [TryStandbys()] * (
            self._asked_at is not None and now - self._asked_at > _ANSWER_WITHIN_S
        )
        return doubts + self._report(now) if self._welcome and now >= self._report_at else doubts


def end_after_sweep(
    journalled: RunEnd | None, began: bool, presumed: RunEnd, damage: str = ""
) -> RunEnd:
    """How a run ends once the node has killed what was left of it.

    A shepherd journals that it began before it starts anything, so silence in a sound journal is
    proof. With `damage`, such as "empty", the run may have begun. `journalled` must have passed
    its checksum.
    """
    if journalled:
        return journalled
    if damage and presumed.ending is Ending.LOST:
        return RunEnd(Ending.LOST, f"its journal there was {damage}, so how it ended is unknown")
    if began or damage:
        return presumed
    return RunEnd(Ending.NEVER_BEGAN, presumed.note or "it was stopped")
