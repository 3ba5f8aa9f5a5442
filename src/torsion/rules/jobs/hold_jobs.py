"""Holding and releasing jobs, as qhold, qrls and Maui's releasehold do."""

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobState
from torsion.model.run import RunPhase
from torsion.pbs import errors
from torsion.protocol.requests import Hold, ReleaseHolds, WaitForRunChange
from torsion.rules.checkpoint import checkpoint_requests, images
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.explain import pending_reason
from torsion.rules.jobs import element_dependencies, lifecycle, selection, set_aside
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.selection import HOLD_KINDS, SelectedJob
from torsion.rules.runs import start_failures
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun

_DEFERRAL = "d"  # releasehold treats the deferral after failed starts as one more kind of hold.


def hold_or_release(
    cluster: Cluster, caller: Caller, request: Hold, stored: StoredRecords
) -> JobAction:
    """Returns the action of qhold or of qrls."""
    if not request.kinds or not set(request.kinds).issubset(HOLD_KINDS):
        raise errors.illegal("h", "the holds are u, o and s")
    if request.release:
        return _release(cluster, caller, request.kinds)
    return _hold(cluster, caller, request)


def release_holds(
    cluster: Cluster, caller: Caller, request: ReleaseHolds, stored: StoredRecords
) -> JobAction:
    """Returns the action of releasehold, which can also end a job's deferral."""
    asked = request.kinds or _default_kinds_to_release(caller, request)
    kinds = asked.replace(_DEFERRAL, "")

    def act(target: SelectedJob) -> str | None:
        job = target.job
        _release_kinds(cluster, caller, target, kinds)
        if _DEFERRAL in asked:
            start_failures.forget_failures(cluster, job)
        detail = f"Holds released at request of {caller.title}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)
        lifecycle.refresh(cluster, job)
        if job.state is not JobState.HELD:
            return None
        is_dependent = element_dependencies.is_dependent(job, target.element)
        cause = "waits for its dependencies" if is_dependent else "has another hold"
        return f"{cluster.job_id(job, target.element)} still {cause}"

    def applies(job: Job) -> bool:
        is_held = job.state is JobState.HELD or bool(job.array and job.array.holds)
        return is_held or cluster.jobs.is_deferred(job)

    return JobAction(act, applies)


def check_may_hold(caller: Caller, kinds: str) -> None:
    """Refuses a caller who may not set or release one of these kinds of hold."""
    if "s" in kinds and not caller.manager:
        raise errors.refusal(errors.UNAUTHORIZED, "a system hold is for managers")
    if "o" in kinds and not caller.operator:
        raise errors.refusal(errors.UNAUTHORIZED, "an operator hold is for operators")


def _hold(cluster: Cluster, caller: Caller, request: Hold) -> JobAction:
    """Returns the action of qhold. It checkpoints and stops the runs that can be checkpointed."""
    kinds = request.kinds
    reason = f"at request of {caller.title}"
    follow_up = FollowUp()

    def act(target: SelectedJob) -> str | None:
        check_may_hold(caller, kinds)
        job = target.job
        if request.everything and job.array:
            target = target._replace(positions=job.array.waiting_among(target.positions))
        obstacle = checkpoint_and_stop(target)
        selection.set_holds(target, kinds, held=True)
        selection.record(cluster, target, HistoryKind.NOTED, f"Holds {kinds} set {reason}")
        lifecycle.refresh(cluster, job)
        return _still_running_warning(cluster, target, obstacle) if obstacle else None

    def checkpoint_and_stop(target: SelectedJob) -> str:
        """Returns why the first run that cannot be checkpointed goes on, if there is such a run."""
        first_obstacle = ""
        # If a checkpoint fails, only the holds that this request added are taken back.
        added_holds: dict[LiveRun, str] = {}
        for live in selection.runs_in(cluster, target, RunPhase.ACTIVE):
            if obstacle := checkpoint_requests.why_not(cluster, target.job, live):
                first_obstacle = first_obstacle or obstacle
            else:
                added_holds[live] = _missing_holds(target.job, live, kinds)

        def request_checkpoint(live: LiveRun) -> WaitForRunChange | None:
            holds = added_holds[live]
            return checkpoint_requests.demand(cluster, live, reason, stop=True, holds=holds)

        follow_up.for_runs(list(added_holds), request_checkpoint)
        return first_obstacle

    def applies(job: Job) -> bool:
        # `all` leaves running jobs alone, because a hold can checkpoint and stop them.
        return bool(job.array.waiting) if job.array else job.number not in cluster.runs

    return JobAction(act, applies, follow_up)


def _missing_holds(job: Job, live: LiveRun, kinds: str) -> str:
    """Returns those of the kinds of hold that the run's job or element does not have yet."""
    element = live.record.element
    present = job.array.holds_on(element) if job.array and element is not None else job.holds
    return "".join(kind for kind in kinds if kind not in present)


def _still_running_warning(cluster: Cluster, target: SelectedJob, obstacle: str) -> str | None:
    """Returns the warning that a hold has not stopped a run. `obstacle` says why it has not."""
    job = target.job
    job_id = cluster.job_id(job, target.element)
    warning = f"{job_id} is already running; the hold will apply only if it is requeued"
    if job.request_group.checkpointing:
        return f"{warning}, because {obstacle}"
    # It is normal for an array's running elements to go on when the array is held.
    return warning if job.array is None or target.element is not None else None


def _release(cluster: Cluster, caller: Caller, kinds: str) -> JobAction:
    """Returns the action of qrls."""

    def act(target: SelectedJob) -> str | None:
        job = target.job
        _release_kinds(cluster, caller, target, kinds)
        detail = f"Holds {kinds} released at request of {caller.title}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)
        lifecycle.refresh(cluster, job)
        return _still_held_warning(cluster, caller, target)

    def applies(job: Job) -> bool:
        return not set(kinds).isdisjoint(job.array.holds if job.array else job.holds)

    return JobAction(act, applies)


def _still_held_warning(cluster: Cluster, caller: Caller, target: SelectedJob) -> str | None:
    """Says what still keeps a job back after qrls, if anything does."""
    job = target.job
    job_id = cluster.job_id(job, target.element)
    is_dependent = element_dependencies.is_dependent(job, target.element)
    holds = job.array.holds_on_waiting(target.positions) if job.array else job.holds
    if not holds:
        return f"{job_id} still waits for its dependencies" if is_dependent else None
    if job.set_aside:
        return f"{job_id} is still held: {set_aside.explain(job)}"
    warning = f"{job_id} still has "
    if job.array and target.element is None:
        warning += "elements with "
    warning += pending_reason.describe_holds(holds)
    if "s" in holds and not caller.manager:
        warning += ", which only a manager may do"
    elif "o" in holds and not caller.operator:
        warning += ", which only an operator may do"
    return f"{warning}; it also waits for its dependencies" if is_dependent else warning


def _release_kinds(cluster: Cluster, caller: Caller, target: SelectedJob, kinds: str) -> None:
    check_may_hold(caller, kinds)
    selection.check_may_release(target.job, kinds)
    selection.set_holds(target, kinds, held=False)
    images.forget_failed_restarts(
        cluster, target.job, selection.checkpointed_elements(cluster, target)
    )


def _default_kinds_to_release(caller: Caller, request: ReleaseHolds) -> str:
    """Returns the kinds that the caller may release. A request for all jobs keeps user holds."""
    kinds = ""
    if caller.manager:
        kinds += "s"
    if caller.operator:
        kinds += "o"
    if not request.everything:
        kinds += "u"
    return kinds + _DEFERRAL
