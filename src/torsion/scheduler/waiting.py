"""The jobs that could start, in one line for each shape."""

from collections.abc import Iterable
from heapq import heappop, heappush

from torsion.model.request import Shape


class _Line:
    """Job numbers, lowest first. One that leaves stays in the heap until it is in the way."""

    __slots__ = ("heap", "members")

    def __init__(self) -> None:
        self.heap: list[int] = []
        self.members: set[int] = set()


class Waiting:
    def __init__(self) -> None:
        self._lines: dict[Shape, _Line] = {}

    def add(self, shape: Shape, number: int) -> None:
        line = self._lines.get(shape)
        if line is None:
            line = self._lines[shape] = _Line()
        if number not in line.members:
            line.members.add(number)
            heappush(line.heap, number)

    def discard(self, shape: Shape, number: int) -> None:
        line = self._lines.get(shape)
        if line is None:
            return
        line.members.discard(number)
        if not line.members:
            del self._lines[shape]
        elif len(line.heap) > 2 * len(line.members) + 64:
            line.heap = sorted(line.members)

    def shapes(self) -> Iterable[Shape]:
        return self._lines.keys()

    def first(self, shape: Shape) -> int | None:
        line = self._lines.get(shape)
        if line is None:
            return None
        while line.heap[0] not in line.members:
            heappop(line.heap)
        return line.heap[0]
