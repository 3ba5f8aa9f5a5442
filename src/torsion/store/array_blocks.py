"""Storing an unfinished array that has many gaps in several rows.

An array's record is stored again whenever an element starts or ends. If it held all its ranges, a
run through the array would cost the square of its gaps. So the record keeps only the first block of
each set of ranges. Each later block is a row of `objects`, which is written when it changes.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from torsion.model.changes import Changes
from torsion.model.job import Job
from torsion.model.job_array import JobArray
from torsion.model.ranges import Bounds, Ranges

KIND_PREFIX = "ranges of "
# By the row's name. None for one that is stored, but whose content is not known.
_Blocks = dict[str, Bounds | None]
# By the set's name, for each set that has any.
LaterBlocks = dict[str, tuple[Bounds, ...]]


def kind_for(number: int) -> str:
    return f"{KIND_PREFIX}{number}"


class ArrayBlocks:
    """Knows which blocks a store has, so that it writes only new ones and need not read any."""

    def __init__(self) -> None:
        self._stored: dict[int, _Blocks] = {}
        # Each by job. A job is in one of them at most.
        self._committed: dict[int, LaterBlocks] = {}
        self._committing: dict[int, LaterBlocks] = {}

    def reset(self, stored_rows: Iterable[tuple[str, str]]) -> None:
        """As the store is loaded. Each row is given by its kind and name."""
        self._stored, self._committed, self._committing = {}, {}, {}
        for kind, name in stored_rows:
            if (number := kind.removeprefix(KIND_PREFIX)).isdecimal():
                self._stored.setdefault(int(number), {})[name] = None

    def note_loaded(self, job: Job) -> None:
        if job.array and job.number in self._stored and not job.set_aside:
            self._committed[job.number] = _later_blocks(job.array)

    def committed(self, number: int) -> LaterBlocks | None:
        """None if they are not known, as while a commit changes them."""
        return self._committed.get(number)

    def split(self, changes: Changes) -> Changes:
        """The same changes as they are to be stored."""
        jobs: dict[int, Job] = {}
        rows: dict[tuple[str, str], Bounds | None] = {}
        for number, job in changes.jobs.items():
            if job.array is None:
                continue
            later = _later_blocks(job.array) if job.live else {}
            # Mostly only a first block has changed, and the others need not be looked at.
            if (later or number in self._stored) and later != self._committed.get(number):
                self._committed.pop(number, None)
                self._committing[number] = later
                changed = self._changed_rows(number, later)
                rows |= {(kind_for(number), name): block for name, block in changed.items()}
            if later:
                jobs[number] = replace(job, array=_mapped(job.array, _without_later_blocks))
        if not jobs and not rows:
            return changes
        return replace(changes, jobs=changes.jobs | jobs, array_blocks=rows)

    def end_commit(self) -> None:
        """The batch that was last split is committed. If it failed, load the store again."""
        if self._committing:
            self._committed |= {number: each for number, each in self._committing.items() if each}
            self._committing = {}

    def _changed_rows(self, number: int, later: LaterBlocks) -> _Blocks:
        """None for a row to delete."""
        stored = self._stored.pop(number, {})
        wanted: _Blocks = {
            f"{name} {block[0]}": block for name, blocks in later.items() for block in blocks
        }
        if wanted:
            self._stored[number] = wanted
        changed = {name: block for name, block in wanted.items() if stored.get(name) is not block}
        return changed | dict.fromkeys(stored.keys() - wanted.keys())


def is_split(array: JobArray) -> bool:
    return any(ranges.sizes and not ranges.later_blocks for ranges in _sets_of(array).values())


def by_set(rows: dict[str, Bounds]) -> LaterBlocks:
    """From the blocks by their rows' names."""
    found: dict[str, list[Bounds]] = {}
    for name, block in rows.items():
        found.setdefault(name.partition(" ")[0], []).append(block)
    return {name: tuple(sorted(blocks)) for name, blocks in found.items()}


def joined(array: JobArray, later: LaterBlocks) -> JobArray:
    """Raises ValueError if the blocks do not fit the record."""

    def with_later_blocks(set_name: str, ranges: Ranges) -> Ranges:
        if ranges.later_blocks or not ranges.sizes:
            return ranges
        blocks = later.get(set_name, ())
        if len(blocks) + 1 != len(ranges.sizes):
            raise ValueError("some of the ranges of its elements are missing")
        return replace(ranges, later_blocks=blocks)

    return _mapped(array, with_later_blocks)


def _later_blocks(array: JobArray) -> LaterBlocks:
    return {name: each.later_blocks for name, each in _sets_of(array).items() if each.later_blocks}


def _sets_of(array: JobArray) -> dict[str, Ranges]:
    sets = {"every": array.every, "waiting": array.waiting, "saved": array.saved}
    if array.unheld is not None:
        sets["unheld"] = array.unheld
    return sets | array.holds


def _mapped(array: JobArray, change: Callable[[str, Ranges], Ranges]) -> JobArray:
    sets = {name: change(name, ranges) for name, ranges in _sets_of(array).items()}
    holds = {kind: sets.pop(kind) for kind in array.holds}
    return replace(array, holds=holds, **sets)


def _without_later_blocks(_: str, ranges: Ranges) -> Ranges:
    return replace(ranges, later_blocks=()) if ranges.later_blocks else ranges
