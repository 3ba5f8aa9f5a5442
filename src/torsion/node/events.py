"""The events that the node's state machine takes. The server's orders are events too.

All times are on the boot clock.
"""

from msgspec import Struct

from torsion.model.checkpoint import PendingDeletion
from torsion.model.run import Image, RunEnd, RunId, Usage
from torsion.node.monitor.memory_and_cpu_limits import RunLimits
from torsion.protocol.node_messages import NodeLoad, ToNode


class RunFound(Struct):
    """A run that a starting pbs_mom found in its journals. The state machine begins with these."""

    run: RunId
    boot: str  # The boot in which the run was claimed.
    limits: RunLimits
    end: RunEnd | None
    image: Image | None = None


# Events about the node as a whole.


class ServerConnected(Struct):
    """A connection to the server has opened."""


class ServerDisconnected(Struct):
    """The connection to the server has closed."""


class NodeTick(Struct):
    """Time has passed, or the node's health has changed. It comes several times a second."""

    load: NodeLoad


class ReportNow(Struct):
    """An admin has used momctl to ask for an immediate report to the server."""


class FilesDeleted(Struct):
    """The files that a Purge order named are gone."""

    deletions: list[PendingDeletion]


# Events about one run.


class RunPrepared(Struct):
    """This node's part of a parallel run is set up."""

    run: RunId


class RunBegan(Struct):
    """The run's script, or the login before it, has started."""

    run: RunId
    session: int
    at: float


class WalltimeChanged(Struct):
    """The run's shepherd enforces this walltime, or will get it together with the run."""

    run: RunId
    walltime_s: int


class SuspensionChanged(Struct):
    """The run has been suspended or resumed."""

    run: RunId
    suspension_serial: (
        int  # Counts the suspensions and resumptions, so it is odd while the run is suspended.
    )
    began_at: float  # When the run would have begun if it had never been suspended.


class CheckpointAnswered(Struct):
    """A checkpoint of the run has succeeded or failed."""

    run: RunId
    number: int  # The number in the TakeCheckpoint order, or 0 if the node itself asked.
    failure: str
    image: Image | None


class ScriptEnded(Struct):
    """The script of a parallel run is over, though the run has not ended yet."""

    run: RunId


class UsageSampled(Struct):
    """What the run has used so far has been measured."""

    run: RunId
    usage: Usage
    from_shepherd: bool = False  # If so, the shepherd is evidently still watching the run.
    held_bytes: int | None = None  # The memory that the run holds at this moment.
    memory_kb: int = 0  # Its memory at this moment, counted as its peak is. It is 0 if unknown.


class RunEnded(Struct):
    """The run is over, and none of its processes is left."""

    run: RunId
    end: RunEnd


class ShepherdFailed(Struct):
    """The run's shepherd can no longer watch the run."""

    run: RunId
    how: str  # "killed" or "stopped".


class ClearRequested(Struct):
    """An admin has used momctl to end the run, whatever the server thinks."""

    run: RunId
    note: str


RunEvent = (
    RunPrepared
    | RunBegan
    | WalltimeChanged
    | SuspensionChanged
    | CheckpointAnswered
    | ScriptEnded
    | UsageSampled
    | RunEnded
    | ShepherdFailed
    | ClearRequested
)
Event = (
    ToNode | ServerConnected | ServerDisconnected | NodeTick | ReportNow | FilesDeleted | RunEvent
)
