"""A job or an element as TORQUE's attributes. Times are epoch seconds, for the client to format."""

from typing import NamedTuple

from msgspec.structs import replace

from torsion.cluster import dependencies, reasons
from torsion.cluster.state import Cluster
from torsion.model.job import Job, JobState, Outcome, Spec, Staging
from torsion.model.ranges import Ranges
from torsion.model.run import Allotment, Run, RunPhase, Usage
from torsion.pbs.streams import element_path
from torsion.pbs.text import one_line
from torsion.pbs.units import format_duration


class View(NamedTuple):
    """Committed facts only, so that nothing shown can be undone by a crash."""

    job: Job
    element: int | None
    state: JobState
    run: Run | None  # The one that is running, or that gave the outcome.
    outcome: Outcome | None
    throttled: bool = False


def view_job(job: Job, last_run: Run | None) -> View:
    run = _if_current(last_run)
    return View(job, None, job.state, run, (run and run.outcome) or job.outcome)


def view_element(job: Job, element: int, last_run: Run | None, first_throttled: int | None) -> View:
    assert job.array is not None
    if job.array.is_waiting(element):
        throttled = first_throttled is not None and element >= first_throttled
        held = throttled or job.awaits or job.array.holds_on(element)
        return View(job, element, JobState.HELD if held else JobState.QUEUED, None, None, throttled)
    run = _if_current(last_run)
    if run is None:
        comment = job.outcome.comment if job.outcome and job.awaits else "deleted while it waited"
        return View(job, element, JobState.COMPLETE, None, Outcome(job.modified_at, None, comment))
    if run.outcome:
        return View(job, element, JobState.COMPLETE, run, run.outcome)
    state = JobState.RUNNING if run.phase is RunPhase.ACTIVE else JobState.EXITING
    return View(job, element, state, run, None)


def brief_row(cluster: Cluster, view: View, name: str) -> str:
    job, element, state, run, _, _ = view
    usage = run and _latest(cluster, run).usage
    used = format_duration(usage.cpu_s) if usage else "0"
    job_id, shape = cluster.job_id(job, element), job.shape
    return f"{job_id}\0{job_name(name, element)}\0{shape.user}\0{used}\0{state}\0{shape.queue}"


def full_row(cluster: Cluster, view: View, spec: Spec, variable_list: str) -> str:
    job, element, state, _, outcome, _ = view
    run = view.run and _latest(cluster, view.run)
    host = spec.submit_host
    if element is not None:
        variable_list = f"PBS_ARRAYID={element},{variable_list}"

    def stream(host: str, path: bytes) -> str:
        if spec.interactive:
            return "/dev/tty"
        return f"{host or cluster.server.name}:{one_line(element_path(path, element))}"

    def staged(files: tuple[Staging, ...]) -> str | None:
        server = cluster.server.name
        named = (f"{one_line(it.local)}@{it.host or server}:{one_line(it.remote)}" for it in files)
        return ",".join(named) or None

    attributes: dict[str, object] = {
        "Job_Name": job_name(spec.name, element),
        "Job_Owner": f"{spec.user}@{host}",
        **(_resources_used(cluster, run) if run else {}),
        "job_state": state,
        "queue": job.shape.queue,
        "server": cluster.server.name,
        "Account_Name": job.shape.account or None,
        "Checkpoint": "u",
        "ctime": int(job.created_at),
        "depend": dependencies.describe(cluster, job.awaits) if job.awaits else None,
        "Error_Path": stream(spec.error_host, spec.error_path),
        "exec_host": run and exec_host(run.allotments),
        "exec_gpus": run and ("+".join(gpu_names(run.allotments)) or None),
        "Hold_Types": _hold_types(view),
        "interactive": spec.interactive or None,
        "Join_Path": spec.join,
        "Keep_Files": "n",
        "Mail_Points": "a",
        "mtime": int(job.modified_at),
        "Output_Path": stream(spec.output_host, spec.output_path),
        "Priority": 0,
        "qtime": int(job.created_at),
        "Rerunable": job.rerunnable is not False,
        **{f"Resource_List.{name}": value for name, value in spec.resources.items()},
        "session_id": (run and run.session) or None,
        "Shell_Path_List": one_line(spec.shell) or None,
        "stagein": staged(spec.stage_in),
        "stageout": staged(spec.stage_out),
        "Variable_List": variable_list,
        "euser": spec.user,
        "egroup": job.shape.group,
        "queue_type": "E",
        "comment": one_line(_comment(cluster, view)) or None,
        "etime": job.eligible_at and int(job.eligible_at),
        "exit_status": outcome and outcome.exit_status,
        "submit_args": spec.submit_args or None,
        "job_array_id": element,
        "job_array_request": spec.array_request if element is None and job.array else None,
        "start_time": run and int(run.started_at),
        "Walltime.Remaining": _walltime_remaining(cluster, job, run),
        "start_count": _start_count(view) or None,
        "fault_tolerant": False,
        "comp_time": outcome and int(outcome.at),
        "job_radix": 0,
        "total_runtime": f"{outcome.at - run.started_at:.6f}" if outcome and run else None,
        "submit_host": host,
        "init_work_dir": one_line(spec.work_dir),
        "job_arguments": " ".join(map(_argument, spec.arguments)) or None,
        "node_exclusive": job.shape.request.exclusive or None,
        "request_version": 1,
    }
    fields = [f"{name}\0{value}" for name, value in attributes.items() if value is not None]
    return "\0".join([cluster.job_id(job, element), *fields])


