"""Accepting a job. Everything is checked before anything is changed."""

from msgspec.structs import replace

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobSpec
from torsion.model.job_array import JobArray
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.settings import Queue, Server
from torsion.pbs import acl, errors, input_limits, moab_extensions, units
from torsion.pbs.array_spec import parse_array
from torsion.pbs.environment import RUN_VARIABLES
from torsion.pbs.escaping import counted, one_line
from torsion.pbs.inherited_variables import users_own
from torsion.protocol.replies import Problem, SubmitResults, Submitted
from torsion.protocol.requests import Change, Submit, SubmitMany
from torsion.rules.events import Caller, FinishedJobs
from torsion.rules.explain import resource_reason
from torsion.rules.jobs import dependencies, lifecycle, queue_admission, queue_limits
from torsion.rules.jobs.job_draft import JobDraft, check_path
from torsion.rules.state import Cluster
from torsion.scheduler.policy.job_policy import has_qoses

_SUSPICIOUSLY_LITTLE_MEMORY = 1024 * 1024
_NO_VARIABLES: dict[bytes, bytes] = {}


def submit(cluster: Cluster, caller: Caller, request: Submit, recalled: FinishedJobs) -> Submitted:
    return _submit(cluster, caller, request, recalled)[0]


def _submit(
    cluster: Cluster, caller: Caller, request: Submit, recalled: FinishedJobs
) -> tuple[Submitted, JobDraft | None]:
    """Also returns the job as admitted, if its like would be admitted in the same way."""
    server = cluster.server
    _check_caller(server, caller)
    _check_request(server, request)
    queue = queue_admission.find_destination(cluster, request.destination)
    draft = _draft(cluster, caller, request, queue)
    job = draft.job
    plan = dependencies.DependencyPlan()
    if request.depend is not None:
        plan = dependencies.plan(cluster, caller, job, request.depend, recalled)
    job.awaits, job.expects = plan.awaits, plan.expects
    job.shape, spec = queue_admission.admit(cluster, job, draft.spec, queue)
    queue_limits.check_room_on_server(cluster, caller.user, job.unfinished)

    draft.spec = spec
    _accept(cluster, draft)
    is_plain = request.depend is None and job.array is None and not queue.routes
    model = JobDraft(cluster, caller, job, spec) if is_plain else None
    dependencies.carry_out(cluster, job, plan)
    warnings = [*draft.warnings, *_doubts(cluster, caller, request, job), plan.hopeless]
    warnings += (
        f"{name} is recorded, but has no effect on where or when the job runs"
        for name in moab_extensions.HINTS
        if name in spec.resources and name not in (*spec.defaulted, *server.extra_resc)
    )
    if request.checkpoint:
        warnings.append(queue_admission.doubt_about_checkpoints(cluster, job.shape, spec))
    return Submitted(cluster.job_id(job), list(filter(None, warnings))), model


def submit_many(
    cluster: Cluster, caller: Caller, request: SubmitMany, recalled: FinishedJobs
) -> SubmitResults:
    """Like jobs that follow each other share the work of being admitted."""
    verdicts = SubmitResults([], request.fingerprint)
    last: tuple[Submit, Submit, Submitted, JobDraft] | None = None
    for job in request.jobs:
        likeness = replace(job, script=b"", name="", variables=_NO_VARIABLES)
        try:
            if last and last[0] == likeness:
                job_id = _submit_twin(cluster, caller, job, last[1], last[3])
                verdicts.jobs.append(Submitted(job_id, last[2].warnings))
            else:
                submitted, model = _submit(cluster, caller, job, recalled)
                verdicts.jobs.append(submitted)
                last = (likeness, job, submitted, model) if model else None
        except errors.PbsError as error:
            verdicts.jobs.append(Problem(error.code, error.text, error.cause))
    return verdicts


def submissions_in(request: Change) -> list[Submit]:
    if isinstance(request, Submit):
        return [request]
    return request.jobs if isinstance(request, SubmitMany) else []


def check_slot_limit(server: Server, limit: int | None) -> None:
    if limit and server.max_slot_limit and limit > server.max_slot_limit:
        detail = f"MSG=Requested slot limit invalid, limit is {server.max_slot_limit}"
        raise errors.refusal(errors.BAD_ARRAY, detail=detail)


def _submit_twin(
    cluster: Cluster, caller: Caller, request: Submit, models: Submit, model: JobDraft
) -> str:
    """`models` is the request of the model, which may differ in script, name and variables."""
    server, queue = cluster.server, cluster.queues[model.job.shape.queue]
    if (
        len(request.script) > input_limits.SCRIPT_BYTES
        or queue.max_queuable
        or queue.max_user_queuable
    ):
        _check_request(server, request)
        queue_admission.check_room(cluster, model.job, model.spec, queue)
    queue_limits.check_room_on_server(cluster, caller.user, 1)
    draft = model.twin(server.next_job_number, request.name, request.script, request)
    if request.variables != models.variables:
        draft.set_variables(_variables(server, caller, request, queue), request.variables)
    _accept(cluster, draft)
    lifecycle.refresh(cluster, draft.job)
    return cluster.job_id(draft.job)


