"""The messages between pbs_mom, a shepherd and the shepherd's executor.

A message travels as a MessagePack list: its kind, and then its fields in order. `message_codec`
has each message's kind. The unions at the end of this module say who may send what.

A running shepherd outlives an upgrade of pbs_mom, so the two may be of different releases. A reader
therefore ignores a kind that it does not know and any fields beyond those that it knows, and a new
field must come last and have a default. An executor is a fork of its shepherd, so those two always
have the same code.

Messages are tuples, and a message without fields is false. Test for a message with `is not None`.
"""

from typing import NamedTuple

from torsion.model.user import UserAccount
from torsion.shepherd.records import Ending, Image, RunEnd, Usage
from torsion.shepherd.run_order import LaunchSpec

# Records that several messages carry.


class KillReason(NamedTuple):
    """Why a run is being ended from outside."""

    exit_status: int
    note: str  # Empty if the job was deleted.
    kill_delay_s: int


class ExtraOutput(NamedTuple):
    """Text that a shepherd has its executor add to the job's output, such as a prologue's."""

    output: bytes = b""
    error: bytes = b""
    requeued: bool = False  # The job will run again, so this is not its last output.


NO_EXTRA_OUTPUT = ExtraOutput()


class ExecutorState(NamedTuple):
    """What only the executor knows about its run, and a checkpoint needs."""

    leader: int  # The pid of the script.
    tmpdir: bytes
    outputs: dict[str, bytes]  # Each stream's path, which is empty if the stream is spooled.


# From pbs_mom to a shepherd. A shepherd that has an executor passes most of them on.


class LaunchSpecUpdate(NamedTuple):
    """Selects the launch spec for the runs that follow. See `launch_spec_cache`."""

    number: int
    spec: LaunchSpec | None  # None if the receiver already holds the spec with this number.
    dropped: list[int]  # The numbers of the specs that the receiver must forget.


class RunRequest(NamedTuple):
    """Hands a run to an idle shepherd."""

    packed_order: bytes  # A RunOrder, packed separately so that it can be passed on unchanged.


class LaunchPermit(NamedTuple):
    """Lets the script of a parallel run start, because all of the run's nodes are prepared."""

    expires_at: float  # On the boot clock.


class AttachRequest(NamedTuple):
    """Asks the run to serve a `pbsdsh`, `pbs_tmrsh` or `qsub -I` that waits at the server."""

    ticket: bytes
    session: bytes  # Stays the same when the client connects again.
    terminal: tuple[int, int] | None  # The rows and columns, for `qsub -I`.
    elapsed_s: float  # Of the run's walltime.


class StopRequest(NamedTuple):
    """Ends the run."""

    reason: KillReason


class RequeueNotice(NamedTuple):
    """Comes before a StopRequest after which the job will run again."""


class SignalRequest(NamedTuple):
    """Sends a signal to the run's processes."""

    number: int


class WalltimeRequest(NamedTuple):
    """Changes the run's walltime limit."""

    walltime_s: int


class SuspensionRequest(NamedTuple):
    """Suspends or resumes the run."""

    suspension_serial: int  # Counts the run's suspensions and resumptions, so an odd one suspends.
    cpus: list[int]  # On which the run resumes. Empty if the run is not pinned.

    @property
    def suspends(self) -> bool:
        return self.suspension_serial % 2 == 1


class ImageRequest(NamedTuple):
    """Asks for a checkpoint."""

    number: int  # The server's number for the request, or 0 if pbs_mom itself asks.
    stop: bool


# From a shepherd to its executor.


class ExecuteRequest(NamedTuple):
    """Hands a run to the executor."""

    packed_order: bytes
    extra_output: ExtraOutput


class SalvageRequest(NamedTuple):
    """Has a new executor deliver the output and remove the TMPDIR that a failed executor left."""

    packed_order: bytes
    extra_output: ExtraOutput
    ending: Ending


class LaunchRequest(NamedTuple):
    """Starts the script of a parallel run, after the shepherd has accepted a LaunchPermit."""


class FinishRequest(NamedTuple):
    """Answers a ConcludedReport. The executor adds the text, and then delivers the output."""

    extra_output: ExtraOutput


