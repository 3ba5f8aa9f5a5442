"""How many jobs each queue has in each state, and what they hold. It is counted in steps."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator

from torsion.model.job import Job, JobState
from torsion.server.commit.engine import Engine

_ROWS_PER_STEP = 2000
_ARRAYS_PER_STEP = 100
_RUNS_PER_STEP = 2000


class QueueCounts:
    """Of a queue, or of the whole server."""

    def __init__(self) -> None:
        self.states: Counter[str] = Counter()  # An array counts by its elements.
        self.nodes = self.memory_bytes = 0


def count(engine: Engine, now: float) -> Generator[None, None, defaultdict[str, QueueCounts]]:
    """Returns the loads by queue. The empty name stands for the server."""
    loads: defaultdict[str, QueueCounts] = defaultdict(QueueCounts)
    yield from _count_states(engine, now, loads)
    yield from _count_resources(engine, loads)
    server = QueueCounts()
    for load in loads.values():
        server.states.update(load.states)
        server.nodes += load.nodes
        server.memory_bytes += load.memory_bytes
    loads[""] = server
    return loads


def _count_states(
    engine: Engine, now: float, loads: defaultdict[str, QueueCounts]
) -> Iterator[None]:
    """It goes by job number, so each job counts once, however it changes between the steps."""
    listed_for_s, lowest, arrays = engine.cluster.listed_for_s, 0, 0
    while True:
        rows = engine.store.listed_states(lowest, _ROWS_PER_STEP)
        for number, queue, state, finished_at, is_array in rows:
            if finished_at is not None and finished_at <= now - listed_for_s(queue):
                continue
            if not is_array:
                loads[queue].states["R" if state == "S" else state] += 1
            elif job := engine.store.job(number):
                loads[queue].states.update(_states_of_elements(job))
                arrays += 1
                if arrays % _ARRAYS_PER_STEP == 0:
                    yield
        if len(rows) < _ROWS_PER_STEP:
            return
        lowest = rows[-1][0] + 1
        yield


def _states_of_elements(job: Job) -> dict[str, int]:
    array = job.array
    assert array is not None
    ready = 0 if job.dependent else len(array.ready())
    if array.limit:
        ready = min(ready, max(0, array.limit - array.running))
    return {
        "W" if job.state is JobState.WAITING else "Q": ready,
        "H": len(array.waiting) - ready,
        "R": array.running,
        "C": len(array.every) - job.unfinished,
    }


def _count_resources(engine: Engine, loads: defaultdict[str, QueueCounts]) -> Iterator[None]:
    cluster, counted = engine.cluster, 0
    for number in list(cluster.runs):
        if (job := cluster.jobs.get(number)) is None:
            continue
        load = loads[job.shape.queue]
        for live in list(cluster.runs.of(number).values()):
            allotments = live.record.allotments
            load.nodes += len(allotments)
            load.memory_bytes += sum(allotment.memory_bytes for allotment in allotments)
            counted += 1
            if counted % _RUNS_PER_STEP == 0:
                yield
