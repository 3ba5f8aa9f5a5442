"""Small measurements and statistics that several benchmarks share."""

from collections.abc import Callable
from statistics import median, quantiles

import psutil


def percentile_95(values: list[float]) -> float:
    return quantiles(values, n=20)[-1]


def median_seconds(rounds: int, *timers: Callable[[], float]) -> list[float]:
    """Returns the median of what each timer returns.

    The timers take turns, so that a change in the machine's speed affects them all alike.
    """
    results = [[timer() for timer in timers] for _ in range(rounds)]
    return [median(times_s) for times_s in zip(*results, strict=True)]


def memory_mb(process: psutil.Process) -> float:
    return process.memory_info().rss / 2**20


def own_cpu_s(process: psutil.Process) -> float:
    """Returns the CPU time that a process has used, without that of its children."""
    times = process.cpu_times()
    return times.user + times.system
