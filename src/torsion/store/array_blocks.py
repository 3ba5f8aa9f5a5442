"""Storing an unfinished array that has many gaps in several rows.

An array's record is stored again whenever an element starts or ends. If it held all its ranges, a
run through the array would cost the square of its gaps. So the record keeps only the first block of
each set of ranges. Each later block is a row of `objects`, which is written when it changes.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from torsion.model.array import Array
from torsion.model.job import Job
from torsion.model.ranges import Bounds, Ranges
from torsion.model.records import Changes

KIND_PREFIX = "ranges of "
# By the row's name. None for one that is stored, but whose content is not known.
_Blocks = dict[str, Bounds | None]


def kind_for(number: int) -> str:
    return f"{KIND_PREFIX}{number}"


class ArrayBlocks:
    """Knows which blocks are stored, provided that every batch that it has split is committed."""

    def __init__(self, stored_rows: Iterable[tuple[str, str]]) -> None:
        """Each row is given by its kind and name."""
        self._stored: dict[int, _Blocks] = {}
        for kind, name in stored_rows:
            if (number := kind.removeprefix(KIND_PREFIX)).isdecimal():
                self._stored.setdefault(int(number), {})[name] = None
        # By job, then set: the later blocks as they were last split off.
        self._latest: dict[int, dict[str, tuple[Bounds, ...]]] = {}

    def split(self, changes: Changes) -> Changes:
        """The same changes as they are to be stored."""
        jobs: dict[int, Job] = {}
        rows: dict[tuple[str, str], Bounds | None] = {}
        for number, job in changes.jobs.items():
            if job.array is None:
                continue
            sets = _sets_of(job.array) if job.live else {}
            large = {name: ranges for name, ranges in sets.items() if ranges.later_blocks}
            later_blocks = {name: ranges.later_blocks for name, ranges in large.items()}
            # Mostly only a first block has changed, and the others need not be compared.
            if (large or number in self._stored) and later_blocks != self._latest.get(number):
                self._latest[number] = later_blocks
                changed = self._changed_rows(number, large)
                rows |= {(kind_for(number), name): block for name, block in changed.items()}
            if large:
                jobs[number] = replace(job, array=_mapped(job.array, _without_later_blocks))
            else:
                self._latest.pop(number, None)
        if not jobs and not rows:
            return changes
        return replace(changes, jobs=changes.jobs | jobs, array_blocks=rows)

    def _changed_rows(self, number: int, sets: dict[str, Ranges]) -> _Blocks:
        """None for a row to delete."""
        stored = self._stored.pop(number, {})
        wanted: _Blocks = {
            f"{name} {block[0]}": block
            for name, ranges in sets.items()
            for block in ranges.later_blocks
        }
        if wanted:
            self._stored[number] = wanted
        changed = {name: block for name, block in wanted.items() if stored.get(name) is not block}
        return changed | dict.fromkeys(stored.keys() - wanted.keys())


def is_split(array: Array) -> bool:
    return any(ranges.sizes and not ranges.later_blocks for ranges in _sets_of(array).values())


def joined(array: Array, rows: dict[str, Bounds]) -> Array:
    """Raises ValueError if the blocks do not fit the record."""

    def with_later_blocks(set_name: str, ranges: Ranges) -> Ranges:
        if ranges.later_blocks or not ranges.sizes:
            return ranges
        blocks = sorted(block for name, block in rows.items() if name.startswith(f"{set_name} "))
        if len(blocks) + 1 != len(ranges.sizes):
            raise ValueError("some of the ranges of its elements are missing")
        return replace(ranges, later_blocks=tuple(blocks))

    return _mapped(array, with_later_blocks)


def _sets_of(array: Array) -> dict[str, Ranges]:
    sets = {"every": array.every, "waiting": array.waiting, "saved": array.saved}
    if array.unheld is not None:
        sets["unheld"] = array.unheld
    return sets | array.holds


def _mapped(array: Array, change: Callable[[str, Ranges], Ranges]) -> Array:
    sets = {name: change(name, ranges) for name, ranges in _sets_of(array).items()}
    holds = {kind: sets.pop(kind) for kind in array.holds}
    return replace(array, holds=holds, **sets)


def _without_later_blocks(_: str, ranges: Ranges) -> Ranges:
    return replace(ranges, later_blocks=()) if ranges.later_blocks else ranges
