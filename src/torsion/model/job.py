"""A job: the slim record that the server keeps in memory, and the body that stays in the store."""

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from torsion.model.bounds import WholeSeconds
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup, RetryState
from torsion.model.sweep import Sweep


class JobState(StrEnum):
    """A job's state, by the letter that qstat shows. `model.states` has the legal transitions."""

    QUEUED = "Q"
    HELD = "H"
    WAITING = "W"  # It waits for the execution time that it was given with `qsub -a`.
    RUNNING = "R"
    SUSPENDED = "S"
    EXITING = "E"
    COMPLETE = "C"


class Condition(StrEnum):
    """What a dependency waits for, by its name in `-W depend=`."""

    STARTED = "after"
    SUCCEEDED = "afterok"
    FAILED = "afternotok"
    ENDED = "afterany"
    # Each element waits for the element of the other array that has its index, its namesake.
    NAMESAKE_SUCCEEDED = "aftercorr"


class Dependency(Struct, frozen=True, array_like=True, gc=False):
    """A condition that another job, or one of its elements, must meet before a job may start."""

    condition: Condition
    number: int
    element: int | None
    on_array: bool  # Whether the other job is an array.
    count: int = 0  # How many elements must meet the condition. 0 means the array as a whole.
    # A job's dependencies that have the same number here are alternatives, unless it is 0.
    choice: int = 0


class Outcome(Struct, frozen=True, array_like=True):
    """When and how a job or an element ended. Each gets exactly one outcome."""

    at: float
    exit_status: int | None  # None for a job that was deleted before it ran.
    comment: str = ""


class SetAside(Struct, frozen=True, array_like=True):
    """Why a job may not start: one of its records is damaged, or the rules have failed on it."""

    cause: str
    lasting: bool = False  # If it is not lasting, releasing the system hold gives another try.


class Job(Struct, array_like=True, gc=False):
    """A job or a whole array, as the server keeps it in memory. `JobSpec` has the rest.

    A million of these may be waiting, so the record holds only what the rules need all the time.
    """

    number: int
    request_group: RequestGroup
    created_at: float
    modified_at: float
    state: JobState = JobState.HELD
    eligible_at: float | None = None  # When it last became free to start, after any hold.
    holds: str = ""  # Letters from "sou": system, operator, user. An array has `array.holds`.
    # None if the user did not say. The job is then rerun only once its old run is surely gone.
    rerunnable: bool | None = None
    awaits: tuple[Dependency, ...] = ()  # A long list may still include some that are met.
    attempts: int = 0  # How many runs have been ordered, over all its elements.
    starts: int = 0  # How many of those runs may have begun.
    array: JobArray | None = None
    outcome: Outcome | None = None
    unconfirmed_kills: int = 0  # How many of its runs are in the state `Unconfirmed`.
    requeue_reason: str = ""  # Why it was last requeued.
    expects: int = 0  # How many jobs have yet to name it in a `before` dependency.
    not_before: float | None = None  # The execution time from `qsub -a`.
    queue_rank: int | None = None  # Its place in the queue, if that is not its number.
    mail_points: str = "a"  # The letters from `qsub -m`.
    purged: bool = False  # Whether `qdel -p` has removed it from listings.
    # The elements that were requeued because a node ran out of memory. A plain job counts as 0.
    oom_requeued: Ranges = Ranges()
    set_aside: SetAside | None = None
    # By element, for those that wait for a retry. A plain job counts as 0.
    retries: dict[int, RetryState] | None = None

    @property
    def place_in_queue(self) -> int:
        return self.number if self.queue_rank is None else self.queue_rank

    def __lt__(self, other: "Job") -> bool:
        """Breaks the tie between an array and its resume placeholders, which share its place.

        The placeholders come first, in the order of their elements.
        """
        own, theirs = self.request_group.placeholder, other.request_group.placeholder
        if own is None:
            return False
        return theirs is None or (own.element or 0) < (theirs.element or 0)

    def may_requeue_on_oom(self, element: int | None) -> bool:
        """Whether it gets another run if its node runs out of memory. It gets one only once."""
        return self.rerunnable is not False and (element or 0) not in self.oom_requeued

    def retry_of(self, element: int | None) -> RetryState | None:
        """Returns the retry that the job or element waits for."""
        return self.retries.get(element or 0) if self.retries else None

    @property
    def dependent(self) -> bool:
        """Whether the job still waits for other jobs."""
        return bool(self.awaits or self.expects)

    @property
    def unfinished(self) -> int:
        """How many unfinished jobs it counts as. An array counts once for each such element."""
        if self.array:
            return len(self.array.waiting) + self.array.running
        return int(self.outcome is None)

    @property
    def live(self) -> bool:
        """Whether the server still has work to do for the job, and so keeps it in memory."""
        return self.outcome is None or self.unconfirmed_kills > 0


