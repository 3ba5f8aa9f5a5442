"""What the end of a run means for the image that its job restarts from."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.checkpoint import CheckpointProgress
from torsion.model.job import Job, JobState
from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Run, RunEnd, Usage
from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.rules.checkpoint import images, resume_placeholders
from torsion.rules.events import LogNotice
from torsion.rules.jobs import selection
from torsion.rules.runs import start_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun
from torsion.scheduler.placement.fit import place

# These are TORQUE's values for a job's checkpoint_restart_status.
RESTARTED = "Successfully restarted job from checkpoint"
_FAILED = "Failure restarting job from checkpoint"
# A site's restart script is the job's own process. Unless the script reports a status, only a quick
# exit tells its failure from a failure of the job.
_SCRIPT_FAILS_WITHIN_S = 5


def recognise_failed_restart(run: Run, report: RunEnd) -> RunEnd:
    """Returns the first node's report, changed to UNRESTORED if it shows that a restart failed."""
    checkpoints = run.checkpoints
    if checkpoints is None or checkpoints.origin is None or report.ending is not Ending.FINISHED:
        return report
    if _was_not_set_up(report):
        return RunEnd(Ending.UNRESTORED, report.note)
    origin, status = checkpoints.origin, checkpoints.restart_status
    if origin.mechanism is not Mechanism.SCRIPTS or checkpoints.last_image:
        return report
    if not 0 < report.exit_status < 256:
        return report
    ran_s = (report.usage or Usage()).walltime_s - origin.usage.walltime_s
    exited = f"the restart_script exited with {report.exit_status}"
    if "fail" in status.lower():
        return RunEnd(Ending.UNRESTORED, f"{exited} ({status})")
    if not status and ran_s < _SCRIPT_FAILS_WITHIN_S:
        return RunEnd(Ending.UNRESTORED, exited)
    return report


def can_restart(cluster: Cluster, run: Run) -> bool:
    """Whether the job of a lost run may go back to an image, and so repeat some of its work."""
    is_rerunnable = cluster.jobs[run.number].rerunnable is not False
    return is_rerunnable and cluster.image_of(run.number, run.element) is not None


def note_requeue(cluster: Cluster, job: Job, live: LiveRun) -> bool:
    """Updates the images of a job that is being requeued.

    Returns whether the job's checkpoint record explains the requeue, so that no comment is needed.
    """
    run = live.record
    result = run.result
    progress = cluster.progress_of(run.number, run.element)
    if progress is None or not progress.images:
        return False
    images.save(cluster, progress)
    if run.rerun_reason and not run.preempted:
        # qrerun starts a job from its beginning.
        images.drop(cluster, job, [run.element])
        return False
    if result and result.failed_to_restore:
        _note_failed_restart(cluster, job, run, progress, result)
        return True
    if run.checkpoints and run.origin and not (result and result.never_began):
        progress.restart_status = run.checkpoints.restart_status or RESTARTED
        progress.failure = ""
    if result and result.ending is Ending.LOST:
        _hold(cluster, job, run, progress, f"its run was {result.note}")
        return True
    image = progress.images[-1]
    if result and result.ending is Ending.CHECKPOINTED and run.last_image and image.final:
        usage = replace(live.usage() or image.usage, walltime_s=image.usage.walltime_s)
        progress.images = (*progress.images[:-1], replace(image, usage=usage))
        return not run.preempted
    return False


def restart_at_once(cluster: Cluster, job: Job, run: Run) -> None:
    """Restarts a job on the same nodes if its run exited only in order to take a checkpoint.

    An application that saves its own state exits afterwards, even if the job is meant to run on.
    """
    if not _is_meant_to_run_on(run):
        return
    position = None
    if job.array and run.element is not None:
        position = job.array.position(run.element)
        if position not in job.array.ready():
            return
    elif job.state is not JobState.QUEUED:
        return
    policy = cluster.effective_policy(
        resume_placeholders.group_for_next_start(cluster, job, run.element)
    )
    names = [allocation.node for allocation in run.allocations if allocation.node in cluster.nodes]
    nodes = [cluster.resources.nodes[name] for name in names]
    open_nodes = [resources for resources in nodes if resources.is_open]
    if allocations := place(policy.request, open_nodes, policy.user):
        start_run.start(cluster, job, allocations, position)


def _is_meant_to_run_on(run: Run) -> bool:
    exited_at_checkpoint = run.result is not None and run.result.ending is Ending.CHECKPOINTED
    if not exited_at_checkpoint or run.suspension or run.rerun_reason:
        return False
    request = run.checkpoints.last_request if run.checkpoints else None
    return request is not None and not request.stop


def _was_not_set_up(report: RunEnd) -> bool:
    # A script may exit with the status for a missing shell too, so the note is checked as well.
    lacks_shell = report.exit_status == exit_status.NO_SHELL and "exec of shell" in report.note
    return lacks_shell or report.exit_status == exit_status.SETUP_FAILED


def _note_failed_restart(
    cluster: Cluster, job: Job, run: Run, progress: CheckpointProgress, end: RunEnd
) -> None:
    """Ties the job to the node that took its image, or holds the job if that cannot help.

    Whatever the restart lacked on another node, the node that took the image may well have it.
    """
    node_name = run.allocations[0].node
    image_node = cluster.nodes.get(progress.images[-1].node)
    why = one_line(f"its restart failed on {node_name}: {end.note}")
    progress.restart_status = f"{_FAILED} on {node_name}: {one_line(end.note)}"
    is_unseen = end.ending is Ending.IMAGE_UNSEEN
    if image_node and image_node.record.name != node_name and (is_unseen or image_node.answering):
        progress.tied = True
        progress.failure = why
    else:
        _hold(cluster, job, run, progress, why)


def _hold(cluster: Cluster, job: Job, run: Run, progress: CheckpointProgress, why: str) -> None:
    progress.tied = False
    progress.failure = why
    selection.set_holds(selection.SelectedJob.of_run(job, run), "u", held=True)
    cluster.record(HistoryKind.NOTED, run, f"Job held, with its image, because {why}")
    text = f"job {cluster.job_id(job, run.element)} is held because {why}"
    cluster.effects.append(LogNotice(text, warning=True))
