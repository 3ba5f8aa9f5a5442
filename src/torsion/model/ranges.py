"""Sets of whole numbers whose memory and time depend on their gaps, and not on their size.

A set is stored as its bounds, in rising order. Each range has two: its first number, and the number
after its last. So {1, 2, 3, 7} is (1, 4, 7, 8). The bounds are kept in blocks. A small change
rebuilds one block and shares the others with the old set, so it is cheap even with many gaps.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, islice
from operator import itemgetter, lt

from msgspec import Struct
from msgspec.structs import force_setattr

Bounds = tuple[int, ...]
# A block that grows past this many bounds is split into blocks of half as many.
_MAX_BLOCK_BOUNDS = 256
_BEYOND_ALL = 2**63
_first_bound = itemgetter(0)
_last_bound = itemgetter(-1)


class Ranges(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An immutable set of numbers from 0 up."""

    first_block: Bounds = ()
    later_blocks: tuple[Bounds, ...] = ()
    sizes: tuple[int, ...] = ()  # How many numbers each block holds, if there are several.

    def __post_init__(self) -> None:
        if len(self.first_block) > _MAX_BLOCK_BOUNDS:
            blocks = _split(self.first_block)
            force_setattr(self, "first_block", blocks[0])
            force_setattr(self, "later_blocks", blocks[1:])
            force_setattr(self, "sizes", tuple(map(_size, blocks)))

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> Ranges:
        """Makes a set from spans that may overlap. Each is a start and a stop, as for `range`."""
        nonempty = ((start, stop) for start, stop in spans if start < stop)
        return cls(_union(tuple(chain.from_iterable(nonempty)), ()))

    @classmethod
    def single(cls, number: int) -> Ranges:
        return cls((number, number + 1))

    def __bool__(self) -> bool:
        return bool(self.first_block)

    def __len__(self) -> int:
        return sum(self.sizes) if self.sizes else _size(self.first_block)

    def __contains__(self, number: int) -> bool:
        block = self.first_block
        if self.later_blocks and number >= self.later_blocks[0][0]:
            block = self.later_blocks[bisect_right(self.later_blocks, number, key=_first_bound) - 1]
        return bisect_right(block, number) % 2 == 1

    def __eq__(self, other: object) -> bool:
        """Compares the numbers, because equal sets may be cut into blocks at different places."""
        if self is other:
            return True
        if not isinstance(other, Ranges) or len(self) != len(other):
            return False
        return _joined(self._blocks()) == _joined(other._blocks())

    def __hash__(self) -> int:
        return hash(_joined(self._blocks()))

    def __or__(self, other: Ranges) -> Ranges:
        return self._changed_by(other, _union) if self else other

    def __sub__(self, other: Ranges) -> Ranges:
        return Ranges() if self is other else self._changed_by(other, _difference)

    def __and__(self, other: Ranges) -> Ranges:
        if self is other or not self:
            return self
        if not other:
            return other
        return Ranges(_intersection(self._bounds_near(other), other._bounds_near(self)))

    @property
    def lowest(self) -> int:
        """The lowest number. The set must not be empty."""
        return self.first_block[0]

    @property
    def highest(self) -> int:
        """The highest number. The set must not be empty."""
        return (self.later_blocks[-1] if self.later_blocks else self.first_block)[-1] - 1

    def overlaps(self, other: Ranges) -> bool:
        """Whether the sets share a number. This stops at the first block in which they do."""
        if not self or not other:
            return False
        blocks = self._blocks()
        return any(Ranges(block) & other for block in blocks[_blocks_near(blocks, other)])

    def without(self, number: int) -> Ranges:
        """Removes one number. It is quickest for the lowest, which an array usually starts next."""
        bounds = self.first_block
        if self.later_blocks or not bounds or number != bounds[0]:
            return self - Ranges.single(number)
        return Ranges(bounds[2:] if number + 1 == bounds[1] else (number + 1, *bounds[1:]))

    def spans(self, lowest: int = 0) -> Iterator[tuple[int, int]]:
        """Yields each range's start and stop, leaving out all numbers below `lowest`."""
        blocks = self._blocks()
        for block in islice(blocks, bisect_right(blocks, lowest, key=_last_bound), None):
            skipped = bisect_right(block, lowest) // 2 * 2
            for index in range(skipped, len(block), 2):
                yield max(block[index], lowest), block[index + 1]

    def numbers(self, lowest: int = 0) -> Iterator[int]:
        for start, stop in self.spans(lowest):
            yield from range(start, stop)

    def nth(self, rank: int) -> int | None:
        """Returns the number that has `rank` others below it, or None if the set is too small."""
        for block, size in zip(self._blocks(), self._sizes(), strict=True):
            if rank >= size:
                rank -= size
                continue
            for start, stop in zip(block[::2], block[1::2], strict=True):
                if rank < stop - start:
                    return start + rank
                rank -= stop - start
        return None

    def count_below(self, number: int) -> int:
        blocks = self._blocks()
        whole_blocks = bisect_right(blocks, number, key=_last_bound)
        count = sum(self._sizes()[:whole_blocks])
        if whole_blocks < len(blocks):
            block = blocks[whole_blocks]
            below = block[: bisect_left(block, number)]
            count += _size((*below, number) if len(below) % 2 else below)
        return count

    def _blocks(self) -> tuple[Bounds, ...]:
        return (self.first_block, *self.later_blocks) if self else ()

    def _sizes(self) -> tuple[int, ...]:
        return self.sizes or tuple(map(_size, self._blocks()))

    def _bounds_near(self, other: Ranges) -> Bounds:
        """Returns the bounds of only those blocks that could meet the other set."""
        if not self.later_blocks:
            return self.first_block
        blocks = self._blocks()
        return _joined(blocks[_blocks_near(blocks, other)])

    def _changed_by(self, other: Ranges, combine: Callable[[Bounds, Bounds], Bounds]) -> Ranges:
        """Combines two sets, and rebuilds only the blocks that the other set could meet."""
        if not self or not other:
            return self
        theirs = other._bounds_near(self) if combine is _difference else _joined(other._blocks())
        if not self.later_blocks:
            return Ranges(combine(self.first_block, theirs))
        blocks = list(self._blocks())
        sizes = list(self.sizes)
        near = _blocks_near(blocks, other)
        rebuilt = _split(combine(_joined(blocks[near]), theirs))
        blocks[near] = rebuilt
        sizes[near] = map(_size, rebuilt)
        if len(blocks) <= 1:
            return Ranges(_joined(blocks))
        return Ranges(blocks[0], tuple(blocks[1:]), tuple(sizes))