# Stands for the server's own host wherever a host is named. The server's real name would not do,
# because a host that has joined the cluster may have that name too.
SERVER_HOST = ""


class Staging(Struct, frozen=True, array_like=True):
    """A file to copy to the job before it runs, or from the job afterwards."""

    local: bytes  # The path on the job's first node.
    host: str
    remote: bytes


Umask = Annotated[int, Meta(ge=0, le=0o777)]


class PlainOptions(Struct, kw_only=True):
    """The job options that are stored as they are given. None leaves a value as it is.

    The PBS messages and the typed requests both inherit these fields. Each goes into the field of
    the same name in `JobSpec`, `RequestGroup` or `Job`. A `str` must be one word, and `bytes` must
    be an absolute path. Each also needs a row in `torsion.pbs.qsub_option_table`.
    """

    shell: bytes | None = None
    account: str | None = None
    project: str | None = None
    rerunnable: bool | None = None
    exclusive: bool | None = None
    fault_tolerant: bool | None = None
    not_before: WholeSeconds | None = None
    priority: Annotated[int, Meta(ge=-1024, le=1023)] | None = None
    kill_delay_s: WholeSeconds | None = field(name="kill_delay", default=None)
    umask: Umask | None = None

    def plain_values(self) -> dict[str, Any]:
        """Returns those of these options that are given, by field."""
        values = {}
        for name in PlainOptions.__struct_fields__:
            if (value := getattr(self, name)) is not None:
                values[name] = value
        return values


class JobSpec(Struct, frozen=True, omit_defaults=True):
    """The details of a submission, which stay in the store until they are needed.

    Paths are bytes, because file names need not be UTF-8.
    """

    name: str
    user: str
    uid: int
    submit_host: str
    work_dir: bytes
    output_path: bytes
    error_path: bytes
    resources: dict[str, str]
    script_digest: bytes
    variables_digest: bytes
    umask: int
    start_dir: bytes = b""  # Empty for the user's home directory.
    join: str = "n"  # From `qsub -j`.
    shell: bytes = b""
    arguments: tuple[bytes, ...] = ()
    array_request: str = ""  # From `qsub -t`.
    submit_args: str = ""
    output_host: str = SERVER_HOST
    error_host: str = SERVER_HOST
    stage_in: tuple[Staging, ...] = ()
    stage_out: tuple[Staging, ...] = ()
    interactive: bool = False  # An interactive job with an empty script runs a login shell.
    forwards_x11: bool = False
    group: str = ""  # Empty for the user's primary group.
    job_type: str = ""  # Picks the site's prologue.TYPE and epilogue.TYPE.
    moab_variables: bool = field(name="from_msub", default=False)  # It gets MOAB_JOBID and others.
    defaulted: tuple[str, ...] = ()  # The resources that its queue or the server filled in.
    exclusive: bool = False
    other_groups: tuple[str, ...] = ()  # Kept only where access lists look at them.
    keep: str = "n"  # From `qsub -k`.
    mail_users: tuple[str, ...] = ()
    checkpoint: str = "u"  # From `qsub -c`.
    project: str = ""
    user_list: str = ""
    group_list: str = ""
    umask_given: bool = False
    extensions: str = ""  # From `-W x=`.
    # The resources that an array had before each qalter, by the last attempt that ran with them.
    earlier_resources: dict[int, dict[str, str]] = {}
    # Which of the streams "o" and "e" have a file that is named after the job. Variables in such a
    # name are not expanded.
    named_after_job: str = ""
    # Which of HOME and TMPDIR the user passed by name, and not merely with all others through -V.
    named_variables: tuple[str, ...] = ()
    damage: str = ""  # Why the real record cannot be read, if this is only a substitute for it.
    is_command: bool = False  # It has no script. Its `arguments` are a program and its arguments.
    sweep: Sweep | None = None
    # Its two paths are directories, in which the output of all its elements is collected.
    collects_output: bool = False
    rerun_of: int | None = None  # The number of the job from which `torsion rerun` made it.
    # The first of the dependencies that it was given, to show even after they have been met.
    dependencies: tuple[Dependency, ...] = ()

    def resources_of(self, attempt: int) -> dict[str, str]:
        """Returns the resources that were in force for one of the job's runs."""
        candidates = [last for last in self.earlier_resources if last >= attempt]
        return self.earlier_resources[min(candidates)] if candidates else self.resources


class JobBody(Struct, frozen=True, array_like=True):
    """All that a node needs to run a job."""

    spec: JobSpec
    script: bytes
    variables: bytes