class QuiesceRequest(NamedTuple):
    """Begins a checkpoint. Until the DumpResult, the end of the script does not end the job."""


class ExitRequest(NamedTuple):
    """Has the job's processes exit, as a step of a checkpoint."""


class DumpResult(NamedTuple):
    """Ends a checkpoint."""

    final_image: Image | None  # None if the job goes on.


class RestoreResult(NamedTuple):
    """Answers a RestoreRequest."""

    pid: int  # Of the restored script, or 0 if the script must be started again.
    failure: RunEnd | None


# From a shepherd to pbs_mom. An executor sends some of them too, and its shepherd passes those on.


class ShepherdHello(NamedTuple):
    """The first message on each connection to pbs_mom."""

    journal_version: int
    journal_name: bytes | None  # Of the shepherd's run. None for a new shepherd.
    changed_walltime_s: int | None = None  # None unless a WalltimeRequest has changed the limit.


class PreparedReport(NamedTuple):
    """This node's part of a parallel run is set up."""


class BeganReport(NamedTuple):
    """The script, or the login before it, is running."""

    session: int  # The pid of the script or the login shell.
    at: float  # When the walltime started, on the boot clock.


class SharedDirectoryReport(NamedTuple):
    """A probe has shown that this node and another host see the same output directory."""

    host: str
    directory: bytes


class ScriptEndedReport(NamedTuple):
    """The script of a parallel run is over, so the run no longer needs its sister nodes."""


class UsageReport(NamedTuple):
    """What the run has used so far. It also shows that the shepherd is watching the run."""

    usage: Usage


class WalltimeReport(NamedTuple):
    """A WalltimeRequest has taken effect."""

    walltime_s: int


class SuspensionReport(NamedTuple):
    """A SuspensionRequest has taken effect."""

    suspension_serial: int
    used_s: float  # Of the walltime.
    at: float  # On the boot clock.


class CheckpointReport(NamedTuple):
    """Answers an ImageRequest."""

    number: int
    failure: str  # Empty if the checkpoint succeeded.
    image: Image | None  # The run's latest image.


class EndReport(NamedTuple):
    """The run is over, and its files have been dealt with."""

    end: RunEnd
    reusable: bool  # Whether the sender can take another run.


# From an executor to its shepherd only.


class ExecutorReady(NamedTuple):
    """The executor has become the user."""

    account: UserAccount


class ExecutorFailed(NamedTuple):
    """The executor could not become the user, and exits."""

    end: RunEnd


class ConcludedReport(NamedTuple):
    """The job's processes are gone. The executor waits for a FinishRequest."""

    end: RunEnd


class QuiesceReport(NamedTuple):
    """Answers a QuiesceRequest."""

    obstacle: str  # Why no checkpoint can be taken. Empty if one can.
    state: ExecutorState


class ExitReport(NamedTuple):
    """Answers an ExitRequest."""

    failure: str  # Empty if the job has exited as a checkpoint requires.
    outputs: dict[str, bytes]  # As in ExecutorState.
    exit_status: int


class RestoreRequest(NamedTuple):
    """Asks the shepherd to restore the run's image, because the run's TMPDIR is ready."""

    tmpdir: bytes


_PassedDown = (
    LaunchSpecUpdate
    | AttachRequest
    | StopRequest
    | SignalRequest
    | WalltimeRequest
    | SuspensionRequest
)
CheckpointStep = QuiesceRequest | ExitRequest | DumpResult | RestoreResult
ToShepherd = _PassedDown | RunRequest | LaunchPermit | RequeueNotice | ImageRequest
ToExecutor = (
    _PassedDown | ExecuteRequest | SalvageRequest | LaunchRequest | FinishRequest | CheckpointStep
)
Downward = ToShepherd | ToExecutor

_PassedUp = PreparedReport | BeganReport | SharedDirectoryReport | SuspensionReport | EndReport
FromShepherd = (
    _PassedUp | ShepherdHello | ScriptEndedReport | UsageReport | WalltimeReport | CheckpointReport
)
FromExecutor = (
    _PassedUp
    | ExecutorReady
    | ExecutorFailed
    | ConcludedReport
    | QuiesceReport
    | ExitReport
    | RestoreRequest
)
Upward = FromShepherd | FromExecutor
