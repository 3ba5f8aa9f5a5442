"""The records that the Python API and the REST API return, such as jobs, nodes and events.

The names in this module are public. The server sends each record as a line of JSON. Times are
seconds since the epoch.
"""

from typing import Literal

from msgspec import Struct

State = Literal["queued", "held", "waiting", "running", "suspended", "exiting", "complete"]
# The states by the letters that qstat shows.
STATES: dict[str, State] = {
    "Q": "queued",
    "H": "held",
    "W": "waiting",
    "R": "running",
    "S": "suspended",
    "E": "exiting",
    "C": "complete",
}
# A job counts as deleted if it was ended on request, or while it waited.
Outcome = Literal["succeeded", "failed", "deleted"]
UsageKey = Literal["month", "user", "group", "account", "queue"]
NodeState = Literal["free", "busy", "full", "offline", "down"]
EventKind = Literal[
    "queued",
    "started",
    "ended",
    "requeued",
    "checkpointed",
    "restarted",
    "deleted",
    "aborted",
    "noted",
]


class Elements(Struct, frozen=True):
    """How many of an array's elements are in each state."""

    total: int
    waiting: int
    running: int
    succeeded: int
    failed: int
    skipped: int = 0  # Indices that are not in `total`, because they succeeded in an earlier job.
    deleted: int = 0

    @property
    def unsuccessful(self) -> int:
        return self.failed + self.deleted


class MapCell(Struct, frozen=True):
    """Some neighbouring elements of an array, from index `first` to index `last`."""

    first: int
    last: int
    elements: Elements


class Job(Struct, frozen=True, kw_only=True):
    """A snapshot of a job, of a whole array, or of one element."""

    id: str
    name: str
    user: str
    group: str
    account: str
    queue: str
    state: State
    reason: str  # Why the job waits, or what went wrong.
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    exit_status: int | None  # None until the job ends, and if it was deleted before it ran.
    starts: int  # How many times the job has started.
    session: int | None  # The script's pid on the first node, once the node has reported it.
    slots: int
    gpus: int
    nodes: list[str]
    walltime_limit_s: int | None
    memory_limit_bytes: int | None
    walltime_s: float  # The walltime that the job has used.
    cpu_s: float
    peak_memory_bytes: int
    output_path: str  # As HOST:PATH. If the streams are joined, both paths are the same.
    error_path: str
    # Where each file is kept until it has been delivered, as NODE:PATH.
    output_spool: str | None = None
    error_spool: str | None = None
    output_trouble: bool = False  # Some output is missing or undelivered, and `reason` says which.
    elements: Elements | None = None  # Set only for an array.
    # The values of a sweep's element, by column, for its owner. A plain line has the key "".
    row: dict[str, str] | None = None
    # How many attempts have failed and were retried, and what those attempts used.
    retries: int = 0
    retried_walltime_s: float = 0.0
    retried_cpu_s: float = 0.0
    outcome: Outcome | None = None  # An array has failed if any of its elements has.
    holds: str = ""  # Letters from "uos": the user's, an operator's and the system's.
    matches: int = 1  # In a search of elements: how many of those an array's row stands for.

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0

    @property
    def core_hours(self) -> float:
        """The time for which the job had its slots, in all its attempts."""
        return self.slots * (self.walltime_s + self.retried_walltime_s) / 3600

    @property
    def cpu_efficiency(self) -> float | None:
        """The job's CPU time, as a share of the time for which it had its slots."""
        return self.cpu_s / (self.slots * self.walltime_s) if self.walltime_s else None

    @property
    def memory_efficiency(self) -> float | None:
        """The job's peak memory, as a share of the memory that it requested."""
        limit = self.memory_limit_bytes
        return self.peak_memory_bytes / limit if limit and self.peak_memory_bytes else None


class Accepted(Struct, frozen=True):
    """The answer to a successful submission."""

    id: str
    warnings: list[str]
    skipped: int = 0  # With `resume`: how many rows were left out, as they had succeeded before.
    # With `with_dependants`: the id of each job that was made, by the id of its original.
    dependants: dict[str, str] = {}


class Event(Struct, frozen=True):
    """Something that happened to a job, from the server's history."""

    sequence: int  # Later events have higher numbers. To resume, ask for the events after this one.
    at: float
    kind: EventKind
    job_id: str
    detail: str
    exit_status: int | None = None


class Moment(Struct, frozen=True):
    """One entry in the timeline of an `Explanation`."""

    at: float
    source: str  # "server", or a node's name.
    text: str


class FailedElement(Struct, frozen=True):
    """An element that stands for those of a `FailureGroup` whose errors end alike."""

    index: int
    row: dict[str, str] | None
    error_lines: list[str]  # The last lines of its standard error.
    alike: int  # How many of the elements that were looked at it stands for, including itself.


