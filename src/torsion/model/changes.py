"""What passes between the server's rules and its store."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from torsion.model.checkpoint import CheckpointProgress, PendingDeletion
from torsion.model.damage import Damage
from torsion.model.delivery import Delivery
from torsion.model.job import Job, JobSpec
from torsion.model.ranges import Bounds
from torsion.model.run import Run
from torsion.model.scheduler_records import FairshareUsage, Reservation, SchedulerConfig
from torsion.model.settings import ApiToken, Node, Queue, Server, Token
from torsion.model.sister_release import SisterRelease


class HistoryKind(StrEnum):
    """The capitals are TORQUE's accounting record types."""

    QUEUED = "Q"
    STARTED = "S"
    ENDED = "E"
    REQUEUED = "R"
    CHECKPOINTED = "C"
    RESTARTED = "T"
    DELETED = "D"
    ABORTED = "A"
    NOTED = "n"
    MAIL_DUE = "m"
    NODE_SAID = "w"  # The detail is the node's name, a space and its words.

    @property
    def accounted(self) -> bool:
        return self.isupper()


class HistoryEvent(NamedTuple):
    """One row of a job's history."""

    at: float
    happening: HistoryKind
    number: int
    element: int | None = None
    attempt: int | None = None
    detail: str = ""


class Pruning(NamedTuple):
    unlist_before: float
    forget_answers_before: float
    forget_jobs_before: float
    accounted_through: int  # No job is forgotten that has history after this sequence number.


class Changes(Struct):
    """Records to commit together. A named record that is None has been deleted."""

    jobs: dict[int, Job] = {}
    specs: dict[int, JobSpec] = {}
    contents: dict[bytes, bytes] = {}
    runs: dict[tuple[int, int], Run] = {}
    history: list[HistoryEvent] = []
    # By user and request id: when it was answered, and the encoded answer.
    answers: dict[tuple[str, bytes], tuple[float, bytes]] = {}
    server: Server | None = None
    queues: dict[str, Queue | None] = {}
    nodes: dict[str, Node | None] = {}
    tokens: dict[str, Token | None] = {}
    api_tokens: dict[str, ApiToken | None] = {}
    configuration: SchedulerConfig | None = None
    reservations: dict[str, Reservation | None] = {}
    ledgers: dict[str, FairshareUsage | None] = {}
    progress: dict[str, CheckpointProgress | None] = {}
    litter: dict[str, PendingDeletion | None] = {}
    deliveries: dict[str, Delivery | None] = {}
    releases: dict[str, SisterRelease | None] = {}
    damage: dict[str, Damage | None] = {}
    dropped: list[tuple[str, str]] = []  # The kinds and names of unreadable records, to delete.
    # By kind and name. The rules leave these to `store.array_blocks`.
    array_blocks: dict[tuple[str, str], Bounds | None] = {}
    authority: bytes | None = None  # The CA's key and certificate.
    cursors: dict[str, bytes] = {}
    tidying: Pruning | None = None

    def __bool__(self) -> bool:
        return self != _NOTHING


_NOTHING = Changes()


class Snapshot(NamedTuple):
    """What a starting server must hold in memory: nothing that has finished."""

    server: Server
    queues: list[Queue]
    nodes: list[Node]
    tokens: list[Token]
    jobs: Iterable[Job]
    runs: list[Run]
    configuration: SchedulerConfig
    reservations: list[Reservation]
    ledgers: dict[str, FairshareUsage]
    progress: list[CheckpointProgress]
    litter: list[PendingDeletion]
    api_tokens: list[ApiToken]
    deliveries: list[Delivery]
    releases: list[SisterRelease]
    damage: list[Damage]  # All that has ever been found.
    unreadable: list[Damage]  # The named records that are missing from the lists above.
    # By job number: substitutes for the unfinished runs that only the history still knows of.
    missing_runs: Callable[[int], list[Run]]
