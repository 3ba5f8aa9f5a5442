"""The lines in order of how long their first jobs have waited, kept up to date through a pass."""

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush

from torsion.scheduler.pending_queue import PendingQueue
from torsion.scheduler.state import Treatment

# Since when its first job counts as waiting, that job's place, and the line.
_Age = tuple[float, int, PendingQueue]


class Seniority:
    """It holds for as long as the same users' floods give way, and is told of every start."""

    def __init__(
        self,
        lines: dict[PendingQueue, Treatment],
        now: float,
        giving_way: set[str],
        delays: dict[PendingQueue, float],
    ) -> None:
        """`delays` makes some lines count as younger than they are."""
        self._lines, self._now, self._giving_way, self._delays = lines, now, giving_way, delays
        self._ages: dict[PendingQueue, _Age] = {}
        # Heaps, which keep a line's outdated ages until those come to the top.
        self._floods: list[_Age] = []
        self._others: list[_Age] = []
        self._taken: list[tuple[list[_Age], _Age]] = []  # From these heaps, by the last search.
        for line in lines:
            self._heap_for(line).append(self._note_age(line))
        heapify(self._floods)
        heapify(self._others)

    def holds(self, giving_way: set[str]) -> bool:
        return giving_way == self._giving_way and len(self._ages) == len(self._lines)

    def note_start(self, line: PendingQueue) -> None:
        self._ages.pop(line, None)
        if line in self._lines:
            heappush(self._heap_for(line), self._note_age(line))

    def oldest_first(
        self, counts: Callable[[Treatment], bool]
    ) -> Iterator[tuple[float, PendingQueue]]:
        """Floods come only if no other line counts."""
        while self._taken:
            heappush(*self._taken.pop())
        found = False
        for heap in (self._others, self._floods):
            while heap:
                since, _, line = age = heappop(heap)
                if self._ages.get(line) is not age or line not in self._lines:
                    continue
                self._taken.append((heap, age))
                if counts(self._lines[line]):
                    found = True
                    yield since, line
            if found:
                return

    def _heap_for(self, line: PendingQueue) -> list[_Age]:
        return self._floods if line.shape.user in self._giving_way else self._others

    def _note_age(self, line: PendingQueue) -> _Age:
        since = self._now if line.head.eligible_at is None else line.head.eligible_at
        if self._delays:
            since += self._delays.get(line, 0)
        if line.shape.user in self._giving_way:
            # Among floods alone, only a line that gets no turn at all is starving.
            since = max(since, self._lines[line].terms.memo.last_start)
        self._ages[line] = age = (since, line.place, line)
        return age