def _accept(cluster: Cluster, draft: JobDraft) -> None:
    job, changes = draft.job, cluster.changes
    cluster.server.next_job_number += 1
    changes.server, changes.specs[job.number] = cluster.server, draft.spec
    changes.contents.update(draft.contents)
    cluster.jobs.add(job)
    cluster.record(HistoryKind.QUEUED, job, f"queue={job.shape.queue}")


def _check_caller(server: Server, caller: Caller) -> None:
    if caller.barred:
        raise errors.refusal(errors.BAD_USER, caller.barred)
    if server.acl_user_enable and not acl.admits(server.acl_users, caller.user, caller.host):
        raise errors.refusal(errors.UNAUTHORIZED, f"the server's acl_users lacks {caller.title}")


def _check_request(server: Server, request: Submit) -> None:
    check_path("w", request.work_dir)
    if request.start_dir:
        check_path("d", request.start_dir)
    if request.interactive and request.array is not None:
        raise errors.UsageError("-I and -t do not go together")
    if any(b"\0" in word or len(word) > input_limits.VARIABLE_BYTES for word in request.arguments):
        raise errors.illegal("F", "an argument is too long or holds a NUL")
    if len(request.script) > input_limits.SCRIPT_BYTES:
        cause = f"the script is larger than {units.format_size(input_limits.SCRIPT_BYTES)}"
        raise errors.refusal(errors.BAD_REQUEST, cause)
    if request.job_type and request.job_type not in server.job_types:
        known = ", ".join(server.job_types) or "empty"
        raise errors.illegal(
            "T", f"{request.job_type!r} is not in the server's job_types ({known})"
        )


def _draft(cluster: Cluster, caller: Caller, request: Submit, queue: Queue) -> JobDraft:
    server, now = cluster.server, cluster.now.wall
    array = None if request.array is None else _array(server, request.array)
    shape = RequestGroup(caller.user, caller.group, "", queue.name, ResourceRequest())
    job = Job(server.next_job_number, shape, created_at=now, modified_at=now, array=array)
    job.rerunnable = False if request.interactive else None
    if request.held and array:
        array.hold("u", array.every)
    elif request.held:
        job.holds = "u"
    sloppy = server.acl_group_sloppy or any(it.acl_group_sloppy for it in cluster.queues.values())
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
        from_msub=request.from_msub,
        start_dir=request.start_dir,
        arguments=request.arguments,
        array_request=one_line(request.array or ""),
        submit_args=one_line(request.submit_args),
        other_groups=(caller.group, *caller.other_groups) if sloppy else (),
    )
    draft = JobDraft(cluster, caller, job, spec)
    draft.rename(request.name)
    draft.take(request)
    draft.set_variables(_variables(server, caller, request, queue), request.variables)
    draft.spec = replace(draft.spec, script_digest=draft.stored(request.script))
    return draft


def _array(server: Server, text: str) -> JobArray:
    indices, limit = parse_array(text)
    check_slot_limit(server, limit)
    try:
        array = JobArray.of(indices, limit or server.max_slot_limit, input_limits.ARRAY_RANGES)
    except ValueError as error:
        raise errors.refusal(errors.BAD_ARRAY, str(error)) from None
    if len(array.every) > server.max_job_array_size:
        detail = f"MSG=Requested array size too large, limit is {server.max_job_array_size}"
        raise errors.refusal(errors.BAD_ARRAY, detail=detail)
    return array


def _variables(server: Server, caller: Caller, request: Submit, queue: Queue) -> dict[bytes, bytes]:
    """In TORQUE's order, which some clients depend on."""
    origin = {b"PBS_O_INITDIR": request.start_dir} if request.start_dir else {}
    origin[b"PBS_O_WORKDIR"] = request.work_dir
    origin[b"PBS_O_HOST"] = caller.host.encode()
    origin[b"PBS_O_SERVER"] = server.name.encode()
    variables = {b"PBS_O_QUEUE": queue.name.encode(), **request.variables, **origin}
    for name, value in users_own(request.exported).items():
        if name not in RUN_VARIABLES:
            variables.setdefault(name, value)
    return variables


def _doubts(cluster: Cluster, caller: Caller, request: Submit, job: Job) -> list[str]:
    doubts = []
    if not cluster.nodes:
        doubts.append("no node is defined yet, so the job will wait for one")
    if 0 < (memory := job.shape.request.memory_bytes) < _SUSPICIOUSLY_LITTLE_MEMORY:
        doubts.append(f"mem is only {memory} bytes; is a unit such as mb missing?")
    if request.project and caller.manager and cluster.server.shared:
        doubts.append(f"-P names a project, not a proxy user; the job runs as {caller.user}")
    if job.shape.qos and not has_qoses(cluster.scheduler.policy):
        doubts.append(f"qos={job.shape.qos} has no effect, because the policy has no QOSCFG")
    if (warning := job.shape.warning) and not warning[1] < job.shape.request.walltime_s:
        seconds = counted(warning[1], "second")
        doubts.append(f"-l signal sends nothing unless the walltime is longer than {seconds}")
    if excess := resource_reason.beyond_any_limit(cluster.terms(job.shape)):
        doubts.append(f"the job cannot start under the present policy: {excess}")
    return doubts
