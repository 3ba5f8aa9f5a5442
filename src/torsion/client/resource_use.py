"""Comparing what a job has used with what it asked for, and suggesting a better request."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from math import ceil
from typing import NamedTuple

from torsion.client.api_session import Ask
from torsion.client.array_results import ArrayResults
from torsion.pbs import exit_status, units
from torsion.protocol.api_types import Job, JobDetails, Spread, Use

# A suggestion leaves this much room above the highest use. A run that was killed at its limit would
# have needed more than it got, and nobody knows how much more.
_MEMORY_MARGIN = 1.25
_TIME_MARGIN = 1.5
_MARGIN_AFTER_KILL = 2
# A request is good enough if it is at most this many times the suggestion.
_TOLERANCE = 2
# The CPU time of a shorter run says little about how many cores the job can use.
_MIN_TIME_FOR_CORES_S = 1.0
_MEGABYTE = 2**20


class _FinishedRun(NamedTuple):
    """The figures of one run that has ended."""

    exit_status: int
    walltime_s: float
    cpu_s: float
    memory_bytes: int  # 0 if it was too small, or the run too short, to be measured.


def assess(ask: Ask, details: JobDetails) -> tuple[Use | None, str]:
    """Returns what a job's finished runs used, and a value for -l if that would fit better."""
    walltimes, cores, memories = array("d"), array("d"), array("d")
    statuses = set()
    for run in _finished_runs(ask, details.job):
        statuses.add(run.exit_status)
        walltimes.append(run.walltime_s)
        if run.walltime_s >= _MIN_TIME_FOR_CORES_S:
            cores.append(run.cpu_s / run.walltime_s)
        if run.memory_bytes:
            memories.append(run.memory_bytes)
    walltime = _spread(walltimes)
    if walltime is None:
        return None, ""
    use = Use(len(walltimes), walltime, _spread(cores), _spread(memories))
    changes = (
        _suggest_cores(details, use, statuses),
        _suggest_memory(details.job, use, statuses),
        _suggest_walltime(details.job, use, statuses),
    )
    return use, ",".join(filter(None, changes))


def _finished_runs(ask: Ask, job: Job) -> Iterator[_FinishedRun]:
    if job.elements is None:
        if job.started_at and job.exit_status is not None:
            yield _FinishedRun(job.exit_status, job.walltime_s, job.cpu_s, job.peak_memory_bytes)
        return
    for result in chain.from_iterable(ArrayResults(ask, job.id).pages()):
        if result.exit_status is not None:
            usage = result.usage
            yield _FinishedRun(
                result.exit_status, usage.walltime_s, usage.cpu_s, usage.memory_kb << 10
            )


def _spread(values: Sequence[float]) -> Spread | None:
    ordered = sorted(values)
    return Spread(ordered[0], ordered[len(ordered) // 2], ordered[-1]) if ordered else None


def _suggest_cores(details: JobDetails, use: Use, statuses: set[int]) -> str:
    resources = details.resources
    is_on_one_node = resources.get("nodect", "1") == "1" and not resources.keys() & {
        "procs",
        "select",
    }
    if not (use.cores and is_on_one_node and 0 in statuses):
        return ""
    # A tenth of a core is no reason to ask for a whole one more.
    needed = max(1, ceil(use.cores.highest - 0.1))
    slots = details.job.slots
    if needed <= slots < _TOLERANCE * needed:
        return ""
    if "nodes" not in resources:
        return f"ncpus={needed}"
    # The other parts of the request, such as GPUs and properties, stay.
    parts = [part for part in resources["nodes"].split(":") if not part.startswith("ppn=")]
    return f"nodes={':'.join([parts[0], f'ppn={needed}', *parts[1:]])}"


def _suggest_memory(job: Job, use: Use, statuses: set[int]) -> str:
    limit_bytes = job.memory_limit_bytes or 0
    highest_bytes = use.memory_bytes.highest if use.memory_bytes else 0
    if exit_status.OVER_MEMORY in statuses:
        wanted_bytes = _MARGIN_AFTER_KILL * max(limit_bytes, highest_bytes)
    else:
        wanted_bytes = _MEMORY_MARGIN * highest_bytes if 0 in statuses else 0
    if not wanted_bytes:
        return ""
    megabytes = _rounded_up(wanted_bytes / _MEGABYTE, steps=(64, 256, 1024))
    if _is_good_enough(
        limit_bytes, highest_bytes, megabytes * _MEGABYTE, exit_status.OVER_MEMORY in statuses
    ):
        return ""
    return f"mem={units.format_size(megabytes * _MEGABYTE)}"


def _suggest_walltime(job: Job, use: Use, statuses: set[int]) -> str:
    limit_s, highest_s = job.walltime_limit_s or 0, use.walltime_s.highest
    was_killed = exit_status.OVER_WALLTIME in statuses
    if not (was_killed or 0 in statuses):
        return ""  # A run that failed may have ended early.
    wanted_s = (
        _MARGIN_AFTER_KILL * max(limit_s, highest_s) if was_killed else _TIME_MARGIN * highest_s
    )
    seconds = _rounded_up(wanted_s, steps=(60, 600, 3600))
    if _is_good_enough(limit_s, highest_s, seconds, was_killed):
        return ""
    return f"walltime={units.format_duration(seconds)}"


def _is_good_enough(limit: int, highest: float, suggested: int, was_killed: bool) -> bool:
    return not was_killed and 1.1 * highest < limit <= _TOLERANCE * suggested


def _rounded_up(amount: float, steps: tuple[int, ...]) -> int:
    """Rounds up to a multiple of the largest step that is small beside the amount."""
    step = max((each for each in steps if 4 * each <= amount), default=steps[0])
    return max(1, ceil(amount / step)) * step
