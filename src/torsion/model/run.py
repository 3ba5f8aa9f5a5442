"""A run: one attempt at a job, or at one element of an array, on a list of nodes."""

from enum import IntEnum
from math import ceil
from typing import NamedTuple

from msgspec import Struct

from torsion.model.bounds import MOST_AMOUNT, MOST_SECONDS, Int32, Seconds
from torsion.model.job import Outcome
from torsion.model.ranges import Ranges
from torsion.model.resource_request import Checkpointing, Mechanism


class RunId(NamedTuple):
    incarnation: str  # Of the store, so that a restored backup cannot reuse an id.
    number: int
    attempt: int


class RunPhase(IntEnum):
    ACTIVE = 0
    STOPPING = 1  # It is deleted, or over on one of its nodes. The others have been told.
    UNCONFIRMED = 2  # Its outcome is recorded, but dependants wait for word of the kill.
    DISOWNED = 3  # Its job has moved on. Only its slots wait for their nodes.
    ENDED = 4


class Allocation(Struct, frozen=True, array_like=True):
    node: str
    slots: tuple[int, ...]
    memory_bytes: int = 0
    ranks: int = 1  # Lines in the node file.
    gpus: tuple[int, ...] = ()
    exclusive: bool = False


class Usage(Struct, frozen=True, array_like=True):
    walltime_s: float = 0.0
    cpu_s: float = 0.0
    memory_kb: int = 0
    virtual_kb: int = 0

    @property
    def is_plausible(self) -> bool:
        """Of one node. The fields have no bounds of their own, because sums are stored too."""
        return (
            abs(self.walltime_s) + abs(self.cpu_s) <= MOST_SECONDS
            and abs(self.memory_kb) + abs(self.virtual_kb) <= MOST_AMOUNT
        )

    def with_peaks_of(self, earlier: "Usage | None") -> "Usage":
        if earlier is None:
            return self
        return Usage(
            self.walltime_s,
            max(self.cpu_s, earlier.cpu_s),
            max(self.memory_kb, earlier.memory_kb),
            max(self.virtual_kb, earlier.virtual_kb),
        )

    def after(self, earlier: "Usage") -> "Usage":
        """With what earlier runs used. The node has counted their walltime already."""
        peaks = self.with_peaks_of(earlier)
        walltime_s, cpu_s = max(self.walltime_s, earlier.walltime_s), self.cpu_s + earlier.cpu_s
        return Usage(walltime_s, cpu_s, peaks.memory_kb, peaks.virtual_kb)

    def plus(self, other: "Usage | None", times: int = 1) -> "Usage":
        """With what was used on another node in the same time."""
        if other is None:
            return self
        return Usage(
            self.walltime_s,
            self.cpu_s + times * other.cpu_s,
            self.memory_kb + times * other.memory_kb,
            self.virtual_kb + times * other.virtual_kb,
        )


class RunPaths(NamedTuple):
    """Those of a run on its first node, which restored processes still hold."""

    script: bytes
    node_file: bytes
    tmpdir: bytes
    spool_stem: bytes


class Image(Struct, frozen=True, array_like=True):
    """A checkpoint that is whole and synced. Laid out as torsion.shepherd.messages.ImageFields."""

    mechanism: Mechanism
    user: str
    base: bytes  # The job's `dir=`, or empty.
    folder: bytes
    name: str
    digest: bytes  # Empty if a restart needs nothing from a file.
    at: Seconds
    usage: Usage  # Of all the job's runs so far.
    node: str
    session: Int32
    start_count: Int32
    final: bool  # The run went no further.
    paths: RunPaths
    outputs: dict[str, tuple[bytes, int]]  # By key: the path, or empty if spooled, and the size.
    in_place: bool = False  # It could not be written, so TMPDIR and the spool stay on the node.
    exit_status: Int32 = 0  # With which an application that saves its own state exited.

    @property
    def is_local(self) -> bool:
        """Whether a restart needs files that another node may not see."""
        return bool(self.digest) or self.in_place or self.mechanism is not Mechanism.SIGNAL


class CheckpointRequest(Struct, frozen=True, array_like=True):
    """For a checkpoint. A run's are numbered from 1."""

    number: int
    stop: bool
    reason: str
    holds: str = ""  # Those that are taken back if it fails.


class Suspension(Struct, frozen=True, array_like=True):
    reason: str
    resumable: bool  # As soon as its slots are free.


class Ending(IntEnum):
    """What a node knows of how its part of a run ended."""

    FINISHED = 0
    NEVER_BEGAN = 1
    LOST = 2  # Its shepherd was killed or stopped.
    REBOOTED = 3
    UNWELCOME = 4  # It never began, because the node cannot run this user's jobs.
    CHECKPOINTED = 5
    UNRESTORED = 6
    IMAGE_UNSEEN = 7


