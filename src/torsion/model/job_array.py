"""An array job's elements, as ranges and counts.

An element's index is the number that the user sees. The ranges hold positions instead: position p
is index `first + p * step`, so `1-1000000:2` is one range. The array knows which elements did not
succeed. Their exit statuses, and all else about an element, are only in the records of its runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import gcd

from msgspec import Struct
from msgspec.structs import replace

from torsion.model.clock import period_of
from torsion.model.ranges import Ranges


class Cancellation(Struct, array_like=True):
    """The elements that were ended for one reason while they waited. They have no run to say so."""

    comment: str
    exit_status: int | None = None
    by_dependency: bool = False
    positions: Ranges = Ranges()
    at: float = 0.0  # When the latest of them was ended.


DELETED_WHILE_WAITING = Cancellation("deleted while it waited")
# Beyond this many, elements share an earlier cancellation's time, so that the record stays small.
_MAX_CANCELLATIONS = 100


class JobArray(Struct, array_like=True):
    """The part of a job's record that only an array has."""

    first: int
    step: int
    every: Ranges  # All its elements.
    waiting: Ranges  # The elements that are neither running nor finished.
    limit: int | None = None  # How many elements may run at once.
    # By the letter of the hold. An `aftercorr` dependency is a hold too, with a longer name.
    holds: dict[str, Ranges] = {}
    running: int = 0
    succeeded: int = 0
    failure: tuple[int, int] | None = None  # The lowest index that failed, and its exit status.
    earlier_starts: dict[int, int] = {}  # By index: how often a requeued element has started.
    aborted: bool = False  # Whether the system, and not its script or a user, ended an element.
    begin_mail_sent: bool = False  # Whether mail has said that the array began.
    saved: Ranges = Ranges()  # The elements that have an image to restart from.
    output_troubles: int = 0  # How many elements' output is incomplete or undelivered.
    troubled: tuple[int, str] | None = None  # The index of one of those, and its trouble.
    # The finished elements' total time in login scripts, and their total walltime.
    login_s: float = 0.0
    ran_s: float = 0.0
    # The waiting elements that have no hold, or None if no element has a hold. It is kept up to
    # date because the time to work it out grows with the number of gaps in the ranges.
    unheld: Ranges | None = None
    failed: Ranges = Ranges()  # The elements whose last run failed or was deleted.
    killed: Ranges = Ranges()  # Those of them that were deleted.
    cancellations: list[Cancellation] = []
    # Positions that are not among its elements, because they succeeded in an earlier job.
    skipped: Ranges = Ranges()
    # The numbers of the arrays in its `aftercorr` dependencies. Each inner tuple has alternatives.
    follows: tuple[tuple[int, ...], ...] = ()
    raised: Ranges = Ranges()  # The elements that wait for a retry with more memory or time.

    def __post_init__(self) -> None:
        if self.holds and self.unheld is None:
            self.unheld = self._without_held(self.waiting)

    @classmethod
    def of(cls, indices: list[range], limit: int | None, max_ranges: int) -> JobArray:
        """Makes an array. Raises ValueError if it needs more than `max_ranges` separate ranges."""
        first = min(part.start for part in indices)
        steps = (part.step for part in indices if len(part) > 1)
        step = gcd(*steps, *(part.start - first for part in indices)) or 1
        array = cls(first, step, Ranges(), Ranges(), limit)
        array.every = array.waiting = array._positions(indices, max_ranges)
        return array

    @property
    def failure_count(self) -> int:
        """How many elements have failed without having been deleted."""
        return len(self.failed) - len(self.killed)

    @property
    def deleted_count(self) -> int:
        """How many elements have ended without succeeding or failing."""
        ended = len(self.every) - len(self.waiting) - self.running
        return ended - self.succeeded - self.failure_count

    def index(self, position: int) -> int:
        return self.first + position * self.step

    def position(self, index: int) -> int:
        """Returns an index's position. That is -1, which no range holds, if the step skips it."""
        position, remainder = divmod(index - self.first, self.step)
        return -1 if remainder else position

    def has(self, index: int) -> bool:
        return self.position(index) in self.every

    def is_waiting(self, index: int) -> bool:
        return self.position(index) in self.waiting

    def indices(self, lowest: int = 0, positions: Ranges | None = None) -> Iterator[int]:
        """Yields the indices from `lowest` up, of the given positions or else of all elements."""
        chosen = self.every if positions is None else positions
        return map(self.index, chosen.numbers(self._position_from(lowest)))

    def select(self, indices: list[range], max_ranges: int) -> Ranges:
        """Returns the positions of those of these indices that the array has."""
        return self._positions(indices, max_ranges) & self.every

    def positions_of(self, indices: Iterable[int | None]) -> Ranges:
        """Returns the positions of some elements. None, which stands for a whole job, has none."""
        positions = (self.position(index) for index in indices if index is not None)
        return Ranges.of((position, position + 1) for position in positions)

    def namesakes_of(self, other: JobArray, positions: Ranges) -> Ranges:
        """Converts another array's positions to this array's, so that the indices stay the same.

        Of the result, only the positions of indices that both arrays have mean anything.
        """
        if (self.first, self.step) == (other.first, other.step):
            return positions
        index_spans = (
            (other.index(start), other.index(stop - 1)) for start, stop in positions.spans()
        )
        return Ranges.of(
            (max(0, self._position_from(lowest)), self._position_from(highest + 1))
            for lowest, highest in index_spans
        )

    def first_missing_from(self, other: JobArray) -> int | None:
        """Returns an index that this array has, and that the other neither has nor has skipped."""
        for start, stop in self.every.spans():
            # If the first two indices of a range are on the other array's step, all of them are.
            for position in range(start, min(stop, start + 2)):
                if other.position(self.index(position)) < 0:
                    return self.index(position)
        missing = self.every - self.namesakes_of(other, other.every | other.skipped)
        return self.index(missing.lowest) if missing else None

    def positions_in(self, indices: Ranges) -> Ranges:
        """Returns the positions of those of a set of indices that the array has."""
        spans = (
            (max(0, self._position_from(start)), self._position_from(stop))
            for start, stop in indices.spans()
        )
        return Ranges.of(spans) & self.every

    def skip(self, positions: Ranges) -> None:
        """Leaves some elements out of a new array, because they have succeeded before."""
        self.every = self.waiting = self.every - positions
        self.skipped |= positions

    def unsuccessful(self, positions: Ranges) -> Ranges:
        """Returns those of the positions whose elements have failed or were cancelled."""
        found = self.failed & positions
        for cancellation in self.cancellations:
            found |= cancellation.positions & positions
        return found

    def failed_by_themselves(self) -> Ranges:
        """Returns the elements that have failed without having been deleted."""
        return self.failed - self.killed

    def deleted(self) -> Ranges:
        """Returns the elements that were deleted while they ran, or cancelled while they waited."""
        found = self.killed
        for cancellation in self.cancellations:
            found |= cancellation.positions
        return found

    def finished(self, running: Iterable[int | None]) -> Ranges:
        """Returns the elements that have ended, given the indices of those that have a run."""
        return self.every - self.waiting - self.positions_of(running)

    def cancellation_of(self, index: int) -> Cancellation | None:
        position = self.position(index)
        return next((each for each in self.cancellations if position in each.positions), None)

    def ready(self) -> Ranges:
        """Returns the waiting elements that have no hold."""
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
        """Notes that these waiting elements will never run."""
        self.waiting -= positions
        if self.unheld is not None:
            self.unheld = self.unheld - positions if self.waiting else Ranges()

    def cancel(self, positions: Ranges, reason: Cancellation, now: float) -> float:
        """Drops these waiting elements, and notes why. Returns the time that is noted for them.

        The reason's own positions and time are ignored.
        """
        self.drop(positions)
        self.raised -= positions
        alike = [each for each in self.cancellations if each.comment == reason.comment]
        if alike and period_of(alike[-1].at) == period_of(now):
            alike[-1].at = now
        elif not alike or len(self.cancellations) < _MAX_CANCELLATIONS:
            self.cancellations = [*self.cancellations, replace(reason, positions=positions, at=now)]
            return now
        alike[-1].positions |= positions
        return alike[-1].at

    def hold(self, kind: str, positions: Ranges) -> None:
        if positions:
            self.unheld = Ranges() if positions is self.every else self.ready() - positions
            self.holds[kind] = self.holds.get(kind, Ranges()) | positions

    def release(self, kind: str, positions: Ranges) -> None:
        held = self.holds.pop(kind, Ranges())
        still_held = Ranges() if positions is self.every else held - positions
        if still_held:
            self.holds[kind] = still_held
        if not self.holds:
            self.unheld = None
        elif held:
            self.unheld = self.ready() | self._without_held(self.waiting_among(positions))

    def fresh(self) -> Ranges:
        """Returns the ready elements that have no image, and no request of their own."""
        if self.saved or self.raised:
            return self.ready() - self.saved - self.raised
        return self.ready()

    def is_held(self, index: int) -> bool:
        """Whether an element has a hold, or waits for its namesake in another array."""
        position = self.position(index)
        return any(position in held for held in self.holds.values())

    def holds_on(self, index: int) -> str:
        """Returns the letters of an element's holds."""
        position = self.position(index)
        return "".join(kind for kind in "sou" if position in self.holds.get(kind, ()))

    def holds_on_waiting(self, positions: Ranges) -> str:
        """Returns the letters of the holds that any waiting element among these has."""
        kinds = [kind for kind in "sou" if kind in self.holds]
        if not kinds:
            return ""
        waiting = self.waiting_among(positions)
        return "".join(kind for kind in kinds if waiting.overlaps(self.holds[kind]))

    def ready_within_limit(self) -> int:
        """Returns how many of the ready elements the limit would let start."""
        ready = len(self.ready())
        return ready if self.limit is None else min(ready, max(0, self.limit - self.running))

    def at_limit(self) -> bool:
        return self.limit is not None and self.running >= self.limit

    def first_throttled(self) -> int | None:
        """Returns the lowest index that the limit keeps from starting."""
        if self.limit is None:
            return None
        position = self.ready().nth(max(0, self.limit - self.running))
        return None if position is None else self.index(position)

    def _without_held(self, positions: Ranges) -> Ranges:
        for held in self.holds.values():
            positions -= held
        return positions

    def _position_from(self, index: int) -> int:
        """Returns the lowest position whose index is at least this one."""
        return -((self.first - index) // self.step)

    def _positions(self, indices: list[range], max_ranges: int) -> Ranges:
        spans: list[tuple[int, int]] = []
        for part in indices:
            follows_step = part.step == self.step and self.position(part.start) >= 0
            is_one_range = part.step == 1 or len(part) == 1 or follows_step
            if len(spans) + (1 if is_one_range else len(part)) > max_ranges:
                raise ValueError(f"the indices make more than {max_ranges} separate ranges")
            if is_one_range:
                spans.append((self._position_from(part.start), self._position_from(part[-1] + 1)))
            else:
                positions = map(self.position, part)
                spans += ((position, position + 1) for position in positions if position >= 0)
        return Ranges.of(spans)
