"""Asking a run for a checkpoint, and what comes of its node's answer."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.resource_request import Mechanism
from torsion.model.run import CheckpointRequest, Image, RunPhase, Usage
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol import node_messages
from torsion.protocol.requests import Checkpoint, WaitForRunChange
from torsion.rules.checkpoint import images, mechanisms
from torsion.rules.events import Caller, FinishedJobs, LogNotice, RunSettled
from torsion.rules.jobs import lifecycle, selection
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.state import Cluster, LiveRun, RunPart

# After a failed checkpoint, other jobs are preempted instead for so long.
_SPARED_S = 300


def checkpoint(
    cluster: Cluster, caller: Caller, request: Checkpoint, recalled: FinishedJobs
) -> JobAction:
    follow_up = FollowUp(cluster)

    def act(target: SelectedJob) -> None:
        if not (active := selection.runs_in(cluster, target, RunPhase.ACTIVE)):
            raise errors.refusal(errors.BAD_STATE, "it is not running")
        for live in active:
            if cause := why_not(cluster, target.job, live):
                kind = errors.BAD_STATE if live.record.suspension else errors.NOT_SUPPORTED
                raise errors.refusal(kind, cause)
        reason = f"at request of {caller.title}"
        follow_up.for_runs(active, lambda live: demand(cluster, live, reason, stop=False))

    return JobAction(act, follow_up=follow_up)


def why_not(cluster: Cluster, job: Job, live: LiveRun) -> str:
    run, wanted = live.record, job.shape.checkpointing
    if wanted is None:
        return "it was not submitted with -c enabled or -c signal="
    if run.checkpointing is None:
        spans = "it runs on several nodes" * (len(run.allotments) > 1)
        otherwise = f"it was not started ready for that on {run.allotments[0].node}"
        return mechanisms.why_none(cluster, job.shape) or spans or otherwise
    if run.checkpointing.mechanism is Mechanism.SIGNAL and not run.checkpointing.signal:
        return "it saves its own state, and was started with no -c signal="
    return "it is suspended; resume it first" if run.suspension else ""


def demand(
    cluster: Cluster, live: LiveRun, reason: str, *, stop: bool, holds: str = ""
) -> WaitForRunChange:
    """One that is open already will do, unless only this one stops the job."""
    run, earlier = live.record, live.record.open_demand
    if earlier and (earlier.stop or not stop):
        run.demand = replace(earlier, holds=earlier.holds + holds)
    elif run.demand and run.image and run.image.final:
        run.demand = replace(run.demand, stop=run.demand.stop or stop)
    else:
        run.demand = CheckpointRequest(
            run.demand.number + 1 if run.demand else 1, stop, reason, holds
        )
        if part := live.parts.get(0):
            _order(cluster, part)
    images.expect(cluster, run)
    cluster.save_run(run)
    job_id = cluster.job_id(cluster.jobs[run.number], run.element)
    return WaitForRunChange(job_id, run.attempt, checkpoint=run.demand.number)


def take_news(cluster: Cluster, part: RunPart, status: node_messages.RunStatus) -> None:
    """From a run's first node, before any end that comes with it."""
    live, run = part.live, part.live.record
    if status.image and not (run.image and run.image.name == status.image.name):
        _take_image(cluster, live, replace(status.image, node=part.node.record.name))
    if run.phase > RunPhase.STOPPING:
        return
    number, failure = status.answer
    if run.demand and run.answered < number <= run.demand.number:
        _take_answer(cluster, live, number, one_line(failure))
    if run.open_demand and run.phase is RunPhase.ACTIVE and not status.end:
        _order(cluster, part)


def take_due(cluster: Cluster) -> None:
    """Periodic checkpoints. They count by the time that a job runs."""
    for live in cluster.checkpointable.values():
        run, job = live.record, cluster.jobs[live.record.number]
        wanted = job.shape.checkpointing
        if not (wanted and wanted.interval_s and live.began) or run.open_demand:
            continue
        last = run.image or run.origin
        since_s = max(live.checkpoint_tried_s, last.usage.walltime_s if last else 0)
        due = run.used_s(cluster.now.wall) - since_s >= wanted.interval_s
        if due and not why_not(cluster, job, live):
            demand(cluster, live, "as is due", stop=False)


def _order(cluster: Cluster, part: RunPart) -> None:
    run, node = part.live.record, part.node
    assert run.demand is not None
    serial, run_id = cluster.next_serial(node), cluster.run_id(run)
    cluster.tell(
        node, node_messages.TakeCheckpoint(serial, run_id, run.demand.number, run.demand.stop)
    )


def _take_image(cluster: Cluster, live: LiveRun, image: Image) -> None:
    run = live.record
    usage = replace(live.usage() or Usage(), walltime_s=image.usage.walltime_s)
    run.image = image = replace(image, usage=usage)
    cluster.save_run(run)
    if run.phase > RunPhase.STOPPING:
        images.reject(cluster, run, image)
        return
    job = cluster.jobs[run.number]
    if job.shape.checkpointing or image.final:
        images.keep(cluster, job, run, image)
    else:
        images.reject(cluster, run, image)
    why = run.demand.reason if run.demand and run.open_demand else "as its pbs_mom stopped"
    cluster.record(HistoryKind.NOTED, run, f"Image {image.name} taken {why}")


def _take_answer(cluster: Cluster, live: LiveRun, number: int, failure: str) -> None:
    run, job = live.record, cluster.jobs[live.record.number]
    assert run.demand is not None
    run.answered, run.checkpoint_failure = number, failure
    live.checkpoint_tried_s = run.used_s(cluster.now.wall)
    cluster.save_run(run)
    cluster.effects.append(RunSettled(run.number))
    if not failure:
        return
    cluster.counts.failed_checkpoints += 1
    cluster.record(HistoryKind.NOTED, run, f"Checkpoint failed: {failure}")
    text = f"job {cluster.job_id(job, run.element)} was not checkpointed: {failure}"
    cluster.effects.append(LogNotice(text, warning=True))
    if number == run.demand.number and run.phase is RunPhase.ACTIVE:
        selection.set_holds(SelectedJob.of_run(job, run), run.demand.holds, held=False)
        run.demand = replace(run.demand, stop=False, holds="")
        if not run.suspension:
            run.preempted, live.spared_until = False, cluster.now.uptime + _SPARED_S
            cluster.scheduler.set_evicted(live.claim, False, cluster.now.wall)
        lifecycle.refresh(cluster, job)