_WITHOUT_BEGINNING = {Ending.NEVER_BEGAN, Ending.UNWELCOME, Ending.UNRESTORED, Ending.IMAGE_UNSEEN}


class OutputState(IntEnum):
    """What became of a run's output."""

    UNKNOWN = 0  # No shepherd saw to it, so it may still be in the spool.
    DELIVERED = 1
    UNDELIVERED = 2  # It stays in the spool.
    PENDING = 3  # It is in the spool until its node and its host are both up.

    @property
    def is_in_spool(self) -> bool:
        return self > OutputState.DELIVERED


class RunEnd(Struct, frozen=True, array_like=True):
    ending: Ending
    note: str = ""
    exit_status: Int32 = 0
    at: Seconds = 0.0  # On the node's wall clock; 0 if unknown.
    session: Int32 = 0
    usage: Usage | None = None
    # It was killed, or never began, because its node was short of memory. It is not to blame.
    node_out_of_memory: bool = False
    login_s: Seconds = 0.0
    output: OutputState = OutputState.UNKNOWN
    output_note: str = ""  # Where its output is, if that is not where it was meant to go.
    output_loss: str = ""  # What is missing from its output or its staged files.
    output_suffixes: dict[str, bytes] = {}  # By stream: what was added to its file's name.

    @property
    def never_began(self) -> bool:
        return self.ending in _WITHOUT_BEGINNING

    @property
    def failed_to_restore(self) -> bool:
        return self.ending is Ending.UNRESTORED or self.ending is Ending.IMAGE_UNSEEN


class Run(Struct, array_like=True, gc=False):
    number: int
    attempt: int
    element: int | None
    allotments: tuple[Allocation, ...]  # The first node runs the script. The rest are its sisters.
    boots: tuple[str, ...]  # Of those nodes, when the run was ordered.
    eligible_at: float
    started_at: float
    start_count: int
    launched: bool = True  # Until then, its nodes only prepare, and the script cannot have begun.
    script_ended: bool = False  # Its first node is wrapping up, and needs the sisters no more.
    phase: RunPhase = RunPhase.ACTIVE
    stop_reason: str = ""  # Why it was deleted.
    session: int = 0
    # On the first node, and on the sisters that are done. The outcome adds them up.
    usage: Usage | None = None
    sisters_usage: Usage | None = None
    released: Ranges = Ranges()  # Which allotments' nodes have said that nothing of it is left.
    result: RunEnd | None = None  # What decides its job's fate, while other nodes clean up.
    outcome: Outcome | None = None  # Stays None if the job was requeued.
    walltime_s: int = 0
    kill_delay_s: int | None = None  # From qdel -W.
    rerun_reason: str = ""  # Why it is being stopped for its job to run again.
    greeted: bool = False  # Mail has said that it began.
    checkpointing: Checkpointing | None = None  # With its mechanism settled.
    origin: Image | None = None  # What it restarts from.
    restart_status: str = ""  # What a site's restart script has said.
    image: Image | None = None  # The last that it took.
    demand: CheckpointRequest | None = None  # The last one.
    answered: int = 0
    checkpoint_failure: str = ""
    preempted: bool = False
    suspension: Suspension | None = None
    turn: int = 0  # How often it has been suspended or resumed.
    resumed_at: float | None = None
    used_before_s: float = 0.0  # Of its walltime, before it was last started or resumed.
    incarnation: str = ""  # The one that ordered it, if the store has been restored since.
    lost_sisters: str = ""  # Says which node it first went on without.
    login_s: float = 0.0  # Of its walltime.
    in_place: bool = True  # Whether all its output is written under its final name.
    spool_dir: str = ""  # Empty for its first node's own.
    output: OutputState = OutputState.UNKNOWN
    output_note: str = ""  # Where its output is, if that is not where it was meant to go.
    output_loss: str = ""  # What is missing from its output or its staged files.
    output_suffixes: dict[str, bytes] = {}  # By stream: what was added to its file's name.

    @property
    def running_since(self) -> float:
        return self.resumed_at or self.started_at

    def used_s(self, now: float) -> float:
        return self.used_before_s + (0 if self.suspension else max(0, now - self.running_since))

    @property
    def output_trouble(self) -> str:
        undelivered = self.output_note if self.output.is_in_spool else ""
        return "; ".join(filter(None, (self.output_loss, undelivered)))

    @property
    def open_demand(self) -> CheckpointRequest | None:
        return self.demand if self.demand and self.demand.number > self.answered else None


def left_of(walltime_s: int, used_s: float) -> int:
    """0 only where there is no limit."""
    return walltime_s and max(1, ceil(walltime_s - used_s))
