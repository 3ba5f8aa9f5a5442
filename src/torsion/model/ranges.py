"""Sets of whole numbers that cost by their gaps, not by their size."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct


class Ranges(Struct, frozen=True, array_like=True):
    # Rising, in pairs: each range's first number, then the one after its last.
    bounds: tuple[int, ...] = ()

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> Ranges:
        bounds: list[int] = []
        for start, stop in sorted(spans):
            if start >= stop:
                continue
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(stop, bounds[-1])
            else:
                bounds += (start, stop)
        return cls(tuple(bounds))

    @classmethod
    def single(cls, number: int) -> Ranges:
        return cls((number, number + 1))

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __len__(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def __contains__(self, number: int) -> bool:
        return bisect_right(self.bounds, number) % 2 == 1

    def __or__(self, other: Ranges) -> Ranges:
        return self._combine(other, lambda ours, theirs: ours or theirs)

    def __and__(self, other: Ranges) -> Ranges:
        return self._combine(other, lambda ours, theirs: ours and theirs)

    def __sub__(self, other: Ranges) -> Ranges:
        return self._combine(other, lambda ours, theirs: ours and not theirs)

    def without(self, number: int) -> Ranges:
        """Quick for the lowest number, which is how an array is worked through."""
        bounds = self.bounds
        if not bounds or number != bounds[0]:
            return self - Ranges.single(number)
        return Ranges(bounds[2:] if number + 1 == bounds[1] else (number + 1, *bounds[1:]))

    def spans(self) -> Iterator[tuple[int, int]]:
        return zip(self.bounds[::2], self.bounds[1::2], strict=True)

    def numbers(self, lowest: int = 0) -> Iterator[int]:
        for start, stop in self.spans():
            yield from range(max(start, lowest), stop)

    def nth(self, rank: int) -> int | None:
        """The number that has `rank` others below it."""
        for start, stop in self.spans():
            if rank < stop - start:
                return start + rank
            rank -= stop - start
        return None

    def _combine(self, other: Ranges, keeps: Callable[[bool, bool], bool]) -> Ranges:
        bounds: list[int] = []
        for edge in sorted({*self.bounds, *other.bounds}):
            if keeps(edge in self, edge in other) != (len(bounds) % 2 == 1):
                bounds.append(edge)
        return Ranges(tuple(bounds))
