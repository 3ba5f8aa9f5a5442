"""Jobs in one line for each shape. A job's place is its number, unless it has swapped."""

from bisect import bisect_left
from collections.abc import Container, Iterator
from itertools import islice, repeat
from operator import attrgetter

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup

_PLACE = attrgetter("place_in_line")


class PendingQueue:
    """An array stands in it once, and counts for each element that could start."""

    __slots__ = ("_arrays", "_first", "_jobs", "_last_found", "head", "place", "shape", "size")
    # While it is not empty: its first job, and that one's place.
    head: Job
    place: int

    def __init__(self, shape: RequestGroup) -> None:
        self.shape = shape
        self.size = 0
        self._jobs: list[Job] = []
        self._first = 0  # Those before it have left. Cutting them off each time would be slow.
        self._last_found = 0
        self._arrays: dict[int, int] = {}  # Their sizes, by place.

    def __lt__(self, other: "PendingQueue") -> bool:
        """Breaks the tie between an array's lines: those of elements that have begun go first."""
        return _seniority(self.shape) < _seniority(other.shape)

    def jobs(self) -> list[Job]:
        return self._jobs[self._first :]

    def job_count(self) -> int:
        """An array counts once."""
        return len(self._jobs) - self._first

    def newest(self, known: Container[int]) -> Iterator[Job]:
        """From the back, up to the first whose number is known."""
        for position in range(len(self._jobs) - 1, self._first - 1, -1):
            if self._jobs[position].number in known:
                return
            yield self._jobs[position]

    def nth(self, position: int) -> Job | None:
        return next(islice(self._elements(), position, None), None)

    def ahead_of(self, job: Job) -> int | None:
        """None if it is not in the line."""
        position, present = self._find(place := job.place_in_line)
        if self._arrays:
            position += sum(size - 1 for other, size in self._arrays.items() if other < place)
        return position - self._first if present else None

    def holds(self, job: Job) -> bool:
        return self._find(job.place_in_line)[1]

    def add(self, job: Job) -> None:
        position, present = self._find(place := job.place_in_line)
        if not present:
            self._jobs.insert(position, job)
            self.size += 1
            if position == self._first:
                self.head, self.place = job, place
        if array := job.array:
            size = len(array.fresh())
            size = max(1, size if array.limit is None else min(size, array.limit - array.running))
            self.size += size - self._arrays.get(place, 1)
            self._arrays[place] = size

    def discard(self, job: Job) -> None:
        position, present = self._find(job.place_in_line)
        if not present:
            return
        self.size -= self._arrays.pop(job.place_in_line, 1)
        if position > self._first:
            del self._jobs[position]
            return
        self._first += 1
        if self.size:
            self.head = self._jobs[self._first]
            self.place = self.head.place_in_line
        if 8 * self._first > len(self._jobs):
            del self._jobs[: self._first]
            self._first = 0

    def _find(self, place: int) -> tuple[int, bool]:
        jobs = self._jobs
        if self._first == len(jobs) or jobs[-1].place_in_line < place:
            return len(jobs), False
        if place == self.place:
            return self._first, True
        # Listings go through a line in order, so the job after the last that was found is likely.
        position = self._last_found + 1
        if not (self._first <= position < len(jobs) and jobs[position].place_in_line == place):
            position = bisect_left(jobs, place, self._first, key=_PLACE)
        self._last_found = position
        return position, jobs[position].place_in_line == place

    def _elements(self) -> Iterator[Job]:
        for position in range(self._first, len(self._jobs)):
            job = self._jobs[position]
            yield from repeat(job, self._arrays.get(job.place_in_line, 1))


def _seniority(shape: RequestGroup) -> tuple[bool, int]:
    stand_in = shape.stand_in
    return (False, stand_in.element or 0) if stand_in else (True, 0)


class PendingJobs:
    """A job must be discarded before its shape or its place is changed."""

    def __init__(self) -> None:
        self.lines: dict[RequestGroup, PendingQueue] = {}

    def add(self, job: Job) -> int:
        """Returns by how much its line has grown."""
        line = self.lines.get(job.shape) or self.lines.setdefault(
            job.shape, PendingQueue(job.shape)
        )
        before = line.size
        line.add(job)
        return line.size - before

    def discard(self, job: Job) -> int:
        """Likewise."""
        if (line := self.lines.get(job.shape)) is None:
            return 0
        before = line.size
        line.discard(job)
        if not line.size:
            del self.lines[job.shape]
        return line.size - before
