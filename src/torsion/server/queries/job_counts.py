"""Counting each queue's jobs by state, and the resources that they hold, for qstat and qmgr."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator

from torsion.model.job import Job, JobState
from torsion.server.commit.engine import Engine

WHOLE_SERVER = ""  # The key under which the totals of all queues are returned.
_ROWS_PER_STEP = 2000
_ARRAYS_PER_STEP = 100
_RUNS_PER_STEP = 2000


class QueueCounts:
    """The totals of one queue, or of the whole server."""

    def __init__(self) -> None:
        self.states: Counter[str] = Counter()  # By state letter. Each element counts as a job.
        self.nodes = 0
        self.memory_bytes = 0


CountsByQueue = defaultdict[str, QueueCounts]


def count_jobs(engine: Engine, now: float) -> Generator[None, None, CountsByQueue]:
    """Counts in steps, and returns the totals by queue name and for `WHOLE_SERVER`."""
    by_queue: CountsByQueue = defaultdict(QueueCounts)
    yield from _count_states(engine, now, by_queue)
    yield from _count_resources(engine, by_queue)
    total = QueueCounts()
    for counts in by_queue.values():
        total.states.update(counts.states)
        total.nodes += counts.nodes
        total.memory_bytes += counts.memory_bytes
    by_queue[WHOLE_SERVER] = total
    return by_queue


def _count_states(engine: Engine, now: float, by_queue: CountsByQueue) -> Iterator[None]:
    """Counts in order of job number, so a job that changes between two steps still counts once."""
    listed_for_s = engine.cluster.listed_for_s
    next_number = 0
    array_count = 0
    while True:
        rows = engine.store.listed_states(next_number, _ROWS_PER_STEP)
        for number, queue, state, finished_at, is_array in rows:
            if finished_at is not None and finished_at <= now - listed_for_s(queue):
                continue
            if not is_array:
                # A suspended job counts as running.
                by_queue[queue].states["R" if state == "S" else state] += 1
            elif job := engine.store.job(number):
                by_queue[queue].states.update(_states_of_elements(job))
                array_count += 1
                if array_count % _ARRAYS_PER_STEP == 0:
                    yield
        if len(rows) < _ROWS_PER_STEP:
            return
        next_number = rows[-1][0] + 1
        yield


def _states_of_elements(job: Job) -> dict[str, int]:
    array = job.array
    assert array is not None
    ready = 0 if job.dependent else len(array.ready())
    if array.limit:
        ready = min(ready, max(0, array.limit - array.running))
    ready_state = "W" if job.state is JobState.WAITING else "Q"
    return {
        ready_state: ready,
        "H": len(array.waiting) - ready,
        "R": array.running,
        "C": len(array.every) - job.unfinished,
    }


def _count_resources(engine: Engine, by_queue: CountsByQueue) -> Iterator[None]:
    cluster = engine.cluster
    run_count = 0
    for number in list(cluster.runs):
        job = cluster.jobs.get(number)
        if job is None:
            continue
        counts = by_queue[job.request_group.queue]
        for live in list(cluster.runs.of(number).values()):
            allocations = live.record.allocations
            counts.nodes += len(allocations)
            counts.memory_bytes += sum(allocation.memory_bytes for allocation in allocations)
            run_count += 1
            if run_count % _RUNS_PER_STEP == 0:
                yield
