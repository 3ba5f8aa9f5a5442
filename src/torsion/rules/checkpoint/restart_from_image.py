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
from torsion.rules.state import Cluster, LiveRun
from torsion.scheduler.placement.fit import place

RESTARTED = "Successfully restarted job from checkpoint"
_FAILED = "Failure restarting job from checkpoint"
# A restart script is the job's own process, so only its haste tells its failure from the job's.
_SCRIPT_FAILS_WITHIN_S = 5


def as_meant(run: Run, report: RunEnd) -> RunEnd:
    """The first node's report, unless it tells of a restart that has failed."""
    origin, said = run.origin, run.restart_status
    if origin and report.ending is Ending.FINISHED and _was_not_set_up(report):
        return RunEnd(Ending.UNRESTORED, report.note)
    if not origin or origin.mechanism is not Mechanism.SCRIPTS or run.image:
        return report
    if report.ending is not Ending.FINISHED or not 0 < report.exit_status < 256:
        return report
    ran_s = (report.usage or Usage()).walltime_s - origin.usage.walltime_s
    if "fail" in said.lower() or (not said and ran_s < _SCRIPT_FAILS_WITHIN_S):
        exited = f"the restart_script exited with {report.exit_status}"
        return RunEnd(Ending.UNRESTORED, f"{exited} ({said})" if said else exited)
    return report


def _was_not_set_up(report: RunEnd) -> bool:
    """A script may exit with the status for a missing shell, too."""
    no_shell = report.exit_status == exit_status.NO_SHELL and "exec of shell" in report.note
    return no_shell or report.exit_status == exit_status.SETUP_FAILED


def can_restart(cluster: Cluster, run: Run) -> bool:
    """From an image, after a run that went on beyond it was lost."""
    rerunnable = cluster.jobs[run.number].rerunnable is not False
    return rerunnable and cluster.image_of(run.number, run.element) is not None


def note_requeue(cluster: Cluster, job: Job, live: LiveRun) -> bool:
    """Whether the job's progress now says all that there is to say about it."""
    run, result = live.record, live.record.result
    progress = cluster.progress_of(run.number, run.element)
    if progress is None or not progress.images:
        return False
    images.save(cluster, progress)
    if run.rerun_reason and not run.preempted:
        images.drop(cluster, job, [run.element])
        return False
    if result and result.failed_to_restore:
        _note_failure(cluster, job, run, progress, result)
        return True
    if run.origin and not (result and result.never_began):
        progress.restart_status, progress.failure = run.restart_status or RESTARTED, ""
    if result and result.ending is Ending.LOST:
        _hold(cluster, job, run, progress, f"its run was {result.note}")
        return True
    last = progress.images[-1]
    if result and result.ending is Ending.CHECKPOINTED and run.image and last.final:
        usage = replace(live.usage() or last.usage, walltime_s=last.usage.walltime_s)
        progress.images = (*progress.images[:-1], replace(last, usage=usage))
        return not run.preempted
    return False


def go_on(cluster: Cluster, job: Job, run: Run) -> None:
    """An application exits to save its state, even if it is to run on. It keeps its nodes."""
    exited = run.result and run.result.ending is Ending.CHECKPOINTED
    if not exited or run.suspension or not run.demand or run.demand.stop or run.rerun_reason:
        return
    position, ready = None, job.state is JobState.QUEUED
    if job.array and run.element is not None:
        position = job.array.position(run.element)
        ready = position in job.array.ready()
    if not ready:
        return
    terms = cluster.terms(resume_placeholders.shape_of(cluster, job, run.element))
    rooms = [cluster.capacity.rooms[it.node] for it in run.allotments if it.node in cluster.nodes]
    if allotments := place(terms.request, [it for it in rooms if it.is_open], terms.user):
        start_run.start(cluster, job, allotments, position)


def _note_failure(
    cluster: Cluster, job: Job, run: Run, progress: CheckpointProgress, end: RunEnd
) -> None:
    """Whatever is lacking on another node, the one that took the image may well have it."""
    node, home = run.allotments[0].node, cluster.nodes.get(progress.images[-1].node)
    why = one_line(f"its restart failed on {node}: {end.note}")
    progress.restart_status = f"{_FAILED} on {node}: {one_line(end.note)}"
    unseen = end.ending is Ending.IMAGE_UNSEEN
    if home and home.record.name != node and (unseen or home.answering):
        progress.tied, progress.failure = True, why
    else:
        _hold(cluster, job, run, progress, why)


def _hold(cluster: Cluster, job: Job, run: Run, progress: CheckpointProgress, why: str) -> None:
    progress.tied, progress.failure = False, why
    selection.set_holds(selection.SelectedJob.of_run(job, run), "u", held=True)
    cluster.record(HistoryKind.NOTED, run, f"Job held, with its image, because {why}")
    text = f"job {cluster.job_id(job, run.element)} is held because {why}"
    cluster.effects.append(LogNotice(text, warning=True))
