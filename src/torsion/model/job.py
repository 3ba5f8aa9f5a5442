"""A job: the slim record that the server keeps in memory, and the body that stays in the store."""

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from torsion.model.bounds import WholeSeconds
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup


class JobState(StrEnum):
    QUEUED = "Q"
    HELD = "H"
    WAITING = "W"  # For the time that it was given.
    RUNNING = "R"
    SUSPENDED = "S"
    EXITING = "E"
    COMPLETE = "C"


class Condition(StrEnum):
    STARTED = "after"
    SUCCEEDED = "afterok"
    FAILED = "afternotok"
    ENDED = "afterany"


class Dependency(Struct, frozen=True, array_like=True, gc=False):
    condition: Condition
    number: int
    element: int | None
    on_array: bool
    count: int = 0  # How many of an array's elements must meet it. 0 for the array as a whole.


class Outcome(Struct, frozen=True, array_like=True):
    at: float
    exit_status: int | None  # None for a job that was deleted before it ran.
    comment: str = ""


class SetAside(Struct, frozen=True, array_like=True):
    """Why a job may not start: something of it is damaged, or the server's rules failed on it."""

    cause: str
    lasting: bool = False  # Otherwise releasing its system hold gives it another try.


class Job(Struct, array_like=True, gc=False):
    number: int
    shape: RequestGroup
    created_at: float
    modified_at: float
    state: JobState = JobState.HELD
    eligible_at: float | None = None
    holds: str = ""  # Of "sou". An array keeps its holds by element.
    rerunnable: bool | None = None  # None: the user did not say, which allows a safe rerun.
    awaits: tuple[Dependency, ...] = ()  # A long list may still have some that are met.
    attempts: int = 0  # Runs ordered, over all elements.
    starts: int = 0  # Of those, the ones that may have begun.
    array: JobArray | None = None
    outcome: Outcome | None = None
    unconfirmed_kills: int = 0
    setback: str = ""  # Why it was last requeued.
    expects: int = 0  # How many jobs have yet to say that they come before it.
    not_before: float | None = None
    rank: int | None = None  # Its place in line, if that is not its number.
    mail_points: str = "a"
    purged: bool = False
    # The elements that were requeued because a node ran out of memory. A plain job is 0.
    oom_requeued: Ranges = Ranges()
    set_aside: SetAside | None = None

    @property
    def place_in_line(self) -> int:
        return self.number if self.rank is None else self.rank

    def __lt__(self, other: "Job") -> bool:
        """Between an array and its elements' stand-ins, which share its place. Those go first."""
        own, theirs = self.shape.stand_in, other.shape.stand_in
        return own is not None and (theirs is None or (own.element or 0) < (theirs.element or 0))

    def may_requeue_on_oom(self, element: int | None) -> bool:
        return self.rerunnable is not False and (element or 0) not in self.oom_requeued

    @property
    def dependent(self) -> bool:
        return bool(self.awaits or self.expects)

    @property
    def unfinished(self) -> int:
        """How many jobs it counts as."""
        if self.array:
            return len(self.array.waiting) + self.array.running
        return int(self.outcome is None)

    @property
    def live(self) -> bool:
        """Whether the server still has work to do for it."""
        return self.outcome is None or self.unconfirmed_kills > 0


# Among the names of hosts, the server's own. An enrolled host may have the same name as the server.
SERVER_HOST = ""


class Staging(Struct, frozen=True, array_like=True):
    local: bytes  # On the job's first node.
    host: str
    remote: bytes


Umask = Annotated[int, Meta(ge=0, le=0o777)]


class PlainOptions(Struct, kw_only=True):
    """The job options that are stored as they are given. None leaves a value as it is.

    The PBS messages and the typed requests both inherit these fields. Each goes into the field of
    the same name in `JobSpec`, `RequestGroup` or `Job`. A `str` must be one word, and `bytes` must
    be an absolute path. Each also needs a row in `torsion.pbs.job_options`.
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
    """What was submitted. Paths are bytes, because file names need not be UTF-8."""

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
    start_dir: bytes = b""  # Empty for the user's home.
    join: str = "n"
    shell: bytes = b""
    arguments: tuple[bytes, ...] = ()
    array_request: str = ""
    submit_args: str = ""
    output_host: str = SERVER_HOST
    error_host: str = SERVER_HOST
    stage_in: tuple[Staging, ...] = ()
    stage_out: tuple[Staging, ...] = ()
    interactive: bool = False  # With an empty script it runs a login shell.
    forwards_x11: bool = False
    group: str = ""  # Empty for the user's own.
    job_type: str = ""  # Picks the site's prologue.TYPE and epilogue.TYPE.
    moab_variables: bool = field(name="from_msub", default=False)  # It gets MOAB_JOBID and others.
    defaulted: tuple[str, ...] = ()  # The resources that its queue or the server filled in.
    exclusive: bool = False
    other_groups: tuple[str, ...] = ()  # Kept only where access lists look at them.
    keep: str = "n"
    mail_users: tuple[str, ...] = ()
    checkpoint: str = "u"
    project: str = ""
    user_list: str = ""
    group_list: str = ""
    umask_given: bool = False
    extensions: str = ""  # From -W x=.
    # What an array asked for before each qalter, by the last attempt that ran with it.
    earlier_resources: dict[int, dict[str, str]] = {}
    # Of "o" and "e", the files that are named after the job. Nothing in such a name is expanded.
    named_after_job: str = ""
    # Of HOME and TMPDIR, those that were given by name, and not just swept up by -V.
    named_variables: tuple[str, ...] = ()
    damage: str = ""  # If this only stands for a record that cannot be read, why.

    def resources_of(self, attempt: int) -> dict[str, str]:
        last = min((it for it in self.earlier_resources if it >= attempt), default=None)
        return self.resources if last is None else self.earlier_resources[last]


class JobBody(Struct, frozen=True, array_like=True):
    """All that a node needs to run a job."""

    spec: JobSpec
    script: bytes
    variables: bytes
