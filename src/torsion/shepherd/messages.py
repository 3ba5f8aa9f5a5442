"""What pbs_mom, a shepherd and its deputy say to each other. A message is a list, kind first."""

from typing import Any, NamedTuple

from torsion.model.user import UserAccount
from torsion.protocol.msgpack_lite import unpack
from torsion.user_database import Group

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
CRIU, OWN_SIGNAL, SCRIPTS = "criu", "signal", "scripts"


class CheckpointMethod(NamedTuple):
    """How a job is checkpointed on this node."""

    mechanism: str
    signal: int
    depth: int
    base: bytes  # The job's `dir=`, or empty.
    default_base: bytes
    limit_s: int
    programs: list[bytes]  # criu and its action script, or the site's two scripts.


class ImageFields(NamedTuple):
    """Laid out as torsion.model.run.Image."""

    mechanism: str
    user: str
    base: bytes
    folder: bytes
    name: str
    digest: bytes
    at: float
    usage: tuple[float, float, int, int]
    node: str
    session: int
    start_count: int
    final: bool
    paths: tuple[bytes, bytes, bytes, bytes]
    outputs: dict[str, tuple[bytes, int]]
    in_place: bool = False
    exit_status: int = 0


class ExecutorState(NamedTuple):
    """What only a deputy knows of its run."""

    leader: int
    tmpdir: bytes
    outputs: dict[str, bytes]  # Empty for one that is spooled.


class LaunchSpec(NamedTuple):
    """What all the runs of one job on this node have in common."""

    user: str
    uid: int
    account: UserAccount | None  # None if the user must be looked up, and become.
    script: bytes
    interpreter: list[bytes]  # Empty for the user's shell.
    arguments: list[bytes]
    named_shell: bytes  # From -S.
    interactive: bool
    variables: dict[bytes, bytes]  # What the login starts with.
    final_variables: dict[bytes, bytes]  # What the login cannot change.
    named_variables: dict[bytes, bytes]  # HOME and TMPDIR, if the job gave its own.
    submitted_path: bytes
    start_dir: bytes  # From -d.
    umask: int
    rank: int
    parallel: bool
    limits: list[tuple[int, int, int]]  # For each process: resource, soft and hard limit.
    memory_bytes: int  # For a cgroup to enforce.
    # For prologues and epilogues: the job's resources, queue and account.
    hook_facts: list[bytes]
    setup_limit_s: int
    home: str
    spool_folder: bytes
    in_place: list[str]  # The streams that are written under their final names.
    oom_score: int
    cgroups: list[str]  # A cgroups.Layout, or empty.
    # Without those, the start of a Layout in which a shepherd can count kills for memory.
    counting_cgroups: list[str]
    group: str  # Empty for the user's own.
    niceness: int
    forwards_x11: bool
    caveat: str  # What the job asked for and cannot have here.
    method: CheckpointMethod | None
    warning: tuple[int, int] | None  # A signal, and how long before the walltime it comes.
    warns_shell_only: bool
    logs_in: bool
    groups: list[Group]  # The user's, on the server.
    is_array: bool  # Then it is worth keeping for later elements.

    @property
    def enclosed(self) -> bool:
        return self.method is not None and self.method.mechanism == CRIU


class RunOrder(NamedTuple):
    journal: bytes
    expires_at: float
    guarded: bool  # Whether a deputy must run it.
    attempt: int
    variables: dict[bytes, bytes]
    script_path: bytes
    files: dict[bytes, bytes]  # The node file and the like, by what their names add to its.
    cpus: list[int]  # Empty for all.
    # By key: the host, the path there, and the path here if that is known to be the same file.
    streams: dict[str, tuple[str, bytes, bytes]]
    staged: dict[str, tuple[str, bytes]]  # By key: the host, and the path here.
    spool_stem: bytes
    hooks: dict[str, bytes]
    walltime_s: int
    kill_delay_s: int
    start_count: int
    origin: ImageFields | None  # What it restarts from.
    scratch: bytes  # A folder to make for an image's parts.
    requeue_on_oom: bool

    @property
    def used_before_s(self) -> float:
        return self.origin.usage[0] if self.origin else 0.0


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


def read_template(fields: list[Any]) -> LaunchSpec:
    template = LaunchSpec(*fields)
    account, method = template.account, template.method
    return template._replace(
        account=account and UserAccount(*account), method=method and CheckpointMethod(*method)
    )


def read_task(packed: bytes) -> RunOrder:
    task = RunOrder(*unpack(packed))
    return task._replace(origin=ImageFields(*task.origin)) if task.origin else task
