"""Overruling by hand: qsig, qrerun, qrun and setspri."""

from functools import partial

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.model.run import RunPhase
from torsion.pbs import errors
from torsion.pbs.escaping import counted
from torsion.pbs.signals import parse_signal
from torsion.protocol import node_messages
from torsion.protocol.requests import Rerun, RunNow, SetPriority, Signal, WaitForRunChange
from torsion.rules.checkpoint import images, resume_placeholders
from torsion.rules.events import Caller, FinishedJobs
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import lifecycle, selection
from torsion.rules.jobs.job_action import RUNS_AT_ONCE, FollowUp, JobAction
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.runs import end_run, run_result, start_run, suspend_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun
from torsion.scheduler.placement.fit import place
from torsion.scheduler.placement.node_resources import NodeResources


def signal(cluster: Cluster, caller: Caller, request: Signal, recalled: FinishedJobs) -> JobAction:
    if request.signal.lower() in ("suspend", "resume"):
        return _suspend_or_resume(cluster, caller, request)
    follow_up = FollowUp(cluster)

    def act(target: SelectedJob) -> None:
        number = parse_signal(request.signal)
        if not (active := selection.runs_in(cluster, target, RunPhase.ACTIVE)):
            raise errors.refusal(errors.BAD_STATE)
        _check_answering(cluster, active, "no signal was sent")
        if not number:
            return
        follow_up.for_runs(active, lambda live: _send_signal(cluster, live, number))
        detail = f"Job sent signal {request.signal} at request of {caller.title}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)

    return JobAction(act, partial(selection.is_running, cluster), follow_up)


def rerun(cluster: Cluster, caller: Caller, request: Rerun, recalled: FinishedJobs) -> JobAction:
    reason, follow_up = f"Job rerun at request of {caller.title}", FollowUp(cluster)

    def act(target: SelectedJob) -> str | None:
        job, job_id = target.job, cluster.job_id(target.job, target.element)
        if not caller.operator:
            detail = "MSG=additional permissions required (ATR_DFLAG_MGWR | ATR_DFLAG_OPWR)"
            raise errors.refusal(errors.UNAUTHORIZED, "it is for operators", detail=detail)
        latest = RunPhase.STOPPING if request.force else RunPhase.ACTIVE
        found = selection.runs_in(cluster, target, latest)
        active = [it for it in found if it.record.phase is RunPhase.ACTIVE or _reruns(cluster, it)]
        saved = selection.with_progress(cluster, target)
        waiting = [it for it in saved if not cluster.live_run(job.number, it)]
        waiting = [it for it in waiting if cluster.image_of(job.number, it)]
        if not active and not waiting:
            return f"{job_id} is not running, so there is nothing to rerun"
        if job.rerunnable is False:
            raise errors.refusal(errors.NOT_RERUNNABLE, detail=f"MSG=job {job_id} not rerunnable")
        if not request.force:
            _check_answering(cluster, active, "-f requeues it though it may still be running")
        if images.drop(cluster, job, waiting):
            selection.record(
                cluster, target, HistoryKind.NOTED, f"{reason}: its images are removed"
            )
        follow_up.for_runs(active, interrupt)
        lifecycle.refresh(cluster, job)
        return None

    def interrupt(live: LiveRun) -> None:
        live.record.preempted = False
        end_run.stop_for_rerun(cluster, live, reason, force=request.force)

    return JobAction(act, partial(selection.is_running, cluster), follow_up)


def run_now(cluster: Cluster, caller: Caller, request: RunNow, recalled: FinishedJobs) -> JobAction:
    """Whatever the scheduler, a stopped queue, a limit on running jobs or `-a` would say."""
    follow_up = FollowUp(cluster)

    def act(target: SelectedJob) -> None:
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may start a job")
        rooms = _rooms(cluster, request.hosts)
        _check_startable(cluster, target)
        if obstacle := start_next(target, rooms):
            raise errors.refusal(errors.NO_ROOM, obstacle)
        start_more(target, 1)

    def start_next(target: SelectedJob, rooms: list[NodeResources]) -> str:
        """Returns why it could not."""
        job, position = target.job, _next_position(cluster, target)
        element = job.array.index(position or 0) if job.array else None
        terms = cluster.terms(resume_placeholders.shape_of(cluster, job, element))
        if cause := resource_reason.why_none_counted(cluster, terms):
            return cause
        allotments = place(terms.request, [room for room in rooms if room.is_open], terms.user)
        if allotments is None and request.hosts:
            return f"it does not fit on {request.hosts} now"
        if allotments is None:
            return resource_reason.why_no_room(cluster, terms) or "it does not fit now"
        selection.record(
            cluster, target, HistoryKind.NOTED, f"Job Run at request of {caller.title}"
        )
        start_run.start(cluster, job, allotments, position if job.array else None)
        return ""

    def start_more(target: SelectedJob, started: int) -> None:
        job, array = target.job, target.job.array
        if array is None:
            return
        named = _rooms_that_exist(cluster, request.hosts)
        for _ in range(RUNS_AT_ONCE):
            if (
                job.dependent
                or _next_position(cluster, target) is None
                or start_next(target, named)
            ):
                if array.waiting_among(target.positions):
                    only = f"only {counted(started, 'element')} of {cluster.job_id(job)}"
                    follow_up.warnings.append(f"{only} could start")
                return
            started += 1
        follow_up.steps.append(partial(start_more, target, started))

    return JobAction(act, follow_up=follow_up)


