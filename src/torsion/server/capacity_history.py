"""How many slots the cluster has had over time, against which its usage can be measured."""

from contextlib import suppress
from itertools import pairwise
from math import inf
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from torsion.server.commit.engine import Engine
from torsion.server.commit.pipeline import Pipeline

_CURSOR = "capacity"
_MERGE_WITHIN_S = 600
_MAX_STEPS = 1000


class _Step(NamedTuple):
    """The number of slots from one time until the next step. A merged step has the mean."""

    at: float
    slots: float


class CapacityHistory:
    """Stores each change in the slots of all defined nodes, whether they are in service or not."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._steps: list[_Step] = []
        with suppress(DecodeError):
            self._steps = msgpack.decode(pipeline.store.cursor(_CURSOR) or b"", type=list[_Step])
        self._engine: Engine | None = None
        self._size_version: int | None = None  # That of the resources that were last counted.
        self._slots = 0
        self._is_saved = True

    @property
    def known_since(self) -> float | None:
        """The time of the first record, if there is one."""
        return self._steps[0].at if self._steps else None

    def slot_seconds(self, since: float, until: float) -> float:
        """Returns the integral of the slots. The last record is taken to hold for ever."""
        return sum(
            step.slots * max(0.0, min(until, following.at) - max(since, step.at))
            for step, following in pairwise([*self._steps, _Step(inf, 0)])
        )

    def tick(self, now: float) -> None:
        """Records the number of slots if it has changed, and drops the records that are too old."""
        self._count_slots()
        steps = self._steps
        if not steps or steps[-1].slots != self._slots:
            self._add(_Step(now, self._slots))
        cluster = self._pipeline.engine.cluster
        keep_from = cluster.now.ago(cluster.remembered_for_s())
        while len(steps) > 1 and steps[1].at <= keep_from:
            del steps[0]
            self._is_saved = False
        if not self._is_saved:
            self._is_saved = self._pipeline.save_cursor(_CURSOR, msgpack.encode(steps))

    def _count_slots(self) -> None:
        engine = self._pipeline.engine
        if engine is not self._engine:
            # If this engine has replaced another, the last batch of that one may be lost.
            self._is_saved = self._engine is None
            self._engine, self._size_version = engine, None
        resources = engine.cluster.resources
        if resources.size_version != self._size_version:
            self._size_version = resources.size_version
            self._slots = sum(node.slots for node in resources.nodes.values())

    def _add(self, step: _Step) -> None:
        steps = self._steps
        # There are later steps only if the clock has been set back.
        while steps and steps[-1].at >= step.at:
            steps.pop()
        steps.append(step)
        self._is_saved = False
        if len(steps) > 2 and self._span_of_pair(len(steps) - 3) <= _MERGE_WITHIN_S:
            self._merge_pair(len(steps) - 3)
        elif len(steps) > _MAX_STEPS:
            self._merge_pair(min(range(len(steps) - 2), key=self._span_of_pair))

    def _span_of_pair(self, index: int) -> float:
        return self._steps[index + 2].at - self._steps[index].at

    def _merge_pair(self, index: int) -> None:
        """Replaces a step and the next one with a step that has the same integral."""
        first, second, third = self._steps[index : index + 3]
        area = first.slots * (second.at - first.at) + second.slots * (third.at - second.at)
        self._steps[index : index + 2] = [_Step(first.at, area / (third.at - first.at))]
