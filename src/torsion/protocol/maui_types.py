"""The records that the server sends to Maui's commands, which format their reports from them.

Each record travels as a line of JSON, with its fields in order and without their names.
"""

from msgspec import Struct


class PriorityPart(Struct, array_like=True):
    """One factor's contribution to a job's priority."""

    component: str  # The group of factors to which this factor belongs.
    factor: str
    value: float  # After the factor's cap has been applied.
    weighted: float  # The value multiplied by the factor's weight.


class JobDiagnosis(Struct, array_like=True):
    """The details of a job that `checkjob`, `showstart` and `diagnose` show."""

    reason: str  # Why the job waits, or what went wrong.
    holds: list[str]  # In Maui's words.
    deferral: str  # Why the job's last start failed, if the job is deferred.
    start: float | None  # The estimated start time, or None if there is no estimate.
    rough: bool  # The estimate comes from the amount of work ahead, and not from a plan.
    open_ended: bool  # The start depends on the end of a job that has no walltime.
    nodes: list[tuple[str, int]]  # The nodes that the job runs on or has reserved, with slots.
    node_count: int
    features: list[str]
    memory_bytes: int
    gpus: int
    generic: list[tuple[str, int]]  # Each generic resource, and the amount that is requested.
    exclusive: bool
    rerunnable: bool
    starts: int  # How many times the job has started.
    bypassed: int  # How many jobs have overtaken the first job in this job's pending queue.
    equivalents: float  # The request's size in Maui's processor equivalents.
    components: dict[str, float]  # Each component's contribution to the priority.
    parts: list[PriorityPart]


class JobStatus(Struct, array_like=True):
    """A job as `showq` and Maui's other commands list it."""

    name: str  # The job's id without the server's name.
    job_id: str
    state: str  # In Maui's words.
    blocked: str  # Why a waiting job does not count as idle. Empty for an idle or running job.
    user: str
    group: str
    account: str
    queue: str
    qos: str
    slots: int
    walltime_s: int
    created_at: float
    waited_s: float  # The part of the job's wait that counts toward its priority.
    priority: float
    system_priority: bool  # An operator has set the priority with `setspri`.
    order: tuple[float, int, int, int]  # A key that sorts jobs as the scheduler takes them.
    xfactor: float  # Maui's expansion factor, which grows as the job waits.
    reserved: bool = False  # The scheduler has reserved nodes for the job.
    started_at: float | None = None
    ended_at: float | None = None
    used_s: float = 0.0  # How much of its walltime the job has used.
    cpu_s: float = 0.0
    host: str = ""  # The job's first node.
    diagnosis: JobDiagnosis | None = None
    title: str = ""  # The job's name, from `qsub -N`.
    holds: list[str] = []  # In Maui's words.
    node_count: int = 0
    exit_status: int | None = None
    # If this is above 1, the row has an array's id and stands for that many similar elements.
    count: int = 1


class NodeHold(Struct, array_like=True):
    """A period for which a job or a reservation occupies some of one node's slots."""

    name: str
    state: str  # "Running", "Idle" for a job that is yet to start, or empty for a reservation.
    slots: int
    start: float
    end: float | None  # None if no end is known.


class NodeStatus(Struct, array_like=True):
    """A node as `checknode` and Maui's other commands show it."""

    name: str
    state: str  # In Maui's words.
    why: str  # Why the node is out of service. Empty if it is in service.
    slots: int
    free_slots: int
    memory_bytes: int
    taken_bytes: int  # The memory that is allocated to jobs.
    available_bytes: int  # The memory that the node reports as available.
    gpus: int
    taken_gpus: int
    load: float
    speed: float
    features: list[str]
    queues: list[str]
    holds: list[NodeHold]
    # These four durations count only the time since the server started.
    in_state_s: float  # In the present state.
    known_s: float  # In any state.
    up_s: float  # In service.
    active_s: float  # Running jobs.
    partition: str = "DEFAULT"
    faults: str = ""  # Whose jobs have failed on the node in the last day.


class Totals(Struct, array_like=True):
    """Totals over the nodes that are in service or still have jobs."""

    slots: int
    nodes: int
    active_nodes: int  # The nodes that have jobs.
    weights: dict[str, float]  # The weights in the priority formula, by name.
    generic: list[tuple[str, int, int]]  # Each generic resource, the amount in use, and the total.
    taken_slots: int = 0
    configured_nodes: int = 0  # This includes the nodes that are out of service.


class ReservationStatus(Struct, array_like=True):
    """A reservation as `showres` shows it. Its times and nodes come from the nodes' records."""

    name: str
    access: list[str]  # Which jobs may use the reservation, in the notation of maui.cfg.
    by_name: bool  # Only jobs that ask for the reservation by name may use it.
    origin: str  # The user who made the reservation, or the SRCFG setting that defines it.


class SettingRow(Struct, array_like=True):
    """One of the scheduler's settings, as `showconfig` shows it."""

    key: str
    value: str
    origin: str  # Where the value was set.
    remark: str  # A warning about the setting, for example that it has no effect.


class FairsharePolicy(Struct, array_like=True):
    """The fairshare settings and the whole cluster's usage, which `diagnose -f` shows first."""

    name: str  # The value of FSPOLICY.
    window_s: int
    decay: float  # The factor by which each window counts less than the next newer one.
    usage: float  # Over all the windows, after decay.
    windows: list[float]  # The usage in each window.


class FairshareRow(Struct, array_like=True):
    """The fairshare usage and target of one credential, such as a user or a group."""

    kind: str
    name: str
    usage: float  # Over all the windows, after decay.
    windows: list[float]  # The usage in each window.
    target: float | None
    mode: str  # The target's suffix in maui.cfg: + for a floor, - for a ceiling, % or ^ for a cap.


class FreeWindow(Struct, array_like=True):
    """Resources that are free on one node from now on, as `showbf` shows them."""

    node: str
    slots: int
    memory_bytes: int
    duration_s: float | None  # None if they stay free indefinitely.