def prioritise(
    cluster: Cluster, caller: Caller, request: SetPriority, recalled: FinishedJobs
) -> JobAction:
    def act(target: SelectedJob) -> None:
        job = target.job
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may set a system priority")
        if not target.is_whole:
            raise errors.refusal(errors.BAD_ARRAY, "an array's elements share one priority")
        lifecycle.reshape(cluster, job, replace(job.shape, system_priority=request.priority))
        detail = f"System priority set to {request.priority} at request of {caller.title}"
        cluster.record(HistoryKind.NOTED, job, detail)
        lifecycle.refresh(cluster, job)

    return JobAction(act)


def _send_signal(cluster: Cluster, live: LiveRun, number: int) -> None:
    run_id = cluster.run_id(live.record)
    for part in live.parts.values():
        cluster.tell(
            part.node, node_messages.SignalRun(cluster.next_serial(part.node), run_id, number)
        )


def _suspend_or_resume(cluster: Cluster, caller: Caller, request: Signal) -> JobAction:
    suspending, reason = request.signal.lower() == "suspend", f"at request of {caller.title}"
    follow_up = FollowUp(cluster)

    def act(target: SelectedJob) -> str | None:
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED)
        active = selection.runs_in(cluster, target, RunPhase.ACTIVE)
        chosen = [it for it in active if suspending or it.record.suspension]
        if not chosen:
            raise errors.refusal(errors.BAD_STATE, "it is not suspended" * bool(active))
        _check_answering(cluster, chosen, "nothing was changed")
        if cause := suspending and max(suspend_run.why_not(it.record) for it in chosen):
            raise errors.refusal(errors.BAD_STATE, cause)
        follow_up.for_runs(chosen, suspend_or_resume)
        if suspending or not any(live.record.suspension for live in chosen):
            return None
        job_id = cluster.job_id(target.job, target.element)
        return f"{job_id} will resume as soon as its slots are free"

    def suspend_or_resume(live: LiveRun) -> WaitForRunChange | None:
        run = live.record
        if suspending:
            suspend_run.suspend(cluster, live, reason, resumable=False)
        elif not run.suspension or not suspend_run.ask_to_resume(cluster, live, reason):
            return None
        job_id = cluster.job_id(cluster.jobs[run.number], run.element)
        return WaitForRunChange(job_id, run.attempt, turn=run.turn)

    def applies(job: Job) -> bool:
        active = selection.runs_in(cluster, SelectedJob.whole(job), RunPhase.ACTIVE)
        return any(suspending or live.record.suspension for live in active)

    return JobAction(act, applies, follow_up)


def _reruns(cluster: Cluster, live: LiveRun) -> bool:
    return run_result.will_rerun(cluster, live.record)


def _check_answering(cluster: Cluster, active: list[LiveRun], advice: str) -> None:
    for node in (part.node for live in active for part in live.parts.values()):
        if not node.answering:
            cause = f"{node.record.name} is {resource_reason.why_unwell(cluster, node)}; {advice}"
            raise errors.refusal(errors.BAD_STATE, cause)


def _rooms(cluster: Cluster, hosts: str) -> list[NodeResources]:
    """From `n1+n2`. What follows a name, as in `n1:ppn=2` or `n1/0`, is the job's own to say."""
    if not hosts:
        return list(cluster.capacity.open)
    parts = hosts.replace(",", "+").replace("/", ":").split("+")
    rooms = []
    for name in dict.fromkeys(part.partition(":")[0] for part in parts):
        if name not in cluster.capacity.rooms:
            code = errors.UNKNOWN_NODE[0]
            raise errors.PbsError(code, f"Unknown node in hostlist '{name[:100]}...' for job")
        rooms.append(cluster.capacity.rooms[name])
    return rooms


def _rooms_that_exist(cluster: Cluster, hosts: str) -> list[NodeResources]:
    """A node may have been deleted between two steps of a request."""
    try:
        return _rooms(cluster, hosts)
    except errors.PbsError:
        return []


def _check_startable(cluster: Cluster, target: SelectedJob) -> None:
    job: Job = target.job
    array = job.array
    waiting = array.waiting_among(target.positions) if array else job.number not in cluster.runs
    if not waiting:
        raise errors.refusal(errors.BAD_STATE, detail="MSG=job already running")
    if cluster.queues[job.shape.queue].routes:
        raise errors.refusal(errors.BAD_STATE, f"it is in the routing queue {job.shape.queue}")
    if job.holds or job.dependent or (array and not array.ready() & target.positions):
        cause = "it waits for its dependencies" if job.dependent else "release it first"
        raise errors.refusal(errors.BAD_STATE, cause, detail="MSG=invalid state for job - HELD")
    if array and array.at_limit():
        detail = (
            f"MSG=Cannot run job. Array slot limit is {array.limit}"
            f" and there are already {array.running} jobs running"
        )
        raise errors.refusal(errors.BAD_REQUEST, detail=detail)


def _next_position(cluster: Cluster, target: SelectedJob) -> int | None:
    """Of an array's next element to start; 0 for a plain job that has yet to."""
    array = target.job.array
    if array is None:
        return None if target.job.number in cluster.runs else 0
    ready = array.ready() if target.is_whole else array.ready() & target.positions
    return None if array.at_limit() else ready.nth(0)
