"""qalter and qorder. Each job is changed whole or not at all."""

from msgspec import structs

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobSpec
from torsion.model.run import RunPhase
from torsion.pbs import errors
from torsion.pbs.array_spec import parse_limit
from torsion.pbs.environment import split_variables
from torsion.pbs.escaping import one_line
from torsion.protocol.replies import Done
from torsion.protocol.requests import Alter, Swap
from torsion.rules.checkpoint import images
from torsion.rules.events import Caller, FinishedJobs
from torsion.rules.jobs import (
    delete_hold,
    dependencies,
    filtered_changes,
    lifecycle,
    queue_admission,
    selection,
)
from torsion.rules.jobs.job_action import FollowUp, JobAction
from torsion.rules.jobs.job_draft import JobDraft
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.jobs.submit_job import check_slot_limit
from torsion.rules.runs import start_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun

_WALLTIME = "Resource_List.walltime"
# By field of the request.
_ATTRIBUTES = {
    "name": "Job_Name",
    "account": "Account_Name",
    "holds": "Hold_Types",
    "extensions": "x",
    "output_path": "Output_Path",
    "error_path": "Error_Path",
    "join": "Join_Path",
    "keep": "Keep_Files",
    "shell": "Shell_Path_List",
    "not_before": "Execution_Time",
    "variables": "Variable_List",
    "exclusive": "node_exclusive",
    "rerunnable": "Rerunable",
    "stage_in": "stagein",
    "stage_out": "stageout",
    "priority": "Priority",
    "mail_points": "Mail_Points",
    "mail_users": "Mail_Users",
    "checkpoint": "Checkpoint",
    "restart_status": "checkpoint_restart_status",
}
_NOT_ATTRIBUTES = (
    *("jobs", "elements", "resources", "output_host", "error_host", "host_filter", "approved"),
)
_OWNERS_ALONE = {
    *("Variable_List", "Shell_Path_List", "stagein", "stageout"),
    *("Resource_List.prologue", "Resource_List.epilogue"),
}
_WHILE_RUNNING = {
    *(_WALLTIME, "Job_Name", "Hold_Types", "Rerunable", "Priority", "Mail_Points", "Mail_Users"),
    *("Checkpoint", "slot_limit", "kill_delay", "fault_tolerant", "checkpoint_restart_status"),
}
_OF_ELEMENTS = {"Hold_Types", "checkpoint_name", "checkpoint_restart_status"}


