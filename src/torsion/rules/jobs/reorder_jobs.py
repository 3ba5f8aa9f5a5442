"""Changing the order of waiting jobs by hand, as qorder and setspri do."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.pbs import errors
from torsion.protocol.replies import Done
from torsion.protocol.requests import SetPriority, Swap
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import lifecycle, selection
from torsion.rules.jobs.job_action import JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster


def swap(cluster: Cluster, caller: Caller, request: Swap, stored: StoredRecords) -> Done:
    """Makes two waiting jobs change places in the pending queue."""
    done = Done()
    jobs = []
    for job_id in request.jobs:
        try:
            target = selection.find(cluster, caller, job_id, None, stored)
            selection.check_unfinished(cluster, target)
            selection.check_whole_and_waiting(cluster, target)
        except errors.PbsError as error:
            done.problems.append(selection.as_problem(cluster, error, job_id))
        else:
            jobs.append(target.job)
    if not done.problems:
        first, second = jobs
        _swap_places(cluster, caller, first, second)
    return done


def set_system_priority(
    cluster: Cluster, caller: Caller, request: SetPriority, stored: StoredRecords
) -> JobAction:
    """Returns the action of setspri."""

    def act(target: SelectedJob) -> None:
        job = target.job
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may set a system priority")
        if not target.is_whole:
            raise errors.refusal(errors.BAD_ARRAY, "an array's elements share one priority")
        lifecycle.change_request_group(
            cluster, job, replace(job.request_group, system_priority=request.priority)
        )
        detail = f"System priority set to {request.priority} at request of {caller.title}"
        cluster.record(HistoryKind.NOTED, job, detail)
        lifecycle.refresh(cluster, job)

    return JobAction(act)


def _swap_places(cluster: Cluster, caller: Caller, first: Job, second: Job) -> None:
    lifecycle.dequeue(cluster, first)
    lifecycle.dequeue(cluster, second)
    first.queue_rank, second.queue_rank = second.place_in_queue, first.place_in_queue
    # Priority grows with the time that a job has waited, so the jobs swap those times too.
    if first.eligible_at and second.eligible_at:
        first.eligible_at, second.eligible_at = second.eligible_at, first.eligible_at
    for job, other in ((first, second), (second, first)):
        detail = f"Job changed places with {cluster.job_id(other)} at request of {caller.title}"
        cluster.record(HistoryKind.NOTED, job, detail)
        lifecycle.refresh(cluster, job)
