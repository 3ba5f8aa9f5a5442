"""Samples of how busy the cluster has been, for the dashboard's charts."""

from collections import deque
from contextlib import suppress
from math import inf
from statistics import fmean

from msgspec import DecodeError, msgpack

from torsion.protocol.api_types import Sample
from torsion.rules.explain import cluster_statistics
from torsion.server.commit.pipeline import Pipeline

_FINE_INTERVAL_S = 5
_COARSE_INTERVAL_S = 600
_MAX_FINE_SAMPLES = 3600 // _FINE_INTERVAL_S
_MAX_COARSE_SAMPLES = 7 * 24 * 3600 // _COARSE_INTERVAL_S
_CURSOR = "trend"


class UtilisationHistory:
    """Keeps an hour of fine samples in memory, and a week of coarse ones that survive a restart."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._fine: deque[Sample] = deque(maxlen=_MAX_FINE_SAMPLES)
        self._coarse: deque[Sample] = deque(maxlen=_MAX_COARSE_SAMPLES)
        self._unmerged: list[Sample] = []
        # The number of starts and their total wait in seconds, as of the last sample.
        self._last_totals = (0, 0.0)
        with suppress(DecodeError):
            self._coarse += msgpack.decode(pipeline.store.cursor(_CURSOR) or b"", type=list[Sample])

    def samples(self, after: float) -> list[Sample]:
        """Returns the samples after a time. They are coarse only where there are no fine ones."""
        fine_from = self._fine[0].at if self._fine else inf
        coarse = [sample for sample in self._coarse if sample.at < fine_from]
        return [sample for sample in (*coarse, *self._fine) if sample.at > after]

    def tick(self, now: float) -> None:
        """Takes a sample if one is due."""
        if self._fine and 0 <= now - self._fine[-1].at < _FINE_INTERVAL_S:
            return
        sample = self._take_sample(now)
        self._fine.append(sample)
        self._unmerged.append(sample)
        if len(self._unmerged) >= _COARSE_INTERVAL_S // _FINE_INTERVAL_S:
            self._coarse.append(_merge(self._unmerged))
            self._unmerged = []
            self._pipeline.save_cursor(_CURSOR, msgpack.encode(list(self._coarse)))

    def _take_sample(self, now: float) -> Sample:
        cluster = self._pipeline.engine.cluster
        totals = (cluster.counts.started, cluster.counts.waited_s)
        if totals < self._last_totals:
            # The server has reloaded its state, which sets the totals back to zero.
            self._last_totals = (0, 0.0)
        started_before, waited_before_s = self._last_totals
        self._last_totals = totals
        slots, used_slots = cluster_statistics.slots(cluster)
        return Sample(
            at=now,
            slots=slots,
            used_slots=used_slots,
            queued=sum(cluster_statistics.queued(cluster).values()),
            longest_wait_s=cluster_statistics.longest_wait_s(cluster),
            started=cluster.counts.started - started_before,
            waited_s=cluster.counts.waited_s - waited_before_s,
        )


def _merge(samples: list[Sample]) -> Sample:
    return Sample(
        at=samples[-1].at,
        slots=fmean(sample.slots for sample in samples),
        used_slots=fmean(sample.used_slots for sample in samples),
        queued=fmean(sample.queued for sample in samples),
        longest_wait_s=fmean(sample.longest_wait_s for sample in samples),
        started=sum(sample.started for sample in samples),
        waited_s=sum(sample.waited_s for sample in samples),
    )
