"""Storing an unfinished array that has many gaps in several rows.

An array has several sets of elements, such as those that wait and those that are held. Each set is
a list of ranges, which is divided into blocks.

The array's record is stored again whenever an element starts or ends. If the record held all the
ranges, the cost of running the array would grow with the square of the number of gaps. The record
therefore keeps only the first block of each set. Each later block is a row in `objects`, which is
written only when that block changes. The row's kind names the job, and the row's name consists of
the set's name and the block's first bound.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from torsion.model.changes import Changes
from torsion.model.job import Job
from torsion.model.job_array import JobArray
from torsion.model.ranges import Bounds, Ranges

KIND_PREFIX = "ranges of "
# The fields of an array that are one set each. Their names are stored, so they must not change.
_PLAIN_SETS = ("every", "waiting", "saved", "failed", "killed", "skipped", "raised")
# One array's blocks, by the names of their rows.
_BlocksByRow = dict[str, Bounds | None]
# One array's blocks after the first, by the name of their set. A set that has none is left out.
LaterBlocks = dict[str, tuple[Bounds, ...]]


def kind_for(number: int) -> str:
    """Returns the kind of the rows in `objects` that hold this job's blocks."""
    return f"{KIND_PREFIX}{number}"


class ArrayBlocks:
    """Tracks a store's blocks, so that only changed blocks are written and few need to be read."""

    def __init__(self) -> None:
        # The rows that each job has. A block is None if only the existence of its row is known.
        self._stored: dict[int, _BlocksByRow] = {}
        # Each job's blocks, as committed or as being committed. A job is never in both tables.
        self._committed: dict[int, LaterBlocks] = {}
        self._committing: dict[int, LaterBlocks] = {}

    def reset(self, stored_rows: Iterable[tuple[str, str]]) -> None:
        """Starts afresh when the store is loaded, given the kind and name of each block's row."""
        self._stored = {}
        self._committed = {}
        self._committing = {}
        for kind, name in stored_rows:
            number = kind.removeprefix(KIND_PREFIX)
            if number.isdecimal():
                self._stored.setdefault(int(number), {})[name] = None

    def note_loaded(self, job: Job) -> None:
        """Remembers the blocks of an array that has just been read from the store."""
        if job.array and job.number in self._stored and not job.set_aside:
            self._committed[job.number] = _later_blocks(job.array)

    def committed(self, number: int) -> LaterBlocks | None:
        """Returns a job's committed blocks, or None if they are unknown or are being changed."""
        return self._committed.get(number)

    def split(self, changes: Changes) -> Changes:
        """Returns the changes as they are to be stored, with later blocks moved into rows."""
        trimmed_jobs: dict[int, Job] = {}
        rows: dict[tuple[str, str], Bounds | None] = {}
        for number, job in changes.jobs.items():
            if job.array is None:
                continue
            later = _later_blocks(job.array) if job.live else {}
            needs_rows = bool(later) or number in self._stored
            # Usually only a first block has changed, and the rows can stay as they are.
            if needs_rows and later != self._committed.get(number):
                self._committed.pop(number, None)
                self._committing[number] = later
                for name, block in self._changed_rows(number, later).items():
                    rows[kind_for(number), name] = block
            if later:
                trimmed_array = _map_sets(job.array, _without_later_blocks)
                trimmed_jobs[number] = replace(job, array=trimmed_array)
        if not trimmed_jobs and not rows:
            return changes
        return replace(changes, jobs=changes.jobs | trimmed_jobs, array_blocks=rows)

    def end_commit(self) -> None:
        """Notes that the batch that was last split has been committed.

        After a commit that failed, the caller must load the store again instead.
        """
        if self._committing:
            for number, later in self._committing.items():
                if later:
                    self._committed[number] = later
            self._committing = {}

    def _changed_rows(self, number: int, later: LaterBlocks) -> _BlocksByRow:
        """Notes a job's new blocks, and returns the rows to write, with None for each to delete."""
        stored = self._stored.pop(number, {})
        wanted: _BlocksByRow = {}
        for set_name, blocks in later.items():
            for block in blocks:
                wanted[f"{set_name} {block[0]}"] = block
        if wanted:
            self._stored[number] = wanted
        changed = {name: block for name, block in wanted.items() if stored.get(name) is not block}
        deleted: _BlocksByRow = dict.fromkeys(stored.keys() - wanted.keys())
        return changed | deleted


def is_split(array: JobArray) -> bool:
    """Returns whether a decoded array lacks blocks, because they are stored in other rows."""
    return any(ranges.sizes and not ranges.later_blocks for ranges in _sets_of(array).values())


def group_by_set(blocks_by_row: dict[str, Bounds]) -> LaterBlocks:
    """Sorts the blocks that were read from an array's rows into their sets."""
    blocks_by_set: dict[str, list[Bounds]] = {}
    for row_name, block in blocks_by_row.items():
        set_name = row_name.partition(" ")[0]
        blocks_by_set.setdefault(set_name, []).append(block)
    return {set_name: tuple(sorted(blocks)) for set_name, blocks in blocks_by_set.items()}


def joined(array: JobArray, later: LaterBlocks) -> JobArray:
    """Returns the array with its later blocks put back. Raises ValueError if they do not fit."""

    def with_later_blocks(set_name: str, ranges: Ranges) -> Ranges:
        if ranges.later_blocks or not ranges.sizes:
            return ranges
        blocks = later.get(set_name, ())
        if len(blocks) + 1 != len(ranges.sizes):
            raise ValueError("some of the ranges of its elements are missing")
        return replace(ranges, later_blocks=blocks)

    return _map_sets(array, with_later_blocks)


def _later_blocks(array: JobArray) -> LaterBlocks:
    sets = _sets_of(array)
    return {name: ranges.later_blocks for name, ranges in sets.items() if ranges.later_blocks}


def _sets_of(array: JobArray) -> dict[str, Ranges]:
    """Returns the array's sets of elements, by name."""
    sets = {name: getattr(array, name) for name in _PLAIN_SETS}
    for position, cancellation in enumerate(array.cancellations):
        sets[f"cancelled{position}"] = cancellation.positions
    if array.unheld is not None:
        sets["unheld"] = array.unheld
    return sets | array.holds


def _map_sets(array: JobArray, change: Callable[[str, Ranges], Ranges]) -> JobArray:
    """Returns a copy of the array in which `change` has been applied to each set of elements."""
    sets = {name: change(name, ranges) for name, ranges in _sets_of(array).items()}
    return replace(
        array,
        **{name: sets[name] for name in _PLAIN_SETS},
        cancellations=[
            replace(cancellation, positions=sets[f"cancelled{position}"])
            for position, cancellation in enumerate(array.cancellations)
        ],
        unheld=sets.get("unheld"),
        holds={kind: sets[kind] for kind in array.holds},
    )


def _without_later_blocks(_set_name: str, ranges: Ranges) -> Ranges:
    return replace(ranges, later_blocks=()) if ranges.later_blocks else ranges
