"""Changing a job that exists, as qalter does. A job is changed whole or not at all."""

from msgspec import structs

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, PlainOptions
from torsion.model.job_refusal import (
    RESOURCE_PREFIX,
    JobRefused,
    JobWarning,
    Reason,
    resource_field,
)
from torsion.model.job_request import HoldKind, ModifyRequest
from torsion.model.ranges import Ranges
from torsion.model.run import RunPhase
from torsion.model.settings import Server
from torsion.pbs import qsub_option_table, resources
from torsion.pbs.environment import split_variables
from torsion.pbs.escaping import one_line
from torsion.rules.checkpoint import images
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.jobs import (
    dependencies,
    hold_jobs,
    lifecycle,
    queue_admission,
    queue_defaults,
    retries,
    selection,
    sweeps,
)
from torsion.rules.jobs.job_action import FollowUp
from torsion.rules.jobs.job_draft import JobDraft
from torsion.rules.jobs.selection import SelectedJob
from torsion.rules.jobs.submit_job import check_slot_limit
from torsion.rules.runs import start_run
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun

_WALLTIME = resource_field("walltime")
_WHILE_RUNNING = {_WALLTIME} | {row.field for row in qsub_option_table.OPTIONS if row.while_running}
_PER_ELEMENT = {row.field for row in qsub_option_table.OPTIONS if row.per_element}
_OWNER_ONLY = {resource_field("prologue"), resource_field("epilogue")} | {
    row.field for row in qsub_option_table.OPTIONS if row.owner_only
}

# The options that `Job` itself holds, and not its request group or its spec.
_OPTIONS_IN_JOB = {"mail_points", *PlainOptions.__struct_fields__} & set(Job.__struct_fields__)


