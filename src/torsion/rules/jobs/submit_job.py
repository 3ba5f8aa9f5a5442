"""Accepting a new job. Everything is checked before anything is changed."""

from typing import NamedTuple

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobSpec
from torsion.model.job_array import JobArray
from torsion.model.job_refusal import JobRefused, JobWarning, Reason, invalid_value, resource_field
from torsion.model.job_request import ArrayRequest, HoldKind, SubmitRequest
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.settings import Queue, Server
from torsion.pbs import acl, environment, input_limits, moab_extensions, units
from torsion.pbs.array_spec import format_array
from torsion.pbs.escaping import counted, one_line
from torsion.rules.events import Caller, StoredRecords
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import (
    dependencies,
    element_dependencies,
    lifecycle,
    queue_admission,
    queue_defaults,
    queue_limits,
    retries,
    sweeps,
)
from torsion.rules.jobs.job_draft import JobDraft, check_path
from torsion.rules.state import Cluster
from torsion.scheduler.policy.job_policy import has_qoses

_SUSPICIOUSLY_FEW_BYTES = 1024 * 1024


class JobTemplate(NamedTuple):
    """A job as it was admitted, from which `submit_similar` makes more jobs at little cost."""

    request: SubmitRequest
    draft: JobDraft


class AcceptedJob(NamedTuple):
    """The result of a submission that has added a job to the cluster."""

    job_id: str
    warnings: list[JobWarning]
    template: JobTemplate | None  # None if a similar job might be admitted in another way.


def submit(
    cluster: Cluster, caller: Caller, request: SubmitRequest, stored: StoredRecords
) -> AcceptedJob:
    """Adds a job to the cluster, or raises JobRefused."""
    check_caller(cluster.server, caller)
    _check_request(cluster.server, request)
    queue = queue_admission.find_destination(cluster, request.queue)
    draft = _make_draft(cluster, caller, request, queue)
    job = draft.job
    if request.sweep:
        draft.spec = sweeps.with_sweep(draft.spec, request, request.sweep, stored)
    plan = dependencies.DependencyPlan()
    if request.dependencies is not None:
        plan = dependencies.plan(cluster, caller, job, request.dependencies, stored)
    admit(cluster, caller, draft, plan, queue)
    template = None
    if request.dependencies is None and job.array is None and not queue.routes:
        template = JobTemplate(request, JobDraft(cluster, caller, job, draft.spec))
    dependencies.carry_out(cluster, job, plan)
    warnings = draft.warnings + _submission_warnings(cluster, caller, request, job)
    if plan.hopeless:
        warnings.append(JobWarning(plan.hopeless))
    warnings += _ignored_resource_warnings(cluster.server, draft.spec)
    if request.checkpoint is not None:
        warnings += queue_defaults.checkpoint_warnings(cluster, job.request_group, draft.spec)
    return AcceptedJob(cluster.job_id(job), warnings, template)


def admit(
    cluster: Cluster,
    caller: Caller,
    draft: JobDraft,
    plan: dependencies.DependencyPlan,
    queue: Queue,
) -> None:
    """Makes the last checks of a new job, and adds it. The caller must then carry out the plan."""
    job = draft.job
    job.awaits, job.expects = plan.awaits, plan.expects
    if job.array:
        job.array.follows = element_dependencies.numbers_of(plan.follows)
    job.request_group, draft.spec = queue_admission.admit(cluster, job, draft.spec, queue)
    retries.check_request(cluster, job, draft.spec)
    sweeps.check_options(draft.spec)
    queue_limits.check_server_capacity(cluster, caller.user, job.unfinished)
    if plan.given != draft.spec.dependencies:
        draft.spec = replace(draft.spec, dependencies=plan.given)
    _add_to_cluster(cluster, draft)


def groups_for_access_lists(cluster: Cluster, caller: Caller) -> tuple[str, ...]:
    """Returns all the caller's groups if some access list looks at them, and otherwise none."""
    are_used = cluster.server.acl_group_sloppy or any(
        queue.acl_group_sloppy for queue in cluster.queues.values()
    )
    return (caller.group, *caller.other_groups) if are_used else ()


