"""The comment that says why a job is not running, or what is unusual about its run.

This module covers what keeps a job from the scheduler, such as holds and dependencies.
`scheduler_reason` covers the jobs that the scheduler is free to start.
"""

from itertools import islice

from torsion.model.job import Dependency, Job
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Run, RunPhase
from torsion.pbs.escaping import counted, listed
from torsion.pbs.units import format_duration
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.explain import moments, scheduler_reason
from torsion.rules.jobs import (
    dependencies,
    element_dependencies,
    lifecycle,
    set_aside,
    waiting_retries,
)
from torsion.rules.nodes import silence
from torsion.rules.runs import run_result, silent_runs
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun, RunPart

_HOLD_NAMES = {"s": "system", "o": "operator", "u": "user"}
_MAX_DEPENDENCIES_SHOWN = 3


def why_waiting(
    cluster: Cluster,
    job: Job,
    holds: str,
    throttled: bool,
    cache: dict[RequestGroup, str] | None = None,
    element: int | None = None,
) -> str:
    """Returns the comment of a waiting job or element.

    `holds` are that job's or element's holds, and `throttled` says whether its array's limit keeps
    it back. A listing passes the same `cache` for all its jobs, so that like jobs share one reason.
    """
    cause = (
        _why_held(cluster, job, holds)
        or _why_behind_namesakes(cluster, job, element)
        or _why_kept_back(cluster, job, throttled)
        or _why_not_scheduled(cluster, job, element, {} if cache is None else cache)
    )
    reason = f"Not Running: {cause}"
    checkpoints = cluster.progress_of(job.number, element)
    if checkpoints is None or not checkpoints.images:
        return reason
    image = checkpoints.images[-1]
    where = f", on {image.node} alone" if resume_placeholders.is_tied(checkpoints) else ""
    used = format_duration(image.usage.walltime_s)
    outlook = f"it will restart from its image{where}, with {used} of walltime used"
    return "; ".join(filter(None, (reason, checkpoints.failure, outlook)))


def describe_holds(holds: str) -> str:
    """Names the holds that have these letters, and the command that releases them."""
    names = " and ".join(_HOLD_NAMES[kind] for kind in holds)
    article = "an" if holds[0] == "o" else "a"
    command = "qrls" if holds == "u" else f"qrls -h {holds}"
    return f"{article} {names} hold; release it with {command}"


def _why_held(cluster: Cluster, job: Job, holds: str) -> str:
    """Names the hold or the dependencies for which the job is in the state H."""
    if job.set_aside:
        return set_aside.explain(job)
    if holds:
        return f"it has {describe_holds(holds)}"
    if unmet := list(islice(cluster.dependencies.unmet(job), _MAX_DEPENDENCIES_SHOWN + 1)):
        return _waits_for(cluster, unmet)
    if job.expects:
        return (
            f"it waits for {counted(job.expects, 'more job')} to name it in a `before` dependency"
        )
    return ""


def _why_behind_namesakes(cluster: Cluster, job: Job, element: int | None) -> str:
    """Names the arrays whose elements an element waits for, or all of an array's elements do."""
    if job.array is None or (element is None and job.array.ready()):
        return ""
    unmet = element_dependencies.unmet(job, element)
    return _waits_for(cluster, unmet) if unmet else ""


def _waits_for(cluster: Cluster, unmet: list[Dependency]) -> str:
    shown = dependencies.describe(cluster, unmet[:_MAX_DEPENDENCIES_SHOWN])
    more = " and more" if len(unmet) > _MAX_DEPENDENCIES_SHOWN else ""
    return f"it waits for {shown}{more}"