class JobModification:
    """One request's changes to one job, or to some elements of an array.

    The constructor checks the changes, and raises JobRefused. Nothing is changed until `apply`.
    """

    def __init__(
        self,
        cluster: Cluster,
        caller: Caller,
        target: SelectedJob,
        request: ModifyRequest,
        stored: StoredRecords,
        fields_as_named: set[str] | None = None,
    ) -> None:
        """A dialect with synonyms gives `fields_as_named`, so that the history has those names."""
        self._cluster = cluster
        self._caller = caller
        self._target = target
        self._request = request
        self._job = job = target.job
        self._fields = fields_as_named or _changed_fields(cluster.server, request)
        check_modifiable(cluster, caller, target, self._fields)
        self._runs = selection.runs_in(cluster, target, RunPhase.STOPPING)
        self.old_spec = cluster.changes.specs.get(job.number) or stored.specs[job.number]
        self.draft = JobDraft(cluster, caller, job, self.old_spec)
        self._fill_draft(stored)
        self._check_slot_limit()
        self._hold_changes = self._plan_holds()
        self._dependency_plan = self._plan_dependencies(stored)

    @property
    def changes_options(self) -> bool:
        """Whether it changes more than the state of elements, such as their holds."""
        return not self._fields <= _PER_ELEMENT

    def apply(self, follow_up: FollowUp) -> list[JobWarning]:
        """Makes the changes. Those to the job's runs are added to `follow_up`."""
        cluster, job, request, target = self._cluster, self._job, self._request, self._target
        warnings = self.draft.warnings
        if request.checkpoint_name is not None:
            # It refuses an unknown image, so it must come before any other change.
            progress = cluster.progress_of(job.number, target.element)
            images.choose(cluster, job, progress, request.checkpoint_name)
        if request.checkpoint is not None:
            warnings += self._change_checkpointing()
        if request.restart_status is not None:
            follow_up.for_runs(self._runs, self._set_restart_status)
        attributes = ", ".join(sorted(map(qsub_option_table.attribute_of, self._fields)))
        detail = f"Job modified at request of {self._caller.title}: {attributes}"
        selection.record(cluster, target, HistoryKind.NOTED, detail)
        if _WALLTIME in self._fields:
            walltime_s = self.draft.job.request_group.request.walltime_s
            follow_up.for_runs(
                self._runs, lambda live: start_run.change_walltime(cluster, live, walltime_s)
            )
        for kinds, held in self._hold_changes:
            selection.set_holds(target, kinds, held=held)
        if job.array and request.slot_limit:
            job.array.limit = request.slot_limit
        if self._dependency_plan is not None:
            given = self._dependency_plan.given
            self.draft.spec = structs.replace(self.draft.spec, dependencies=given)
        if target.is_whole:
            self._adopt_draft()
        if self._dependency_plan is not None:
            dependencies.carry_out(cluster, job, self._dependency_plan)
        lifecycle.refresh(cluster, job)
        return warnings

    def _fill_draft(self, stored: StoredRecords) -> None:
        job, draft, request, old_spec = self._job, self.draft, self._request, self.old_spec
        if request.name is not None:
            draft.rename(request.name)
        draft.apply_options(request)
        sweeps.check_options(draft.spec)
        if request.variables:
            variables = split_variables(stored.variables[job.number]) | request.variables
            named = {*request.variables, *map(str.encode, old_spec.named_variables)}
            draft.set_variables(variables, named)
        if request.resources is not None or self._fields & {"exclusive", "checkpoint"}:
            self._fit_to_queue()
        if request.resources is not None or "rerunnable" in self._fields:
            retries.check_request(self._cluster, draft.job, draft.spec)
        if job.array and job.attempts and draft.spec.resources != old_spec.resources:
            earlier = {job.attempts: old_spec.resources} | old_spec.earlier_resources
            draft.spec = structs.replace(draft.spec, earlier_resources=earlier)
        if self._fields & {"group", "rerunnable", "fault_tolerant"}:
            queue = self._cluster.queues[job.request_group.queue]
            queue_admission.check_access(self._cluster, draft.job, draft.spec, queue)

    def _fit_to_queue(self) -> None:
        """Works out what the job asks of nodes with its new resources, and checks that."""
        cluster, caller, draft = self._cluster, self._caller, self.draft
        job = draft.job
        amended_runs = self._runs if _WALLTIME in self._fields else []
        fitted = _with_earlier_defaults(cluster, draft)
        walltime_s = fitted.request_group.request.walltime_s
        for live in amended_runs:
            old_walltime_s = live.record.walltime_s
            is_longer = old_walltime_s and not 0 < walltime_s <= old_walltime_s
            if is_longer and not caller.operator:
                cause = "only an operator may give a running job more time"
                raise JobRefused(Reason.NOT_PERMITTED, _WALLTIME, cause)
        try:
            queue_admission.check_bounds(cluster, fitted)
        except JobRefused as refusal:
            may_overrule = caller.operator and (
                amended_runs or caller.user != job.request_group.user
            )
            if not may_overrule:
                raise
            draft.warnings.append(JobWarning(f"allowed for an operator, though {refusal.cause}"))
        if job.array or not amended_runs:
            queue_admission.check_feasible(cluster, fitted)
        job.request_group, draft.spec = fitted

    def _check_slot_limit(self) -> None:
        limit = self._request.slot_limit
        if limit is not None and self._job.array is None:
            cause = "only an array has a limit on running elements"
            raise JobRefused(Reason.INVALID_ARRAY, "slot_limit", cause)
        check_slot_limit(self._cluster.server, "slot_limit", limit)

    def _plan_holds(self) -> list[tuple[str, bool]]:
        """Returns the kinds of hold to set, and those to release, each with whether it is held."""
        if self._request.holds is None:
            return []
        job, wanted = self._job, "".join(self._request.holds)
        if job.array:
            positions = self._target.positions
            holds = job.array.holds
            present = "".join(kind for kind in HoldKind if holds.get(kind, Ranges()) & positions)
            added = wanted  # Some of the elements may lack a hold that others have.
        else:
            present = job.holds
            added = "".join(kind for kind in wanted if kind not in present)
        released = "".join(kind for kind in present if kind not in wanted)
        hold_jobs.check_may_hold(self._caller, released + added)
        selection.check_may_release(job, released)
        return [(wanted, True), (released, False)]

    def _plan_dependencies(self, stored: StoredRecords) -> dependencies.DependencyPlan | None:
        wanted = self._request.dependencies
        if wanted is None:
            return None
        plan = dependencies.plan(self._cluster, self._caller, self._job, wanted, stored)
        if plan.hopeless:
            cause = f"it could then never run, so nothing was changed ({plan.hopeless})"
            raise JobRefused(Reason.INVALID_DEPENDENCY, "dependencies", cause)
        return plan

    def _change_checkpointing(self) -> list[JobWarning]:
        cluster, job, draft = self._cluster, self._job, self.draft
        old, new = job.request_group.checkpointing, draft.job.request_group.checkpointing
        if new is None and images.drop(cluster, job, cluster.checkpoints.of(job.number)):
            return [JobWarning("its images are removed, so its next start is from the beginning")]
        if warnings := queue_defaults.checkpoint_warnings(
            cluster, draft.job.request_group, draft.spec
        ):
            return warnings
        if not self._runs or new is None:
            return []
        if old and structs.replace(old, interval_s=new.interval_s, depth=new.depth) == new:
            return []
        text = "a run takes up a new interval and depth at once, and the rest at its next start"
        return [JobWarning(text)]

    def _set_restart_status(self, live: LiveRun) -> None:
        if checkpoints := live.record.checkpoints:
            checkpoints.restart_status = one_line(self._request.restart_status or "")
            self._cluster.save_run(live.record)

    def _adopt_draft(self) -> None:
        cluster, job, draft = self._cluster, self._job, self.draft
        lifecycle.change_request_group(cluster, job, draft.job.request_group)
        old_not_before = job.not_before
        for field in _OPTIONS_IN_JOB:
            setattr(job, field, getattr(draft.job, field))
        if job.not_before != old_not_before:
            cluster.jobs.set_alarm(job)
        cluster.changes.specs[job.number] = draft.spec
        cluster.changes.contents.update(draft.contents)


