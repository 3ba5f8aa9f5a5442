"""Keeping a job's state up to date, and ending jobs and elements.

No rule sets a job's state directly. The state follows from the job's holds, dependencies, runs and
outcome, so a rule that changes any of those calls `refresh` afterwards.
"""

from itertools import chain

from torsion.model import totals
from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobState, Outcome
from torsion.model.job_array import Cancellation, JobArray
from torsion.model.outcome_kind import kind_of
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Run, RunPhase
from torsion.model.states import set_state
from torsion.pbs import exit_status
from torsion.pbs.escaping import counted
from torsion.rules.checkpoint import images, resume_placeholders
from torsion.rules.events import JobFinished
from torsion.rules.jobs import mail_events, waiting_retries
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster


def refresh(cluster: Cluster, job: Job) -> None:
    """Works out the job's state, puts the job in or out of the pending queue, and saves it.

    A job for which the server has nothing left to do is removed from memory.
    """
    array = job.array
    if array and job.outcome is None and not array.waiting and not array.running:
        job.outcome = _array_outcome(cluster, array)
        mail_events.note_array_end(cluster, job)
        cluster.effects.append(JobFinished(job.number, whole=True))
    state = _derive_state(cluster, job)
    if state is JobState.WAITING and job.state is not state:
        cluster.jobs.set_alarm(job)
    # The time for which a job was held, or waited for its execution time, earns it no priority.
    was_ineligible = job.state in (JobState.HELD, JobState.WAITING) or job.eligible_at is None
    if state is JobState.QUEUED and was_ineligible:
        job.eligible_at = cluster.now.wall
    set_state(job, state)
    update_pending_queue(cluster, job)
    cluster.save_job(job)
    if not job.live and job.number in cluster.jobs:
        _remove_from_memory(cluster, job)


def update_pending_queue(cluster: Cluster, job: Job) -> None:
    """Puts the job in the pending queue if it may start, and otherwise takes it out.

    A job in a routing queue goes in or out of the routing table instead.
    """
    array, number = job.array, job.number
    in_routing_queue = cluster.queues[job.request_group.queue].routes
    is_kept_back = (
        cluster.jobs.is_deferred(job) or job.request_group.user in cluster.closed_accounts
    )
    restarting_count = 0
    if (
        number in cluster.checkpoints
        or number in cluster.runs.suspended
        or number in cluster.placeholders
        or job.retries
    ):
        is_barred = in_routing_queue or job.dependent or is_early(cluster, job) or is_kept_back
        restarting_count = resume_placeholders.update_pending_queue(
            cluster, job, may_start=not is_barred
        )
    if in_routing_queue:
        _update_routing(cluster, job)
        return
    if array:
        # Elements that have a placeholder come first within the array's limit.
        is_below_limit = array.limit is None or array.running + restarting_count < array.limit
        may_start = (
            is_below_limit
            and not job.dependent
            and not is_early(cluster, job)
            and bool(array.fresh())
            and not waiting_retries.are_too_many(array)
        )
    else:
        may_start = job.state is JobState.QUEUED and not restarting_count
    if may_start and not is_kept_back:
        cluster.scheduler.enqueue(job)
    else:
        cluster.scheduler.withdraw(job)
    # Even a job that leaves the pending queue calls for a pass, as it may have had a reservation.
    cluster.needs_scheduling = True


def dequeue(cluster: Cluster, job: Job) -> None:
    """Takes the job out of the pending queue and the routing table, until it is next refreshed."""
    cluster.scheduler.withdraw(job)
    cluster.routing.discard(job)


def change_request_group(cluster: Cluster, job: Job, request_group: RequestGroup) -> None:
    """Moves the job to another request group. The caller must then refresh the job."""
    dequeue(cluster, job)
    _note_job_left_queue(cluster, job.request_group.queue)
    old = job.request_group
    if (old.request, old.queue) != (request_group.request, request_group.queue):
        waiting_retries.forget_raised_limits(job)
    cluster.jobs.set_request_group(job, request_group)
    if job.array and job.unfinished < len(job.array.every):
        cluster.changes.reassigned.add(job.number)


def is_early(cluster: Cluster, job: Job) -> bool:
    """Whether the job's execution time, which `qsub -a` gives, is still in the future."""
    return job.not_before is not None and job.not_before > cluster.now.wall


def state_in(run: Run) -> JobState:
    """Returns the state of the job or element that has this run."""
    if run.phase is not RunPhase.ACTIVE:
        return JobState.EXITING
    return JobState.SUSPENDED if run.suspension else JobState.RUNNING


