"""Moving jobs between queues: by qmove, or from a routing queue to one of its destinations."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.job_refusal import JobRefused
from torsion.pbs import errors, refusals
from torsion.protocol.requests import Move
from torsion.rules.events import Caller, RoutingDue, StoredRecords
from torsion.rules.jobs import filtered_changes, lifecycle, queue_admission, selection, set_aside
from torsion.rules.jobs.job_action import JobAction
from torsion.rules.jobs.queue_defaults import FittedJob
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster


def try_route(cluster: Cluster, event: RoutingDue) -> None:
    """Moves a job from its routing queue to the first destination that admits it.

    The job waits if a destination may admit it later, and is aborted if none ever will.
    """
    job = cluster.jobs[event.number]
    if event.spec.damage:
        set_aside.mark(cluster, job, event.spec.damage)
        lifecycle.refresh(cluster, job)
        return
    try:
        admitted = queue_admission.route(
            cluster, job, event.spec, cluster.queues[job.request_group.queue]
        )
    except JobRefused as refusal:
        error = refusals.as_error(refusal)
        if refusal.temporary:
            cluster.routing.block(job.request_group, error.cause)
        else:
            lifecycle.abort(cluster, job, str(error))
    else:
        _change_queue(cluster, job, admitted)


def move(cluster: Cluster, caller: Caller, request: Move, stored: StoredRecords) -> JobAction:
    """Returns the action of qmove."""

    def act(target: SelectedJob) -> None:
        selection.check_whole_and_waiting(cluster, target)
        job = target.job
        try:
            queue = queue_admission.find_destination(cluster, request.destination)
        except JobRefused as refusal:
            raise errors.refusal(errors.UNKNOWN_QUEUE, refusals.as_error(refusal).cause) from None
        if queue.name == job.request_group.queue:
            return
        spec = cluster.changes.specs.get(job.number) or stored.specs[job.number]
        with refusals.in_torque_words():
            admitted = queue_admission.admit(cluster, job, spec, queue)
        moved = replace(job, request_group=replace(job.request_group, queue=queue.name))
        filtered_changes.check(cluster.server, caller, request, (job, spec), (moved, spec))
        _change_queue(cluster, job, admitted)
        cluster.record(HistoryKind.NOTED, job, f"Job moved at request of {caller.title}")

    return JobAction(act)


def _change_queue(cluster: Cluster, job: Job, admitted: FittedJob) -> None:
    lifecycle.change_request_group(cluster, job, admitted.request_group)
    cluster.changes.specs[job.number] = admitted.spec
    cluster.record(HistoryKind.QUEUED, job, f"queue={admitted.request_group.queue}")
    lifecycle.refresh(cluster, job)
