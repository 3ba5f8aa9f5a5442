"""What passes between the server's rules and its store: changes to commit, and a snapshot."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from torsion.model.checkpoint import CheckpointProgress, PendingDeletion
from torsion.model.clock import period_of
from torsion.model.damage import Damage
from torsion.model.delivery import Delivery
from torsion.model.job import Job, JobSpec
from torsion.model.ranges import Bounds
from torsion.model.run import Run
from torsion.model.scheduler_records import FairshareUsage, Reservation, SchedulerConfig
from torsion.model.settings import ApiToken, Node, Queue, Server, Token
from torsion.model.sister_release import SisterRelease
from torsion.model.sweep import RowBlock, TableClaim
from torsion.model.totals import Totals


class HistoryKind(StrEnum):
    """The kinds of history event. The capital letters are TORQUE's accounting record types."""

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
    RESUBMITTED = "r"  # The detail is the id of the job that `torsion rerun` made from this one.
    DEPENDANT_ABORTED = "d"  # The detail is the id of a job that waited for this one.
    NODE_WARNING = "w"  # The detail is the node's name, a space, and the node's warning.

    @property
    def accounted(self) -> bool:
        """Whether an event of this kind is written to the accounting files."""
        return self.isupper()


class HistoryEvent(NamedTuple):
    """One row of a job's history."""

    at: float
    kind: HistoryKind
    number: int
    element: int | None = None
    attempt: int | None = None
    detail: str = ""


class Pruning(NamedTuple):
    """Which old records a commit should remove from listings or delete."""

    unlist_before: float  # qstat stops listing the jobs that finished before this time.
    forget_answers_before: float
    forget_jobs_before: float
    accounted_through: int  # A job is kept if it has history after this sequence number.


class Changes(Struct):
    """The records to commit in one transaction. In a dict, a value of None deletes the record."""

    jobs: dict[int, Job] = {}
    specs: dict[int, JobSpec] = {}
    contents: dict[bytes, bytes] = {}  # Scripts and environments, by digest.
    row_blocks: dict[tuple[bytes, int], RowBlock] = {}  # By table and first row.
    table_claims: dict[tuple[bytes, int], TableClaim] = {}  # By table and job number.
    runs: dict[tuple[int, int], Run] = {}  # By job number and attempt.
    history: list[HistoryEvent] = []
    totals: dict[tuple[int, int], Totals] = {}  # What to add, by period and job number.
    labelling_jobs: dict[int, Job] = {}  # Those of their jobs that are not among `jobs`.
    reassigned: set[int] = set()  # The arrays whose totals now belong to another queue or account.
    # By user and request id: when the request was answered, and the encoded answer.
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
    pending_deletions: dict[str, PendingDeletion | None] = {}
    deliveries: dict[str, Delivery | None] = {}
    releases: dict[str, SisterRelease | None] = {}
    damage: dict[str, Damage | None] = {}
    dropped: list[tuple[str, str]] = []  # The kinds and names of unreadable records, to delete.
    # The blocks of large arrays, by kind and name. `store.array_blocks` fills this, not the rules.
    array_blocks: dict[tuple[str, str], Bounds | None] = {}
    authority: bytes | None = None  # The CA's key and certificate.
    cursors: dict[str, bytes] = {}  # By name: how far accounting, mail and the like have got.
    pruning: Pruning | None = None

    def claim(self, claim: TableClaim) -> None:
        self.table_claims[claim.table, claim.number] = claim

    def add_totals(self, at: float, number: int, more: Totals) -> None:
        key = (period_of(at), number)
        earlier = self.totals.get(key)
        self.totals[key] = earlier.plus(more) if earlier else more

    def __bool__(self) -> bool:
        return self != _NOTHING


_NOTHING = Changes()


class Snapshot(NamedTuple):
    """All that a starting server must hold in memory. That includes nothing that has finished."""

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
    pending_deletions: list[PendingDeletion]
    api_tokens: list[ApiToken]
    deliveries: list[Delivery]
    releases: list[SisterRelease]
    damage: list[Damage]  # All the damage that has ever been found.
    unreadable: list[Damage]  # The records that are too damaged to be in the lists above.
    # Given a job number, returns substitutes for its unfinished runs that only the history lists.
    missing_runs: Callable[[int], list[Run]]
