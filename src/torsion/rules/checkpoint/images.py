"""Which checkpoint images each job has, and the deletion of those that it no longer needs.

An image is deleted only after the commit that records its successor, or the end of its job.
"""

from collections.abc import Iterable
from itertools import islice

from torsion.model.checkpoint import CheckpointProgress, PendingDeletion
from torsion.model.job import Job
from torsion.model.ranges import Ranges
from torsion.model.run import Image, Run
from torsion.pbs import errors
from torsion.pbs.ids import format_id
from torsion.pbs.output_paths import SPOOL_SUFFIXES
from torsion.protocol.node_messages import Purge
from torsion.rules.state import Cluster
from torsion.rules.tables.hosts import LiveNode

_MAX_DELETIONS_PER_ORDER = 100


def expect_image(cluster: Cluster, run: Run) -> CheckpointProgress:
    """Notes where a run may write an image, so that even a broken one is deleted in the end."""
    progress = cluster.progress_of(run.number, run.element)
    if progress is None:
        progress = CheckpointProgress(run.number, run.element)
        cluster.checkpoints.add(progress)
    place = (run.allocations[0].node, _image_directory(run))
    if place not in progress.places:
        progress.places = (*progress.places, place)
    save(cluster, progress)
    return progress


def save(cluster: Cluster, progress: CheckpointProgress) -> None:
    cluster.changes.progress[progress.key] = progress
    cluster.placeholders.note_changed(progress.number, progress.element)


def keep(cluster: Cluster, job: Job, run: Run, image: Image) -> None:
    """Makes a new image the one to restart from, and deletes those beyond the job's `depth=`."""
    progress = expect_image(cluster, run)
    depth = job.request_group.checkpointing.depth if job.request_group.checkpointing else 1
    older_images = [older for older in progress.images if older.name != image.name]
    *older_within_depth, _ = [*older_images, image][-depth:]
    # This run has taken over whatever an older image left in place, which makes that one useless.
    usable = [older for older in older_within_depth if not older.in_place]
    _set_images(cluster, job, progress, [*usable, image])
    progress.tied = False
    progress.failure = ""


def reject(cluster: Cluster, run: Run, image: Image) -> None:
    """Deletes an image that its job has no use for. If the job is over, all its images go."""
    job_id = format_id(run.number, cluster.server.name, run.element)
    is_job_over = run.outcome is not None or run.number not in cluster.jobs
    name = "" if is_job_over else image.name
    deletion = PendingDeletion(
        image.node, image.user, job_id, _image_directory(run), name, _files_left_in_place(image)
    )
    _delete(cluster, deletion)


def drop(cluster: Cluster, job: Job, elements: Iterable[int | None]) -> int:
    """Deletes the images of some elements, so that they start over. Returns how many had one."""
    count = 0
    for progress in _progress_of_each(cluster, job, elements):
        if progress.images:
            count += 1
        _set_images(cluster, job, progress, [])
        progress.tied = False
        progress.failure = ""
        progress.restart_status = ""
    return count


def forget_failed_restarts(cluster: Cluster, job: Job, elements: Iterable[int | None]) -> None:
    """Forgets the failed restarts of some elements, because the cause may have been repaired."""
    for progress in _progress_of_each(cluster, job, elements):
        if progress.tied or progress.failure:
            progress.tied = False
            progress.failure = ""
            save(cluster, progress)


def choose(cluster: Cluster, job: Job, progress: CheckpointProgress | None, name: str) -> None:
    """Makes an older image the one to restart from."""
    names = [image.name for image in progress.images] if progress else []
    if progress is None or name not in names:
        known = ", ".join(names) or "none"
        raise errors.refusal(errors.BAD_VALUE, f"its images are: {known}", detail="checkpoint_name")
    if job.rerunnable is False and name != names[-1]:
        raise errors.refusal(errors.NOT_RERUNNABLE, "an older image would repeat some of its work")
    progress.images = tuple(sorted(progress.images, key=lambda image: image.name == name))
    progress.tied = False
    save(cluster, progress)


def forget(cluster: Cluster, job: Job, elements: Iterable[int | None]) -> None:
    """Deletes all that some elements have saved, and their records, because they have ended."""
    for progress in _progress_of_each(cluster, job, elements):
        cluster.checkpoints.remove(progress)
        cluster.changes.progress[progress.key] = None
        job_id = cluster.job_id(job, progress.element)
        for node_name, directory in progress.places:
            others: tuple[bytes, ...] = ()
            for image in progress.images:
                if image.node == node_name:
                    others += _files_left_in_place(image)
            deletion = PendingDeletion(
                node_name, job.request_group.user, job_id, directory, "", others
            )
            _delete(cluster, deletion)
        if job.array and progress.element is not None:
            job.array.saved = job.array.saved.without(job.array.position(progress.element))


def order_deletions(cluster: Cluster, node: LiveNode) -> None:
    """Repeats the order for some of the deletions that a node has not confirmed."""
    pending = cluster.pending_deletions.of(node.record.name)
    if pending:
        deletions = list(islice(pending.values(), _MAX_DELETIONS_PER_ORDER))
        cluster.send_order(node, Purge(cluster.next_serial(node), deletions))


def note_purged(cluster: Cluster, node_name: str, deletions: Iterable[PendingDeletion]) -> None:
    """Forgets deletions that a node has carried out, or that it never can."""
    for deletion in list(deletions):
        if cluster.pending_deletions.of(node_name).get(deletion.key) == deletion:
            cluster.pending_deletions.remove(deletion)
            cluster.changes.pending_deletions[deletion.key] = None


def _progress_of_each(
    cluster: Cluster, job: Job, elements: Iterable[int | None]
) -> list[CheckpointProgress]:
    by_element = cluster.checkpoints.of(job.number)
    return [by_element[element] for element in elements if element in by_element]


def _set_images(
    cluster: Cluster, job: Job, progress: CheckpointProgress, kept: list[Image]
) -> None:
    """Replaces the list of images, and has those deleted that are not kept."""
    job_id = cluster.job_id(job, progress.element)
    kept_names = {image.name for image in kept}
    for image in progress.images:
        if image.name not in kept_names:
            others = () if kept else _files_left_in_place(image)
            user = job.request_group.user
            deletion = PendingDeletion(image.node, user, job_id, image.base, image.name, others)
            _delete(cluster, deletion)
    progress.images = tuple(kept)
    save(cluster, progress)
    array = job.array
    if array and progress.element is not None:
        position = Ranges.single(array.position(progress.element))
        array.saved = array.saved | position if kept else array.saved - position
        cluster.save_job(job)


def _files_left_in_place(image: Image) -> tuple[bytes, ...]:
    """Returns the TMPDIR and the spool files that stay on the node as part of an image."""
    if not image.in_place:
        return ()
    spool_files = [image.paths.spool_stem + suffix for suffix in SPOOL_SUFFIXES.values()]
    return (image.paths.tmpdir, *spool_files)


def _image_directory(run: Run) -> bytes:
    """Returns the job's `-c dir=`. It is empty for the node's own directory."""
    return run.checkpoints.settings.directory if run.checkpoints else b""


def _delete(cluster: Cluster, deletion: PendingDeletion) -> None:
    if node := cluster.nodes.get(deletion.node):
        cluster.pending_deletions.add(deletion)
        cluster.changes.pending_deletions[deletion.key] = deletion
        cluster.send_order(node, Purge(cluster.next_serial(node), [deletion]))