def count_outcome(
    cluster: Cluster, job: Job, element: int | None, outcome: Outcome, run: Run | None = None
) -> None:
    """Gives a job, or an element that was running, its outcome. Call it only once for each."""
    kind = kind_of(outcome, run)
    if run:
        cluster.changes.add_totals(outcome.at, job.number, totals.of_run(run, job.created_at))
    elif job.array is None or element is not None:
        cluster.changes.add_totals(outcome.at, job.number, totals.without_run(kind))
    _count_finished(cluster, job, job.unfinished if element is None else 1)
    if job.number in cluster.checkpoints:
        elements = cluster.checkpoints[job.number] if element is None else [element]
        images.forget(cluster, job, elements)
    array = job.array
    if array is None or element is None:
        job.outcome = outcome
        job.retries = None
    else:
        array.running -= 1
        array.earlier_starts.pop(element, None)
        if outcome.exit_status == 0:
            array.succeeded += 1
        else:
            position = Ranges.single(array.position(element))
            array.failed |= position
            if kind == "deleted":
                array.killed |= position
            _note_failed_element(array, element, outcome.exit_status or exit_status.DELETED)
    cluster.effects.append(JobFinished(job.number, whole=element is None))


def end_waiting_elements(
    cluster: Cluster, job: Job, array: JobArray, positions: Ranges, reason: Cancellation
) -> None:
    """Ends the elements at these positions that are waiting, without running them."""
    ended = array.waiting_among(positions)
    if not ended:
        return
    cancel_elements(cluster, job, ended, reason)
    target = SelectedJob(job, ended)
    for element in target.among(job.retries or ()):
        waiting_retries.take(job, element)
    images.forget(cluster, job, target.among(cluster.checkpoints.of(job.number)))
    _count_finished(cluster, job, len(ended))
    _note_failed_element(array, array.index(ended.lowest), exit_status.DELETED)
    for element in target.among(cluster.dependencies.awaited_elements(job.number)):
        cluster.dependencies.announce(job, element, None)
    cluster.dependencies.announce_ends(job, ended)
    cluster.effects.append(JobFinished(job.number, whole=False))


def cancel_elements(cluster: Cluster, job: Job, positions: Ranges, reason: Cancellation) -> None:
    """Notes in the array and in the totals that these elements will never run."""
    assert job.array is not None
    at = job.array.cancel(positions, reason, cluster.now.wall)
    cluster.changes.add_totals(at, job.number, totals.without_run("deleted", len(positions)))


def end_waiting_job(cluster: Cluster, job: Job, reason: Cancellation) -> None:
    """Ends a job of which nothing is running."""
    if job.array:
        end_waiting_elements(cluster, job, job.array, job.array.waiting, reason)
    count_outcome(cluster, job, None, Outcome(cluster.now.wall, reason.exit_status, reason.comment))
    refresh(cluster, job)


def abort(cluster: Cluster, job: Job, comment: str, *, by_dependency: bool = False) -> None:
    """Ends a waiting job that can never start, and notes that mail about it is due."""
    cluster.record(HistoryKind.ABORTED, job, comment)
    end_waiting_job(cluster, job, Cancellation(comment, exit_status.DELETED, by_dependency))
    mail_events.note_abort(cluster, job, comment)


def _derive_state(cluster: Cluster, job: Job) -> JobState:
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


def _update_routing(cluster: Cluster, job: Job) -> None:
    awaits_namesakes = job.array and job.array.follows and not job.array.ready()
    if job.outcome is None and not (job.dependent or awaits_namesakes or job.set_aside):
        cluster.routing.add(job)
    else:
        cluster.routing.discard(job)
        cluster.routing.unblock(job.request_group)


def _remove_from_memory(cluster: Cluster, job: Job) -> None:
    if job.number in cluster.checkpoints:
        images.forget(cluster, job, cluster.checkpoints[job.number])
    cluster.jobs.remove(job)
    cluster.placeholders.pop_array_inputs(job.number)
    if job.awaits:
        cluster.dependencies.remove_child(job)
    if job.array:
        for parent in chain.from_iterable(job.array.follows):
            cluster.dependencies.remove_follower(parent, job.number)
    cluster.dependencies.announce(job, None, None)


def _count_finished(cluster: Cluster, job: Job, count: int) -> None:
    cluster.jobs.count_finished(job, count)
    _note_job_left_queue(cluster, job.request_group.queue)


def _note_job_left_queue(cluster: Cluster, queue_name: str) -> None:
    """Lets the jobs in routing queues try again, if this queue may have been full."""
    queue = cluster.queues[queue_name]
    if queue.max_queuable or queue.max_user_queuable:
        cluster.routing.unblock_all()


def _note_failed_element(array: JobArray, element: int, status: int) -> None:
    """Keeps the failure with the lowest index, which decides the array's exit status."""
    if array.failure is None or element < array.failure[0]:
        array.failure = (element, status)


def _array_outcome(cluster: Cluster, array: JobArray) -> Outcome:
    if array.failure is None:
        return Outcome(cluster.now.wall, 0)
    element, status = array.failure
    total = len(array.every)
    failed = array.failure_count
    deleted = array.deleted_count
    of_all = f"of {counted(total, 'element')}"
    were_deleted = "was deleted" if deleted == 1 else "were deleted"
    if failed and deleted:
        counts = f"{failed} {of_all} failed and {deleted} {were_deleted}"
    elif failed:
        counts = f"{failed} {of_all} failed"
    else:
        counts = f"{deleted} {of_all} {were_deleted}"
    comment = f"{counts}; the first is index {element}, with exit status {status}"
    return Outcome(cluster.now.wall, status, comment)
