"""A run: one attempt at a job, or at one element of an array, on a list of nodes."""

from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from torsion.model.job import Outcome


class RunId(NamedTuple):
    incarnation: str  # Of the store, so that a restored backup cannot reuse an id.
    number: int
    attempt: int


class RunPhase(IntEnum):
    ACTIVE = 0
    STOPPING = 1  # Deleted, and its node has been told.
    UNCONFIRMED = 2  # Its outcome is recorded, but dependants wait for word of the kill.
    DISOWNED = 3  # Its job has moved on. Only its slots wait for the node.
    ENDED = 4


class Allotment(Struct, frozen=True, array_like=True):
    node: str
    slots: tuple[int, ...]
    memory_bytes: int = 0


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


class Run(Struct, array_like=True, gc=False):
    number: int
    attempt: int
    element: int | None
    allotments: tuple[Allotment, ...]  # The first node runs the script.
    boot: str  # Of the first node, when the run was ordered.
    eligible_at: float
    started_at: float
    start_count: int
    phase: RunPhase = RunPhase.ACTIVE
    stop_reason: str = ""
    session: int = 0
    usage: Usage | None = None
    outcome: Outcome | None = None  # Stays None if the job was requeued.


class Ending(IntEnum):
    """What a node knows of how a run ended."""

    FINISHED = 0
    NEVER_BEGAN = 1
    LOST = 2  # Its shepherd was killed or stopped.
    REBOOTED = 3


class RunEnd(Struct, frozen=True, array_like=True):
    ending: Ending
    note: str = ""
    exit_status: int = 0
    at: float = 0.0  # On the node's wall clock; 0 if unknown.
    session: int = 0
    usage: Usage | None = None
