"""The table of the runs that hold slots, and of their parts on each node."""

from collections.abc import Mapping

from msgspec import Struct

from torsion.model.ranges import Ranges
from torsion.model.run import (
    Disowned,
    Preparing,
    Run,
    RunId,
    RunPhase,
    RunState,
    Stopping,
    Suspended,
    Unconfirmed,
    Usage,
)
from torsion.model.sister_release import SisterRelease
from torsion.model.states import set_run_state
from torsion.rules.tables.base import GroupedTable
from torsion.rules.tables.hosts import HostTable, LiveNode
from torsion.scheduler.running_job import RunningJob


class UsageSums(Struct, gc=False):
    """What the next point of a run's usage series is made from."""

    saved_through_s: float  # The walltime of the last point that is stored.
    due_at_s: float = 0.0  # No point is added until the first node reports this walltime.
    highest_kb: int = 0  # The highest `memory_kb` since the last point.
    # How many unreleased parts have been measured, and the sums of their fields of these names.
    parts: int = 0
    memory_kb: int = 0
    measured_at: float = 0.0

    def update(self, part: "RunPart", memory_kb: int, uptime: float) -> None:
        """Replaces one part's figures with newer ones."""
        self.remove(part)
        part.memory_kb, part.measured_at = memory_kb, uptime
        self.parts += 1
        self.memory_kb += memory_kb
        self.measured_at += uptime
        if self.memory_kb > self.highest_kb:
            self.highest_kb = self.memory_kb

    def remove(self, part: "RunPart") -> None:
        if part.measured_at is not None:
            self.parts -= 1
            self.memory_kb -= part.memory_kb
            self.measured_at -= part.measured_at


class LiveRun(Struct, eq=False, gc=False):
    """A run that holds slots. Only `record` is stored; the rest is learnt again after a restart."""

    id: RunId
    record: Run
    running_job: RunningJob  # What the scheduler knows of the run.
    parts: dict[int, "RunPart"] = {}  # The parts that are not released yet, by rank.
    # The uptime at which the script began. This estimate may be late, but is never early.
    began_at: float | None = None
    phase_since: float = 0.0  # The uptime at which the run entered its phase, or was deleted.
    unprepared: int = 0  # How many parts have yet to say that they are prepared.
    running_sisters_usage: Usage | None = None  # The sum over the unreleased sister nodes.
    checkpoint_tried_s: float = 0.0  # The walltime used when a checkpoint was last answered.
    spared_until: float = 0.0  # The run is not preempted before this uptime.
    judged: bool = False  # Whether the run has counted for or against the health of its nodes.
    releases: list[SisterRelease] = []  # The releases that are stored apart from the record.
    usage_sums: UsageSums | None = None  # A very short run never has them.

    @property
    def began(self) -> bool:
        return self.began_at is not None

    def usage(self) -> Usage | None:
        """Returns the total of all the run's nodes, and of the runs that it restarts from."""
        run = self.record
        origin = run.origin
        if run.outcome or (len(run.allocations) == 1 and not origin):
            return run.usage
        usage = run.usage or Usage()
        usage = usage.plus(run.released.sisters_usage).plus(self.running_sisters_usage)
        return usage.after(origin.usage) if origin else usage


class RunPart(Struct, eq=False, gc=False):
    """A run's share on one of its nodes. Rank 0 runs the script, and the others are sisters."""

    live: LiveRun
    rank: int
    node: LiveNode
    # The serial number of its Start order, or 0 if that was sent on an earlier connection.
    serial: int = 0
    answered: bool = False  # Whether the node has reported on the part at all.
    prepared: bool = False
    suspension_serial: int = 0  # The value of `Run.suspension_serial` that the node last confirmed.
    usage: Usage | None = None  # Only for a sister. The first node's usage is in the record.
    memory_kb: int = 0  # The memory that it held at its last report.
    measured_at: float | None = None  # The uptime of that report.