def submit_similar(
    cluster: Cluster,
    caller: Caller,
    template: JobTemplate,
    name: str,
    script: bytes,
    variables: dict[bytes, bytes],
) -> str:
    """Adds a job that differs from the template only in these three values, and returns its id.

    The cluster's settings must be as they were when the template was admitted.
    """
    request, admitted = template
    server, queue = cluster.server, cluster.queues[admitted.job.request_group.queue]
    _check_script(script)
    queue_limits.check_capacity(cluster, admitted.job, admitted.spec, queue)
    queue_limits.check_server_capacity(cluster, caller.user, 1)
    draft = admitted.similar_job(server.next_job_number, name, script, request)
    if variables != request.variables:
        _set_variables(draft, server, caller, replace(request, variables=variables), queue)
    _add_to_cluster(cluster, draft)
    lifecycle.refresh(cluster, draft.job)
    return cluster.job_id(draft.job)


def check_caller(server: Server, caller: Caller) -> None:
    """Refuses a user who may submit no job at all."""
    if caller.barred:
        raise JobRefused(Reason.USER_BARRED, "", caller.barred)
    if server.acl_user_enable and not acl.admits(server.acl_users, caller.user, caller.host):
        raise JobRefused(Reason.NOT_PERMITTED, "", f"the server's acl_users lacks {caller.title}")


def check_slot_limit(server: Server, field: str, limit: int | None) -> None:
    """Checks a limit on how many of an array's elements run at once."""
    if limit is None:
        return
    if limit < 1:
        raise JobRefused(Reason.INVALID_ARRAY, field, f"the limit {limit} is not above 0")
    if server.max_slot_limit and limit > server.max_slot_limit:
        cause = f"the server's max_slot_limit is {server.max_slot_limit}"
        raise JobRefused(Reason.SLOT_LIMIT_TOO_HIGH, field, cause, limit=server.max_slot_limit)


def _check_request(server: Server, request: SubmitRequest) -> None:
    """Checks the fields that only a new job has."""
    check_path("work_dir", request.work_dir)
    if request.start_dir:
        check_path("start_dir", request.start_dir)
    if request.interactive and request.array is not None:
        raise JobRefused(Reason.INTERACTIVE_ARRAY, "", "an array cannot be interactive")
    for argument in request.arguments:
        if b"\0" in argument or len(argument) > input_limits.VARIABLE_BYTES:
            raise invalid_value("arguments", "an argument is too long or holds a NUL")
    _check_script(request.script)
    if request.is_command and (request.script or request.interactive or not request.arguments):
        raise invalid_value("arguments", "a command needs a program, and has no script or terminal")
    if request.job_type and request.job_type not in server.job_types:
        known = ", ".join(server.job_types) or "empty"
        cause = f"{request.job_type!r} is not in the server's job_types ({known})"
        raise invalid_value("job_type", cause)


def _check_script(script: bytes) -> None:
    if len(script) > input_limits.SCRIPT_BYTES:
        cause = f"the script is larger than {units.format_size(input_limits.SCRIPT_BYTES)}"
        raise JobRefused(Reason.TOO_LARGE, "script", cause)


def _make_draft(cluster: Cluster, caller: Caller, request: SubmitRequest, queue: Queue) -> JobDraft:
    server, now = cluster.server, cluster.now.wall
    array = None if request.array is None else _make_array(server, request.array)
    array_request = one_line(format_array(request.array)) if request.array else ""
    if array and request.skipped:
        array.skip(array.positions_in(request.skipped))
        array_request = sweeps.describe_indices(array)
    request_group = RequestGroup(caller.user, caller.group, "", queue.name, ResourceRequest())
    job = Job(server.next_job_number, request_group, created_at=now, modified_at=now, array=array)
    if request.held and array:
        array.hold(HoldKind.USER.value, array.every)
    elif request.held:
        job.holds = HoldKind.USER.value
    spec = JobSpec(
        name="",
        user=caller.user,
        uid=caller.uid,
        submit_host=caller.host,
        work_dir=request.work_dir,
        output_path=b"",
        error_path=b"",
        resources={},
        script_digest=b"",
        variables_digest=b"",
        umask=0o077 if server.shared else request.inherited_umask,
        interactive=request.interactive,
        forwards_x11=request.forwards_x11,
        job_type=request.job_type,
        moab_variables=request.moab_variables,
        start_dir=request.start_dir,
        arguments=request.arguments,
        array_request=array_request,
        submit_args=one_line(request.command_line),
        other_groups=groups_for_access_lists(cluster, caller),
        is_command=request.is_command,
    )
    draft = JobDraft(cluster, caller, job, spec)
    draft.rename(request.name)
    draft.apply_options(request)
    _set_variables(draft, server, caller, request, queue)
    draft.spec = replace(draft.spec, script_digest=draft.add_content(request.script))
    return draft


