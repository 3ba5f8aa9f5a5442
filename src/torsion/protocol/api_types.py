"""Jobs, events and findings as programs get them. Each travels as a line of JSON.

Times are seconds since the epoch.
"""

from typing import Literal

from msgspec import Struct

State = Literal["queued", "held", "waiting", "running", "suspended", "exiting", "complete"]
STATES: dict[str, State] = {
    "Q": "queued",
    "H": "held",
    "W": "waiting",
    "R": "running",
    "S": "suspended",
    "E": "exiting",
    "C": "complete",
}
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
    """How far an array has got."""

    total: int
    waiting: int
    running: int
    succeeded: int
    failed: int  # Or deleted.


class Job(Struct, frozen=True, kw_only=True):
    """A job, an array as a whole, or one element, as it was when it was asked for."""

    id: str
    name: str
    user: str
    group: str
    account: str
    queue: str
    state: State
    reason: str  # Why it waits, or what went wrong.
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    exit_status: int | None  # Also None for one that was deleted before it ran.
    starts: int
    session: int | None  # Its script's pid on the first node, once that has been reported.
    slots: int
    gpus: int
    nodes: list[str]
    walltime_limit_s: int | None
    memory_limit_bytes: int | None
    walltime_s: float
    cpu_s: float
    peak_memory_bytes: int
    output_path: str  # As HOST:PATH.
    error_path: str
    # Where each is until it has been delivered, as NODE:PATH.
    output_spool: str | None = None
    error_spool: str | None = None
    output_trouble: bool = False  # Some output is missing or undelivered, and `reason` says which.
    elements: Elements | None = None

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0

    @property
    def core_hours(self) -> float:
        return self.slots * self.walltime_s / 3600

    @property
    def cpu_efficiency(self) -> float | None:
        """The share of its slots' time that it computed."""
        return self.cpu_s / (self.slots * self.walltime_s) if self.walltime_s else None

    @property
    def memory_efficiency(self) -> float | None:
        """Its peak, as a share of what it asked for."""
        limit = self.memory_limit_bytes
        return self.peak_memory_bytes / limit if limit and self.peak_memory_bytes else None


class Event(Struct, frozen=True):
    sequence: int  # It only rises. To go on from an event, ask for those after it.
    at: float
    kind: EventKind
    job_id: str
    detail: str
    exit_status: int | None = None


class Moment(Struct, frozen=True):
    at: float
    source: str  # "server", or a node's name.
    text: str


class Explanation(Struct, frozen=True):
    job_id: str
    summary: str
    advice: list[str]
    timeline: list[Moment]
    omitted: int = 0  # How many moments of a long timeline are left out of its middle,
    omitted_at: int = 0  # and before which one.


class Finding(Struct, frozen=True):
    serious: bool  # Otherwise it is only worth knowing.
    subject: str
    cause: str
    remedy: str


class Node(Struct, frozen=True, kw_only=True):
    name: str
    state: NodeState
    reason: str  # Why it gets no work.
    slots: int
    used_slots: int
    gpus: int
    used_gpus: int
    memory_bytes: int | None
    allotted_memory_bytes: int
    load: float
    properties: list[str]
    unreserved_memory_bytes: int = 0  # In use by the system, other programs and jobs without mem=.
    faults: str = ""  # Whose jobs have failed on it in the last day, and how.


class QueueLoad(Struct, frozen=True):
    """Each element of an array counts."""

    name: str
    running: int
    queued: int
    held: int  # Or waiting for a time, a dependency or an array's limit.


class Summary(Struct, frozen=True, kw_only=True):
    """It names no user and no job. Totals are since the server started."""

    server: str
    version: str
    uptime_s: float
    queues: list[QueueLoad]
    nodes: dict[str, int]  # By state.
    slots: int  # Of the nodes that are in service or still have jobs.
    used_slots: int
    gpus: int
    used_gpus: int
    longest_wait_s: float
    started: int
    waited_s: float
    succeeded: int
    failed: int
    lost: int
    failed_starts: int
    failed_checkpoints: int
    deferred_jobs: int
    unrestored_jobs: int
    overdue_runs: int  # Long past their walltime.
    longest_start_s: float
    longest_stop_s: float
    longest_silence_s: float  # Of a node that has jobs.
    refused_hosts: int
    serious_findings: int
    accepts_changes: bool
    connections: int
    most_connections: int
    faulty_nodes: dict[str, int] = {}  # By node: how many users' jobs failed there in the last day.


class Sample(Struct, frozen=True):
    """The mean over the time since the one before."""

    at: float
    slots: float
    used_slots: float
    queued: float
    longest_wait_s: float
    started: int
    waited_s: float  # By those that started, together.


class Planned(Struct, frozen=True):
    kind: Literal["running", "booked", "expected", "reservation"]
    name: str  # A job's id. Empty for a job that the caller may not see.
    user: str
    slots: int
    start: float
    end: float | None  # None if it has no walltime.


class Identity(Struct, frozen=True):
    user: str
    operator: bool
    manager: bool
    server: str


class ApiToken(Struct, frozen=True):
    id: str
    user: str
    host: str
    label: str
    expires_at: float


class ServerHost(Struct, frozen=True):
    """One of the servers that share a store on PostgreSQL."""

    host: str
    addresses: list[str]
    leads: bool
    silent_s: float  # Since the database last heard from it.
    id: str = ""  # Of its home. Its certificates name it.
