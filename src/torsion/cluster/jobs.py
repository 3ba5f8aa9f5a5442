"""A job's state follows from its facts. Whatever changes those calls `refresh`."""

from torsion.cluster.events import Finished
from torsion.cluster.state import Cluster
from torsion.model.array import Array
from torsion.model.job import Job, JobState, Outcome
from torsion.model.ranges import Ranges
from torsion.model.run import Run, RunPhase
from torsion.model.transitions import set_state
from torsion.pbs import exit_status
from torsion.pbs.text import counted


def refresh(cluster: Cluster, job: Job) -> None:
    """Saves the job, in the right state, and in or out of the scheduler's line."""
    array = job.array
    if array and job.outcome is None and not array.waiting and not array.running:
        job.outcome = _array_outcome(cluster, array)
        cluster.effects.append(Finished(job.number, whole=True))
    set_state(job, _state(cluster, job))
    if job.state is JobState.QUEUED and job.eligible_at is None:
        job.eligible_at = cluster.now.wall
    line_up(cluster, job)
    cluster.save_job(job)
    if not job.live and job.number in cluster.jobs:
        del cluster.jobs[job.number]
        for dependency in job.awaits:
            cluster.remove_dependant(dependency.number, dependency.element, job.number)
        announce(cluster, job, None, None)


def line_up(cluster: Cluster, job: Job) -> None:
    array = job.array
    if array:
        can_start = not (job.awaits or array.at_limit()) and bool(array.ready())
    else:
        can_start = job.state is JobState.QUEUED and job.number not in cluster.deferred
    if can_start:
        cluster.waiting.add(job.shape, job.number)
        cluster.needs_scheduling = True
    else:
        cluster.waiting.discard(job.shape, job.number)


def announce(cluster: Cluster, job: Job, element: int | None, run: Run | None) -> None:
    """Has the dependants of this job or element look again, once the present event is handled."""
    if element in cluster.dependants.get(job.number, ()):
        cluster.unsettled.append((job, element, run))


def count_outcome(cluster: Cluster, job: Job, element: int | None, outcome: Outcome) -> None:
    """Gives a job, or an element that was running, its one outcome."""
    array = job.array
    if array is None or element is None:
        job.outcome = outcome
    else:
        array.running -= 1
        array.earlier_starts.pop(element, None)
        if outcome.exit_status == 0:
            array.succeeded += 1
        else:
            _note_failure(array, element, outcome.exit_status or exit_status.DELETED)
    cluster.effects.append(Finished(job.number, whole=element is None))


def drop_waiting(cluster: Cluster, job: Job, array: Array, positions: Ranges) -> None:
    """Ends those of these elements that are waiting, without running them."""
    dropped = positions & array.waiting
    if not dropped:
        return
    array.waiting -= dropped
    _note_failure(array, array.index(dropped.bounds[0]), exit_status.DELETED)
    for element in cluster.dependants.get(job.number, ()):
        if element is not None and array.position(element) in dropped:
            announce(cluster, job, element, None)
    cluster.effects.append(Finished(job.number, whole=False))


def end_unrun(cluster: Cluster, job: Job, status: int | None, comment: str) -> None:
    """Ends a job of which nothing is running."""
    if job.array:
        drop_waiting(cluster, job, job.array, job.array.waiting)
    count_outcome(cluster, job, None, Outcome(cluster.now.wall, status, comment))
    refresh(cluster, job)


def _state(cluster: Cluster, job: Job) -> JobState:
    if job.outcome is not None:
        return JobState.COMPLETE
    if job.array:
        if job.array.running:
            return JobState.RUNNING
        return JobState.QUEUED if job.array.ready() and not job.awaits else JobState.HELD
    if live := cluster.live_run(job.number, None):
        return JobState.RUNNING if live.record.phase is RunPhase.ACTIVE else JobState.EXITING
    return JobState.HELD if job.holds or job.awaits else JobState.QUEUED


def _note_failure(array: Array, element: int, status: int) -> None:
    if array.failure is None or element < array.failure[0]:
        array.failure = (element, status)


def _array_outcome(cluster: Cluster, array: Array) -> Outcome:
    if array.failure is None:
        return Outcome(cluster.now.wall, 0)
    element, status = array.failure
    total = len(array.every)
    comment = (
        f"{total - array.succeeded} of {counted(total, 'element')} failed or were deleted;"
        f" the first is index {element}, with exit status {status}"
    )
    return Outcome(cluster.now.wall, status, comment)
