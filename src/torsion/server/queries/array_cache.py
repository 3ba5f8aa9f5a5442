"""A cache of the arrays that listings are paging through.

An array's record grows with the number of gaps in its indices. Decoding it again for each page
would make a listing take quadratic time.
"""

from collections.abc import Collection

from torsion.model.job import Job
from torsion.store.interface import Store

_MAX_ARRAYS = 8


class ArrayCache:
    """Returns the same committed jobs as the store. Callers must not change the records."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._arrays: dict[int, Job] = {}  # The least recently used is first.
        self._committing: Collection[int] = ()

    def job(self, number: int) -> Job | None:
        job = self._arrays.pop(number, None) or self._store.job(number)
        # While a job is being committed, the store may show its old record or its new one.
        if job and job.array and number not in self._committing:
            self._arrays[number] = job
            if len(self._arrays) > _MAX_ARRAYS:
                del self._arrays[next(iter(self._arrays))]
        return job

    def begin_commit(self, changed_numbers: Collection[int]) -> None:
        self._committing = changed_numbers
        for number in list(self._arrays):
            if number in changed_numbers:
                del self._arrays[number]

    def end_commit(self) -> None:
        self._committing = ()