def job_name(name: str, element: int | None) -> str:
    return name if element is None else f"{name}-{element}"


def exec_host(allotments: tuple[Allotment, ...]) -> str:
    return "+".join([f"{allotment.node}/{slot_list(allotment.slots)}" for allotment in allotments])


def gpu_names(allotments: tuple[Allotment, ...]) -> list[str]:
    return [f"{allotment.node}-gpu/{gpu}" for allotment in allotments for gpu in allotment.gpus]


def slot_list(slots: tuple[int, ...]) -> str:
    """As `0-3,6`."""
    if len(slots) == 1:
        return str(slots[0])
    spans = Ranges.of((slot, slot + 1) for slot in slots).spans()
    return ",".join(
        f"{start}-{stop - 1}" if stop > start + 1 else str(start) for start, stop in spans
    )


def _if_current(run: Run | None) -> Run | None:
    """Drops a run whose job was requeued."""
    return run if run and (run.outcome or run.phase <= RunPhase.STOPPING) else None


def _latest(cluster: Cluster, run: Run) -> Run:
    """A running job's usage and session are not worth a commit, so they are only in memory."""
    live = None if run.outcome else cluster.live_run(run.number, run.element)
    if live is None or live.record.attempt != run.attempt:
        return run
    return replace(live.record, usage=live.usage())


def _resources_used(cluster: Cluster, run: Run) -> dict[str, object]:
    usage = run.usage or Usage()
    if run.outcome and run.usage:
        walltime_s = usage.walltime_s
    else:
        walltime_s = (run.outcome.at if run.outcome else cluster.now.wall) - run.started_at
    return {
        "resources_used.cput": format_duration(usage.cpu_s),
        "resources_used.vmem": f"{usage.virtual_kb}kb",
        "resources_used.walltime": format_duration(max(0, walltime_s)),
        "resources_used.mem": f"{usage.memory_kb}kb",
        "resources_used.energy_used": 0,
    }


def _walltime_remaining(cluster: Cluster, job: Job, run: Run | None) -> int | None:
    limit_s = job.shape.request.walltime_s
    if not limit_s or not run or run.outcome:
        return None
    return max(0, min(limit_s, int(run.started_at + limit_s - cluster.now.wall)))


def _start_count(view: View) -> int:
    if view.run:
        return view.run.start_count
    if view.job.array is None:
        return view.job.starts
    return 0 if view.element is None else view.job.array.earlier_starts.get(view.element, 0)


def _holds(view: View) -> str:
    array = view.job.array
    if array is None:
        return view.job.holds
    if view.element is not None:
        return array.holds_on(view.element)
    if array.ready():
        return ""
    return "".join(kind for kind in "sou" if array.holds.get(kind, Ranges()) & array.waiting)


def _hold_types(view: View) -> str:
    """TORQUE shows a dependency as a system hold, and an array's limit as `l`."""
    holds = _holds(view)
    if view.job.awaits and "s" not in holds:
        holds = f"s{holds}"
    return holds or ("l" if view.throttled else "n")


def _comment(cluster: Cluster, view: View) -> str:
    """An array has one setback for all its elements, so only those that wait show it."""
    setback = view.job.setback if view.element is None or not (view.run or view.outcome) else ""
    comment = _present_comment(cluster, view)
    return "; ".join(filter(None, (comment, setback and f"requeued earlier: {setback}")))


def _present_comment(cluster: Cluster, view: View) -> str:
    job = view.job
    if view.outcome:
        return view.outcome.comment
    if view.run:
        live = cluster.live_run(job.number, view.element)
        return reasons.about_run(cluster, live) if live else ""
    if view.state is JobState.RUNNING or job.shape.queue not in cluster.queues:
        return ""
    return reasons.why_waiting(cluster, job, _holds(view), view.throttled)


def _argument(word: bytes) -> str:
    text = one_line(word)
    return f'"{text}"' if " " in text or not text else text
