"""The typed requests to submit and to modify a job, which every front end builds for the rules.

The rules refuse a request with `torsion.model.job_refusal.JobRefused`. The PBS dialect builds these
records in `torsion.pbs.job_messages`.

Some values have a `spelling`, which is the same value as its user wrote it in PBS's notation. The
job's record keeps that text, so that `qstat -f` shows what was typed. Other front ends leave it
empty, and the text is then made from the value.
"""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from torsion.model.job import Condition, PlainOptions
from torsion.model.ranges import Ranges
from torsion.model.resource_request import Chunk, Mechanism
from torsion.model.settings import LoginShell
from torsion.model.sweep import Sweep


class Arrangement(StrEnum):
    """How a job's chunks are put on nodes."""

    FREE = "free"
    PACK = "pack"  # All of them on one node.
    SCATTER = "scatter"  # Each on a node of its own.


class Sharing(StrEnum):
    """What else may run on a job's nodes."""

    SHARED = "shared"
    SINGLE_USER = "singleuser"
    SINGLE_JOB = "singlejob"
    SINGLE_TASK = "singletask"  # Nothing else, not even a second slot of the same job.


class WarningSignal(NamedTuple):
    """A signal that is sent shortly before the walltime ends."""

    number: int
    before_end_s: int
    shell_only: bool = False  # It goes to the script's shell, and to none of its children.


class Resources(Struct, frozen=True, kw_only=True):
    """The resources that a job asks for. Its queue's defaults fill in whatever is left out.

    A limit of None is left out, and a limit of 0 means that there is no limit. The size of a job
    is given by one of `nodes`, `chunks`, `cores` and `slots`.
    """

    # Each piece gets a node of its own, so `ranks`, `without` and `scattered` cannot be set.
    nodes: tuple[Chunk, ...] = ()
    chunks: tuple[Chunk, ...] = ()  # Pieces that are put on nodes as `arrangement` says.
    cores: int = 0  # So many slots on one node.
    slots: int = 0  # So many slots on any nodes.
    slots_per_node: int = 0
    more_per_node: bool = False  # `slots_per_node` is a minimum, and not the exact number.
    arrangement: Arrangement | None = None
    whole_nodes: bool = False
    spread: bool = False  # The scheduler's policy may not put two pieces on one node.
    sharing: Sharing | None = None
    gpus_per_node: int = 0
    gpu_properties: tuple[str, ...] = ()

    walltime_s: int | None = None
    cpu_s: int | None = None
    process_cpu_s: int | None = None
    memory_bytes: int | None = None
    slot_memory_bytes: int | None = None
    virtual_bytes: int | None = None
    process_virtual_bytes: int | None = None
    file_bytes: int | None = None

    # Names and properties. A node must have one from each of `among`, and none of `avoided`.
    among: tuple[tuple[str, ...], ...] = ()
    avoided: tuple[str, ...] = ()
    generic: dict[str, int] = {}  # Amounts of generic resources, such as licences.
    qos: str = ""
    reservation: str = ""
    warning: WarningSignal | None = None
    niceness: int | None = None
    login_shell: LoginShell | None = None
    prologue: str = ""
    epilogue: str = ""
    retries: int | None = None
    retry_memory_factor: float | None = None
    retry_time_factor: float | None = None
    max_failures: int | None = None
    recorded: dict[str, str] = {}  # Those that have no effect, such as the site's `extra_resc`.
    spelling: dict[str, str] = {}


class ArrayRequest(Struct, frozen=True):
    """The elements of an array, and how many of them may run at once."""

    indices: tuple[range, ...]
    limit: int | None = None
    spelling: str = ""


class CheckpointOptions(Struct, frozen=True, kw_only=True):
    """How a job is checkpointed. Its queue's defaults fill in whatever is left out."""

    enabled: bool | None = True  # None leaves the decision to the queue.
    periodic: bool = False  # At the queue's interval, unless `interval_s` gives one.
    interval_s: float = 0
    at_shutdown: bool = False
    depth: int = 0  # How many images are kept.
    directory: str = ""
    signal: int = 0  # The application saves its own state when it gets this signal.
    mechanism: Mechanism | None = None
    spelling: str = ""


