"""How busy the cluster has been: finely for an hour, and coarsely, across restarts, for a week."""

from collections import deque
from contextlib import suppress
from statistics import fmean

from msgspec import DecodeError, msgpack

from torsion.protocol.api_types import Sample
from torsion.rules.explain import cluster_statistics
from torsion.server.commit.pipeline import Pipeline

_FINE_S, _COARSE_S = 5, 600
_MOST_FINE, _MOST_COARSE = 3600 // _FINE_S, 7 * 24 * 3600 // _COARSE_S
_CURSOR = "trend"


class UtilisationHistory:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._fine: deque[Sample] = deque(maxlen=_MOST_FINE)
        self._coarse: deque[Sample] = deque(maxlen=_MOST_COARSE)
        self._unmerged: list[Sample] = []
        self._counted = (0, 0.0)
        with suppress(DecodeError):
            self._coarse += msgpack.decode(pipeline.store.cursor(_CURSOR) or b"", type=list[Sample])

    def samples(self, after: float) -> list[Sample]:
        fine_from = self._fine[0].at if self._fine else float("inf")
        coarse = (it for it in self._coarse if it.at < fine_from)
        return [it for it in (*coarse, *self._fine) if it.at > after]

    def tick(self, now: float) -> None:
        if self._fine and 0 <= now - self._fine[-1].at < _FINE_S:
            return
        cluster = self._pipeline.engine.cluster
        earlier, self._counted = self._counted, (cluster.counts.started, cluster.counts.waited_s)
        if self._counted < earlier:  # The server has reloaded its state.
            earlier = (0, 0.0)
        starts = (self._counted[0] - earlier[0], self._counted[1] - earlier[1])
        queued = sum(cluster_statistics.queued(cluster).values())
        sample = Sample(
            now,
            *cluster_statistics.slots(cluster),
            queued,
            cluster_statistics.longest_wait_s(cluster),
            *starts,
        )
        self._fine.append(sample)
        self._unmerged.append(sample)
        if len(self._unmerged) >= _COARSE_S // _FINE_S:
            self._coarse.append(_merged(self._unmerged))
            self._unmerged, stored = [], msgpack.encode(list(self._coarse))
            self._pipeline.feed(lambda engine, _: engine.save_cursor(_CURSOR, stored))


def _merged(samples: list[Sample]) -> Sample:
    return Sample(
        samples[-1].at,
        fmean(it.slots for it in samples),
        fmean(it.used_slots for it in samples),
        fmean(it.queued for it in samples),
        fmean(it.longest_wait_s for it in samples),
        sum(it.started for it in samples),
        sum(it.waited_s for it in samples),
    )
