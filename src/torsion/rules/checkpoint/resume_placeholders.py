"""What waits in the scheduler for a job or element that is suspended, or has an image.

It needs only the rest of its walltime, and perhaps certain nodes. So a copy of its job, with a
shape of its own, stands in line for it. Those copies are never stored.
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
from torsion.model.run import Run, RunPhase, left_of
from torsion.rules.checkpoint import mechanisms
from torsion.rules.state import Cluster, PlaceholderInputs
from torsion.scheduler.placement.node_resources import exactly


def line_up(cluster: Cluster, job: Job, *, may_start: bool) -> int:
    """Returns how many of its elements now wait to restart."""
    array = job.array
    if array is None:
        has_image = cluster.image_of(job.number, None) is not None
        restarts = may_start and has_image and job.state is JobState.QUEUED
        _line_up_one(cluster, job, None, restarts=restarts)
        return int(restarts)
    restarting = _restarting(array) if may_start else Ranges()
    for element in _elements_to_review(cluster, job, array, restarting):
        _line_up_one(cluster, job, element, restarts=array.position(element) in restarting)
    return len(restarting)


def shape_of(cluster: Cluster, job: Job, element: int | None) -> RequestGroup:
    """What its next start needs."""
    progress = cluster.progress_of(job.number, element)
    return restart(job, progress) if progress and progress.images else job.shape


def is_tied(progress: CheckpointProgress) -> bool:
    image = progress.images[-1]
    return progress.tied or image.in_place or (image.is_local and not image.base)


def restart(job: Job, progress: CheckpointProgress) -> RequestGroup:
    image, request = progress.images[-1], job.shape.request
    if image.mechanism is not Mechanism.SIGNAL:
        request = mechanisms.on_one_able_node(request, image.mechanism, job.shape.user)
    if is_tied(progress):
        first, *others = request.chunks
        own = replace(first, count=1, names=(*first.names, exactly(image.node)))
        rest = [replace(first, count=first.count - 1)] * (first.count > 1)
        request = replace(request, chunks=(own, *rest, *others))
    walltime_s = left_of(request.walltime_s, image.usage.walltime_s)
    return replace(
        job.shape,
        request=replace(request, walltime_s=walltime_s),
        stand_in=ResumePlaceholder(job.number, progress.element, suspended=False),
    )


def resuming(job: Job, run: Run) -> RequestGroup:
    """It has kept all but its slots, and comes before every job that has yet to start."""
    held = [it for rank, it in enumerate(run.allotments) if rank not in run.released]
    request = ResourceRequest(
        tuple([Chunk(1, len(it.slots), (exactly(it.node),)) for it in held]),
        walltime_s=left_of(run.walltime_s, run.used_before_s),
        exclusive=job.shape.request.exclusive,
        among=(tuple([exactly(it.node) for it in held]),),
        spread=True,
        single_user=job.shape.request.single_user,
    )
    return replace(
        job.shape,
        request=request,
        priority=0,
        system_priority=max(1, job.shape.system_priority),
        stand_in=ResumePlaceholder(job.number, run.element, suspended=True),
    )


def _restarting(array: JobArray) -> Ranges:
    """The positions of the elements that have an image, and that nothing keeps from starting."""
    positions = array.saved & array.ready()
    if array.limit is None:
        return positions
    first_throttled = positions.nth(max(0, array.limit - array.running))
    return positions if first_throttled is None else positions & Ranges.of([(0, first_throttled)])


def _elements_to_review(
    cluster: Cluster, job: Job, array: JobArray, restarting: Ranges
) -> list[int]:
    """Those whose stand-in may have changed. To review all each time would be quadratic."""
    number, common_basis = job.number, (job.shape, job.rank, job.eligible_at)
    last = cluster.last_line_ups.pop(number, None)
    elements: set[int | None]
    if last and last.common_basis == common_basis:
        moved = (restarting - last.restarting) | (last.restarting - restarting)
        elements = {*last.changed_elements, *array.indices(0, moved)}
    else:
        elements = {*cluster.stand_ins.get(number, ()), *cluster.suspended.get(number, ())}
        elements.update(array.indices(0, restarting))
    if job.outcome is None:
        cluster.last_line_ups[number] = PlaceholderInputs(common_basis, restarting)
    return sorted(element for element in elements if element is not None)


def _line_up_one(cluster: Cluster, job: Job, element: int | None, *, restarts: bool) -> None:
    subject: Run | CheckpointProgress | None = (
        cluster.progress_of(job.number, element) if restarts else None
    )
    if live := cluster.suspended.get(job.number, {}).get(element):
        run = live.record
        if run.suspension and run.suspension.resumable and run.phase is RunPhase.ACTIVE:
            subject = run
    present = cluster.stand_ins.setdefault(job.number, {})
    basis = subject and _basis(job, subject)
    if element in present and present[element][0] != basis:
        cluster.scheduler.withdraw(present.pop(element)[1])
    if subject and element not in present:
        shape = resuming(job, subject) if isinstance(subject, Run) else restart(job, subject)
        present[element] = (basis, replace(job, shape=shape, array=None))
        cluster.scheduler.enqueue(present[element][1])
    if not present:
        del cluster.stand_ins[job.number]


def _basis(job: Job, subject: Run | CheckpointProgress) -> tuple[object, ...]:
    """All that a stand-in is made from."""
    if isinstance(subject, Run):
        return (
            job.shape,
            job.rank,
            subject.attempt,
            subject.turn,
            subject.walltime_s,
            subject.released,
        )
    return job.shape, job.rank, job.eligible_at, subject.images[-1].name, subject.tied
