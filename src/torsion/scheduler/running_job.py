"""A run, as the scheduler sees it."""

from math import inf

from torsion.model.run import Allocation
from torsion.scheduler.placement.node_resources import NodeResources, Span
from torsion.scheduler.policy.job_policy import EffectivePolicy
from torsion.scheduler.policy.usage_limits import Work


class RunningJob:
    """One that is suspended, or whose job has moved on, has no terms and only holds things."""

    __slots__ = (
        *("allotments", "element", "evicted_at", "kept", "number", "spans", "start", "terms"),
        *("walltime_s", "work"),
    )

    def __init__(
        self,
        number: int,
        element: int | None,
        allotments: tuple[Allocation, ...],
        start: float,
        walltime_s: int,
    ) -> None:
        self.number, self.element, self.allotments = number, element, allotments
        self.start, self.walltime_s = start, walltime_s
        self.terms: EffectivePolicy | None = None
        self.work: Work | None = None
        self.spans: dict[NodeResources, Span] = {}
        self.evicted_at = inf
        self.kept: tuple[tuple[str, int], ...] | None = None  # Its licences, while suspended.

    def make_spans(
        self,
        held: list[Allocation],
        end: float,
        rooms: dict[str, NodeResources],
        pools: dict[str, NodeResources],
    ) -> None:
        start, whose = self.start, (self.terms, self.number, self.element)
        self.spans = {
            rooms[it.node]: Span(
                end, start, len(it.slots), it.memory_bytes, len(it.gpus), it.exclusive, *whose
            )
            for it in held
        }
        for name, count in self.terms.request.counted if self.terms else self.kept or ():
            if pool := pools.get(name):
                self.spans[pool] = Span(end, start, count, number=self.number, element=self.element)