def _blocks_near(blocks: list[Bounds] | tuple[Bounds, ...], other: Ranges) -> slice:
    """Returns the blocks that the other set's extent overlaps or touches, and at least one."""
    start = min(bisect_left(blocks, other.lowest, key=_last_bound), len(blocks) - 1)
    stop = bisect_right(blocks, other.highest + 1, key=_first_bound)
    return slice(start, max(stop, start + 1))


def _joined(blocks: Iterable[Bounds]) -> Bounds:
    return tuple(chain.from_iterable(blocks))


def _split(bounds: Bounds) -> tuple[Bounds, ...]:
    length = _MAX_BLOCK_BOUNDS if len(bounds) <= _MAX_BLOCK_BOUNDS else _MAX_BLOCK_BOUNDS // 2
    return tuple(bounds[start : start + length] for start in range(0, len(bounds), length))


def _size(bounds: Bounds) -> int:
    return sum(bounds[1::2]) - sum(bounds[::2])


# Union and intersection sort the starts of both sets, and separately their stops. If start n + 1
# comes after stop n, neither set has the numbers between them. If it comes before, both sets do.


def _union(ours: Bounds, theirs: Bounds) -> Bounds:
    starts = sorted(ours[::2] + theirs[::2])
    stops = sorted(ours[1::2] + theirs[1::2])
    if not starts:
        return ()
    gaps = _nonempty_spans(stops[:-1], starts[1:])
    return (starts[0], *gaps, stops[-1])


def _intersection(ours: Bounds, theirs: Bounds) -> Bounds:
    starts = sorted(ours[::2] + theirs[::2])
    stops = sorted(ours[1::2] + theirs[1::2])
    return _nonempty_spans(starts[1:], stops[:-1])


def _difference(ours: Bounds, theirs: Bounds) -> Bounds:
    complement = (-_BEYOND_ALL, *theirs, _BEYOND_ALL)
    return _intersection(ours, complement)


def _nonempty_spans(starts: list[int], stops: list[int]) -> Bounds:
    """Pairs starts with stops, and drops the empty pairs. The loops run in C, for large sets."""
    spans = zip(starts, stops, strict=True)
    return tuple(chain.from_iterable(compress(spans, map(lt, starts, stops))))
