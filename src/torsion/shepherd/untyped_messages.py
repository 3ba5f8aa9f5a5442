"""What pbs_mom, a shepherd and its deputy say to each other. A message is a list, kind first."""

from typing import NamedTuple

from torsion.shepherd.records import Mechanism

# Downwards. A template holds until the next one, as in torsion.shepherd.launch_spec_cache.
TEMPLATE = "template"
RUN = "run"  # Its task is packed apart, so that it can be passed on as it is.
GO = "go"
CALL = "call"
STOP = "stop"
REQUEUE = "requeue"  # Before a stop after which the job runs again.
SIGNAL = "signal"
AMEND = "amend"  # A new walltime. Also upwards, once it holds.
PAUSE = "pause"  # Suspend or resume. Also upwards, once it holds.
CHECKPOINT = "checkpoint"  # Also upwards, as the answer.
# To a deputy alone.
FINISH = "finish"
SALVAGE = "salvage"
# Between a shepherd and its deputy. Each is answered with the same kind, except the last.
POSE = "pose"  # A checkpoint begins. If the script ends now, that is not the end of the job.
LEAVE = "leave"  # Have the job's processes exit.
RESTORE = "restore"  # This one begins with the deputy.
SAVED = "saved"
# Upwards.
ATTACH = "attach"
PREPARED = "prepared"
BEGAN = "began"
SHARED = "shared"  # A probe has shown that a stream's folder is shared.
SCRIPT_ENDED = "script ended"
USAGE = "usage"
ENDED = "ended"
# From a deputy alone.
ENLISTED = "enlisted"
CONCLUDED = "concluded"

# As in torsion.model.run.Ending.
FINISHED, NEVER_BEGAN, LOST, _REBOOTED, UNWELCOME, CHECKPOINTED, UNRESTORED, UNSEEN = range(8)
# As in torsion.model.run.OutputState.
OUTPUT_UNKNOWN, DELIVERED, UNDELIVERED, PENDING = range(4)
# As in torsion.model.resource_request.Mechanism.
CRIU, OWN_SIGNAL, SCRIPTS = Mechanism.CRIU, Mechanism.SIGNAL, Mechanism.SCRIPTS


class ExecutorState(NamedTuple):
    """What only a deputy knows of its run."""

    leader: int
    tmpdir: bytes
    outputs: dict[str, bytes]  # Empty for one that is spooled.


class AttachRequest(NamedTuple):
    ticket: bytes
    session: bytes
    terminal: tuple[int, int] | None
    elapsed_s: float


class KillReason(NamedTuple):
    """Why a run is being ended from outside."""

    exit_status: int
    note: str
    kill_delay_s: int


class Remarks(NamedTuple):
    """What a shepherd has its deputy add to the job's output."""

    output: bytes = b""
    error: bytes = b""
    requeued: bool = False  # The job is to run again, so this is not its last output.


class EndFields(NamedTuple):
    """Laid out as torsion.model.run.RunEnd."""

    ending: int
    note: str
    exit_status: int = 0
    at: float = 0.0
    session: int = 0
    usage: tuple[float, float, int, int] | None = None
    node_out_of_memory: bool = False
    login_s: float = 0.0
    output: int = OUTPUT_UNKNOWN
    output_note: str = ""
    output_loss: str = ""
    output_suffixes: dict[str, bytes] = {}

    @property
    def never_began(self) -> bool:
        return self.ending in (NEVER_BEGAN, UNWELCOME, UNRESTORED, UNSEEN)

    def with_output_of(self, other: "EndFields") -> "EndFields":
        return self._replace(
            output=other.output,
            output_note=other.output_note,
            output_loss=other.output_loss,
            output_suffixes=other.output_suffixes,
        )

    def noting(self, *notes: str) -> "EndFields":
        return (
            self._replace(note="; ".join(filter(None, (self.note, *notes)))) if any(notes) else self
        )
