"""A run's CPU time and memory over time, as a short list of points that is packed into bytes."""

from struct import Struct
from typing import NamedTuple

MAX_POINTS = 100
# Single precision is enough, because the gaps between points grow with the run's age.
_FORMAT = Struct("<fff")


class Point(NamedTuple):
    """A run's usage on all its nodes. The times leave out the runs that it restarts from."""

    walltime_s: float = 0.0
    cpu_s: float = 0.0  # The total so far.
    memory_kb: float = 0.0  # The highest figure since the previous point.

    def covering(self, previous: "Point") -> "Point":
        """Returns the point that takes the place of this one and the one before it."""
        return self._replace(memory_kb=max(self.memory_kb, previous.memory_kb))


def unpack(series: bytes) -> list[Point]:
    return list(map(Point._make, _FORMAT.iter_unpack(series)))


def last_point(series: bytes) -> Point:
    """Returns the last point, or the run's start if there is none."""
    return Point._make(_FORMAT.unpack(series[-_FORMAT.size :])) if series else Point()


def extended(series: bytes, point: Point) -> bytes:
    """Adds a point. If that makes too many, the two intervals that are shortest together merge."""
    series += _FORMAT.pack(*point)
    size = _FORMAT.size
    if len(series) <= MAX_POINTS * size:
        return series
    times = [0.0, *[walltime_s for walltime_s, _, _ in _FORMAT.iter_unpack(series)]]
    pair_spans = [end - start for start, end in zip(times, times[2:], strict=False)]
    start = pair_spans.index(min(pair_spans)) * size
    stop = start + 2 * size
    first, second = unpack(series[start:stop])
    return series[:start] + _FORMAT.pack(*second.covering(first)) + series[stop:]