def alter(cluster: Cluster, caller: Caller, request: Alter, recalled: FinishedJobs) -> JobAction:
    changed, follow_up = _changed_attributes(request), FollowUp(cluster)

    def act(target: SelectedJob) -> str | None:
        job = target.job
        active = selection.runs_in(cluster, target, RunPhase.STOPPING)
        _check_alterable(cluster, target, changed)
        if caller.user != job.shape.user and (powers := changed & _OWNERS_ALONE):
            cause = f"only its owner may change {min(powers)}, which can make a job run other code"
            raise errors.refusal(errors.UNAUTHORIZED, cause)
        spec = cluster.changes.specs.get(job.number) or recalled.specs[job.number]
        draft = JobDraft(cluster, caller, job, spec)
        if request.name is not None:
            draft.rename(request.name)
        draft.take(request)
        if request.variables:
            variables = split_variables(recalled.variables[job.number]) | request.variables
            draft.set_variables(
                variables, {*request.variables, *map(str.encode, spec.named_variables)}
            )
        if request.resources or changed & {"x", "node_exclusive", "Checkpoint"}:
            _refit(cluster, caller, draft, active if _WALLTIME in changed else [])
        if job.array and job.attempts and draft.spec.resources != spec.resources:
            earlier = {job.attempts: spec.resources} | spec.earlier_resources
            draft.spec = structs.replace(draft.spec, earlier_resources=earlier)
        if changed & {"group_list", "Rerunable", "fault_tolerant"}:
            queue_admission.check_access(
                cluster, draft.job, draft.spec, cluster.queues[job.shape.queue]
            )
        limit = _slot_limit(cluster, job, request.slot_limit)
        holds = _hold_changes(caller, target, request.holds)
        plan = None
        if request.depend is not None:
            plan = dependencies.DependencyPlan()
            if request.depend:
                plan = dependencies.plan(cluster, caller, job, request.depend, recalled)
            if plan.hopeless:
                cause = f"it could then never run, so nothing was changed ({plan.hopeless})"
                raise errors.refusal(errors.BAD_DEPENDENCY, cause)
        if changed - _OF_ELEMENTS:
            proposed = _with_limit(draft.spec, limit)
            filtered_changes.check(
                cluster.server, caller, request, (job, spec), (draft.job, proposed)
            )
        if request.checkpoint_name is not None:
            progress = cluster.progress_of(job.number, target.element)
            images.choose(cluster, job, progress, request.checkpoint_name)

        if request.checkpoint is not None:
            draft.warnings += _change_checkpointing(cluster, job, draft, active)
        if request.restart_status is not None:
            follow_up.for_runs(active, set_restart_status)
        detail = f"Job modified at request of {caller.title}: {', '.join(sorted(changed))}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)
        if _WALLTIME in changed:
            walltime_s = draft.job.shape.request.walltime_s
            follow_up.for_runs(active, lambda live: start_run.amend(cluster, live, walltime_s))
        for kinds, held in holds:
            selection.set_holds(target, kinds, held=held)
        if job.array and limit:
            job.array.limit = limit
        if target.is_whole:
            _adopt(cluster, job, draft)
        if plan is not None:
            dependencies.carry_out(cluster, job, plan)
        lifecycle.refresh(cluster, job)
        return "; ".join(filter(None, draft.warnings)) or None

    def set_restart_status(live: LiveRun) -> None:
        if checkpoints := live.record.checkpoints:
            checkpoints.restart_status = one_line(request.restart_status or "")
            cluster.save_run(live.record)

    return JobAction(act, follow_up=follow_up)


def swap(cluster: Cluster, caller: Caller, request: Swap, recalled: FinishedJobs) -> Done:
    done = Done()

    def waiting_job(text: str) -> Job | None:
        try:
            target = selection.find(cluster, caller, text, None, recalled)
            selection.check_unfinished(cluster, target)
            return selection.whole_and_unstarted(cluster, target)
        except errors.PbsError as error:
            done.problems.append(selection.problem(cluster, error, text))
            return None

    pair = list(filter(None, map(waiting_job, request.jobs)))
    if done.problems:
        return done
    first, second = pair
    for job in pair:
        lifecycle.leave_lines(cluster, job)
    first.rank, second.rank = second.place_in_line, first.place_in_line
    if first.eligible_at and second.eligible_at:
        first.eligible_at, second.eligible_at = second.eligible_at, first.eligible_at
    for job, other in (pair, reversed(pair)):
        detail = f"Job changed places with {cluster.job_id(other)} at request of {caller.title}"
        cluster.record(HistoryKind.NOTED, job, detail)
        lifecycle.refresh(cluster, job)
    return done


def _changed_attributes(request: Alter) -> set[str]:
    fields = structs.asdict(request).items()
    given = (name for name, value in fields if value not in (None, {}))
    names = {_ATTRIBUTES.get(name, name) for name in given if name not in _NOT_ATTRIBUTES}
    return names | {f"Resource_List.{name}" for name in request.resources}


def _check_alterable(cluster: Cluster, target: SelectedJob, changed: set[str]) -> None:
    job = target.job
    if not target.is_whole:
        assert job.array is not None
        waiting = job.array.waiting_among(target.positions)
        if changed - {*_OF_ELEMENTS, *(() if waiting else (_WALLTIME,))}:
            cause = (
                "an array's elements share their attributes, all but holds and a running one's"
                f" walltime; alter {cluster.job_id(job)}"
            )
            raise errors.refusal(errors.BAD_ARRAY, cause)
    # What an array's later elements ask of nodes is nothing to those that run.
    later = {it for it in changed if it.startswith("Resource_List")} if job.array else set()
    if not selection.runs_in(cluster, target, RunPhase.STOPPING):
        later.add("checkpoint_name")
    if job.number in cluster.runs and (fixed := changed - _WHILE_RUNNING - later):
        raise errors.refusal(errors.RUNNING, detail=min(fixed))


