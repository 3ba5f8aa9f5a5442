"""A run: one attempt at a job, or at one element of an array, on a list of nodes."""

from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from torsion.model.job import Outcome
from torsion.model.ranges import Ranges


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


class Allotment(Struct, frozen=True, array_like=True):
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

    def with_peaks_of(self, earlier: "Usage | None") -> "Usage":
        if earlier is None:
            return self
        return Usage(
            self.walltime_s,
            max(self.cpu_s, earlier.cpu_s),
            max(self.memory_kb, earlier.memory_kb),
            max(self.virtual_kb, earlier.virtual_kb),
        )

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


class Ending(IntEnum):
    """What a node knows of how its part of a run ended."""

    FINISHED = 0
    NEVER_BEGAN = 1
    LOST = 2  # Its shepherd was killed or stopped.
    REBOOTED = 3
    UNWELCOME = 4  # It never began, because the node cannot run this user's jobs.


class RunEnd(Struct, frozen=True, array_like=True):
    ending: Ending
    note: str = ""
    exit_status: int = 0
    at: float = 0.0  # On the node's wall clock; 0 if unknown.
    session: int = 0
    usage: Usage | None = None

    @property
    def never_began(self) -> bool:
        return self.ending is Ending.NEVER_BEGAN or self.ending is Ending.UNWELCOME


class Run(Struct, array_like=True, gc=False):
    number: int
    attempt: int
    element: int | None
    allotments: tuple[Allotment, ...]  # The first node runs the script. The rest are its sisters.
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
