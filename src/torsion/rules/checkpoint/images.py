"""Which images each job has, and the removal of those that it needs no more.

An image is removed only after the commit that records its successor, or its job's end.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from torsion.model.checkpoint import CheckpointProgress, PendingDeletion
from torsion.model.job import Job
from torsion.model.ranges import Ranges
from torsion.model.run import Image, Run
from torsion.pbs import errors
from torsion.pbs.ids import format_id
from torsion.pbs.output_paths import SPOOL_SUFFIXES
from torsion.protocol.node_messages import Purge
from torsion.rules.state import Cluster, LiveNode

_MOST_PER_ORDER = 100


def enter(cluster: Cluster, progress: CheckpointProgress) -> None:
    cluster.progress.setdefault(progress.number, {})[progress.element] = progress


def expect(cluster: Cluster, run: Run) -> CheckpointProgress:
    """Notes where the run may write, so that even a broken checkpoint is cleared away."""
    progress = cluster.progress_of(run.number, run.element) or CheckpointProgress(
        run.number, run.element
    )
    place = (run.allotments[0].node, _base_of(run))
    progress.places = tuple(dict.fromkeys((*progress.places, place)))
    enter(cluster, progress)
    save(cluster, progress)
    return progress


def save(cluster: Cluster, progress: CheckpointProgress) -> None:
    cluster.changes.progress[progress.key] = progress
    cluster.review_stand_in(progress.number, progress.element)


def keep(cluster: Cluster, job: Job, run: Run, image: Image) -> None:
    progress, wanted = expect(cluster, run), job.shape.checkpointing
    older = [it for it in progress.images if it.name != image.name]
    depth = wanted.depth if wanted else 1
    # This run has taken over whatever an older one left in place.
    kept = [it for it in (*older, image)[-depth:] if it is image or not it.in_place]
    _set_images(cluster, job, progress, kept)
    progress.tied, progress.failure = False, ""


def drop(cluster: Cluster, job: Job, elements: Iterable[int | None]) -> int:
    """So that they start from their beginning. Returns how many had an image."""
    found = [it for element in elements if (it := cluster.progress_of(job.number, element))]
    count = sum(bool(it.images) for it in found)
    for progress in found:
        _set_images(cluster, job, progress, [])
        progress.tied, progress.failure, progress.restart_status = False, "", ""
    return count


def untie(cluster: Cluster, job: Job, elements: Iterable[int | None]) -> None:
    """What kept them from restarting may have been mended."""
    for progress in filter(None, (cluster.progress_of(job.number, it) for it in elements)):
        if progress.tied or progress.failure:
            progress.tied, progress.failure = False, ""
            save(cluster, progress)


def choose(cluster: Cluster, job: Job, progress: CheckpointProgress | None, name: str) -> None:
    """Makes an older image the one to restart from."""
    images = progress.images if progress else ()
    if not progress or name not in (it.name for it in images):
        known = ", ".join(it.name for it in images) or "none"
        raise errors.refusal(errors.BAD_VALUE, f"its images are: {known}", detail="checkpoint_name")
    if job.rerunnable is False and name != images[-1].name:
        raise errors.refusal(errors.NOT_RERUNNABLE, "an older image would repeat some of its work")
    progress.images = tuple(sorted(images, key=lambda it: it.name == name))
    progress.tied = False
    save(cluster, progress)


def forget(cluster: Cluster, job: Job, elements: Iterable[int | None]) -> None:
    """They have ended."""
    of_job = cluster.progress.get(job.number, {})
    for progress in [of_job.pop(it) for it in list(elements) if it in of_job]:
        cluster.changes.progress[progress.key] = None
        job_id = cluster.job_id(job, progress.element)
        for node, base in progress.places:
            others = [it for image in progress.images if image.node == node for it in _left(image)]
            _discard(
                cluster, PendingDeletion(node, job.shape.user, job_id, base, "", tuple(others))
            )
        if job.array and progress.element is not None:
            job.array.saved = job.array.saved.without(job.array.position(progress.element))
    if not of_job:
        cluster.progress.pop(job.number, None)


def reject(cluster: Cluster, run: Run, image: Image) -> None:
    """One from a run whose job has moved on."""
    job_id = format_id(run.number, cluster.server.name, run.element)
    whole = run.outcome is not None or run.number not in cluster.jobs
    name = "" if whole else image.name
    _discard(
        cluster, PendingDeletion(image.node, image.user, job_id, _base_of(run), name, _left(image))
    )


def remind(cluster: Cluster, node: LiveNode) -> None:
    if litter := list(cluster.litter.get(node.record.name, {}).values())[:_MOST_PER_ORDER]:
        cluster.tell(node, Purge(cluster.next_serial(node), litter))


def note_purged(cluster: Cluster, node: str, litter: Iterable[PendingDeletion]) -> None:
    of_node = cluster.litter.get(node, {})
    for it in list(litter):
        if of_node.get(it.key) == it:
            del of_node[it.key]
            cluster.changes.litter[it.key] = None
    if not of_node:
        cluster.litter.pop(node, None)


def _set_images(
    cluster: Cluster, job: Job, progress: CheckpointProgress, kept: list[Image]
) -> None:
    job_id, names = cluster.job_id(job, progress.element), {it.name for it in kept}
    for image in (it for it in progress.images if it.name not in names):
        litter = PendingDeletion(image.node, job.shape.user, job_id, image.base, image.name)
        _discard(cluster, litter if kept else replace(litter, others=_left(image)))
    progress.images = tuple(kept)
    save(cluster, progress)
    if (array := job.array) and progress.element is not None:
        position = Ranges.single(array.position(progress.element))
        array.saved = array.saved | position if kept else array.saved - position
        cluster.save_job(job)


def _left(image: Image) -> tuple[bytes, ...]:
    spools = (image.paths.spool_stem + suffix for suffix in SPOOL_SUFFIXES.values())
    return (image.paths.tmpdir, *spools) if image.in_place else ()


def _base_of(run: Run) -> bytes:
    return run.checkpointing.folder if run.checkpointing else b""


def _discard(cluster: Cluster, litter: PendingDeletion) -> None:
    if node := cluster.nodes.get(litter.node):
        cluster.litter.setdefault(litter.node, {})[litter.key] = litter
        cluster.changes.litter[litter.key] = litter
        cluster.tell(node, Purge(cluster.next_serial(node), [litter]))
