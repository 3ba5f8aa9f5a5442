"""The interface that the server uses for its store, whichever database holds it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torsion.model.changes import Changes, HistoryEvent, HistoryKind, Pruning, Snapshot
from torsion.model.damage import Damage
from torsion.model.job import Job, JobSpec
from torsion.model.outcome_kind import OutcomeKind
from torsion.model.run import Run
from torsion.model.settings import Server
from torsion.model.sweep import RowBlock
from torsion.model.totals import Credentials, Totals
from torsion.store.array_blocks import ArrayBlocks


class StoreError(Exception):
    """The store could not be read or written.

    If a commit raises this error, the commit may or may not have taken effect.
    """


class StoreAway(StoreError):
    """The database cannot be used at the moment, but a later attempt may succeed."""


class StoreDamaged(StoreError):
    """Something that was stored cannot be read back, and trying again will not help."""


class ListedJob(NamedTuple):
    """A job, with the other facts that a listing needs."""

    job: Job
    name: str
    last_run: Run | None  # None for an array.


class SearchFilter(NamedTuple):
    """The conditions of a search for jobs. An empty condition matches every job."""

    # A job must match one of these three, unless they are all empty.
    name_part: str = ""
    user_or_account: str = ""
    possible_node: str = ""

    states: str = ""  # The letters of the states to include. An array may be in any state.
    user: str = ""
    queue: str = ""
    node: str = ""
    outcomes: Sequence[OutcomeKind] = ()
    ended_after: float = 0.0


class StateCount(NamedTuple):
    """Some jobs that are alike in these columns. An array always has a row to itself."""

    queue: str
    state: str
    finished_at: float | None
    array_number: int | None
    jobs: int
    highest_number: int


# The period and the job number that a row of `totals` belongs to.
TotalsKey = tuple[int, int]
# A history event's sequence number, the event, and the run that the event refers to.
HistoryRow = tuple[int, HistoryEvent, Run | None]


class RowSource(Protocol):
    """Something whose rows can be copied into a store, such as another store."""

    def dump(self, table: str) -> Iterator[Sequence[tuple[Any, ...]]]:
        """Yields all the rows of a table, a page at a time."""

    def last_sequence(self) -> int:
        """Returns the last sequence number in the history, even if that event has been deleted."""


class Store(RowSource, Protocol):
    """The durable record of a cluster's settings, jobs, runs and history.

    A read sees only what has been committed. Every read must be short, because the server's event
    loop waits for it.

    If the record of a job, a spec or a run cannot be read, a read returns a substitute that says
    so, and `take_damage` reports the damage.
    """

    title: str  # How messages name the store. It contains no password.
    epoch: int  # This number rises with each change of leader.

    # The store as a whole.

    def leads(self) -> bool:
        """Returns whether it is certain, at this moment, that no other server has taken over."""

    def is_empty(self) -> bool: ...

    def server(self) -> Server | None:
        """Returns the server's own record, or None if the store is empty."""

    def load(self) -> Snapshot | None:
        """Returns what a starting server holds in memory, or None if the store is empty."""

    def one_moment(self) -> AbstractContextManager[None]:
        """Returns a context in which all reads see the same commit."""

    def take_damage(self) -> list[Damage]:
        """Returns the unreadable records that reads have met since the last call."""

    def shortage(self) -> str:
        """Returns why there is no space for new jobs, or an empty string if there is space."""

    def close(self) -> None: ...

    # Writing.

    def prepare(self, changes: Changes) -> Callable[[], None]:
        """Copies the changes as they are now, and returns a function that commits them durably.

        The function may run in another thread, at the same time as reads, but never at the same
        time as another commit.
        """

    @property
    def array_blocks(self) -> ArrayBlocks:
        """The object whose `split` each batch of changes must go through before `prepare`."""

    def fill(self, source: RowSource) -> None:
        """Replaces everything in the store with the source's rows, in one transaction."""

    def has_more_to_prune(self, pruning: Pruning) -> bool:
        """Returns whether a commit with this pruning would still find jobs to unlist or delete."""

    # Jobs, by number.

    def job(self, number: int) -> Job | None: ...

    def jobs(self, numbers: Collection[int]) -> dict[int, tuple[Job, JobSpec]]:
        """Returns the record and the spec of each of these jobs that exists."""

    def are_arrays(self, numbers: Collection[int]) -> dict[int, bool]:
        """Returns, for each of these jobs that exists, whether it is an array."""

    def spec(self, number: int) -> JobSpec: ...

    def specs(self, numbers: list[int]) -> dict[int, JobSpec]: ...

    def content(self, digest: bytes) -> bytes:
        """Returns the script or the set of variables that has this SHA-256.

        Raises StoreDamaged if the content is missing or is not exactly what was stored.
        """

    def related_jobs(self, number: int, kind: HistoryKind, limit: int) -> list[int]:
        """Returns the jobs that this job's latest events of that kind name, oldest first."""

    # The tables of sweeps.

    def row_block(self, table: bytes, row: int) -> RowBlock:
        """Returns the last block that starts at this row or before. Raises StoreDamaged."""

    def value_count(self, table: bytes) -> int:
        """Returns how many values the table's blocks have in all."""

    def similar_sweeps(self, fingerprint: bytes, lowest: int, limit: int) -> list[int]:
        """Returns the numbers of the sweeps that have this fingerprint, from `lowest` upward."""

    # Runs.

    def last_run(self, number: int, element: int | None) -> Run | None: ...

    def run(self, number: int, element: int | None, attempt: int) -> Run | None: ...

    def attempts(self, number: int, element: int | None, limit: int) -> list[Run]:
        """Returns the latest runs of a job or an element, oldest first."""

    def element_runs(self, number: int, lowest: int, highest: int) -> dict[int, Run]:
        """Returns the last run of each element from `lowest` to `highest` that has had a run."""

    def last_runs(self, number: int, elements: list[int]) -> dict[int, Run]:
        """Returns the last run of each of these elements that has had a run."""

    def elements_maybe_on(self, number: int, lowest: int, highest: int, node: str) -> list[int]:
        """Returns, in order, the elements in this range that have had a run on the node.

        It may return others too.
        """

    def started_elements(self, number: int, lowest: int, limit: int, *, live: bool) -> list[int]:
        """Returns the indices of the elements that have had a run, in order from `lowest`.

        With `live`, it returns only those that have an unfinished run.
        """

    # Listings. Each of these but `search` returns jobs in order of number, starting at `lowest`.

    def listed_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        """Returns the listed jobs that are unfinished, or that finished after the given time."""

    def remembered_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        """Returns the same as `listed_jobs`, but includes the jobs that are no longer listed."""

    def ended_jobs(
        self, lowest: int, highest: int, finished_after: float, limit: int
    ) -> list[ListedJob]:
        """Returns the same as `remembered_jobs`, but only complete jobs and arrays in any state."""

    def count_states(self, lowest: int, limit: int) -> list[StateCount]:
        """Counts the next `limit` jobs that may still be listed, and decodes no record."""

    def search(
        self, search_filter: SearchFilter, lowest: int, highest: int, limit: int
    ) -> list[ListedJob]:
        """Returns the jobs that may match the filter, from number `highest` downward.

        The result may include jobs that do not match, so the caller must check each one.
        """

    # Job numbers can jump ahead, so a scan uses these two methods to step over the gaps.

    def number_from(self, lowest: int) -> int | None:
        """Returns the first number that a job has, from `lowest` upward."""

    def number_up_to(self, highest: int, *, listed: bool = False) -> int | None:
        """Returns the last number that a job has, up to `highest`.

        With `listed`, only the jobs that may still be listed count.
        """

    # The history. Each of these returns events in order, from after the sequence number `after`.

    def history(self, after: int, limit: int) -> list[HistoryRow]: ...

    def history_of(
        self, number: int, element: int | None, after: int, limit: int
    ) -> list[HistoryRow]:
        """Returns one job's events. An element's events include those of its array as a whole."""

    def mail_due(self, after: int, limit: int) -> list[HistoryRow]:
        """Returns the events that call for mail to be sent."""

    # The totals.

    def totals_from(
        self, first: TotalsKey, until: float, limit: int
    ) -> tuple[dict[Credentials, Totals], TotalsKey | None]:
        """Adds up `limit` rows at most, without purged jobs. Also returns the next row's key."""

    def totals_by_period(self, number: int) -> dict[int, Totals]:
        """Returns one job's totals, even if it is purged."""

    def first_totals_key(self, since: float) -> TotalsKey | None:
        """Returns the first period from this time on that has totals, and its lowest job number."""

    # Other records.

    def answer(self, user: str, request_id: bytes) -> bytes | None:
        """Returns the encoded reply that this request got before, if it is a repeat."""

    def cursor(self, name: str) -> bytes | None:
        """Returns a small value that the server saved, such as the mailer's place in history."""

    def authority(self) -> bytes:
        """Returns the key and certificate of a shared cluster's CA."""
