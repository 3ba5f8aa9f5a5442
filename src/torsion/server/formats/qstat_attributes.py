"""A job's attributes as `qstat -f` shows them, with TORQUE's names and in TORQUE's order.

Times are in seconds since the epoch, and the client formats them.
"""

from itertools import chain

from torsion.model.job import JobSpec, JobState, Staging
from torsion.model.ranges import Ranges
from torsion.model.run import Allocation, Run, Usage
from torsion.pbs.escaping import one_line
from torsion.pbs.output_paths import element_path
from torsion.pbs.resources import with_retry
from torsion.pbs.units import format_duration
from torsion.rules.checkpoint import restart_from_image
from torsion.rules.jobs import dependencies, element_dependencies
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.server.queries.job_view import (
    JobView,
    hold_types,
    retry_of,
    start_count,
    with_live_usage,
)

# A name and a value. An attribute whose value is None is left out.
Attribute = tuple[str, object]


def full_row(
    cluster: Cluster,
    view: JobView,
    spec: JobSpec,
    variables: tuple[str, str],
    comment: str,
    *,
    pro: bool,
) -> str:
    """Returns the job's id and then each attribute's name and value, all joined by NUL.

    `variables` is the attribute for the environment. Its value may carry further names and values,
    already joined by NUL. With `pro`, a few attributes are as in PBS Pro.
    """
    job = view.job
    group = job.request_group
    element = view.element
    outcome = view.outcome
    server_name = cluster.server.name
    run = with_live_usage(cluster, view.run) if view.run else None
    whole_array = job.array if element is None else None
    queue = cluster.queues.get(group.queue)
    output_path, error_path = output_paths(cluster, spec, element)
    output_spool, error_spool = output_location.spool_places(cluster, run, spec)
    # Most jobs have neither of these, and the tests spare them the calls.
    usage = _usage_attributes(cluster, view, run) if run or cluster.checkpoints else ()
    checkpoint = _checkpoint_attributes(cluster, view, run) if group.checkpointing else ()
    attributes: tuple[Attribute, ...] = (
        ("Job_Name", view.name),
        ("Job_Owner", f"{spec.user}@{spec.submit_host}"),
        *usage,
        ("job_state", state_letter(view, pro=pro)),
        ("queue", group.queue),
        ("server", server_name),
        ("Account_Name", group.account or None),
        ("Checkpoint", spec.checkpoint),
        ("ctime", int(job.created_at)),
        ("depend", _depend(cluster, view)),
        ("Error_Path", error_path),
        ("exec_host", exec_host(run.allocations) if run else None),
        ("exec_gpus", _exec_gpus(run.allocations) if run else None),
        ("Execution_Time", None if job.not_before is None else int(job.not_before)),
        ("group_list", spec.group_list or None),
        ("Hold_Types", hold_types(view)),
        ("interactive", spec.interactive or None),
        ("Join_Path", spec.join),
        ("Keep_Files", spec.keep),
        ("Mail_Points", job.mail_points),
        ("Mail_Users", ",".join(spec.mail_users) or None),
        ("mtime", int(job.modified_at)),
        ("Output_Path", output_path),
        ("Priority", group.priority),
        ("qtime", int(job.created_at)),
        ("Rerunable", job.rerunnable is not False),
        *_resource_list(view, spec, pro=pro),
        ("session_id", run.session if run and run.session else None),
        ("Shell_Path_List", one_line(spec.shell) if spec.shell else None),
        ("stagein", _staged_files(server_name, spec.stage_in) if spec.stage_in else None),
        ("stageout", _staged_files(server_name, spec.stage_out) if spec.stage_out else None),
        ("User_List", spec.user_list or None),
        variables,
        ("euser", spec.user),
        ("egroup", group.group),
        ("queue_type", "R" if queue and queue.routes else "E"),
        ("comment", comment or None),
        ("etime", None if job.eligible_at is None else int(job.eligible_at)),
        ("Exit_status" if pro else "exit_status", outcome.exit_status if outcome else None),
        ("submit_args", spec.submit_args or None),
        ("array_index" if pro else "job_array_id", element),
        ("job_array_request", spec.array_request if whole_array else None),
        ("slot_limit", whole_array.limit if whole_array else None),
        ("stime" if pro else "start_time", int(run.started_at) if run else None),
        ("Walltime.Remaining", _remaining_walltime_s(cluster, run) if run else None),
        *checkpoint,
        ("start_count", start_count(view) or None),
        ("fault_tolerant", group.fault_tolerant),
        ("comp_time", int(outcome.at) if outcome else None),
        ("job_radix", 0),
        ("total_runtime", f"{outcome.at - run.started_at:.6f}" if outcome and run else None),
        ("submit_host", spec.submit_host),
        ("init_work_dir", one_line(spec.work_dir)),
        ("job_arguments", " ".join(map(_quoted, spec.arguments)) if spec.arguments else None),
        ("output_spool", output_spool),
        ("error_spool", error_spool),
        ("node_exclusive", group.request.exclusive or None),
        ("kill_delay", group.kill_delay_s),
        ("jobtype", spec.job_type or None),
        ("project", spec.project or None),
        ("umask", spec.umask if spec.umask_given else None),
        ("x", spec.extensions or None),
        ("request_version", 1),
    )
    fields = [f"\0{name}\0{value}" for name, value in attributes if value is not None]
    return cluster.job_id(job, element) + "".join(fields)