class RunTable(GroupedTable[int, int | None, LiveRun]):
    """The runs whose end a job is waiting to hear of, by job number and then by element.

    A disowned run is no longer among them, and is reached only through its nodes' `parts`.
    Every change of a live run's state goes through `set_state`, which keeps the indexes right.
    """

    def __init__(self, hosts: HostTable) -> None:
        super().__init__()
        self._hosts = hosts
        self._preparing: dict[RunId, LiveRun] = {}
        self._stopping: dict[RunId, LiveRun] = {}
        self._unconfirmed: dict[RunId, LiveRun] = {}
        self._checkpointable: dict[RunId, LiveRun] = {}
        self._by_state: dict[type[RunState], dict[RunId, LiveRun]] = {
            Preparing: self._preparing,
            Stopping: self._stopping,
            Unconfirmed: self._unconfirmed,
        }
        self.suspended: GroupedTable[int, int | None, LiveRun] = GroupedTable()

    @property
    def preparing(self) -> Mapping[RunId, LiveRun]:
        return self._preparing

    @property
    def stopping(self) -> Mapping[RunId, LiveRun]:
        return self._stopping

    @property
    def unconfirmed(self) -> Mapping[RunId, LiveRun]:
        """The run that has waited longest comes first."""
        return self._unconfirmed

    @property
    def checkpointable(self) -> Mapping[RunId, LiveRun]:
        """The active runs that were started ready for checkpoints."""
        return self._checkpointable

    def add(self, run_id: RunId, run: Run, running_job: RunningJob, uptime: float) -> LiveRun:
        """Adds a new or recovered run, with a part on each node that has not released it."""
        live = LiveRun(run_id, run, running_job, phase_since=uptime)
        released_ranks = run.released.ranks
        for rank, allocation in enumerate(run.allocations):
            if rank not in released_ranks:
                node = self._hosts.nodes[allocation.node]
                node.parts[run_id] = live.parts[rank] = RunPart(live, rank, node)
                self._hosts.changed.add(node)
        if not isinstance(run.state, Disowned):
            self._put(run.number, run.element, live)
        if isinstance(run.state, Preparing):
            live.unprepared = len(live.parts)
        if run.checkpoints and run.phase is RunPhase.ACTIVE:
            self._checkpointable[run_id] = live
        self._index(live)
        return live

    def set_state(self, live: LiveRun, state: RunState, uptime: float) -> None:
        """Moves the run to another state. The caller saves the run."""
        run = live.record
        earlier = run.state
        set_run_state(run, state)
        if state.phase is not earlier.phase:
            live.phase_since = uptime
            if run.checkpoints:
                self._checkpointable.pop(live.id, None)
        if (index := self._by_state.get(type(earlier))) is not None:
            del index[live.id]
        elif isinstance(earlier, Suspended) and not isinstance(state, Suspended):
            self.suspended._discard(run.number, run.element)
        self._index(live)

    def release_part(self, part: RunPart) -> None:
        """Removes a part of which nothing is left on its node, and keeps what it used."""
        live = part.live
        run = live.record
        del live.parts[part.rank]
        del part.node.parts[live.id]
        self._hosts.changed.add(part.node)
        # After the last part the run ends, so there is no need to list that part.
        if live.parts:
            run.released = run.released.with_ranks(Ranges.single(part.rank))
        if live.usage_sums:
            live.usage_sums.remove(part)
        if part.usage and live.running_sisters_usage:
            live.running_sisters_usage = live.running_sisters_usage.plus(part.usage, -1)
            run.released = run.released.with_usage(part.usage)

    def detach_from_job(self, live: LiveRun) -> None:
        """Notes that the job no longer waits for this run, which has ended or is disowned."""
        self._discard(live.record.number, live.record.element)

    def copy_timers_from(self, old: "RunTable") -> None:
        """Keeps the deadlines running when the server reads its state again."""
        for state, index in self._by_state.items():
            old_index = old._by_state[state]
            for run_id in old_index.keys() & index.keys():
                index[run_id].phase_since = old_index[run_id].phase_since
        oldest_first = sorted(self._unconfirmed.values(), key=lambda live: live.phase_since)
        self._unconfirmed.clear()
        self._unconfirmed.update((live.id, live) for live in oldest_first)

    def _index(self, live: LiveRun) -> None:
        run = live.record
        if (index := self._by_state.get(type(run.state))) is not None:
            index[live.id] = live
        elif isinstance(run.state, Suspended):
            self.suspended._put(run.number, run.element, live)
