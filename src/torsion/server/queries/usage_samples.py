"""A run's CPU and memory over time, as the API gives them."""

from torsion.model import usage_series
from torsion.model.run import Run, Usage
from torsion.model.usage_series import Point
from torsion.pbs import exit_status
from torsion.protocol.api_types import UsageSample
from torsion.rules.runs import record_usage
from torsion.rules.state import Cluster

# CPU time is measured about once a second, so its rate over a shorter time than this is noise.
_MIN_SPAN_S = 3.0


def samples_of(cluster: Cluster, run: Run) -> list[UsageSample]:
    """Returns the samples of a stored run, oldest first. Those of a live run are up to date.

    If the run restarted from a checkpoint, one sample at the start covers the earlier runs.
    """
    live = None if run.outcome else cluster.live_run(run.number, run.element)
    earlier = run.origin.usage if run.origin else Usage()
    if live and live.record.attempt == run.attempt:
        total = live.usage() or Usage()
        points = usage_series.unpack(live.record.usage_series)
        if present := record_usage.present_point(live):
            points.append(present)
    else:
        total = _final_usage(run)
        points = _points_of_ended_run(run, total, earlier)
    points = [
        Point(earlier.walltime_s + walltime_s, earlier.cpu_s + cpu_s, memory_kb)
        for walltime_s, cpu_s, memory_kb in points
    ]
    if run.origin:
        points.insert(0, Point(earlier.walltime_s, earlier.cpu_s, earlier.memory_kb))
    return _as_samples(_without_short_spans(points), max(0, total.memory_kb))


def _final_usage(run: Run) -> Usage:
    """Returns the total of all nodes and earlier runs, which a requeued run does not store."""
    usage = run.usage or Usage()
    if run.own_end:
        return usage
    usage = usage.plus(run.released.sisters_usage)
    return usage.after(run.origin.usage) if run.origin else usage


def _points_of_ended_run(run: Run, total: Usage, earlier: Usage) -> list[Point]:
    """Returns the run's points, of which the last agrees with its final usage."""
    walltime_s = max(0, total.walltime_s - earlier.walltime_s)
    cpu_s = max(0, total.cpu_s - earlier.cpu_s)
    # Nodes go on measuring during the epilogue, which the final usage leaves out.
    points = [
        Point(min(point.walltime_s, walltime_s), min(point.cpu_s, cpu_s), point.memory_kb)
        for point in usage_series.unpack(run.usage_series)
    ]
    # The peak may date from any time, unless it is what ended the run.
    ended_at_peak = run.result is not None and run.result.exit_status == exit_status.OVER_MEMORY
    memory_kb = points[-1].memory_kb if points and not ended_at_peak else total.memory_kb
    return [*points, Point(walltime_s, cpu_s, memory_kb)]


def _without_short_spans(points: list[Point]) -> list[Point]:
    """Merges each interval that is too short with the one before it."""
    kept: list[Point] = []
    for point in points:
        if kept and point.walltime_s - kept[-1].walltime_s < _MIN_SPAN_S:
            kept[-1] = point.covering(kept[-1])
        elif point.walltime_s > 0:
            kept.append(point)
    return kept


def _as_samples(points: list[Point], peak_kb: int) -> list[UsageSample]:
    samples = []
    previous = Point()
    for point in points:
        cores = (point.cpu_s - previous.cpu_s) / (point.walltime_s - previous.walltime_s)
        # The peak is measured at other moments, so it may be a little lower than a point.
        memory_kb = min(max(0, int(point.memory_kb)), peak_kb)
        samples.append(UsageSample(point.walltime_s, cores, memory_kb << 10))
        previous = point
    return samples
