"""Waiting jobs, in one queue for each request group.

A queue is sorted by its jobs' places. A job's place is its number, unless `qorder` has swapped it
with another job's.
"""

from bisect import bisect_left
from collections.abc import Container, Iterator
from itertools import islice, repeat
from operator import attrgetter

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup

_PLACE = attrgetter("place_in_queue")


class PendingQueue:
    """The waiting jobs of one request group, in the order in which they start.

    An array is in the queue once. In `size` and in positions, it counts once for each element
    that could start.
    """

    __slots__ = (
        "_array_sizes",
        "_first",
        "_jobs",
        "_last_found",
        "head",
        "head_place",
        "request_group",
        "size",
    )
    # The first job and its place. They are valid only while the queue is not empty.
    head: Job
    head_place: int

    def __init__(self, request_group: RequestGroup) -> None:
        self.request_group = request_group
        self.size = 0
        self._jobs: list[Job] = []
        # The jobs before this index have left. Cutting each one off the list would be slow.
        self._first = 0
        self._last_found = 0
        self._array_sizes: dict[int, int] = {}  # By the array's place.

    def __lt__(self, other: "PendingQueue") -> bool:
        """Breaks the tie between the queues of one array: interrupted elements go first."""
        return _interrupted_first(self.request_group) < _interrupted_first(other.request_group)

    def jobs(self) -> list[Job]:
        return self._jobs[self._first :]

    def job_count(self) -> int:
        """Returns the number of jobs, with an array counted once."""
        return len(self._jobs) - self._first

    def newest(self, known: Container[int]) -> Iterator[Job]:
        """Yields jobs from the back of the queue, and stops at the first whose number is known."""
        for index in range(len(self._jobs) - 1, self._first - 1, -1):
            if self._jobs[index].number in known:
                return
            yield self._jobs[index]

    def job_at(self, position: int) -> Job | None:
        return next(islice(self._elements(), position, None), None)

    def position_of(self, job: Job) -> int | None:
        """Returns how many jobs and elements are ahead of the job, or None if it is not here."""
        place = job.place_in_queue
        index, present = self._find(place)
        if not present:
            return None
        position = index - self._first
        if self._array_sizes:
            position += sum(size - 1 for other, size in self._array_sizes.items() if other < place)
        return position

    def contains(self, job: Job) -> bool:
        return self._find(job.place_in_queue)[1]

    def size_of(self, job: Job) -> int:
        """Returns how much of `size` is this job's."""
        return self._array_sizes.get(job.place_in_queue, 1) if self.contains(job) else 0

    def add(self, job: Job) -> None:
        """Adds the job. For an array that is already here, counts its ready elements again."""
        place = job.place_in_queue
        index, present = self._find(place)
        if not present:
            self._jobs.insert(index, job)
            self.size += 1
            if index == self._first:
                self.head = job
                self.head_place = place
        if array := job.array:
            size = len(array.fresh())
            if array.limit is not None:
                size = min(size, array.limit - array.running)
            size = max(1, size)
            self.size += size - self._array_sizes.get(place, 1)
            self._array_sizes[place] = size

    def discard(self, job: Job) -> None:
        index, present = self._find(job.place_in_queue)
        if not present:
            return
        self.size -= self._array_sizes.pop(job.place_in_queue, 1)
        if index > self._first:
            del self._jobs[index]
            return
        self._first += 1
        if self.size:
            self.head = self._jobs[self._first]
            self.head_place = self.head.place_in_queue
        if 8 * self._first > len(self._jobs):
            del self._jobs[: self._first]
            self._first = 0

    def _find(self, place: int) -> tuple[int, bool]:
        """Returns the index at which a job with this place belongs, and whether it is there."""
        jobs = self._jobs
        if self._first == len(jobs) or jobs[-1].place_in_queue < place:
            return len(jobs), False
        if place == self.head_place:
            return self._first, True
        # Listings go through a queue in order, so the job after the last one found is likely.
        index = self._last_found + 1
        if not (self._first <= index < len(jobs) and jobs[index].place_in_queue == place):
            index = bisect_left(jobs, place, self._first, key=_PLACE)
        self._last_found = index
        return index, jobs[index].place_in_queue == place

    def _elements(self) -> Iterator[Job]:
        for index in range(self._first, len(self._jobs)):
            job = self._jobs[index]
            yield from repeat(job, self._array_sizes.get(job.place_in_queue, 1))


def _interrupted_first(request_group: RequestGroup) -> tuple[bool, int]:
    placeholder = request_group.placeholder
    return (False, placeholder.element or 0) if placeholder else (True, 0)


class PendingJobs:
    """A set of pending queues, none of which is empty.

    A job must be discarded before its request group or its place is changed.
    """

    def __init__(self) -> None:
        self.queues: dict[RequestGroup, PendingQueue] = {}

    def add(self, job: Job) -> int:
        """Adds the job to its queue, and returns the change in that queue's size."""
        pending = self.queues.get(job.request_group)
        if pending is None:
            pending = self.queues[job.request_group] = PendingQueue(job.request_group)
        old_size = pending.size
        pending.add(job)
        return pending.size - old_size

    def discard(self, job: Job) -> int:
        """Removes the job from its queue, and returns the change in that queue's size."""
        pending = self.queues.get(job.request_group)
        if pending is None:
            return 0
        old_size = pending.size
        pending.discard(job)
        if not pending.size:
            del self.queues[job.request_group]
        return pending.size - old_size
