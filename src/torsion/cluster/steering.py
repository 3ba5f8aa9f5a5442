"""Overruling by hand: qsig, qrerun, qrun and setspri."""

from functools import partial

from msgspec.structs import replace

from torsion.cluster import images, jobs, obstacles, runs, stand_ins, starting, suspension, targets
from torsion.cluster.events import Caller, Recalled
from torsion.cluster.state import Cluster, LiveRun
from torsion.cluster.targets import Target
from torsion.model.job import Job
from torsion.model.records import Happening
from torsion.model.run import RunPhase
from torsion.pbs import errors
from torsion.pbs.signals import parse_signal
from torsion.pbs.text import counted
from torsion.scheduler.capacity import Room
from torsion.scheduler.placement import place
from torsion.wire import link
from torsion.wire.replies import Done
from torsion.wire.requests import Await, Prioritise, Rerun, RunNow, Signal


def signal(cluster: Cluster, caller: Caller, request: Signal, recalled: Recalled) -> Done:
    if request.signal.lower() in ("suspend", "resume"):
        return _suspend_or_resume(cluster, caller, request, recalled)

    def act(target: Target) -> None:
        number = parse_signal(request.signal)
        if not (active := targets.runs_in(cluster, target, RunPhase.ACTIVE)):
            raise errors.refusal(errors.BAD_STATE)
        _check_answering(cluster, active, "no signal was sent")
        if not number:
            return
        for part in (part for live in active for part in live.parts.values()):
            run_id = cluster.run_id(part.live.record)
            cluster.tell(part.node, link.Signal(cluster.next_serial(part.node), run_id, number))
        detail = f"Job sent signal {request.signal} at request of {caller.title}"
        targets.record(cluster, target, Happening.NOTED, detail)

    running = partial(targets.is_running, cluster)
    return targets.for_each(cluster, caller, request, recalled, act, running)


def rerun(cluster: Cluster, caller: Caller, request: Rerun, recalled: Recalled) -> Done:
    def act(target: Target) -> str | None:
        job, job_id = target.job, cluster.job_id(target.job, target.element)
        if not caller.operator:
            detail = "MSG=additional permissions required (ATR_DFLAG_MGWR | ATR_DFLAG_OPWR)"
            raise errors.refusal(errors.UNAUTHORIZED, "it is for operators", detail=detail)
        latest = RunPhase.STOPPING if request.force else RunPhase.ACTIVE
        found = targets.runs_in(cluster, target, latest)
        active = [it for it in found if it.record.phase is RunPhase.ACTIVE or _reruns(cluster, it)]
        saved = targets.with_progress(cluster, target)
        waiting = [it for it in saved if not cluster.live_run(job.number, it)]
        waiting = [it for it in waiting if cluster.image_of(job.number, it)]
        if not active and not waiting:
            return f"{job_id} is not running, so there is nothing to rerun"
        if job.rerunnable is False:
            raise errors.refusal(errors.NOT_RERUNNABLE, detail=f"MSG=job {job_id} not rerunnable")
        if not request.force:
            _check_answering(cluster, active, "-f requeues it though it may still be running")
        reason = f"Job rerun at request of {caller.title}"
        if images.drop(cluster, job, waiting):
            targets.record(cluster, target, Happening.NOTED, f"{reason}: its images are removed")
        for live in active:
            live.record.rerun_reason, live.record.preempted = reason, False
            if not live.record.launched:
                runs.undo(cluster, live, reason)
            elif request.force:
                runs.disown(cluster, live, reason, requeue=True)
            else:
                runs.stop(cluster, live)
        jobs.refresh(cluster, job)
        return None

    running = partial(targets.is_running, cluster)
    return targets.for_each(cluster, caller, request, recalled, act, running)


