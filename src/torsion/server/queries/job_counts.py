"""Counting jobs by state, and the resources that they hold, for qstat, qmgr and the APIs."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterator

from torsion.model.job import Job, JobState
from torsion.model.run import RunPhase
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.queries.page_budget import MAX_READ_JOBS, NUMBERS_PER_SCAN
from torsion.store.interface import SearchFilter

WHOLE_SERVER = ""  # The key under which the totals of all queues are returned.
_ROWS_PER_STEP = 2000
_ARRAYS_PER_STEP = 100
_RUNS_PER_STEP = 2000
_UNFINISHED_STATES = "QHWRSE"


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
        # TORQUE's `state_count` has no place for suspended jobs.
        counts.states["R"] += counts.states.pop("S", 0)
        total.states.update(counts.states)
        total.nodes += counts.nodes
        total.memory_bytes += counts.memory_bytes
    by_queue[WHOLE_SERVER] = total
    return by_queue


def count_all_states(engine: Engine, now: float) -> Generator[None, None, Counter[str]]:
    """Counts in steps how many jobs and elements qstat shows with each letter."""
    by_queue: CountsByQueue = defaultdict(QueueCounts)
    yield from _count_states(engine, now, by_queue)
    return sum((counts.states for counts in by_queue.values()), Counter())


def count_states_of(engine: Engine, user: str) -> Generator[None, None, Counter[str]]:
    """Does the same for the unfinished jobs of one user."""
    store = engine.store
    states: Counter[str] = Counter()
    criteria = SearchFilter(states=_UNFINISHED_STATES, user=user)
    highest = store.number_up_to(engine.cluster.server.next_job_number, listed=True)
    while highest is not None:
        lowest = max(0, highest - NUMBERS_PER_SCAN + 1)
        jobs = [listed.job for listed in store.search(criteria, lowest, highest, MAX_READ_JOBS)]
        for job in jobs:
            if job.request_group.user == user:
                states.update(states_of_elements(engine.cluster, job) if job.array else job.state)
        if len(jobs) == MAX_READ_JOBS:
            lowest = jobs[-1].number
        highest = store.number_up_to(lowest - 1, listed=True)
        yield
    return states


def states_of_elements(cluster: Cluster, job: Job) -> dict[str, int]:
    """Returns how many of an array's elements have each state letter."""
    array = job.array
    assert array is not None
    ready = 0 if job.dependent else array.ready_within_limit()
    ready_state = "W" if job.state is JobState.WAITING else "Q"
    # The array's record counts these as running, so they are looked up in memory.
    suspended = min(array.running, len(cluster.runs.suspended.of(job.number)))
    # Either table has the array's stopping runs, and the shorter one is searched.
    runs = min(cluster.runs.stopping.values(), cluster.runs.of(job.number).values(), key=len)
    stopping = sum(
        live.id.number == job.number and live.record.phase is RunPhase.STOPPING for live in runs
    )
    exiting = min(array.running - suspended, stopping)
    return {
        ready_state: ready,
        "H": len(array.waiting) - ready,
        "R": array.running - suspended - exiting,
        "S": suspended,
        "E": exiting,
        "C": len(array.every) - job.unfinished,
    }


def _count_states(engine: Engine, now: float, by_queue: CountsByQueue) -> Iterator[None]:
    """Counts in order of job number, so a job that changes between two steps still counts once."""
    listed_for_s = engine.cluster.listed_for_s
    next_number = 0
    array_count = 0
    while rows := engine.store.count_states(next_number, _ROWS_PER_STEP):
        for queue, state, finished_at, array_number, job_count, _ in rows:
            if finished_at is not None and finished_at <= now - listed_for_s(queue):
                continue
            if array_number is None:
                by_queue[queue].states[state] += job_count
            elif job := engine.store.job(array_number):
                by_queue[queue].states.update(states_of_elements(engine.cluster, job))
                array_count += 1
                if array_count % _ARRAYS_PER_STEP == 0:
                    yield
        if sum(row.jobs for row in rows) < _ROWS_PER_STEP:
            return
        next_number = max(row.highest_number for row in rows) + 1
        yield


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
