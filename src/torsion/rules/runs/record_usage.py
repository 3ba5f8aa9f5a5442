"""Recording a run's CPU time and memory over time, from its nodes' reports.

Every report updates a few sums. Now and then, a report from the run's first node turns those sums
into a point of `Run.usage_series`.
"""

from torsion.model import usage_series
from torsion.model.run import RunPhase, Usage
from torsion.model.usage_series import Point
from torsion.protocol.node_messages import RunStatus
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun, RunPart, UsageSums

_MIN_WALLTIME_S = 1.0
# This is a little less than the time between two reports, so a young run gets a point from each.
_MIN_INTERVAL_S = 3.5
# A run is stored for the sake of its series once this much time, and this share, is not stored.
_MIN_UNSAVED_S = 30.0
_MIN_UNSAVED_SHARE = 0.25
# Runs that started together are due together, so some wait, to keep each commit small.
_MAX_RUNS_IN_BATCH = 16


def take_report(cluster: Cluster, part: RunPart, status: RunStatus, usage: Usage) -> None:
    """Takes the status of a part that has not ended. Its `usage` must have been noted already."""
    live = part.live
    if live.usage_sums is None and part.rank == 0 and usage.walltime_s < _MIN_WALLTIME_S:
        return
    sums = _add_to_sums(cluster, part, status)
    if part.rank or usage.walltime_s < sums.due_at_s:
        return
    run = live.record
    point = present_point(live)
    if point is None:
        return
    if point.walltime_s < usage_series.last_point(run.usage_series).walltime_s + _MIN_INTERVAL_S:
        return
    run.usage_series = usage_series.extended(run.usage_series, point)
    sums.highest_kb = 0
    sums.due_at_s = usage.walltime_s + point.walltime_s / usage_series.MAX_POINTS
    unsaved_s = point.walltime_s - sums.saved_through_s
    is_due = unsaved_s > max(_MIN_UNSAVED_S, _MIN_UNSAVED_SHARE * point.walltime_s)
    if is_due and run.phase is RunPhase.ACTIVE and len(cluster.changes.runs) < _MAX_RUNS_IN_BATCH:
        sums.saved_through_s = point.walltime_s
        cluster.save_run(run)


def take_last_report(cluster: Cluster, first_part: RunPart, status: RunStatus) -> None:
    """Adds the memory since the last point to the series. The run's end then stores it."""
    live = first_part.live
    _add_to_sums(cluster, first_part, status)
    if point := present_point(live):
        live.record.usage_series = usage_series.extended(live.record.usage_series, point)


def present_point(live: LiveRun) -> Point | None:
    """Returns the point that the latest reports give, or None if some node has yet to report."""
    run, sums, first_part = live.record, live.usage_sums, live.parts.get(0)
    if sums is None or first_part is None or run.phase > RunPhase.STOPPING:
        return None
    usage = live.usage()
    if usage is None or first_part.measured_at is None or sums.parts < len(live.parts):
        return None
    earlier = run.origin.usage if run.origin else Usage()
    walltime_s = usage.walltime_s - earlier.walltime_s
    if len(live.parts) > 1:
        # The nodes report at different moments, so the sum of their CPU time dates from the mean.
        walltime_s -= first_part.measured_at - sums.measured_at / sums.parts
    # A pbs_mom or a server that has just restarted may know of less than there was before.
    last = usage_series.last_point(run.usage_series)
    return Point(
        max(last.walltime_s, walltime_s),
        max(last.cpu_s, usage.cpu_s - earlier.cpu_s),
        sums.highest_kb or last.memory_kb,
    )


def _add_to_sums(cluster: Cluster, part: RunPart, status: RunStatus) -> UsageSums:
    live = part.live
    sums = live.usage_sums
    if sums is None:
        saved_through_s = usage_series.last_point(live.record.usage_series).walltime_s
        sums = live.usage_sums = UsageSums(saved_through_s)
    memory_kb = status.recent_memory_kb
    if memory_kb is None and status.usage:
        memory_kb = status.usage.memory_kb  # A node of release 0.1.0 reports only the peak.
    sums.update(part, memory_kb or part.memory_kb, cluster.now.uptime)
    return sums