def run_now(cluster: Cluster, caller: Caller, request: RunNow, recalled: Recalled) -> Done:
    """Whatever the scheduler, a stopped queue, a limit on running jobs or `-a` would say."""

    def act(target: Target) -> str | None:
        job = target.job
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may start a job")
        rooms = _rooms(cluster, request.hosts)
        _check_startable(cluster, target)
        started, terms = 0, cluster.terms(job.shape)
        while (position := _next_position(cluster, target)) is not None:
            element = job.array.index(position) if job.array else None
            terms = cluster.terms(stand_ins.shape_of(cluster, job, element))
            allotments = place(terms.request, [it for it in rooms if it.is_open], terms.user)
            if allotments is None or obstacles.why_none_counted(cluster, terms):
                break
            targets.record(
                cluster, target, Happening.NOTED, f"Job Run at request of {caller.title}"
            )
            starting.start(cluster, job, allotments, position if job.array else None)
            started += 1
            cluster.scheduler.ward = None  # Its nodes may just have been taken.
        if not started:
            where = f"it does not fit on {request.hosts} now"
            cause = obstacles.why_none_counted(cluster, terms) or (
                where if request.hosts else obstacles.why_no_room(cluster, terms)
            )
            raise errors.refusal(errors.NO_ROOM, cause)
        if job.array and job.array.waiting & target.positions:
            return f"only {counted(started, 'element')} of {cluster.job_id(job)} could start"
        return None

    return targets.for_each(cluster, caller, request, recalled, act)


def prioritise(cluster: Cluster, caller: Caller, request: Prioritise, recalled: Recalled) -> Done:
    def act(target: Target) -> None:
        job = target.job
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may set a system priority")
        if not target.is_whole:
            raise errors.refusal(errors.BAD_ARRAY, "an array's elements share one priority")
        jobs.reshape(cluster, job, replace(job.shape, system_priority=request.priority))
        detail = f"System priority set to {request.priority} at request of {caller.title}"
        cluster.record(Happening.NOTED, job, detail)
        jobs.refresh(cluster, job)

    return targets.for_each(cluster, caller, request, recalled, act)


def _suspend_or_resume(
    cluster: Cluster, caller: Caller, request: Signal, recalled: Recalled
) -> Done:
    suspending, reason = request.signal.lower() == "suspend", f"at request of {caller.title}"
    pending: list[Await] = []

    def act(target: Target) -> str | None:
        if not caller.operator:
            raise errors.refusal(errors.UNAUTHORIZED)
        active = targets.runs_in(cluster, target, RunPhase.ACTIVE)
        chosen = [it for it in active if suspending or it.record.suspension]
        if not chosen:
            raise errors.refusal(errors.BAD_STATE, "it is not suspended" * bool(active))
        _check_answering(cluster, chosen, "nothing was changed")
        if cause := suspending and max(suspension.why_not(it.record) for it in chosen):
            raise errors.refusal(errors.BAD_STATE, cause)
        waits = False
        for live in chosen:
            if suspending:
                suspension.suspend(cluster, live, reason, resumable=False)
            elif not suspension.ask_to_resume(cluster, live, reason):
                waits = True
                continue
            run = live.record
            pending.append(
                Await(cluster.job_id(target.job, run.element), run.attempt, turn=run.turn)
            )
        job_id = cluster.job_id(target.job, target.element)
        return f"{job_id} will resume as soon as its slots are free" if waits else None

    def applies(job: Job) -> bool:
        active = targets.runs_in(cluster, Target.whole(job), RunPhase.ACTIVE)
        return any(suspending or live.record.suspension for live in active)

    done = targets.for_each(cluster, caller, request, recalled, act, applies)
    return replace(done, pending=pending)


def _reruns(cluster: Cluster, live: LiveRun) -> bool:
    return runs.will_rerun(cluster, live.record)


def _check_answering(cluster: Cluster, active: list[LiveRun], advice: str) -> None:
    for node in (part.node for live in active for part in live.parts.values()):
        if not node.answering:
            cause = f"{node.record.name} is {obstacles.why_unwell(cluster, node)}; {advice}"
            raise errors.refusal(errors.BAD_STATE, cause)


def _rooms(cluster: Cluster, hosts: str) -> list[Room]:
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


def _check_startable(cluster: Cluster, target: Target) -> None:
    job: Job = target.job
    array = job.array
    waiting = array.waiting & target.positions if array else job.number not in cluster.runs_of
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


def _next_position(cluster: Cluster, target: Target) -> int | None:
    """Of an array's next element to start; 0 for a plain job that has yet to."""
    array = target.job.array
    if array is None:
        return None if target.job.number in cluster.runs_of else 0
    return None if array.at_limit() else (array.ready() & target.positions).nth(0)
