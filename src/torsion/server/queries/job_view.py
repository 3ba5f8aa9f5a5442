"""A job or an element as a listing sees it: its state, its run, its holds and its reason."""

from msgspec import Struct
from msgspec.structs import replace

from torsion.model.job import Job, JobState, Outcome
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup
from torsion.model.run import Run, RunPhase
from torsion.rules.explain import pending_reason
from torsion.rules.jobs import lifecycle
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster


class JobView(Struct, gc=False):
    """Committed facts only, so that nothing shown can be undone by a crash."""

    job: Job
    name: str
    element: int | None
    state: JobState
    run: Run | None = None  # The one that is running, or that gave the outcome.
    outcome: Outcome | None = None
    throttled: bool = False


def view_job(job: Job, name: str, last_run: Run | None) -> JobView:
    run = last_run and _if_current(last_run)
    return JobView(job, name, None, job.state, run, (run and run.outcome) or job.outcome)


def view_element(
    job: Job, name: str, element: int, last_run: Run | None, first_throttled: int | None
) -> JobView:
    assert job.array is not None
    name = job_name(name, element)
    if job.array.is_waiting(element):
        throttled = first_throttled is not None and element >= first_throttled
        state = JobState.WAITING if job.state is JobState.WAITING else JobState.QUEUED
        if throttled or job.dependent or job.array.holds_on(element):
            state = JobState.HELD
        return JobView(job, name, element, state, throttled=throttled)
    run = last_run and _if_current(last_run)
    if run is None:
        whole = job.outcome and not job.starts and job.outcome.comment.startswith("Job ")
        comment = job.outcome.comment if job.outcome and whole else "deleted while it waited"
        outcome = Outcome(job.modified_at, None, comment)
        return JobView(job, name, element, JobState.COMPLETE, None, outcome)
    if run.outcome:
        return JobView(job, name, element, JobState.COMPLETE, run, run.outcome)
    return JobView(job, name, element, lifecycle.state_in(run), run)


def job_name(name: str, element: int | None) -> str:
    return name if element is None else f"{name}-{element}"


def latest(cluster: Cluster, run: Run) -> Run:
    """A running job's usage and session are not worth a commit, so they are only in memory."""
    live = None if run.outcome else cluster.live_run(run.number, run.element)
    if live is None or live.record.attempt != run.attempt:
        return run
    return replace(live.record, usage=live.usage())


def start_count(view: JobView) -> int:
    if view.run:
        return view.run.start_count
    if view.job.array is None:
        return view.job.starts
    return 0 if view.element is None else view.job.array.earlier_starts.get(view.element, 0)


def hold_types(view: JobView) -> str:
    """TORQUE shows a dependency as a system hold, and an array's limit as `l`."""
    holds = holds_of(view)
    if view.job.dependent and "s" not in holds:
        holds = f"s{holds}"
    return holds or ("l" if view.throttled else "n")


def comment(cluster: Cluster, view: JobView, known: dict[RequestGroup, str]) -> str:
    """An array has one setback for all its elements, so only those that wait show it."""
    setback = view.job.setback if view.element is None or not (view.run or view.outcome) else ""
    present = _present_comment(cluster, view, known)
    requeued = f"requeued earlier: {setback}" if setback else ""
    return "; ".join(filter(None, (present, requeued, output_troubles(view))))


def output_troubles(view: JobView) -> str:
    """Of an array as a whole. A job or an element has its own in its comment."""
    array = view.job.array
    return output_location.describe_troubles(array) if array and view.element is None else ""


def _if_current(run: Run) -> Run | None:
    """Drops a run whose job was requeued."""
    return run if run.outcome or run.phase <= RunPhase.STOPPING else None


def holds_of(view: JobView) -> str:
    array = view.job.array
    if array is None:
        return view.job.holds
    if view.element is not None:
        return array.holds_on(view.element)
    if array.ready():
        return ""
    return "".join(
        kind for kind in "sou" if array.waiting.overlaps(array.holds.get(kind, Ranges()))
    )


def _present_comment(cluster: Cluster, view: JobView, known: dict[RequestGroup, str]) -> str:
    job = view.job
    if view.outcome:
        return view.outcome.comment
    if view.run:
        live = cluster.live_run(job.number, view.element)
        return pending_reason.about_run(cluster, live) if live else ""
    if view.state is JobState.RUNNING:
        return pending_reason.about_elements(cluster, job)
    if job.shape.queue not in cluster.queues:
        return ""
    return pending_reason.why_waiting(
        cluster, job, holds_of(view), view.throttled, known, view.element
    )