def _make_array(server: Server, request: ArrayRequest) -> JobArray:
    if not request.indices or not all(map(_is_valid_range, request.indices)):
        cause = f"the indices must be rising ranges from 0 to {input_limits.ARRAY_INDEX}"
        raise JobRefused(Reason.INVALID_ARRAY, "array", cause)
    check_slot_limit(server, "array", request.limit)
    limit = request.limit or server.max_slot_limit
    try:
        array = JobArray.of(list(request.indices), limit, input_limits.ARRAY_RANGES)
    except ValueError as error:
        raise JobRefused(Reason.INVALID_ARRAY, "array", str(error)) from None
    if len(array.every) > server.max_job_array_size:
        cause = f"the server's max_job_array_size is {server.max_job_array_size}"
        raise JobRefused(Reason.ARRAY_TOO_LARGE, "array", cause, limit=server.max_job_array_size)
    return array


def _is_valid_range(indices: range) -> bool:
    return bool(indices) and 0 <= indices.start < indices.stop <= input_limits.ARRAY_INDEX + 1


def _set_variables(
    draft: JobDraft, server: Server, caller: Caller, request: SubmitRequest, queue: Queue
) -> None:
    variables = environment.submitted_variables(request, caller.host, server.name, queue.name)
    draft.set_variables(variables, named=request.variables)


def _add_to_cluster(cluster: Cluster, draft: JobDraft) -> None:
    job, changes = draft.job, cluster.changes
    cluster.server.next_job_number += 1
    changes.server = cluster.server
    changes.specs[job.number] = draft.spec
    changes.contents.update(draft.contents)
    if draft.spec.sweep:
        sweeps.claim_table(cluster, job, draft.spec, draft.spec.sweep)
    cluster.jobs.add(job)
    cluster.record(HistoryKind.QUEUED, job, f"queue={job.request_group.queue}")


def _submission_warnings(
    cluster: Cluster, caller: Caller, request: SubmitRequest, job: Job
) -> list[JobWarning]:
    """Returns a warning for each sign that the job will not do what its user meant."""
    warnings, request_group = [], job.request_group
    if not cluster.nodes:
        warnings.append(JobWarning("no node is defined yet, so the job will wait for one"))
    memory_bytes = request_group.request.memory_bytes
    if 0 < memory_bytes < _SUSPICIOUSLY_FEW_BYTES:
        text = f"mem is only {memory_bytes} bytes; is a unit such as mb missing?"
        warnings.append(JobWarning(text))
    if request.project and caller.manager and cluster.server.shared:
        text = f"{{field}} names a project, not a proxy user; the job runs as {caller.user}"
        warnings.append(JobWarning(text, "project"))
    if request_group.qos and not has_qoses(cluster.scheduler.policy):
        text = f"qos={request_group.qos} has no effect, because the policy has no QOSCFG"
        warnings.append(JobWarning(text))
    if request_group.warning:
        _, before_end_s = request_group.warning
        if before_end_s >= request_group.request.walltime_s:
            seconds = counted(before_end_s, "second")
            text = f"{{field}} sends nothing unless the walltime is longer than {seconds}"
            warnings.append(JobWarning(text, resource_field("signal")))
    if excess := resource_reason.beyond_any_limit(cluster.effective_policy(request_group)):
        warnings.append(JobWarning(f"the job cannot start under the present policy: {excess}"))
    return warnings


def _ignored_resource_warnings(server: Server, spec: JobSpec) -> list[JobWarning]:
    return [
        JobWarning(f"{name} is recorded, but has no effect on where or when the job runs")
        for name in moab_extensions.HINTS
        if name in spec.resources and name not in (*spec.defaulted, *server.extra_resc)
    ]