def _why_kept_back(cluster: Cluster, job: Job, throttled: bool) -> str:
    """Says why a job that is not held is nevertheless out of the pending queue."""
    if job.not_before and lifecycle.is_early(cluster, job):
        left = moments.time_until(cluster, job.not_before, always_dated=True)
        return f"its Execution_Time comes in {left}"
    if closed_account := cluster.closed_accounts.get(job.request_group.user):
        _, cause = closed_account
        return cause
    failures = cluster.jobs.start_failures.get(job.number)
    if failures and failures.until is not None:
        if not failures.cause:
            return "its start has failed again, so other jobs go first for a moment"
        left = format_duration(max(0, failures.until - cluster.now.uptime))
        return f"it is deferred, and returns to its place in {left}; {failures.cause}"
    if throttled and job.array and job.array.limit:
        return f"its array may run {counted(job.array.limit, 'element')} at a time"
    if cluster.queues[job.request_group.queue].routes:
        obstacle = cluster.routing.why_blocked(job.request_group)
        if obstacle is None:
            obstacle = "its turn is about to come"
        return f"it waits to be routed: {obstacle}"
    return ""


def _why_not_scheduled(
    cluster: Cluster, job: Job, element: int | None, cache: dict[RequestGroup, str]
) -> str:
    if not cluster.server.scheduling:
        return "scheduling is turned off on the server"
    has_own_request = element in cluster.placeholders.of(job.number)
    if job.array and not has_own_request and waiting_retries.are_too_many(job.array):
        return f"{len(job.array.raised)} of its array's elements must first have their retries"
    if job.array and element is None and not job.array.fresh():
        # Only elements that restart or resume are left, so the first of those speaks for the array.
        element = next(iter(cluster.placeholders.of(job.number)), None)
    return scheduler_reason.explain(cluster, cluster.pending_entry(job, element), element, cache)


def about_run(cluster: Cluster, live: LiveRun) -> str:
    """Returns the comment of a job that has a run. It is empty if the run is going normally."""
    run, parts = live.record, live.parts.values()
    if run.phase is RunPhase.STOPPING:
        nodes = listed([part.node.record.name for part in parts])
        return f"{run_result.why_stopping(run)}; its processes are being killed on {nodes}"
    if not run.launched:
        nodes = listed([part.node.record.name for part in parts if not part.prepared])
        return f"Starting: it waits for {nodes} to be ready"
    if silent_parts := [part for part in parts if not part.node.answering]:
        return _about_silence(cluster, silent_parts)
    if suspension := run.suspension:
        return f"Suspended {suspension.reason}; {_resume_outlook(cluster, run)}"
    if request := run.open_checkpoint_request:
        return f"it is being checkpointed {request.reason}"
    if run.checkpoints and run.checkpoints.last_failure:
        return f"its last checkpoint failed: {run.checkpoints.last_failure}"
    return ""


def about_elements(cluster: Cluster, job: Job) -> str:
    """Says how many of an array's elements run on silent nodes. It is empty if none do."""
    if not cluster.silences.watched:
        return ""
    affected = [live for live in cluster.runs.of(job.number).values() if _is_on_silent_node(live)]
    if not affected:
        return ""
    first = affected[0]
    return (
        f"there is no news of {counted(len(affected), 'element')}, such as index"
        f" {first.record.element}: {about_run(cluster, first)}"
    )


def _is_on_silent_node(live: LiveRun) -> bool:
    if live.record.phase is not RunPhase.ACTIVE or not live.record.launched:
        return False
    return not all(part.node.answering for part in live.parts.values())


def _about_silence(cluster: Cluster, silent_parts: list[RunPart]) -> str:
    silent_s = min(silence.silent_s(cluster, part.node) for part in silent_parts)
    names = listed([part.node.record.name for part in silent_parts])
    verb = "has" if len(silent_parts) == 1 else "have"
    text = f"{names} {verb} been silent for {silent_s:.0f} s; the job may still be running"
    for part in silent_parts:
        if cause := silent_runs.why_no_deadline(cluster, part):
            name = part.node.record.name
            return f"{text}; {cause}, so it stays until {name} returns or an admin declares it dead"
    return text


def _resume_outlook(cluster: Cluster, run: Run) -> str:
    """Says when a suspended run will resume. It has a placeholder if it is waiting for slots."""
    job = cluster.jobs[run.number]
    pending_entry = cluster.pending_entry(job, run.element)
    if pending_entry is job:
        return "resume it with qsig -s resume"
    if not cluster.server.scheduling:
        return "scheduling is turned off"
    return scheduler_reason.explain(cluster, pending_entry, None, {})
