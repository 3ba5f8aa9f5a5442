"""Resume placeholders: what waits in the scheduler for a job that is suspended or has an image.

Such a job or element needs only the rest of its walltime, and perhaps certain nodes. So a copy of
the job, with a request group of its own, waits in the pending queue in its place. These copies are
never stored. A retry with more memory or time has a request of its own too, and waits likewise.
"""

from msgspec.structs import replace

from torsion.model.checkpoint import CheckpointProgress
from torsion.model.job import Job, JobState
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import (
    Chunk,
    Mechanism,
    RequestGroup,
    ResourceRequest,
    ResumePlaceholder,
)
from torsion.model.run import Run, left_of
from torsion.rules.checkpoint import mechanisms
from torsion.rules.state import Cluster
from torsion.rules.tables.placeholders import Placeholder, PlaceholderInputs
from torsion.scheduler.placement.node_resources import exactly


def update_pending_queue(cluster: Cluster, job: Job, *, may_start: bool) -> int:
    """Brings a job's placeholders up to date. Returns how many of its elements wait to restart."""
    array = job.array
    if array is None:
        has_image = cluster.image_of(job.number, None) is not None
        retry = job.retry_of(None)
        has_own_request = has_image or (retry is not None and retry.is_raised)
        restarts = may_start and has_own_request and job.state is JobState.QUEUED
        _update_one(cluster, job, None, restarts=restarts)
        return int(restarts)
    restarting = _restarting_positions(array) if may_start else Ranges()
    for element in _elements_to_update(cluster, job, array, restarting):
        _update_one(cluster, job, element, restarts=array.position(element) in restarting)
    return len(restarting)


def group_for_next_start(cluster: Cluster, job: Job, element: int | None) -> RequestGroup:
    """Returns the request group for the next start of a job or element."""
    group = job.request_group.raised_to(job.retry_of(element))
    progress = cluster.progress_of(job.number, element)
    if progress and progress.images:
        return _group_for_restart(group, progress)
    return group


def is_tied(progress: CheckpointProgress) -> bool:
    """Whether a restart must be on the node that took the image."""
    image = progress.images[-1]
    return progress.tied or image.in_place or (image.is_local and not image.base)


def group_for_resuming(job: Job, run: Run) -> RequestGroup:
    """Returns the request group of a suspended run, which asks only for slots on its own nodes.

    The run has kept everything else, and it comes before every job that has yet to start.
    """
    held = [
        allocation
        for rank, allocation in enumerate(run.allocations)
        if rank not in run.released.ranks
    ]
    chunks = [Chunk(1, len(allocation.slots), (exactly(allocation.node),)) for allocation in held]
    any_held_node = tuple([exactly(allocation.node) for allocation in held])
    request = ResourceRequest(
        tuple(chunks),
        walltime_s=left_of(run.walltime_s, run.used_before_s),
        exclusive=job.request_group.request.exclusive,
        among=(any_held_node,),
        spread=True,
        single_user=job.request_group.request.single_user,
    )
    return replace(
        job.request_group,
        request=request,
        priority=0,
        system_priority=max(1, job.request_group.system_priority),
        placeholder=ResumePlaceholder(job.number, run.element, suspended=True),
    )


def _group_for_restart(group: RequestGroup, progress: CheckpointProgress) -> RequestGroup:
    image = progress.images[-1]
    request = group.request
    if image.mechanism is not Mechanism.SIGNAL:
        request = mechanisms.on_one_able_node(request, image.mechanism, group.user)
    if is_tied(progress):
        request = _with_first_node(request, image.node)
    walltime_s = left_of(request.walltime_s, image.usage.walltime_s)
    return replace(
        group,
        request=replace(request, walltime_s=walltime_s),
        placeholder=ResumePlaceholder(progress.number, progress.element, suspended=False),
    )


def _with_first_node(request: ResourceRequest, node_name: str) -> ResourceRequest:
    """Changes a request so that the script runs on the named node."""
    first, *others = request.chunks
    chunks = [replace(first, count=1, names=(*first.names, exactly(node_name)))]
    if first.count > 1:
        chunks.append(replace(first, count=first.count - 1))
    return replace(request, chunks=(*chunks, *others))


def _restarting_positions(array: JobArray) -> Ranges:
    """Returns the positions of the elements that have their own request, and are free to start."""
    positions = (array.saved | array.raised) & array.ready()
    if array.limit is None:
        return positions
    first_throttled = positions.nth(max(0, array.limit - array.running))
    return positions if first_throttled is None else positions & Ranges.of([(0, first_throttled)])


def _elements_to_update(
    cluster: Cluster, job: Job, array: JobArray, restarting: Ranges
) -> list[int]:
    """Returns the elements whose placeholder may have changed since the last call.

    Updating all of an array's placeholders at each change would take quadratic time.
    """
    number = job.number
    common_inputs = (job.request_group, job.queue_rank, job.eligible_at)
    last = cluster.placeholders.pop_array_inputs(number)
    elements: set[int | None]
    if last and last.common_inputs == common_inputs:
        changed_positions = (restarting - last.restarting) | (last.restarting - restarting)
        elements = {*last.changed_elements, *array.indices(0, changed_positions)}
    else:
        elements = {*cluster.placeholders.of(number), *cluster.runs.suspended.of(number)}
        elements.update(array.indices(0, restarting))
    if job.outcome is None:
        cluster.placeholders.set_array_inputs(number, PlaceholderInputs(common_inputs, restarting))
    return sorted(element for element in elements if element is not None)


def _update_one(cluster: Cluster, job: Job, element: int | None, *, restarts: bool) -> None:
    """Adds, replaces or removes the placeholder of a job or of one element."""
    run = _resumable_run(cluster, job, element)
    inputs: tuple[object, ...] | None = None
    if run:
        inputs = _inputs_for_resuming(job, run)
    elif restarts:
        inputs = _inputs_for_restart(cluster, job, element)
    if existing := cluster.placeholders.of(job.number).get(element):
        if existing.inputs == inputs:
            return
        cluster.placeholders.remove(job.number, element)
        cluster.scheduler.withdraw(existing.job)
    if run:
        _add(cluster, job, element, group_for_resuming(job, run), inputs)
    elif restarts:
        marker = ResumePlaceholder(job.number, element, suspended=False)
        group = replace(group_for_next_start(cluster, job, element), placeholder=marker)
        _add(cluster, job, element, group, inputs)


def _add(
    cluster: Cluster, job: Job, element: int | None, group: RequestGroup, inputs: object
) -> None:
    copy = replace(job, request_group=group, array=None)
    cluster.placeholders.add(element, Placeholder(copy, inputs))
    cluster.scheduler.enqueue(copy)


def _resumable_run(cluster: Cluster, job: Job, element: int | None) -> Run | None:
    """Returns the element's run if that is suspended and waits for its slots."""
    live = cluster.runs.suspended.of(job.number).get(element)
    suspension = live.record.suspension if live else None
    return live.record if live and suspension and suspension.resumable else None


def _inputs_for_resuming(job: Job, run: Run) -> tuple[object, ...]:
    return (
        job.request_group,
        job.queue_rank,
        run.attempt,
        run.suspension_serial,
        run.walltime_s,
        run.released.ranks,
    )


def _inputs_for_restart(cluster: Cluster, job: Job, element: int | None) -> tuple[object, ...]:
    progress = cluster.progress_of(job.number, element)
    image = (progress.images[-1].name, progress.tied) if progress and progress.images else None
    return (job.request_group, job.queue_rank, job.eligible_at, job.retry_of(element), image)
