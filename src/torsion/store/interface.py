"""What the server needs from a database."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torsion.model.changes import Changes, HistoryEvent, Pruning, Snapshot
from torsion.model.damage import Damage
from torsion.model.job import Job, JobSpec
from torsion.model.run import Run
from torsion.model.settings import Server
from torsion.store.array_blocks import ArrayBlocks


class StoreError(Exception):
    """After one of these in a commit, nobody knows whether that commit took effect."""


class StoreAway(StoreError):
    """The database cannot be reached just now."""


class StoreDamaged(StoreError):
    """Something that was stored cannot be read back, and trying again will not help."""


class ListedJob(NamedTuple):
    job: Job
    name: str
    last_run: Run | None  # None for an array.


class SearchFilter(NamedTuple):
    """What is empty lets all through. `text` is a part of a name, or a whole user or account."""

    text: str = ""
    states: str = ""
    user: str = ""
    queue: str = ""


# A job's number, queue, state and end, and whether it is an array.
ListedState = tuple[int, str, str, float | None, bool]
# An entry with its rising sequence number, and the run that it names.
Told = tuple[int, HistoryEvent, Run | None]


class Source(Protocol):
    def dump(self, table: str) -> Iterator[Sequence[tuple[Any, ...]]]:
        """All its rows, some at a time."""

    def last_sequence(self) -> int:
        """Of the history, even if that entry is gone."""


class Store(Source, Protocol):
    """Reads see only what is committed. Each is short, because the event loop waits for it.

    For a job, submission or run whose record cannot be read, they give a substitute that says so.
    """

    title: str  # For messages. It holds no password.
    epoch: int  # It rises with each change of leader.

    def leads(self) -> bool:
        """Whether it is certain, just now, that no other server has taken over."""

    def is_empty(self) -> bool: ...

    def server(self) -> Server | None: ...

    def fill(self, source: Source) -> None:
        """Replaces all that it holds, in one transaction."""

    def load(self) -> Snapshot | None:
        """None if nothing was ever committed."""

    def prepare(self, changes: Changes) -> Callable[[], None]:
        """Copies the changes as they are now, and returns the call that commits them durably.

        That call may run in another thread, beside reads, but never beside another commit.
        """

    def one_moment(self) -> AbstractContextManager[None]:
        """Reads within this all see the same commit."""

    def job(self, number: int) -> Job | None: ...

    def jobs(self, numbers: Collection[int]) -> dict[int, tuple[Job, JobSpec]]: ...

    def are_arrays(self, numbers: Collection[int]) -> dict[int, bool]: ...

    def spec(self, number: int) -> JobSpec: ...

    def content(self, digest: bytes) -> bytes:
        """Raises StoreDamaged if it is not exactly what was stored."""

    def take_damage(self) -> list[Damage]:
        """The unreadable records that reads have met since the last call."""

    @property
    def array_blocks(self) -> ArrayBlocks:
        """Each batch must be split by it before it is prepared."""

    def last_run(self, number: int, element: int | None) -> Run | None: ...

    def run(self, number: int, element: int | None, attempt: int) -> Run | None: ...

    def element_runs(self, number: int, lowest: int, highest: int) -> dict[int, Run]:
        """The last run of each element in this range of indices that has had one."""

    def last_runs(self, number: int, elements: list[int]) -> dict[int, Run]:
        """The last run of each of these elements that has had one."""

    def started_elements(self, number: int, lowest: int, limit: int, *, live: bool) -> list[int]:
        """Rising from `lowest`: the elements that have had a run, or with `live` have one now."""

    def specs(self, numbers: list[int]) -> dict[int, JobSpec]: ...

    def listed_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        """By number from `lowest`: the jobs that are unfinished or finished lately."""

    def remembered_jobs(self, lowest: int, finished_after: float, limit: int) -> list[ListedJob]:
        """The same, with those that have left the listing."""

    def ended_jobs(
        self, lowest: int, highest: int, finished_after: float, limit: int
    ) -> list[ListedJob]:
        """Of those, the complete ones and all arrays."""

    def search(self, sieve: SearchFilter, lowest: int, highest: int, limit: int) -> list[ListedJob]:
        """Downward from `highest`. It may find more than the sieve lets through."""

    def number_from(self, lowest: int) -> int | None:
        """The next that a job has. Numbering can jump, so a scan must step over the gaps."""

    def number_up_to(self, highest: int, *, listed: bool = False) -> int | None:
        """With `listed`, only of the jobs that may still be listed."""

    def listed_states(self, lowest: int, limit: int) -> list[ListedState]:
        """By number from `lowest`: the jobs that may still be listed."""

    def history(self, after: int, limit: int) -> list[Told]: ...

    def history_of(self, number: int, element: int | None, after: int, limit: int) -> list[Told]:
        """An element's includes what befell its array as a whole."""

    def mail_due(self, after: int, limit: int) -> list[Told]: ...

    def is_untidy(self, tidying: Pruning) -> bool:
        """Whether it has more to delete."""

    def answer(self, user: str, request_id: bytes) -> bytes | None: ...

    def cursor(self, name: str) -> bytes | None: ...

    def authority(self) -> bytes:
        """The key and certificate of a shared cluster's CA."""

    def shortage(self) -> str:
        """Why there is no room for new jobs, or empty if there is."""

    def close(self) -> None: ...
