"""Samples of how busy the cluster has been, for the dashboard's charts.

A sample covers the `span_s` seconds up to its `at`. Samples never overlap, and there is a gap
between two of them only where no server was running.
"""

from collections import deque
from contextlib import suppress
from math import inf
from statistics import fmean

from msgspec import DecodeError, msgpack

from torsion.protocol.api_types import Sample
from torsion.rules.explain import cluster_statistics
from torsion.server.capacity_history import CapacityHistory
from torsion.server.commit.pipeline import Pipeline

_FINE_INTERVAL_S = 5
_COARSE_INTERVAL_S = 600
_KEEP_S = 7 * 24 * 3600
_MAX_FINE_SAMPLES = 3600 // _FINE_INTERVAL_S
# Each restart ends a coarse sample early, so a week may have more than its length suggests.
_MAX_COARSE_SAMPLES = 2 * _KEEP_S // _COARSE_INTERVAL_S
# A server that is held up for longer than this counts as down, and a clock that is set back by
# more than this as having been wrong.
_MAX_DELAY_S = 30
_IDLE_SAVE_INTERVAL_S = 60
_COARSE_CURSOR = "trend"
_UNMERGED_CURSOR = "trend-unmerged"


class UtilisationHistory:
    """Keeps an hour of fine samples, and a week of coarse ones into which they are merged.

    The coarse samples are stored, and so are the fine ones that are not merged yet.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.capacity = CapacityHistory(pipeline)
        self._coarse = deque(self._load(_COARSE_CURSOR), maxlen=_MAX_COARSE_SAMPLES)
        merged_through = self._coarse[-1].at if self._coarse else -inf
        stored = self._load(_UNMERGED_CURSOR)
        self._unmerged = [sample for sample in stored if sample.at > merged_through]
        self._fine = deque(self._unmerged, maxlen=_MAX_FINE_SAMPLES)
        self._has_sampled = False
        # The number of starts and their total wait in seconds, as of the last sample.
        self._last_totals = (0, 0.0)
        self._saved_at = -inf
        # The engine that was given the coarse samples to store, or None if they have changed. An
        # engine that has been replaced may have lost its last batch.
        self._coarse_saved_by: object = pipeline.engine

    def samples(self, after: float) -> list[Sample]:
        """Returns the samples after a time. They are fine as far back as there are fine ones."""
        fine_from = _start(self._fine[0]) if self._fine else inf
        samples = [sample for sample in self._coarse if _start(sample) < fine_from]
        coarse_through = samples[-1].at if samples else -inf
        samples += (sample for sample in self._fine if sample.at > coarse_through)
        return [sample for sample in samples if sample.at > after]

    def tick(self, now: float) -> None:
        """Takes a sample if one is due."""
        self.capacity.tick(now)
        # Samples end at round times, so that they join up although ticks are never exact.
        at = now - now % _FINE_INTERVAL_S
        if self._last_at() > at + _MAX_DELAY_S:
            self._forget_after(at)
        elapsed_s = at - self._last_at()
        if elapsed_s <= 0:
            return
        max_span_s = _MAX_DELAY_S if self._has_sampled else _FINE_INTERVAL_S
        follows_gap = elapsed_s > max_span_s
        if follows_gap:
            self._merge_unmerged()
        sample = self._take_sample(at, _FINE_INTERVAL_S if follows_gap else elapsed_s)
        self._has_sampled = True
        is_active = _has_jobs(sample) or (bool(self._fine) and _has_jobs(self._fine[-1]))
        self._fine.append(sample)
        self._unmerged.append(sample)
        if at - _start(self._unmerged[0]) >= _COARSE_INTERVAL_S:
            self._merge_unmerged()
        self._forget_old()
        # An idle server seldom writes, so that its disk can rest.
        if is_active or not 0 <= at - self._saved_at < _IDLE_SAVE_INTERVAL_S:
            self._save(at)

    def _last_at(self) -> float:
        samples = self._fine or self._coarse
        return samples[-1].at if samples else -inf

    def _merge_unmerged(self) -> None:
        if self._unmerged:
            self._coarse.append(_merge(self._unmerged))
            self._unmerged = []
            self._coarse_saved_by = None

    def _forget_old(self) -> None:
        keep_from = self._pipeline.engine.cluster.now.ago(_KEEP_S)
        for samples in (self._coarse, self._fine):
            while samples and samples[0].at <= keep_from:
                samples.popleft()

    def _forget_after(self, at: float) -> None:
        for samples in (self._coarse, self._fine, self._unmerged):
            while samples and samples[-1].at > at:
                samples.pop()
        # Any other fine samples that are left may belong to a coarse sample that has just gone.
        self._fine = deque(self._unmerged, maxlen=_MAX_FINE_SAMPLES)
        self._coarse_saved_by = None

    def _load(self, cursor: str) -> list[Sample]:
        with suppress(DecodeError):
            return msgpack.decode(self._pipeline.store.cursor(cursor) or b"", type=list[Sample])
        return []

    def _save(self, at: float) -> None:
        """Puts both cursors into one batch, so that they always fit together."""
        pipeline = self._pipeline
        if self._coarse_saved_by is not pipeline.engine:
            if not pipeline.save_cursor(_COARSE_CURSOR, msgpack.encode(list(self._coarse))):
                return
            self._coarse_saved_by = pipeline.engine
        if pipeline.save_cursor(_UNMERGED_CURSOR, msgpack.encode(self._unmerged)):
            self._saved_at = at

    def _take_sample(self, at: float, span_s: float) -> Sample:
        cluster = self._pipeline.engine.cluster
        totals = (cluster.counts.started, cluster.counts.waited_s)
        if totals < self._last_totals:
            # The server has reloaded its state, which sets the totals back to zero.
            self._last_totals = (0, 0.0)
        started_before, waited_before_s = self._last_totals
        self._last_totals = totals
        slots, used_slots = cluster_statistics.slots(cluster)
        return Sample(
            at=at,
            slots=slots,
            used_slots=used_slots,
            queued=sum(cluster_statistics.queued(cluster).values()),
            longest_wait_s=cluster_statistics.longest_wait_s(cluster),
            started=cluster.counts.started - started_before,
            waited_s=cluster.counts.waited_s - waited_before_s,
            span_s=span_s,
        )


def _start(sample: Sample) -> float:
    return sample.at - sample.span_s


def _has_jobs(sample: Sample) -> bool:
    return bool(sample.used_slots or sample.queued or sample.started)


def _merge(samples: list[Sample]) -> Sample:
    spans = [sample.span_s for sample in samples]
    return Sample(
        at=samples[-1].at,
        slots=fmean([sample.slots for sample in samples], spans),
        used_slots=fmean([sample.used_slots for sample in samples], spans),
        queued=fmean([sample.queued for sample in samples], spans),
        longest_wait_s=fmean([sample.longest_wait_s for sample in samples], spans),
        started=sum(sample.started for sample in samples),
        waited_s=sum(sample.waited_s for sample in samples),
        span_s=sum(spans),
    )
