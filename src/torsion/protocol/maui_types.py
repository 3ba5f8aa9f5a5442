"""The rows from which Maui's commands make their reports. Each travels as a line of JSON."""

from msgspec import Struct


class PriorityPart(Struct, array_like=True):
    """One factor of a priority."""

    component: str
    factor: str
    value: float
    weighted: float


class JobDiagnosis(Struct, array_like=True):
    reason: str
    holds: list[str]
    deferral: str
    start: float | None  # None if it is not known.
    rough: bool
    open_ended: bool  # It depends on a job that has no walltime.
    nodes: list[tuple[str, int]]  # Those that it runs on or is booked on, with slots.
    node_count: int
    features: list[str]
    memory_bytes: int
    gpus: int
    counted: list[tuple[str, int]]
    exclusive: bool
    rerunnable: bool
    starts: int
    bypassed: int
    equivalents: float
    components: dict[str, float]
    parts: list[PriorityPart]


class JobStatus(Struct, array_like=True):
    name: str  # Its id without the server.
    job_id: str
    state: str  # In Maui's words.
    blocked: str  # Why it does not count as idle. Empty if it does, or if it runs.
    user: str
    group: str
    account: str
    queue: str
    qos: str
    slots: int
    walltime_s: int
    created_at: float
    waited_s: float  # The part that counts toward its priority.
    priority: float
    system_priority: bool
    order: tuple[float, int, int, int]
    xfactor: float
    reserved: bool = False
    started_at: float | None = None
    ended_at: float | None = None
    used_s: float = 0.0  # Of its walltime.
    cpu_s: float = 0.0
    host: str = ""
    diagnosis: JobDiagnosis | None = None
    title: str = ""  # Its name, from qsub -N.
    holds: list[str] = []  # In Maui's words.
    node_count: int = 0
    exit_status: int | None = None
    count: int = 1  # Above 1, the row has its array's id and stands for so many alike elements.


class NodeHold(Struct, array_like=True):
    """On one node: a job that runs or is booked, or a reservation. An end of None is never."""

    name: str
    state: str  # A job's. Empty for a reservation.
    slots: int
    start: float
    end: float | None


class NodeStatus(Struct, array_like=True):
    name: str
    state: str
    why: str
    slots: int
    free_slots: int
    memory_bytes: int
    taken_bytes: int
    available_bytes: int
    gpus: int
    taken_gpus: int
    load: float
    speed: float
    features: list[str]
    queues: list[str]
    holds: list[NodeHold]
    # Since the server started.
    in_state_s: float
    known_s: float
    up_s: float
    active_s: float
    partition: str = "DEFAULT"
    faults: str = ""  # Whose jobs have failed on it in the last day.


class Totals(Struct, array_like=True):
    """Of the nodes that are in service, or still have jobs."""

    slots: int
    nodes: int
    active_nodes: int
    weights: dict[str, float]
    counted: list[tuple[str, int, int]]  # Each resource, how much is taken, and how much there is.
    taken_slots: int = 0
    configured_nodes: int = 0  # Also those that are out of service.


class ReservationStatus(Struct, array_like=True):
    name: str
    access: list[str]
    by_name: bool
    origin: str


class SettingRow(Struct, array_like=True):
    key: str
    value: str
    origin: str
    remark: str


class FairsharePolicy(Struct, array_like=True):
    name: str
    window_s: int
    decay: float
    usage: float
    windows: list[float]


class FairshareRow(Struct, array_like=True):
    kind: str
    name: str
    usage: float
    windows: list[float]
    target: float | None
    mode: str


class FreeWindow(Struct, array_like=True):
    """On one node: so much is free for so long. A duration of None has no end."""

    node: str
    slots: int
    memory_bytes: int
    duration_s: float | None
