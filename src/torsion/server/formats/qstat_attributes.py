"""A job as TORQUE's attributes, in its order. Times are epoch seconds, for the client to format."""

from torsion.model.job import JobSpec, JobState, Staging
from torsion.model.ranges import Ranges
from torsion.model.run import Allocation, Run, Usage
from torsion.pbs.escaping import one_line
from torsion.pbs.output_paths import element_path
from torsion.pbs.units import format_duration
from torsion.rules.checkpoint import restart_from_image
from torsion.rules.jobs import dependencies
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.server.queries.job_view import JobView, hold_types, latest, start_count


def full_row(
    cluster: Cluster,
    view: JobView,
    spec: JobSpec,
    variables: tuple[str, str],
    comment: str,
    pro: bool,
) -> str:
    """`variables` is a name and a value, which may go on with more of those after a NUL."""
    job, element, outcome = view.job, view.element, view.outcome
    shape, server = job.shape, cluster.server.name
    run = view.run and latest(cluster, view.run)
    output, error = stream_paths(cluster, spec, element)
    output_spool, error_spool = output_location.spool_places(cluster, run, spec)
    routes = (queue := cluster.queues.get(shape.queue)) and queue.routes
    status = outcome and outcome.exit_status
    attributes: tuple[tuple[str, object], ...] = (
        ("Job_Name", view.name),
        ("Job_Owner", f"{spec.user}@{spec.submit_host}"),
        *(_resources_used(cluster, view, run) if run or cluster.checkpoints else ()),
        ("job_state", state_letter(view, pro=pro)),
        ("queue", shape.queue),
        ("server", server),
        ("Account_Name", shape.account or None),
        ("Checkpoint", spec.checkpoint),
        ("ctime", int(job.created_at)),
        ("depend", _depend(cluster, view)),
        ("Error_Path", error),
        ("exec_host", run and exec_host(run.allotments)),
        ("exec_gpus", run and ("+".join(_gpu_names(run.allotments)) or None)),
        ("Execution_Time", None if job.not_before is None else int(job.not_before)),
        ("group_list", spec.group_list or None),
        ("Hold_Types", hold_types(view)),
        ("interactive", spec.interactive or None),
        ("Join_Path", spec.join),
        ("Keep_Files", spec.keep),
        ("Mail_Points", job.mail_points),
        ("Mail_Users", ",".join(spec.mail_users) or None),
        ("mtime", int(job.modified_at)),
        ("Output_Path", output),
        ("Priority", shape.priority),
        ("qtime", int(job.created_at)),
        ("Rerunable", job.rerunnable is not False),
        *_resource_list(view, spec, pro=pro),
        ("session_id", (run and run.session) or None),
        ("Shell_Path_List", one_line(spec.shell) if spec.shell else None),
        ("stagein", _staged(server, spec.stage_in) if spec.stage_in else None),
        ("stageout", _staged(server, spec.stage_out) if spec.stage_out else None),
        ("User_List", spec.user_list or None),
        variables,
        ("euser", spec.user),
        ("egroup", shape.group),
        ("queue_type", "R" if routes else "E"),
        ("comment", comment or None),
        ("etime", None if job.eligible_at is None else int(job.eligible_at)),
        ("Exit_status" if pro else "exit_status", status),
        ("submit_args", spec.submit_args or None),
        ("array_index" if pro else "job_array_id", element),
        ("job_array_request", spec.array_request if element is None and job.array else None),
        ("slot_limit", job.array.limit if element is None and job.array else None),
        ("stime" if pro else "start_time", run and int(run.started_at)),
        ("Walltime.Remaining", run and _walltime_remaining(cluster, run)),
        *(_checkpoint(cluster, view, run) if shape.checkpointing else ()),
        ("start_count", start_count(view) or None),
        ("fault_tolerant", shape.fault_tolerant),
        ("comp_time", outcome and int(outcome.at)),
        ("job_radix", 0),
        ("total_runtime", f"{outcome.at - run.started_at:.6f}" if outcome and run else None),
        ("submit_host", spec.submit_host),
        ("init_work_dir", one_line(spec.work_dir)),
        ("job_arguments", " ".join(map(_argument, spec.arguments)) if spec.arguments else None),
        ("output_spool", output_spool),
        ("error_spool", error_spool),
        ("node_exclusive", shape.request.exclusive or None),
        ("kill_delay", shape.kill_delay_s),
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


def stream_paths(cluster: Cluster, spec: JobSpec, element: int | None) -> tuple[str, str]:
    if spec.interactive:
        return "/dev/tty", "/dev/tty"
    server = cluster.server.name
    return (
        f"{spec.output_host or server}:{one_line(element_path(spec.output_path, element))}",
        f"{spec.error_host or server}:{one_line(element_path(spec.error_path, element))}",
    )


def exec_host(allotments: tuple[Allocation, ...]) -> str:
    return "+".join([f"{allotment.node}/{slot_list(allotment.slots)}" for allotment in allotments])


def slot_list(slots: tuple[int, ...]) -> str:
    """As `0-3,6`."""
    if len(slots) == 1:
        return str(slots[0])
    spans = Ranges.of((slot, slot + 1) for slot in slots).spans()
    return ",".join(
        f"{start}-{stop - 1}" if stop > start + 1 else str(start) for start, stop in spans
    )


def elapsed_s(cluster: Cluster, run: Run) -> float:
    if run.outcome and run.usage:
        return run.usage.walltime_s
    return run.used_s(run.outcome.at if run.outcome else cluster.now.wall)


def _resources_used(cluster: Cluster, view: JobView, run: Run | None) -> list[tuple[str, object]]:
    if run:
        return resources_used(cluster, run)
    image = cluster.image_of(view.job.number, view.element)
    return _usage_rows(image.usage, image.usage.walltime_s) if image else []


def _checkpoint(cluster: Cluster, view: JobView, run: Run | None) -> list[tuple[str, object]]:
    progress = cluster.progress_of(view.job.number, view.element)
    image = cluster.image_of(view.job.number, view.element)
    if run and run.outcome:
        image = run.last_image or run.origin
    status = progress.restart_status if progress else ""
    if run and run.checkpoints and run.origin and run.session:
        status = run.checkpoints.restart_status or restart_from_image.RESTARTED
    wanted = view.job.shape.checkpointing
    return [
        (
            "checkpoint_dir",
            one_line(image.folder if image else wanted.folder if wanted else b"") or None,
        ),
        ("checkpoint_name", image and image.name),
        ("checkpoint_time", image and int(image.at)),
        ("checkpoint_restart_status", status or None),
    ]


def resources_used(cluster: Cluster, run: Run) -> list[tuple[str, object]]:
    return _usage_rows(run.usage or Usage(), elapsed_s(cluster, run))


def _usage_rows(usage: Usage, walltime_s: float) -> list[tuple[str, object]]:
    return [
        ("resources_used.cput", format_duration(usage.cpu_s)),
        ("resources_used.vmem", f"{usage.virtual_kb}kb"),
        ("resources_used.walltime", format_duration(walltime_s)),
        ("resources_used.mem", f"{usage.memory_kb}kb"),
        ("resources_used.energy_used", 0),
    ]


def _resource_list(view: JobView, spec: JobSpec, *, pro: bool) -> list[tuple[str, object]]:
    run, request = view.run, view.job.shape.request
    listed: dict[str, object] = {**(spec.resources_of(run.attempt) if run else spec.resources)}
    if run and view.element is not None and (run.walltime_s or "walltime" in listed):
        listed["walltime"] = format_duration(run.walltime_s)
    if pro:
        listed = {"nodect": 1, **listed, "ncpus": request.slots}
    return [(f"Resource_List.{name}", value) for name, value in listed.items()]


def _depend(cluster: Cluster, view: JobView) -> str | None:
    job = view.job
    if not job.dependent and job.number not in cluster.dependencies:
        return None
    awaited = dependencies.describe(cluster, cluster.dependencies.unmet(job), job.expects)
    followers = dependencies.describe_followers(cluster, job.number, view.element)
    return ",".join(filter(None, (awaited, followers))) or None


def _staged(server: str, files: tuple[Staging, ...]) -> str:
    return ",".join(
        f"{one_line(it.local)}@{it.host or server}:{one_line(it.remote)}" for it in files
    )


def _gpu_names(allotments: tuple[Allocation, ...]) -> list[str]:
    return [f"{allotment.node}-gpu/{gpu}" for allotment in allotments for gpu in allotment.gpus]


def _walltime_remaining(cluster: Cluster, run: Run) -> int | None:
    if not run.walltime_s or run.outcome:
        return None
    return max(0, int(run.walltime_s - run.used_s(cluster.now.wall)))


def _argument(word: bytes) -> str:
    text = one_line(word)
    return f'"{text}"' if " " in text or not text else text
