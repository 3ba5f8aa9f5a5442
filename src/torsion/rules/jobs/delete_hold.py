"""Deleting, holding and releasing jobs."""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobState
from torsion.model.run import Deletion, RunPhase
from torsion.pbs import errors, exit_status
from torsion.pbs.escaping import one_line
from torsion.protocol.node_messages import Stop
from torsion.protocol.requests import Delete, Hold, ReleaseHolds
from torsion.rules.checkpoint import checkpoint_requests, images
from torsion.rules.events import Caller, FinishedJobs
from torsion.rules.jobs import lifecycle, mail_events, selection
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import HOLD_KINDS, SelectedJob, set_holds
from torsion.rules.runs import end_run, start_failures
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun


def delete(cluster: Cluster, caller: Caller, request: Delete, recalled: FinishedJobs) -> JobAction:
    def check_rights() -> None:
        if request.purge and not (caller.operator or cluster.server.owner_purge):
            raise errors.refusal(errors.UNAUTHORIZED, "only an operator may purge a job")
        if request.message and not caller.operator:
            detail = "MSG=must have operator or manager privilege to use -m parameter"
            raise errors.refusal(errors.UNAUTHORIZED, detail=detail)

    def act(target: SelectedJob) -> str | None:
        check_rights()
        job = target.job
        if not job.outcome:
            _record_deletion(cluster, caller, request, target, reason)
            _delete_waiting(cluster, request, target, reason)
        latest = RunPhase.UNCONFIRMED if request.purge else RunPhase.STOPPING
        follow_up.for_runs(selection.runs_in(cluster, target, latest), delete_run, delete_successor)
        if request.purge and target.is_whole:
            follow_up.afterwards(lambda: _mark_purged(cluster, job))
        elif request.purge and not job.live:
            return f"only a whole array can be dropped from listings: {cluster.job_id(job)}"
        return None

    def delete_run(live: LiveRun) -> None:
        run = live.record
        if run.phase <= RunPhase.STOPPING and not run.deletion:
            end_run.delete(cluster, live, Deletion(reason, request.kill_delay))
            lifecycle.refresh(cluster, cluster.jobs[run.number])
        if request.purge:
            # Nothing waits for its nodes any more, but they are still told to kill it.
            if run.phase is RunPhase.STOPPING:
                end_run.complete_unconfirmed(cluster, live)
            end_run.disown(cluster, live, "it was purged")

    def delete_successor(live: LiveRun) -> None:
        """The element may have been requeued, and even started again, while it awaited its turn."""
        run = live.record
        if latest := cluster.live_run(run.number, run.element):
            delete_run(latest)
        elif job := cluster.jobs.get(run.number):
            _delete_waiting(cluster, request, SelectedJob.of_run(job, run), reason)

    reason, follow_up = f"Job deleted at request of {caller.title}", FollowUp(cluster)
    if request.message:
        reason += f": {one_line(request.message)}"
    if request.everything:
        check_rights()
    if request.everything and request.all_users and caller.operator:
        _stop_strays(cluster)
    return JobAction(act, follow_up=follow_up)


def hold(cluster: Cluster, caller: Caller, request: Hold, recalled: FinishedJobs) -> JobAction:
    if not request.kinds or request.kinds.strip(HOLD_KINDS):
        raise errors.illegal("h", "the holds are u, o and s")

    follow_up = FollowUp(cluster)

    def act(target: SelectedJob) -> str | None:
        check_may_hold(caller, request.kinds)
        if request.release:
            selection.check_may_release(target.job, request.kinds)
        if request.everything and not request.release and (array := target.job.array):
            target = target._replace(positions=array.waiting_among(target.positions))
        active = [] if request.release else selection.runs_in(cluster, target, RunPhase.ACTIVE)
        causes = [checkpoint_requests.why_not(cluster, target.job, live) for live in active]
        able = [live for live, cause in zip(active, causes, strict=True) if not cause]
        # If a checkpoint fails, only the holds that are new are taken back.
        new_holds = {live: _missing_holds(target.job, live, request.kinds) for live in able}
        why = f"at request of {caller.title}"
        follow_up.for_runs(
            able,
            lambda live: checkpoint_requests.demand(
                cluster, live, why, stop=True, holds=new_holds[live]
            ),
        )
        set_holds(target, request.kinds, held=not request.release)
        if request.release:
            images.untie(cluster, target.job, selection.with_progress(cluster, target))
        verb = "released" if request.release else "set"
        detail = f"Holds {request.kinds} {verb} at request of {caller.title}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)
        lifecycle.refresh(cluster, job := target.job)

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
        return bool(job.array.waiting) if job.array else job.number not in cluster.runs

    return JobAction(act, applies, follow_up)


