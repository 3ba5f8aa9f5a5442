"""Jobs in one line for each shape. A job's place is its number, unless it has swapped."""

from collections.abc import Iterable
from heapq import heappop, heappush

from torsion.model.job import Job
from torsion.model.request import Shape


class _Line:
    """A place that is left stays in the heap until it is in the way."""

    __slots__ = ("heap", "members")

    def __init__(self) -> None:
        self.heap: list[int] = []
        self.members: dict[int, int] = {}  # Job numbers, by place.


class Waiting:
    """A job must be discarded before its shape or its place is changed."""

    def __init__(self) -> None:
        self._lines: dict[Shape, _Line] = {}

    def add(self, job: Job) -> None:
        line, place = self._lines.get(job.shape), job.place_in_line
        if line is None:
            line = self._lines[job.shape] = _Line()
        if place not in line.members:
            line.members[place] = job.number
            heappush(line.heap, place)

    def discard(self, job: Job) -> None:
        line = self._lines.get(job.shape)
        if line is None:
            return
        line.members.pop(job.place_in_line, None)
        if not line.members:
            del self._lines[job.shape]
        elif len(line.heap) > 2 * len(line.members) + 64:
            line.heap = sorted(line.members)

    def shapes(self) -> Iterable[Shape]:
        return self._lines.keys()

    def first(self, shape: Shape) -> tuple[int, int] | None:
        """The place and number of the job at the head of the line."""
        line = self._lines.get(shape)
        if line is None:
            return None
        while line.heap[0] not in line.members:
            heappop(line.heap)
        return line.heap[0], line.members[line.heap[0]]
