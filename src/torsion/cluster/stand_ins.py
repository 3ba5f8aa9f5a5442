"""What waits in the scheduler for a job or element that is suspended, or has an image.

It needs only the rest of its walltime, and perhaps certain nodes. So a copy of its job, with a
shape of its own, stands in line for it. Those copies are never stored.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from torsion.cluster import mechanisms
from torsion.cluster.state import Cluster
from torsion.model.job import Job, JobState
from torsion.model.progress import Progress
from torsion.model.request import Chunk, Mechanism, Request, Shape, StandIn
from torsion.model.run import Run, RunPhase, left_of
from torsion.scheduler.capacity import exactly


def line_up(cluster: Cluster, job: Job, *, may_start: bool) -> int:
    """Returns how many of its elements now wait to restart."""
    present = cluster.stand_ins.pop(job.number, {})
    restarting = list(_restarting(cluster, job)) if may_start else []
    wanted: dict[int | None, Run | Progress] = {it.element: it for it in restarting}
    for element, live in cluster.suspended.get(job.number, {}).items():
        run = live.record
        if run.suspension and run.suspension.resumable and run.phase is RunPhase.ACTIVE:
            wanted[element] = run
    kept: dict[int | None, tuple[object, Job]] = {}
    for element, (basis, stand_in) in present.items():
        if element in wanted and basis == _basis(job, wanted[element]):
            kept[element] = (basis, stand_in)
        else:
            cluster.scheduler.withdraw(stand_in)
    for element, subject in wanted.items():
        if element not in kept:
            shape = resuming(job, subject) if isinstance(subject, Run) else restart(job, subject)
            kept[element] = (_basis(job, subject), replace(job, shape=shape, array=None))
            cluster.scheduler.enqueue(kept[element][1])
    if kept:
        cluster.stand_ins[job.number] = kept
    return len(restarting)


def shape_of(cluster: Cluster, job: Job, element: int | None) -> Shape:
    """What its next start needs."""
    progress = cluster.progress_of(job.number, element)
    return restart(job, progress) if progress and progress.images else job.shape


def is_tied(progress: Progress) -> bool:
    image = progress.images[-1]
    return progress.tied or image.in_place or (image.is_local and not image.base)


def restart(job: Job, progress: Progress) -> Shape:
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
        stand_in=StandIn(job.number, progress.element, suspended=False),
    )


def resuming(job: Job, run: Run) -> Shape:
    """It has kept all but its slots, and comes before every job that has yet to start."""
    held = [it for rank, it in enumerate(run.allotments) if rank not in run.released]
    request = Request(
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
        stand_in=StandIn(job.number, run.element, suspended=True),
    )


def _restarting(cluster: Cluster, job: Job) -> Iterator[Progress]:
    saved = (it for it in cluster.progress.get(job.number, {}).values() if it.images)
    if (array := job.array) is None:
        return saved if job.state is JobState.QUEUED else iter(())
    ready = array.ready()
    waiting = (it for it in saved if it.element is not None and array.position(it.element) in ready)
    return islice(waiting, None if array.limit is None else max(0, array.limit - array.running))


def _basis(job: Job, subject: Run | Progress) -> tuple[object, ...]:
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