def _refit(cluster: Cluster, caller: Caller, draft: JobDraft, active: list[LiveRun]) -> None:
    job = draft.job
    # What it was given by default stays, whatever the queue's defaults are now.
    settled = structs.replace(draft.spec, defaulted=("nodect",))
    shape, spec = queue_admission.fitted(cluster, job, settled, cluster.queues[job.shape.queue])
    defaulted = tuple(dict.fromkeys((*draft.spec.defaulted, *spec.defaulted)))
    admitted = queue_admission.Admitted(shape, structs.replace(spec, defaulted=defaulted))
    walltime_s = admitted.shape.request.walltime_s
    for before_s in (live.record.walltime_s for live in active):
        longer = before_s and not 0 < walltime_s <= before_s
        if longer and not caller.operator:
            cause = "only an operator may give a running job more time"
            raise errors.refusal(errors.UNAUTHORIZED, cause)
    try:
        queue_admission.check_bounds(cluster, admitted)
    except errors.PbsError as error:
        if not (caller.operator and (active or caller.user != job.shape.user)):
            raise
        draft.warnings.append(f"allowed for an operator, though {error.cause}")
    if job.array or not active:
        queue_admission.check_feasible(cluster, admitted)
    job.shape, draft.spec = admitted


def _change_checkpointing(
    cluster: Cluster, job: Job, draft: JobDraft, active: list[LiveRun]
) -> list[str]:
    """Returns warnings."""
    old, new = job.shape.checkpointing, draft.job.shape.checkpointing
    if new is None and images.drop(cluster, job, cluster.checkpoints.of(job.number)):
        return ["its images are removed, so its next start is from the beginning"]
    timing = {"interval_s": 0.0, "depth": 1}
    alike = old and new and structs.replace(old, **timing) == structs.replace(new, **timing)
    later = "a run takes up a new interval and depth at once, and the rest at its next start"
    doubt = queue_admission.doubt_about_checkpoints(cluster, draft.job.shape, draft.spec)
    return [doubt or later * bool(active and new and not alike)]


def _slot_limit(cluster: Cluster, job: Job, text: str | None) -> int | None:
    if text is None:
        return None
    if job.array is None:
        raise errors.refusal(errors.BAD_ARRAY, "only an array has a limit on running elements")
    check_slot_limit(cluster.server, limit := parse_limit(text))
    return limit


def _with_limit(spec: JobSpec, limit: int | None) -> JobSpec:
    """As if the array had been submitted with this limit on running elements."""
    if limit is None:
        return spec
    return structs.replace(spec, array_request=f"{spec.array_request.partition('%')[0]}%{limit}")


def _hold_changes(
    caller: Caller, target: SelectedJob, wanted: str | None
) -> list[tuple[str, bool]]:
    """The holds to set and to release, so that just those that are wanted stand."""
    if wanted is None:
        return []
    if not wanted or (wanted != "n" and wanted.strip(selection.HOLD_KINDS)):
        raise errors.illegal("h", "the holds are u, o and s, or n for none")
    job, kinds = target.job, wanted.strip("n")
    present = job.holds
    if job.array:
        present = "".join(kind for kind, held in job.array.holds.items() if held & target.positions)
    released = "".join(kind for kind in present if kind not in kinds)
    delete_hold.check_may_hold(caller, released + (kinds if job.array else kinds.strip(present)))
    selection.check_may_release(job, released)
    return [(kinds, True), (released, False)]


def _adopt(cluster: Cluster, job: Job, draft: JobDraft) -> None:
    lifecycle.reshape(cluster, job, draft.job.shape)
    job.rerunnable, job.mail_points = draft.job.rerunnable, draft.job.mail_points
    if job.not_before != draft.job.not_before:
        job.not_before = draft.job.not_before
        cluster.jobs.set_alarm(job)
    cluster.changes.specs[job.number] = draft.spec
    cluster.changes.contents.update(draft.contents)