def _missing_holds(job: Job, live: LiveRun, kinds: str) -> str:
    element = live.record.element
    held = job.array.holds_on(element) if job.array and element is not None else job.holds
    return "".join(kind for kind in kinds if kind not in held)


def release(
    cluster: Cluster, caller: Caller, request: ReleaseHolds, recalled: FinishedJobs
) -> JobAction:
    permitted = "s" * caller.manager + "o" * caller.operator + "u" * (not request.everything) + "d"
    kinds = (request.kinds or permitted).replace("d", "")

    def act(target: SelectedJob) -> str | None:
        job = target.job
        check_may_hold(caller, kinds)
        selection.check_may_release(job, kinds)
        set_holds(target, kinds, held=False)
        images.untie(cluster, job, selection.with_progress(cluster, target))
        if "d" in (request.kinds or permitted):
            start_failures.forgive(cluster, job)
        selection.record(
            cluster, target, HistoryKind.NOTED, f"Holds released at request of {caller.title}"
        )
        lifecycle.refresh(cluster, job)
        if job.state is not JobState.HELD:
            return None
        cause = "waits for its dependencies" if job.dependent else "has another hold"
        return f"{cluster.job_id(job, target.element)} still {cause}"

    def applies(job: Job) -> bool:
        held = job.state is JobState.HELD or bool(job.array and job.array.holds)
        return held or bool(cluster.jobs.is_deferred(job))

    return JobAction(act, applies)


def check_may_hold(caller: Caller, kinds: str) -> None:
    if "s" in kinds and not caller.manager:
        raise errors.refusal(errors.UNAUTHORIZED, "a system hold is for managers")
    if "o" in kinds and not caller.operator:
        raise errors.refusal(errors.UNAUTHORIZED, "an operator hold is for operators")


def _record_deletion(
    cluster: Cluster, caller: Caller, request: Delete, target: SelectedJob, reason: str
) -> None:
    """Unless all that the request would end is being deleted already."""
    undecided = selection.runs_in(cluster, target, RunPhase.STOPPING)
    ends_runs = any(not live.record.deletion for live in undecided)
    if ends_runs or _ends_waiting(cluster, request, target):
        selection.record(cluster, target, HistoryKind.DELETED, f"requestor={caller.title}")
        if caller.user != target.job.shape.user:
            mail_events.note_abort(cluster, target.job, reason)


def _ends_waiting(cluster: Cluster, request: Delete, target: SelectedJob) -> bool:
    job = target.job
    if request.running_only or job.outcome:
        return False
    if job.array:
        return bool(job.array.waiting_among(target.positions))
    return job.number not in cluster.runs


def _delete_waiting(cluster: Cluster, request: Delete, target: SelectedJob, reason: str) -> None:
    job = target.job
    if not _ends_waiting(cluster, request, target):
        return
    if job.array:
        lifecycle.drop_waiting(cluster, job, job.array, target.positions)
        lifecycle.refresh(cluster, job)
    else:
        has_run = cluster.image_of(job.number, None)
        lifecycle.end_unrun(cluster, job, exit_status.DELETED if has_run else None, reason)


def _stop_strays(cluster: Cluster) -> None:
    """They are everyone's jobs too, though the restored store knows nothing of them."""
    for node in cluster.nodes.values():
        for run_id in node.strays:
            cluster.tell(node, Stop(cluster.next_serial(node), run_id, cluster.server.kill_delay))


def _mark_purged(cluster: Cluster, job: Job) -> None:
    job.purged = True
    cluster.save_job(job)