def check_modifiable(
    cluster: Cluster, caller: Caller, target: SelectedJob, fields: set[str]
) -> None:
    """Refuses fields that this caller cannot change in the job's present state, to any value."""
    job = target.job
    if not target.is_whole:
        assert job.array is not None
        shared = fields - _PER_ELEMENT
        if not job.array.waiting_among(target.positions):
            shared.discard(_WALLTIME)
        if shared:
            cause = (
                "an array's elements share their attributes, all but holds and a running one's"
                f" walltime; alter {cluster.job_id(job)}"
            )
            raise JobRefused(Reason.INVALID_ARRAY, _first_of(shared), cause)
    if job.number in cluster.runs:
        fixed = fields - _WHILE_RUNNING
        if job.array:
            # New resources are for the elements that start later.
            fixed = {field for field in fixed if not field.startswith(RESOURCE_PREFIX)}
        if "checkpoint_name" in fixed and not selection.runs_in(cluster, target, RunPhase.STOPPING):
            fixed.remove("checkpoint_name")
        if fixed:
            cause = "it cannot be changed while the job runs"
            raise JobRefused(Reason.JOB_IS_RUNNING, _first_of(fixed), cause)
    if caller.user != job.request_group.user and fields & _OWNER_ONLY:
        field = _first_of(fields & _OWNER_ONLY)
        attribute = qsub_option_table.attribute_of(field)
        cause = f"only its owner may change {attribute}, which can make a job run other code"
        raise JobRefused(Reason.NOT_PERMITTED, field, cause)


def _changed_fields(server: Server, request: ModifyRequest) -> set[str]:
    """Returns the fields that the request sets. Each resource is a field of its own."""
    fields = {name for name, value in structs.asdict(request).items() if value not in (None, {})}
    fields.discard("resources")
    if request.resources is not None:
        fields.update(map(resource_field, resources.as_list(request.resources, server.extra_resc)))
    return fields


def _first_of(fields: set[str]) -> str:
    """Returns the one field that a refusal names."""
    return min(fields, key=qsub_option_table.attribute_of)


def _with_earlier_defaults(cluster: Cluster, draft: JobDraft) -> queue_defaults.FittedJob:
    """Fits the job to its queue, but keeps the defaults that it was given when it came there."""
    job = draft.job
    pinned = structs.replace(draft.spec, defaulted=("nodect",))
    request_group, spec = queue_defaults.fit_to_queue(
        cluster, job, pinned, cluster.queues[job.request_group.queue]
    )
    defaulted = tuple(dict.fromkeys((*draft.spec.defaulted, *spec.defaulted)))
    return queue_defaults.FittedJob(request_group, structs.replace(spec, defaulted=defaulted))