def state_letter(view: JobView, *, pro: bool) -> str:
    return "F" if pro and view.state is JobState.COMPLETE else view.state.value


def output_paths(cluster: Cluster, spec: JobSpec, element: int | None) -> tuple[str, str]:
    """Returns where the standard output and the standard error go, each as `HOST:PATH`."""
    if spec.interactive:
        return "/dev/tty", "/dev/tty"
    if spec.collects_output:
        element = None
    server_name = cluster.server.name
    return (
        f"{spec.output_host or server_name}:{one_line(element_path(spec.output_path, element))}",
        f"{spec.error_host or server_name}:{one_line(element_path(spec.error_path, element))}",
    )


def exec_host(allocations: tuple[Allocation, ...]) -> str:
    """Formats a run's nodes and slots, as in `n1/0-3+n2/0`."""
    return "+".join(
        [f"{allocation.node}/{slot_list(allocation.slots)}" for allocation in allocations]
    )


def slot_list(slots: tuple[int, ...]) -> str:
    """Formats slot numbers, as in `0-3,6`."""
    if len(slots) == 1:
        return str(slots[0])
    spans = Ranges.of((slot, slot + 1) for slot in slots).spans()
    return ",".join(
        f"{start}-{stop - 1}" if stop > start + 1 else str(start) for start, stop in spans
    )


def elapsed_s(cluster: Cluster, run: Run) -> float:
    """Returns the walltime that a run has used."""
    if run.outcome and run.usage:
        return run.usage.walltime_s
    return run.used_s(run.outcome.at if run.outcome else cluster.now.wall)


def resources_used(cluster: Cluster, run: Run) -> list[Attribute]:
    return _format_usage(run.usage or Usage(), elapsed_s(cluster, run))


def _usage_attributes(cluster: Cluster, view: JobView, run: Run | None) -> list[Attribute]:
    """Returns the usage of the run, or for a job that waits, the usage up to its checkpoint."""
    if run:
        return resources_used(cluster, run)
    image = cluster.image_of(view.job.number, view.element)
    return _format_usage(image.usage, image.usage.walltime_s) if image else []


def _format_usage(usage: Usage, walltime_s: float) -> list[Attribute]:
    return [
        ("resources_used.cput", format_duration(usage.cpu_s)),
        ("resources_used.vmem", f"{usage.virtual_kb}kb"),
        ("resources_used.walltime", format_duration(walltime_s)),
        ("resources_used.mem", f"{usage.memory_kb}kb"),
        ("resources_used.energy_used", 0),
    ]


def _checkpoint_attributes(cluster: Cluster, view: JobView, run: Run | None) -> list[Attribute]:
    if run and run.outcome:
        image = run.last_image or run.origin
    else:
        image = cluster.image_of(view.job.number, view.element)

    if run and run.checkpoints and run.origin and run.session:
        restart_status = run.checkpoints.restart_status or restart_from_image.RESTARTED
    elif checkpoints := cluster.progress_of(view.job.number, view.element):
        restart_status = checkpoints.restart_status
    else:
        restart_status = ""

    directory = b""
    if image:
        directory = image.directory
    elif settings := view.job.request_group.checkpointing:
        directory = settings.directory
    return [
        ("checkpoint_dir", one_line(directory) or None),
        ("checkpoint_name", image.name if image else None),
        ("checkpoint_time", int(image.at) if image else None),
        ("checkpoint_restart_status", restart_status or None),
    ]


def _resource_list(view: JobView, spec: JobSpec, *, pro: bool) -> list[Attribute]:
    run = view.run
    listed = spec.resources_of(run.attempt) if run else spec.resources
    resources: dict[str, object] = dict(with_retry(listed, retry_of(view)))
    if run and view.element is not None and (run.walltime_s or "walltime" in resources):
        # qalter can give one element a walltime of its own.
        resources["walltime"] = format_duration(run.walltime_s)
    if pro:
        resources = {"nodect": 1, **resources, "ncpus": view.job.request_group.request.slots}
    return [(f"Resource_List.{name}", value) for name, value in resources.items()]


def _depend(cluster: Cluster, view: JobView) -> str | None:
    """Returns the dependencies that the job waits for, and those of other jobs on it."""
    job = view.job
    if not (job.dependent or job.array or job.number in cluster.dependencies):
        return None
    awaited = chain(cluster.dependencies.unmet(job), element_dependencies.unmet(job, view.element))
    unmet = dependencies.describe(cluster, awaited, job.expects)
    dependants = dependencies.describe_followers(cluster, job.number, view.element)
    return ",".join(filter(None, (unmet, dependants))) or None


def _staged_files(server_name: str, files: tuple[Staging, ...]) -> str:
    return ",".join(
        f"{one_line(file.local)}@{file.host or server_name}:{one_line(file.remote)}"
        for file in files
    )


def _exec_gpus(allocations: tuple[Allocation, ...]) -> str | None:
    names = [
        f"{allocation.node}-gpu/{gpu}" for allocation in allocations for gpu in allocation.gpus
    ]
    return "+".join(names) or None


def _remaining_walltime_s(cluster: Cluster, run: Run) -> int | None:
    if not run.walltime_s or run.outcome:
        return None
    return max(0, int(run.walltime_s - run.used_s(cluster.now.wall)))


def _quoted(argument: bytes) -> str:
    text = one_line(argument)
    return f'"{text}"' if " " in text or not text else text