class DependencyTerm(NamedTuple):
    """A condition, and the other job that it concerns."""

    condition: Condition
    number: int
    element: int | None = None
    is_array: bool = False  # The other job must be an array.
    needed: int = 0  # How many of the array's elements must meet the condition. 0 means all.
    choice: int = 0  # The terms that have the same number here are alternatives, unless it is 0.


class Dependencies(NamedTuple):
    """The jobs that a job waits for, and those that are to wait for it."""

    after: tuple[DependencyTerm, ...] = ()
    before: tuple[DependencyTerm, ...] = ()
    expected: int = 0  # How many jobs will later name this job in their `before`.


class JoinedStreams(StrEnum):
    """Which file gets both standard output and standard error."""

    NEITHER = "n"
    OUTPUT = "oe"
    ERROR = "eo"


class KeptStream(StrEnum):
    """A stream that is written in place while the job runs."""

    OUTPUT = "o"
    ERROR = "e"
    AT_DESTINATION = "d"  # The streams are written where they belong, not in the home directory.


class MailPoint(StrEnum):
    """When mail is sent about a job."""

    ABORT = "a"
    BEGIN = "b"
    END = "e"
    FAILURE = "f"
    EACH_ELEMENT = "j"


class HoldKind(StrEnum):
    """Who placed a hold, and so who may release it."""

    USER = "u"
    OPERATOR = "o"
    SYSTEM = "s"


class Destination(NamedTuple):
    """Where a stream goes. A path that ends in `/` is a directory."""

    path: bytes
    host: str = ""  # Empty for the caller's host.


class StagedFile(NamedTuple):
    """A file that is copied to the job's first node before it runs, or from there afterwards."""

    on_node: bytes
    host: str  # Empty for the caller's host.
    on_host: bytes


class JobOptions(PlainOptions, kw_only=True):
    """What both requests can set. None leaves a value as it is. Paths are absolute."""

    resources: Resources | None = None
    variables: dict[bytes, bytes] = {}
    output_path: Destination | None = None
    error_path: Destination | None = None
    join: JoinedStreams | None = None
    keep: tuple[KeptStream, ...] | None = None
    stage_in: tuple[StagedFile, ...] | None = None
    stage_out: tuple[StagedFile, ...] | None = None
    mail_points: tuple[MailPoint, ...] | None = None
    mail_users: tuple[str, ...] | None = None
    checkpoint: CheckpointOptions | None = None
    dependencies: Dependencies | None = None
    group: str | None = None
    # These two are PBS's own, and are kept for listings. What they ask for is in other fields.
    extensions: str | None = None
    user_list: str | None = None


class SubmitRequest(JobOptions, kw_only=True):
    """A new job."""

    script: bytes
    name: str
    work_dir: bytes  # Where its output goes by default.
    start_dir: bytes = b""  # Empty for the user's home directory.
    queue: str = ""  # Empty for the default queue.
    arguments: tuple[bytes, ...] = ()
    environment: dict[bytes, bytes] = {}  # The submitter's own, which `variables` overrides.
    inherited_umask: int = 0o077
    held: bool = False
    array: ArrayRequest | None = None
    interactive: bool = False
    forwards_x11: bool = False
    job_type: str = ""
    moab_variables: bool = False
    command_line: str = ""  # For listings.
    is_command: bool = False  # It has no script. Its `arguments` are a program and its arguments.
    sweep: Sweep | None = None  # Its rows are stored already. The array has an index for each.
    skipped: Ranges = Ranges()  # The indices that are left out, as they have succeeded before.


class ResubmitRequest(JobOptions, kw_only=True):
    """A new job that is made from a stored one. The options replace those of the stored job."""

    indices: tuple[range, ...] | None = None  # Only these elements of an array.
    failed_only: bool = False
    # Only what a failed dependency ended, and what no other rerun has taken care of since.
    aborted_only: bool = False
    skipped: Ranges = Ranges()  # The indices that are left out, as they have succeeded before.
    name: str | None = None
    queue: str = ""
    slot_limit: int | None = None
    held: bool = False


class ModifyRequest(JobOptions, kw_only=True):
    """Changes to an existing job, or to some elements of an array."""

    name: str | None = None
    holds: tuple[HoldKind, ...] | None = None  # All other holds are released.
    slot_limit: int | None = None  # How many of an array's elements may run at once.
    checkpoint_name: str | None = None  # The image to restart from.
    restart_status: str | None = None
