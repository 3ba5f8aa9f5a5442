"""Stopping jobs so that they run again from the beginning, as qrerun does."""

from functools import partial

from torsion.model.changes import HistoryKind
from torsion.model.run import RunPhase
from torsion.pbs import errors
from torsion.protocol.requests import Rerun
from torsion.rules.checkpoint import images
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import lifecycle, selection, signal_jobs
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.runs import end_run, run_result
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun


def rerun(cluster: Cluster, caller: Caller, request: Rerun, stored: StoredRecords) -> JobAction:
    """Returns the action of qrerun. A job that is waiting to restart loses its images."""
    reason = f"Job rerun at request of {caller.title}"
    follow_up = FollowUp()

    def act(target: SelectedJob) -> str | None:
        job = target.job
        job_id = cluster.job_id(job, target.element)
        if not caller.operator:
            detail = "MSG=additional permissions required (ATR_DFLAG_MGWR | ATR_DFLAG_OPWR)"
            raise errors.refusal(errors.UNAUTHORIZED, "it is for operators", detail=detail)
        runs = _runs_to_stop(cluster, target, force=request.force)
        waiting = _waiting_with_images(cluster, target)
        if not runs and not waiting:
            return f"{job_id} is not running, so there is nothing to rerun"
        if job.rerunnable is False:
            raise errors.refusal(errors.NOT_RERUNNABLE, detail=f"MSG=job {job_id} not rerunnable")
        if not request.force:
            advice = "-f requeues it though it may still be running"
            signal_jobs.check_nodes_answer(cluster, runs, advice)
        if images.drop(cluster, job, waiting):
            detail = f"{reason}: its images are removed"
            selection.record(cluster, target, HistoryKind.NOTED, detail)
        follow_up.for_runs(runs, stop_run)
        lifecycle.refresh(cluster, job)
        return None

    def stop_run(live: LiveRun) -> None:
        live.record.preempted = False
        end_run.stop_for_rerun(cluster, live, reason, force=request.force)

    return JobAction(act, partial(selection.is_running, cluster), follow_up)


def _runs_to_stop(cluster: Cluster, target: SelectedJob, *, force: bool) -> list[LiveRun]:
    """Returns the active runs. `force` adds the runs that are already stopping to run again."""
    last_phase = RunPhase.STOPPING if force else RunPhase.ACTIVE
    return [
        live
        for live in selection.runs_in(cluster, target, last_phase)
        if live.record.phase is RunPhase.ACTIVE or run_result.will_rerun(cluster, live.record)
    ]


def _waiting_with_images(cluster: Cluster, target: SelectedJob) -> list[int | None]:
    """Returns the elements that are waiting to restart from an image. None is the job itself."""
    number = target.job.number
    return [
        element
        for element in selection.checkpointed_elements(cluster, target)
        if not cluster.live_run(number, element) and cluster.image_of(number, element)
    ]
