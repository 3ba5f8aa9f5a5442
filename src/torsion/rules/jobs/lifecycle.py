"""A job's state follows from its facts. Whatever changes those calls `refresh`."""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobState, Outcome
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Run, RunPhase
from torsion.model.states import set_state
from torsion.pbs import exit_status
from torsion.pbs.escaping import counted
from torsion.rules.checkpoint import images, resume_placeholders
from torsion.rules.events import JobFinished
from torsion.rules.jobs import mail_events
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster


def is_early(cluster: Cluster, job: Job) -> bool:
    return job.not_before is not None and job.not_before > cluster.now.wall


def reshape(cluster: Cluster, job: Job, shape: RequestGroup) -> None:
    """The caller refreshes the job."""
    leave_lines(cluster, job)
    _note_room(cluster, job.shape.queue)
    cluster.jobs.set_request_group(job, shape)


def leave_lines(cluster: Cluster, job: Job) -> None:
    cluster.scheduler.withdraw(job)
    cluster.routing.discard(job)


def refresh(cluster: Cluster, job: Job) -> None:
    """Saves the job, in the right state, and in or out of the scheduler's line."""
    array = job.array
    if array and job.outcome is None and not array.waiting and not array.running:
        job.outcome = _array_outcome(cluster, array)
        mail_events.note_array_end(cluster, job)
        cluster.effects.append(JobFinished(job.number, whole=True))
    state = _state(cluster, job)
    if state is JobState.WAITING and job.state is not state:
        cluster.jobs.set_alarm(job)
    # Time on hold earns no priority.
    freed = job.state in (JobState.HELD, JobState.WAITING) or job.eligible_at is None
    if state is JobState.QUEUED and freed:
        job.eligible_at = cluster.now.wall
    set_state(job, state)
    line_up(cluster, job)
    cluster.save_job(job)
    if not job.live and job.number in cluster.jobs:
        if job.number in cluster.checkpoints:
            images.forget(cluster, job, cluster.checkpoints[job.number])
        cluster.jobs.remove(job)
        cluster.placeholders.pop_array_inputs(job.number)
        if job.awaits:
            cluster.dependencies.remove_child(job)
        cluster.dependencies.announce(job, None, None)


def line_up(cluster: Cluster, job: Job) -> None:
    array, routes = job.array, cluster.queues[job.shape.queue].routes
    restarting, number = 0, job.number
    kept_back = cluster.jobs.is_deferred(job) or job.shape.user in cluster.closed_accounts
    if (
        number in cluster.checkpoints
        or number in cluster.runs.suspended
        or number in cluster.placeholders
    ):
        barred = routes or job.dependent or is_early(cluster, job) or kept_back
        restarting = resume_placeholders.line_up(cluster, job, may_start=not barred)
    if routes:
        if job.outcome is None and not job.dependent and not job.set_aside:
            cluster.routing.add(job)
        else:
            cluster.routing.discard(job)
            cluster.routing.unblock(job.shape)
        return
    if array:
        # Those that restart have first call on its limit.
        has_room = array.limit is None or array.running + restarting < array.limit
        can_start = (
            has_room and not (job.dependent or is_early(cluster, job)) and bool(array.fresh())
        )
    else:
        can_start = job.state is JobState.QUEUED and not restarting
    if can_start and not kept_back:
        cluster.scheduler.enqueue(job)
    else:
        cluster.scheduler.withdraw(job)
    # A job that leaves the line takes its booking with it.
    cluster.needs_scheduling = True


def count_outcome(cluster: Cluster, job: Job, element: int | None, outcome: Outcome) -> None:
    """Gives a job, or an element that was running, its one outcome."""
    array = job.array
    _uncount(cluster, job, 1 if element is not None else job.unfinished)
    if job.number in cluster.checkpoints:
        images.forget(
            cluster, job, cluster.checkpoints[job.number] if element is None else [element]
        )
    if array is None or element is None:
        job.outcome = outcome
    else:
        array.running -= 1
        array.earlier_starts.pop(element, None)
        if outcome.exit_status == 0:
            array.succeeded += 1
        else:
            _note_failure(array, element, outcome.exit_status or exit_status.DELETED)
    cluster.effects.append(JobFinished(job.number, whole=element is None))


def drop_waiting(cluster: Cluster, job: Job, array: JobArray, positions: Ranges) -> None:
    """Ends those of these elements that are waiting, without running them."""
    dropped = array.waiting_among(positions)
    if not dropped:
        return
    array.drop(dropped)
    target = SelectedJob(job, dropped)
    images.forget(cluster, job, target.among(cluster.checkpoints.of(job.number)))
    _uncount(cluster, job, len(dropped))
    _note_failure(array, array.index(dropped.lowest), exit_status.DELETED)
    for element in target.among(cluster.dependencies.awaited_elements(job.number)):
        cluster.dependencies.announce(job, element, None)
    cluster.effects.append(JobFinished(job.number, whole=False))


def end_unrun(cluster: Cluster, job: Job, status: int | None, comment: str) -> None:
    """Ends a job of which nothing is running."""
    if job.array:
        drop_waiting(cluster, job, job.array, job.array.waiting)
    count_outcome(cluster, job, None, Outcome(cluster.now.wall, status, comment))
    refresh(cluster, job)


def abort(cluster: Cluster, job: Job, comment: str) -> None:
    """Ends a waiting job that can never start."""
    cluster.record(HistoryKind.ABORTED, job, comment)
    end_unrun(cluster, job, exit_status.DELETED, comment)
    mail_events.note_abort(cluster, job, comment)


def state_in(run: Run) -> JobState:
    """Of the job or element whose run it is."""
    if run.phase is not RunPhase.ACTIVE:
        return JobState.EXITING
    return JobState.SUSPENDED if run.suspension else JobState.RUNNING


def _uncount(cluster: Cluster, job: Job, count: int) -> None:
    cluster.jobs.count_finished(job, count)
    _note_room(cluster, job.shape.queue)


def _note_room(cluster: Cluster, queue_name: str) -> None:
    queue = cluster.queues[queue_name]
    if queue.max_queuable or queue.max_user_queuable:
        cluster.routing.unblock_all()


def _state(cluster: Cluster, job: Job) -> JobState:
    if job.outcome is not None:
        return JobState.COMPLETE
    if job.array:
        if job.array.running:
            return JobState.RUNNING
    elif live := cluster.live_run(job.number, None):
        return state_in(live.record)
    if job.holds or job.dependent or (job.array and not job.array.ready()):
        return JobState.HELD
    return JobState.WAITING if is_early(cluster, job) else JobState.QUEUED


def _note_failure(array: JobArray, element: int, status: int) -> None:
    if array.failure is None or element < array.failure[0]:
        array.failure = (element, status)


def _array_outcome(cluster: Cluster, array: JobArray) -> Outcome:
    if array.failure is None:
        return Outcome(cluster.now.wall, 0)
    element, status = array.failure
    total = len(array.every)
    comment = (
        f"{total - array.succeeded} of {counted(total, 'element')} failed or were deleted;"
        f" the first is index {element}, with exit status {status}"
    )
    return Outcome(cluster.now.wall, status, comment)
