"""Why a job is not running. Worked out when someone asks, never stored."""

from itertools import islice

from torsion.model.job import Job
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Run, RunPhase
from torsion.pbs.escaping import counted, listed
from torsion.pbs.units import format_duration
from torsion.rules.checkpoint import resume_placeholders
from torsion.rules.explain import scheduler_reason
from torsion.rules.jobs import dependencies, lifecycle, set_aside
from torsion.rules.nodes import silence
from torsion.rules.runs import run_result, silent_runs
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import LiveRun, RunPart

_HOLD_NAMES = {"s": "system", "o": "operator", "u": "user"}
_MOST_NAMED = 3


def why_waiting(
    cluster: Cluster,
    job: Job,
    holds: str,
    throttled: bool,
    known: dict[RequestGroup, str] | None = None,
    element: int | None = None,
) -> str:
    """`known` spares a listing from working out the same reason again."""
    reason = _why_waiting(cluster, job, holds, throttled, {} if known is None else known, element)
    progress = cluster.progress_of(job.number, element)
    if progress is None or not progress.images:
        return reason
    image = progress.images[-1]
    where = f", on {image.node} alone" if resume_placeholders.is_tied(progress) else ""
    used = format_duration(image.usage.walltime_s)
    going_on = f"it will restart from its image{where}, with {used} of walltime used"
    return "; ".join(filter(None, (reason, progress.failure, going_on)))


def _why_waiting(
    cluster: Cluster,
    job: Job,
    holds: str,
    throttled: bool,
    known: dict[RequestGroup, str],
    element: int | None,
) -> str:
    if job.set_aside:
        return f"Not Running: {set_aside.reason(job)}"
    if holds:
        names = " and ".join(_HOLD_NAMES[kind] for kind in holds)
        flag = "" if holds == "u" else f" -h {holds}"
        article = "an" if holds[0] == "o" else "a"
        return f"Not Running: it has {article} {names} hold; release it with qrls{flag}"
    if unmet := list(islice(cluster.dependencies.unmet(job), _MOST_NAMED + 1)):
        more = " and more" if len(unmet) > _MOST_NAMED else ""
        awaited = dependencies.describe(cluster, unmet[:_MOST_NAMED])
        return f"Not Running: it waits for {awaited}{more}"
    if job.expects:
        awaited = counted(job.expects, "more job")
        return f"Not Running: it waits for {awaited} to name it in a `before` dependency"
    if job.not_before and lifecycle.is_early(cluster, job):
        left = format_duration(job.not_before - cluster.now.wall)
        return f"Not Running: its Execution_Time comes in {left}"
    if closed := cluster.closed_accounts.get(job.shape.user):
        return f"Not Running: {closed[1]}"
    if (setback := cluster.jobs.start_failures.get(job.number)) and setback.until is not None:
        if not setback.cause:
            return "Not Running: its start has failed again, so other jobs go first for a moment"
        left = format_duration(max(0, setback.until - cluster.now.uptime))
        return f"Not Running: it is deferred, and returns to its place in {left}; {setback.cause}"
    if throttled and job.array and job.array.limit:
        return f"Not Running: its array may run {counted(job.array.limit, 'element')} at a time"
    if cluster.queues[job.shape.queue].routes:
        cause = cluster.routing.why_blocked(job.shape)
        if cause is None:
            cause = "its turn is about to come"
        return f"Not Running: it waits to be routed: {cause}"
    if not cluster.server.scheduling:
        return "Not Running: scheduling is turned off on the server"
    if job.array and element is None and not job.array.fresh():
        element = next(iter(cluster.placeholders.of(job.number)), None)
    contender = cluster.contender(job, element)
    return f"Not Running: {scheduler_reason.explain(cluster, contender, element, known)}"


def about_run(cluster: Cluster, live: LiveRun) -> str:
    """Empty when all is well."""
    run, parts = live.record, live.parts.values()
    if run.phase is RunPhase.STOPPING:
        nodes = listed([part.node.record.name for part in parts])
        return f"{run_result.why_stopping(run)}; its processes are being killed on {nodes}"
    if not run.launched:
        awaited = listed([part.node.record.name for part in parts if not part.prepared])
        return f"Starting: it waits for {awaited} to be ready"
    silent = [part for part in parts if not part.node.answering]
    return _about_silence(cluster, silent) if silent else _about_interruptions(cluster, run)


def about_elements(cluster: Cluster, job: Job) -> str:
    """About an array's running elements. Empty unless some are on silent nodes."""
    if not cluster.silences.watched:
        return ""
    affected = [
        live
        for live in cluster.runs.of(job.number).values()
        if live.record.phase is RunPhase.ACTIVE
        and live.record.launched
        and not all(part.node.answering for part in live.parts.values())
    ]
    if not affected:
        return ""
    example = f"as for index {affected[0].record.element}: {about_run(cluster, affected[0])}"
    return f"no word of {counted(len(affected), 'element')}, {example}"


def _about_silence(cluster: Cluster, silent: list[RunPart]) -> str:
    silent_s = min(silence.silent_s(cluster, part.node) for part in silent)
    names = listed([part.node.record.name for part in silent])
    verb = "has" if len(silent) == 1 else "have"
    text = f"{names} {verb} been silent for {silent_s:.0f} s; the job may still be running"
    for part in silent:
        if cause := silent_runs.why_no_deadline(cluster, part):
            name = part.node.record.name
            return f"{text}; {cause}, so it stays until {name} returns or an admin declares it dead"
    return text


def _about_interruptions(cluster: Cluster, run: Run) -> str:
    if suspension := run.suspension:
        job = cluster.jobs[run.number]
        outlook = "resume it with qsig -s resume"
        if (contender := cluster.contender(job, run.element)) is not job:
            outlook = scheduler_reason.explain(cluster, contender, None, {})
            outlook = outlook if cluster.server.scheduling else "scheduling is turned off"
        return f"Suspended {suspension.reason}; {outlook}"
    if demand := run.open_checkpoint_request:
        return f"it is being checkpointed {demand.reason}"
    failure = run.checkpoints.last_failure if run.checkpoints else None
    return f"its last checkpoint failed: {failure}" if failure else ""