class FailureGroup(Struct, frozen=True):
    """The elements of an array that have failed, or were deleted, for one cause."""

    cause: str
    exit_status: int | None
    count: int
    indices: str  # Such as "3,17-20". A long list ends in "...".
    nodes: dict[str, int] = {}  # How many of them failed on each node, with the most first.
    examples: list[FailedElement] = []  # Only the array's owner gets these.
    outcome: Outcome = "failed"


class Explanation(Struct, frozen=True):
    """Why a job is in its present state and what to do about it, as `torsion why` shows."""

    job_id: str
    summary: str
    advice: list[str]
    timeline: list[Moment]
    omitted: int = 0  # How many moments are left out of the middle of a long timeline.
    omitted_at: int = 0  # The index in `timeline` of the first moment after that gap.
    has_failed_elements: bool = False
    # Those elements by cause. The ones that ran come first, with the largest group first.
    failures: list[FailureGroup] = []


class Attempt(Struct, frozen=True):
    """One run of a job or an element."""

    node: str
    started_at: float
    walltime_s: float
    peak_memory_bytes: int
    exit_status: int | None  # None if the run goes on, or if it was interrupted.
    reason: str


class Spread(Struct, frozen=True):
    """The range of one figure over an array's elements. A single job has three equal values."""

    lowest: float
    median: float
    highest: float


class Use(Struct, frozen=True):
    """What a job's finished runs have used. A figure that was too small to measure is None."""

    runs: int
    walltime_s: Spread
    cores: Spread | None  # CPU time divided by walltime.
    memory_bytes: Spread | None


class UsageSample(Struct, frozen=True):
    """What a run used, on all its nodes, between the previous sample and this one."""

    walltime_s: float  # How long the job had been running.
    cores: float  # CPU time divided by walltime.
    memory_bytes: int  # The highest figure that was measured.


class Parent(Struct, frozen=True):
    """A job or an element that another job depends on."""

    id: str
    condition: str  # Such as "afterok".
    is_met: bool | None  # None for `aftercorr`, which each element meets by itself.


class JobDetails(Struct, frozen=True, kw_only=True):
    """A job's request, its relations and its use, as `torsion show` prints them."""

    job: Job
    resources: dict[str, str]  # As for -l.
    directory: str  # Where the job starts. It is empty for the owner's home directory.
    # For its owner: the script's arguments or, if it `is_command`, a program and its arguments.
    arguments: list[str]
    is_command: bool
    joins_streams: bool  # Whether its standard output and error go to one file.
    columns: list[str] | None  # For a sweep.
    indices: str  # For an array, as for -t.
    dependencies: str  # Those that were never met, and any `aftercorr`, as for -W depend=.
    rerun_of: str | None
    reruns: list[str]
    family: list[str]  # The job that was first submitted, and all that stem from it, in order.
    parents: list[str]  # The jobs that `dependencies` names.
    aborted_dependants: list[str]  # The jobs that waited for this one, and were aborted.
    attempts: list[Attempt]  # Empty for a whole array.
    cancelled: list[FailureGroup]  # The elements that were ended while they waited.
    use: Use | None = None
    suggestion: str = ""  # A value for -l that fits the use better.
    collects_output: bool = False  # Whether its paths are directories for all its elements.
    depends_on: list[Parent] = []  # The first hundred, including those that have been met.
    dependants: list[str] = []  # The first hundred of the jobs that still wait for this one.
    samples: list[UsageSample] = []  # Of its latest run. Empty for a whole array.


class Finding(Struct, frozen=True):
    """A problem in the cluster, as `torsion doctor` reports it."""

    serious: bool  # A finding that is not serious is only for information.
    subject: str
    cause: str
    remedy: str


class Node(Struct, frozen=True, kw_only=True):
    """A snapshot of a node."""

    name: str
    state: NodeState
    reason: str  # Why the node gets no work. Empty if it is in service.
    slots: int
    used_slots: int
    gpus: int
    used_gpus: int
    memory_bytes: int | None
    allotted_memory_bytes: int  # The memory that is allocated to jobs.
    load: float
    properties: list[str]
    unreserved_memory_bytes: int = 0  # In use by the system, other programs and jobs without mem=.
    faults: str = ""  # Whose jobs have failed on the node in the last day, and how.
    note: str = ""
    answering: bool = True  # If it is not, its load and its memory are out of date.
    jobs: int = 0  # How many jobs and elements are on it.
    drained_by: float | None = None  # For an offline node, this is `NodeDetails.last_end`.


class NodeJob(Struct, frozen=True, kw_only=True):
    """What one job or element has on one node."""

    # These three are empty for a job that the caller may not see.
    id: str
    name: str
    user: str
    state: State
    slots: int
    gpu_numbers: list[int]
    memory_bytes: int  # 0 if it asked for none.
    started_at: float
    ends_by: float | None  # None if it has no walltime or is suspended, or the node is silent.


class RetriedAttempt(Struct, frozen=True):
    """A run that failed on a node. Its job was then retried, and so may yet succeed."""

    id: str
    at: float
    exit_status: int


