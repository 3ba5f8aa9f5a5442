"""The arrays that listings are working through.

An array's record grows with its gaps. To decode it for each page would make a listing quadratic.
"""

from collections.abc import Collection

from torsion.model.job import Job
from torsion.store.interface import Store

_MOST_ARRAYS = 8


class ArrayCache:
    """It gives what the store would. Callers must not change the records."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._arrays: dict[int, Job] = {}
        self._committing: Collection[int] = ()

    def job(self, number: int) -> Job | None:
        job = self._arrays.pop(number, None) or self._store.job(number)
        # During a commit, the store may show the old record or the new one.
        if job and job.array and number not in self._committing:
            self._arrays[number] = job
            if len(self._arrays) > _MOST_ARRAYS:
                del self._arrays[next(iter(self._arrays))]
        return job

    def begin_commit(self, changed_numbers: Collection[int]) -> None:
        self._committing = changed_numbers
        for number in [number for number in self._arrays if number in changed_numbers]:
            del self._arrays[number]

    def end_commit(self) -> None:
        self._committing = ()
