"""An array job's elements, as ranges and counts.

Ranges hold positions, not indices: position p is index `first + p * step`, so `1-1000000:2`
is one range. How each element ended is in its run's record, so that this one stays small even
when every other element fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd

from msgspec import Struct

from torsion.model.ranges import Ranges


class JobArray(Struct, array_like=True):
    first: int
    step: int
    every: Ranges
    waiting: Ranges  # Neither running nor finished.
    limit: int | None = None
    holds: dict[str, Ranges] = {}
    running: int = 0
    succeeded: int = 0
    failure: tuple[int, int] | None = None  # The lowest index that failed, and its exit status.
    earlier_starts: dict[int, int] = {}  # By index, for elements that were requeued.
    aborted: bool = False  # An element was ended by the system, not by its script or a user.
    greeted: bool = False  # Mail has said that it began.
    saved: Ranges = Ranges()  # The elements that have an image to restart from.
    output_troubles: int = 0  # How many elements' output is incomplete or undelivered.
    troubled: tuple[int, str] | None = None  # One of those, and what became of its output.
    login_s: float = 0.0  # Of the finished elements, in all.
    ran_s: float = 0.0
    # The waiting elements that have no hold, while any element has one. It is kept up to date
    # because working it out costs by the gaps.
    unheld: Ranges | None = None

    def __post_init__(self) -> None:
        if self.holds and self.unheld is None:
            self.unheld = self._without_held(self.waiting)

    @classmethod
    def of(cls, indices: list[range], limit: int | None, most_ranges: int) -> JobArray:
        first = min(part.start for part in indices)
        steps = (part.step for part in indices if len(part) > 1)
        step = gcd(*steps, *(part.start - first for part in indices)) or 1
        array = cls(first, step, Ranges(), Ranges(), limit)
        array.every = array.waiting = array._positions(indices, most_ranges)
        return array

    def index(self, position: int) -> int:
        return self.first + position * self.step

    def position(self, index: int) -> int:
        """-1, which no range holds, for an index off the array's grid."""
        position, remainder = divmod(index - self.first, self.step)
        return -1 if remainder else position

    def has(self, index: int) -> bool:
        return self.position(index) in self.every

    def is_waiting(self, index: int) -> bool:
        return self.position(index) in self.waiting

    def indices(self, lowest: int = 0, positions: Ranges | None = None) -> Iterator[int]:
        chosen = self.every if positions is None else positions
        return map(self.index, chosen.numbers(self._position_from(lowest)))

    def select(self, indices: list[range], most_ranges: int) -> Ranges:
        return self._positions(indices, most_ranges) & self.every

    def ready(self) -> Ranges:
        """The waiting elements that have no hold."""
        return self.waiting if self.unheld is None else self.unheld

    def waiting_among(self, positions: Ranges) -> Ranges:
        return self.waiting if positions is self.every else self.waiting & positions

    def take(self, position: int) -> None:
        """Notes that a waiting element starts."""
        self.waiting = self.waiting.without(position)
        if self.unheld is not None:
            self.unheld = self.unheld.without(position)
        self.running += 1

    def requeue(self, position: int) -> None:
        """Notes that a running element waits again."""
        self.running -= 1
        self.waiting |= Ranges.single(position)
        if self.unheld is not None:
            self.unheld |= self._without_held(Ranges.single(position))

    def drop(self, positions: Ranges) -> None:
        """Notes that these elements wait no more, and will not run."""
        self.waiting -= positions
        if self.unheld is not None:
            self.unheld = self.unheld - positions if self.waiting else Ranges()

    def hold(self, kind: str, positions: Ranges) -> None:
        if positions:
            self.unheld = Ranges() if positions is self.every else self.ready() - positions
            self.holds[kind] = self.holds.get(kind, Ranges()) | positions

    def release(self, kind: str, positions: Ranges) -> None:
        held = self.holds.pop(kind, Ranges())
        if positions is not self.every and (still_held := held - positions):
            self.holds[kind] = still_held
        if not self.holds:
            self.unheld = None
        elif held:
            self.unheld = self.ready() | self._without_held(self.waiting_among(positions))

    def fresh(self) -> Ranges:
        """The ready elements that start from their beginning."""
        return self.ready() - self.saved if self.saved else self.ready()

    def holds_on(self, index: int) -> str:
        position = self.position(index)
        return "".join(kind for kind in "sou" if position in self.holds.get(kind, ()))

    def at_limit(self) -> bool:
        return self.limit is not None and self.running >= self.limit

    def first_throttled(self) -> int | None:
        """The lowest index that the limit keeps from starting."""
        if self.limit is None:
            return None
        position = self.ready().nth(max(0, self.limit - self.running))
        return None if position is None else self.index(position)

    def _without_held(self, positions: Ranges) -> Ranges:
        for held in self.holds.values():
            positions -= held
        return positions

    def _position_from(self, index: int) -> int:
        return -((self.first - index) // self.step)

    def _positions(self, indices: list[range], most_ranges: int) -> Ranges:
        spans: list[tuple[int, int]] = []
        for part in indices:
            unbroken = part.step == 1 or len(part) == 1
            unbroken = unbroken or (part.step == self.step and self.position(part.start) >= 0)
            if len(spans) + (1 if unbroken else len(part)) > most_ranges:
                raise ValueError(f"the indices make more than {most_ranges} separate ranges")
            if unbroken:
                spans.append((self._position_from(part.start), self._position_from(part[-1] + 1)))
            else:
                spans += ((at, at + 1) for at in map(self.position, part) if at >= 0)
        return Ranges.of(spans)
