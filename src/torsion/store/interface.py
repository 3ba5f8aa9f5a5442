"""What the server needs from a database."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torsion.model.job import Job, Spec
from torsion.model.records import Changes, Entry, Snapshot
from torsion.model.run import Run


class StoreError(Exception):
    """After one of these in a commit, nobody knows whether that commit took effect."""


class Listed(NamedTuple):
    job: Job
    name: str
    last_run: Run | None  # None for an array.


class Store(Protocol):
    """Reads see only what is committed. Each is short, because the event loop waits for it."""

    def load(self) -> Snapshot | None:
        """None if nothing was ever committed."""

    def prepare(self, changes: Changes) -> Callable[[], None]:
        """Copies the changes as they are now, and returns the call that commits them durably.

        That call may run in another thread, beside reads, but never beside another commit.
        """

    def one_moment(self) -> AbstractContextManager[None]:
        """Reads within this all see the same commit."""

    def job(self, number: int) -> Job | None: ...

    def spec(self, number: int) -> Spec: ...

    def content(self, digest: bytes) -> bytes: ...

    def last_run(self, number: int, element: int | None) -> Run | None: ...

    def element_runs(self, number: int, lowest: int, highest: int) -> dict[int, Run]:
        """The last run of each element in this range of indices that has had one."""

    def listed_jobs(self, lowest: int, finished_after: float, limit: int) -> list[Listed]:
        """By number from `lowest`: the jobs that are unfinished or finished lately."""

    def job_counts(self, finished_after: float) -> dict[tuple[str, str], int]:
        """Of those jobs, how many there are by queue and state."""

    def history(self, after: int, limit: int) -> list[tuple[int, Entry, Run | None]]:
        """Entries with their rising sequence numbers, and the runs that they name."""

    def answer(self, user: str, request_id: bytes) -> bytes | None: ...

    def cursor(self, name: str) -> bytes | None: ...

    def authority(self) -> bytes:
        """The key and certificate of a shared cluster's CA."""

    def shortage(self) -> str:
        """Why there is no room for new jobs, or empty if there is."""

    def close(self) -> None: ...
