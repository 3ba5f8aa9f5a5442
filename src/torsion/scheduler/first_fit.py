"""By queue priority and then oldest first, passing over the jobs that do not fit."""

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import groupby
from operator import attrgetter

from torsion.model.request import Shape
from torsion.model.run import Allotment
from torsion.scheduler.capacity import Capacity
from torsion.scheduler.placement import place
from torsion.scheduler.waiting import Waiting

_PRIORITY = attrgetter("priority")
_Head = tuple[int, int, int, int, int, Shape]


def starts(
    waiting: Waiting,
    capacity: Capacity,
    may_start: Callable[[Shape], bool],
    queue_priority: Callable[[Shape], int],
) -> Iterator[tuple[int, tuple[Allotment, ...]]]:
    """Yields each job to start, and where.

    The caller takes the slots and updates `waiting` before it asks for the next. If a shape's
    first job does not fit then none of that shape does, so a pass costs by shapes and starts.
    """
    if not capacity.open:
        return
    borrowed = _borrowed_places(waiting)

    def head(shape: Shape) -> _Head | None:
        if (first := waiting.first(shape)) is None:
            return None
        turn = min(first[0], borrowed.get(shape, first[0]))
        return -queue_priority(shape), turn, -shape.priority, *first, shape

    heads = list(filter(None, map(head, waiting.shapes())))
    heapify(heads)
    while heads and capacity.open:
        *_, number, shape = heappop(heads)
        allotments = place(shape.request, capacity.open, shape.user) if may_start(shape) else None
        if allotments is None:
            continue
        yield number, allotments
        if following := head(shape):
            heappush(heads, following)


def _borrowed_places(waiting: Waiting) -> dict[Shape, int]:
    """A job may go ahead of its owner's less urgent jobs, and so takes the oldest one's turn."""
    users = {shape.user for shape in waiting.shapes() if shape.priority}
    shapes = [shape for shape in waiting.shapes() if shape.user in users] if users else []
    borrowed: dict[Shape, int] = {}
    oldest: dict[str, int] = {}
    for _, level in groupby(sorted(shapes, key=_PRIORITY), _PRIORITY):
        heads = [(shape, first[0]) for shape in level if (first := waiting.first(shape))]
        borrowed |= {shape: oldest[shape.user] for shape, _ in heads if shape.user in oldest}
        for shape, own in heads:
            oldest[shape.user] = min(own, oldest.get(shape.user, own))
    return borrowed
