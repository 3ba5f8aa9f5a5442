"""Deleting, holding and releasing jobs."""

from torsion.cluster import checkpoints, images, jobs, mail, runs, setbacks, targets
from torsion.cluster.events import Caller, Recalled
from torsion.cluster.state import Cluster, LiveRun
from torsion.cluster.targets import HOLD_KINDS, Target, set_holds
from torsion.model.job import Job, JobState
from torsion.model.records import Happening
from torsion.model.run import RunPhase
from torsion.pbs import errors, exit_status
from torsion.pbs.text import one_line
from torsion.wire.replies import Done
from torsion.wire.requests import Await, Delete, Hold, Release


def delete(cluster: Cluster, caller: Caller, request: Delete, recalled: Recalled) -> Done:
    def check_rights() -> None:
        if request.purge and not (caller.operator or cluster.server.owner_purge):
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may purge a job")
        if request.message and not caller.operator:
            detail = "MSG=must have operator or manager privilege to use -m parameter"
            raise errors.refusal(errors.UNAUTHORIZED, detail=detail)

    def act(target: Target) -> None:
        check_rights()
        _delete(cluster, caller, request, target)
        if request.purge:
            _purge(cluster, target)

    if request.everything:
        check_rights()
    return targets.for_each(cluster, caller, request, recalled, act)


def hold(cluster: Cluster, caller: Caller, request: Hold, recalled: Recalled) -> Done:
    if not request.kinds or request.kinds.strip(HOLD_KINDS):
        raise errors.illegal("h", "the holds are u, o and s")

    pending: list[Await] = []

    def act(target: Target) -> str | None:
        check_may_hold(caller, request.kinds)
        if request.everything and not request.release and (array := target.job.array):
            target = target._replace(positions=target.positions & array.waiting)
        active = [] if request.release else targets.runs_in(cluster, target, RunPhase.ACTIVE)
        causes = [checkpoints.why_not(cluster, target.job, live) for live in active]
        for live in (live for live, cause in zip(active, causes, strict=True) if not cause):
            pending.append(_stop_for_hold(cluster, caller, target.job, live, request.kinds))
        set_holds(target, request.kinds, held=not request.release)
        if request.release:
            images.untie(cluster, target.job, targets.with_progress(cluster, target))
        verb = "released" if request.release else "set"
        detail = f"Holds {request.kinds} {verb} at request of {caller.title}"
        targets.record(cluster, target, Happening.NOTED, detail)
        jobs.refresh(cluster, job := target.job)

        job_id = cluster.job_id(job, target.element)
        if request.release:
            return f"{job_id} still waits for its dependencies" if job.dependent else None
        single = job.array is None or target.element is not None
        cause = next(filter(None, causes), "")
        if not cause or not (single or job.shape.checkpointing):
            return None
        warning = f"{job_id} is already running; the hold will apply only if it is requeued"
        return f"{warning}, for {cause}" if job.shape.checkpointing else warning

    def applies(job: Job) -> bool:
        if request.release:
            return not set(request.kinds).isdisjoint(job.array.holds if job.array else job.holds)
        # Running jobs are left alone, because a hold can checkpoint and stop them.
        return bool(job.array.waiting) if job.array else job.number not in cluster.runs_of

    done = targets.for_each(cluster, caller, request, recalled, act, applies)
    done.pending = pending
    return done


def _stop_for_hold(cluster: Cluster, caller: Caller, job: Job, live: LiveRun, kinds: str) -> Await:
    element = live.record.element
    held = job.array.holds_on(element) if job.array and element is not None else job.holds
    new = "".join(kind for kind in kinds if kind not in held)
    return checkpoints.demand(cluster, live, f"at request of {caller.title}", stop=True, holds=new)


def release(cluster: Cluster, caller: Caller, request: Release, recalled: Recalled) -> Done:
    permitted = "s" * caller.manager + "o" * caller.operator + "u" * (not request.everything) + "d"
    kinds = (request.kinds or permitted).replace("d", "")

    def act(target: Target) -> str | None:
        job = target.job
        check_may_hold(caller, kinds)
        set_holds(target, kinds, held=False)
        images.untie(cluster, job, targets.with_progress(cluster, target))
        if "d" in (request.kinds or permitted):
            setbacks.forgive(cluster, job)
        targets.record(
            cluster, target, Happening.NOTED, f"Holds released at request of {caller.title}"
        )
        jobs.refresh(cluster, job)
        if job.state is not JobState.HELD:
            return None
        cause = "waits for its dependencies" if job.dependent else "has another hold"
        return f"{cluster.job_id(job, target.element)} still {cause}"

    def applies(job: Job) -> bool:
        held = job.state is JobState.HELD or bool(job.array and job.array.holds)
        return held or bool(cluster.is_set_back(job))

    return targets.for_each(cluster, caller, request, recalled, act, applies)


def check_may_hold(caller: Caller, kinds: str) -> None:
    if "s" in kinds and not caller.manager:
        raise errors.refusal(errors.UNAUTHORIZED, "a system hold is for managers")
    if "o" in kinds and not caller.operator:
        raise errors.refusal(errors.UNAUTHORIZED, "an operator hold is for operators")


def _delete(cluster: Cluster, caller: Caller, request: Delete, target: Target) -> None:
    job, array = target.job, target.job.array
    undecided = targets.runs_in(cluster, target, RunPhase.STOPPING)
    active = [live for live in undecided if not live.record.stop_reason]
    if array:
        unstarted = bool(target.positions & array.waiting)
    else:
        unstarted = job.outcome is None and job.number not in cluster.runs_of
    unstarted = unstarted and not request.running_only
    if not active and not unstarted:
        return
    targets.record(cluster, target, Happening.DELETED, f"requestor={caller.title}")
    reason = f"Job deleted at request of {caller.title}"
    reason += f": {one_line(request.message)}" if request.message else ""
    if caller.user != job.shape.user:
        mail.note_abort(cluster, job, reason)
    for live in active:
        live.record.kill_delay_s = request.kill_delay
        runs.delete(cluster, live, reason)
    if array and not request.running_only:
        jobs.drop_waiting(cluster, job, array, target.positions)
    elif unstarted:
        has_run = cluster.image_of(job.number, None)
        jobs.end_unrun(cluster, job, exit_status.DELETED if has_run else None, reason)
    jobs.refresh(cluster, job)


def _purge(cluster: Cluster, target: Target) -> None:
    """Nothing waits for the job's nodes any more, but they are still told to kill it."""
    job = target.job
    for live in targets.runs_in(cluster, target, RunPhase.UNCONFIRMED):
        if live.record.phase is RunPhase.STOPPING:
            runs.complete_unconfirmed(cluster, live)
        runs.disown(cluster, live, "it was purged")
    job.purged = target.is_whole
    cluster.save_job(job)