class NodeDetails(Struct, frozen=True, kw_only=True):
    """A node with its jobs and its health."""

    node: Node
    jobs: list[NodeJob]
    last_end: float | None  # By when all those jobs must have ended, if each has such a time.
    cores: int | None
    available_memory_bytes: int | None
    gpu_numbers: list[int]
    findings: list[Finding]
    incidents: list[Moment]  # The latest ones since the server started. Each source is a kind.
    retried: list[RetriedAttempt]  # The latest ones since the server started.


class JobCounts(Struct, frozen=True):
    """How many of the unfinished jobs and elements that the caller may see are in each state."""

    queued: int
    held: int
    waiting: int
    running: int
    suspended: int
    exiting: int
    only_own: bool  # Whether the caller may see no other user's jobs.


class UsageRow(Struct, frozen=True, kw_only=True):
    """Sums over some jobs and elements that have ended. A ratio is None if it has no basis."""

    # Of these five, only those by which the report is grouped are set.
    month: str | None = None  # As YYYY-MM.
    user: str | None = None
    group: str | None = None
    account: str | None = None
    queue: str | None = None
    jobs: int
    succeeded: int
    failed: int
    deleted: int
    core_hours: float
    cpu_efficiency: float | None
    memory_efficiency: float | None
    gpu_hours: float
    mean_wait_s: float | None
    capacity_core_hours: float | None  # Of all nodes, in service or not, in the row's period.
    utilisation: float | None  # The core-hours as a share of that capacity.


class UsageReport(Struct, frozen=True):
    """What `torsion usage` prints. Its period is cut to the time for which jobs are remembered."""

    since: float
    until: float
    rows: list[UsageRow]
    total: UsageRow


class QueueLoad(Struct, frozen=True):
    """How many jobs a queue has in each state. Each element of an array counts as a job."""

    name: str
    running: int
    queued: int
    held: int  # This includes jobs that wait for a time, a dependency or an array's limit.
    suspended: int = 0


class Summary(Struct, frozen=True, kw_only=True):
    """Figures for the whole cluster, for monitoring. They name no user and no job."""

    server: str
    version: str
    uptime_s: float
    queues: list[QueueLoad]
    nodes: dict[str, int]  # The number of nodes in each state.
    slots: int  # On the nodes that are in service or still have jobs.
    used_slots: int
    gpus: int
    used_gpus: int
    longest_wait_s: float  # Among the jobs that are eligible to start.
    # The fields from `started` to `failed_checkpoints` count runs since the server started.
    started: int
    waited_s: float  # The total time for which the runs that started had been eligible.
    succeeded: int
    failed: int
    deleted: int = 0
    lost: int
    failed_starts: int
    failed_checkpoints: int
    deferred_jobs: int  # Jobs that are put off because they failed to start.
    unrestored_jobs: int  # Jobs that are held because they could not restart from a checkpoint.
    overdue_runs: int  # Runs that are long past their walltime.
    longest_start_s: float  # The longest time for which a run's nodes have been preparing it.
    longest_stop_s: float  # The longest time for which a run has been stopping.
    longest_silence_s: float  # Among the nodes that have jobs.
    refused_hosts: int  # Hosts whose connections the server has lately refused.
    serious_findings: int
    accepts_changes: bool  # False while the server cannot write to its store.
    connections: int  # The number of connected clients.
    most_connections: int  # The limit on that number.
    faulty_nodes: dict[str, int] = {}  # By node: how many users' jobs failed there in the last day.


class Sample(Struct, frozen=True):
    """One point of the cluster's utilisation history, averaged since the previous sample."""

    at: float
    slots: float
    used_slots: float
    queued: float
    longest_wait_s: float
    started: int
    waited_s: float  # The total wait of the runs that started.
    span_s: float = 600  # The time that it covers, up to `at`. Downtime has no samples.


class Planned(Struct, frozen=True):
    """A job or a reservation in the scheduler's plan."""

    # Nodes are reserved for a "booked" job. The start of an "expected" job is only an estimate.
    kind: Literal["running", "booked", "expected", "reservation"]
    name: str  # A job's id or a reservation's name. Empty for a job that the caller may not see.
    user: str
    slots: int
    start: float
    end: float | None  # None for a job that has no walltime.


class Identity(Struct, frozen=True):
    """Who the server takes the caller to be, and which rights the caller has."""

    user: str
    operator: bool
    manager: bool
    server: str


class ApiToken(Struct, frozen=True):
    """An API token, without its secret."""

    id: str
    user: str
    host: str  # The host on which the token was made.
    label: str
    expires_at: float


class ServerHost(Struct, frozen=True):
    """One of the servers that share a store on PostgreSQL."""

    host: str
    addresses: list[str]
    leads: bool  # False for a standby.
    silent_s: float  # The time since the database last heard from this server.
    id: str = ""  # The id in the server's state directory and in its certificates.
