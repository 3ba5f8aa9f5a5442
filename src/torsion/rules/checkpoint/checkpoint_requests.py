"""Asking a run's first node for a checkpoint, and taking that node's answer."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.resource_request import Mechanism
from torsion.model.run import (
    AnsweredCheckpointRequest,
    CheckpointAnswer,
    Image,
    OpenCheckpointRequest,
    RunCheckpoints,
    RunPhase,
    Usage,
)
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol.node_messages import RunStatus, TakeCheckpoint
from torsion.protocol.requests import Checkpoint, WaitForRunChange
from torsion.rules.checkpoint import images, mechanisms
from torsion.rules.events import Caller, LogNotice, RunSettled, StoredRecords
from torsion.rules.jobs import lifecycle, selection
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun, RunPart

# For this long after a run's checkpoint has failed, other runs are preempted in its place.
_SPARED_S = 300


def checkpoint(
    cluster: Cluster, caller: Caller, request: Checkpoint, stored: StoredRecords
) -> JobAction:
    """Returns the action for `qchkpt`, which checkpoints a job and lets it run on."""
    follow_up = FollowUp()

    def act(target: SelectedJob) -> None:
        active = selection.runs_in(cluster, target, RunPhase.ACTIVE)
        if not active:
            raise errors.refusal(errors.BAD_STATE, "it is not running")
        for live in active:
            if cause := why_not(cluster, target.job, live):
                kind = errors.BAD_STATE if live.record.suspension else errors.NOT_SUPPORTED
                raise errors.refusal(kind, cause)
        reason = f"at request of {caller.title}"
        follow_up.for_runs(active, lambda live: demand(cluster, live, reason, stop=False))

    return JobAction(act, follow_up=follow_up)


def why_not(cluster: Cluster, job: Job, live: LiveRun) -> str:
    """Says why an active run cannot be checkpointed. It is empty if the run can be."""
    run = live.record
    if job.request_group.checkpointing is None:
        return "it was not submitted with -c enabled or -c signal="
    if run.checkpoints is None:
        if cause := mechanisms.why_none(cluster, job.request_group):
            return cause
        if len(run.allocations) > 1:
            return "it runs on several nodes"
        return f"it was started on {run.allocations[0].node} without support for checkpoints"
    settings = run.checkpoints.settings
    if settings.mechanism is Mechanism.SIGNAL and not settings.signal:
        return "it saves its own state, and was started with no -c signal="
    return "it is suspended; resume it first" if run.suspension else ""


def demand(
    cluster: Cluster, live: LiveRun, reason: str, *, stop: bool, holds: str = ""
) -> WaitForRunChange:
    """Asks a run for a checkpoint, and returns what a command must wait for.

    An open request serves this one too, unless only this one stops the run. `holds` are taken back
    if the checkpoint fails. The caller has made sure, with `why_not`, that the run can take one.
    """
    run = live.record
    checkpoints = run.checkpoints
    assert checkpoints is not None
    last, image = checkpoints.last_request, checkpoints.last_image
    if isinstance(last, OpenCheckpointRequest) and (last.stop or not stop):
        checkpoints.last_request = replace(last, holds=last.holds + holds)
    elif last and image and image.final:
        # The run has stopped at its last image, so it cannot take another.
        checkpoints.last_request = replace(last, stop=last.stop or stop)
    else:
        number = last.number + 1 if last else 1
        request = OpenCheckpointRequest(number, stop, reason, holds, checkpoints.last_answer)
        checkpoints.last_request = request
        if first_part := live.parts.get(0):
            _order(cluster, first_part, request)
    images.expect_image(cluster, run)
    cluster.save_run(run)
    job_id = cluster.job_id(cluster.jobs[run.number], run.element)
    return WaitForRunChange(job_id, run.attempt, checkpoint=checkpoints.last_request.number)


def take_status(
    cluster: Cluster, first_part: RunPart, checkpoints: RunCheckpoints, status: RunStatus
) -> None:
    """Takes any new image or answer from a status. Call it before taking an end in that status."""
    live = first_part.live
    known_image = checkpoints.last_image
    if status.image and (known_image is None or known_image.name != status.image.name):
        image = replace(status.image, node=first_part.node.record.name)
        _take_image(cluster, live, checkpoints, image)
    request = checkpoints.open_request
    if request is None or live.record.phase > RunPhase.STOPPING:
        return
    number, failure = status.answer
    last_answered = request.last_answer.number if request.last_answer else 0
    if last_answered < number <= request.number:
        answer = CheckpointAnswer(number, one_line(failure) or None)
        _take_answer(cluster, live, checkpoints, request, answer)
    if checkpoints.open_request and live.record.phase is RunPhase.ACTIVE and not status.end:
        _order(cluster, first_part, request)


def request_periodic(cluster: Cluster) -> None:
    """Asks for the periodic checkpoints that are due. Their interval counts only running time."""
    for live in cluster.runs.checkpointable.values():
        run = live.record
        job = cluster.jobs[run.number]
        wanted = job.request_group.checkpointing
        if not (wanted and wanted.interval_s and live.began) or run.open_checkpoint_request:
            continue
        image = run.last_image or run.origin
        last_s = max(live.checkpoint_tried_s, image.usage.walltime_s if image else 0)
        is_due = run.used_s(cluster.now.wall) - last_s >= wanted.interval_s
        if is_due and not why_not(cluster, job, live):
            demand(cluster, live, "on schedule", stop=False)


def _order(cluster: Cluster, first_part: RunPart, request: OpenCheckpointRequest) -> None:
    node = first_part.node
    serial = cluster.next_serial(node)
    cluster.send_order(
        node, TakeCheckpoint(serial, first_part.live.id, request.number, request.stop)
    )


def _take_image(cluster: Cluster, live: LiveRun, checkpoints: RunCheckpoints, image: Image) -> None:
    run = live.record
    usage = replace(live.usage() or Usage(), walltime_s=image.usage.walltime_s)
    image = replace(image, usage=usage)
    checkpoints.last_image = image
    cluster.save_run(run)
    if run.phase > RunPhase.STOPPING:
        images.reject(cluster, run, image)
        return
    job = cluster.jobs[run.number]
    if job.request_group.checkpointing or image.final:
        images.keep(cluster, job, run, image)
    else:
        images.reject(cluster, run, image)
    request = checkpoints.open_request
    why = request.reason if request else "as its pbs_mom stopped"
    cluster.record(HistoryKind.NOTED, run, f"Image {image.name} taken {why}")


def _take_answer(
    cluster: Cluster,
    live: LiveRun,
    checkpoints: RunCheckpoints,
    request: OpenCheckpointRequest,
    answer: CheckpointAnswer,
) -> None:
    """Takes the answer to the open request, or to an earlier request that the open one replaced."""
    run = live.record
    job = cluster.jobs[run.number]
    closes_request = answer.number == request.number
    runs_on = closes_request and answer.failure is not None and run.phase is RunPhase.ACTIVE
    if closes_request:
        stops = request.stop and not runs_on
        checkpoints.last_request = AnsweredCheckpointRequest(
            request.number, stops, request.reason, answer.failure
        )
    else:
        checkpoints.last_request = replace(request, last_answer=answer)
    live.checkpoint_tried_s = run.used_s(cluster.now.wall)
    cluster.save_run(run)
    cluster.effects.append(RunSettled(run.number))
    if answer.failure:
        cluster.counts.failed_checkpoints += 1
        cluster.record(HistoryKind.NOTED, run, f"Checkpoint failed: {answer.failure}")
        text = f"job {cluster.job_id(job, run.element)} was not checkpointed: {answer.failure}"
        cluster.effects.append(LogNotice(text, warning=True))
    if runs_on:
        _cancel_stop(cluster, job, live, request.holds)


def _cancel_stop(cluster: Cluster, job: Job, live: LiveRun, holds: str) -> None:
    """Takes back the holds or the preemption that a failed checkpoint was meant to carry out."""
    run = live.record
    selection.set_holds(SelectedJob.of_run(job, run), holds, held=False)
    if not run.suspension:
        run.preempted = False
        live.spared_until = cluster.now.uptime + _SPARED_S
        cluster.scheduler.set_evicted(live.running_job, False, cluster.now.wall)
    lifecycle.refresh(cluster, job)
