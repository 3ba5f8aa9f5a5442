"""Oldest job first, passing over those that do not fit."""

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush

from torsion.model.request import Shape
from torsion.model.run import Allotment
from torsion.scheduler.capacity import Capacity
from torsion.scheduler.placement import place
from torsion.scheduler.waiting import Waiting


def starts(
    waiting: Waiting, capacity: Capacity, may_start: Callable[[Shape], bool]
) -> Iterator[tuple[int, tuple[Allotment, ...]]]:
    """Yields each job to start, and where.

    The caller takes the slots and updates `waiting` before it asks for the next. If a shape's
    first job does not fit then none of that shape does, so a pass costs by shapes and starts.
    """
    if not capacity.open:
        return
    heads = [(waiting.first(shape) or 0, shape) for shape in waiting.shapes() if may_start(shape)]
    heapify(heads)
    while heads and capacity.open:
        number, shape = heappop(heads)
        allotments = place(shape.request, capacity.open, shape.user)
        if allotments is None:
            continue
        yield number, allotments
        following = waiting.first(shape)
        if following is not None:
            heappush(heads, (following, shape))
