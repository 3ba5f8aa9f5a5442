"""The view of a job or an element from which every listing is made: its state, run and outcome."""

from msgspec import Struct
from msgspec.structs import replace

from torsion.model.job import Job, JobState, Outcome
from torsion.model.job_array import DELETED_WHILE_WAITING
from torsion.model.outcome_kind import OutcomeKind, kind_of, kind_of_array
from torsion.model.resource_request import RequestGroup, RetryState
from torsion.model.run import Run, RunPhase
from torsion.rules.explain import pending_reason
from torsion.rules.jobs import element_dependencies, lifecycle
from torsion.rules.runs import output_location
from torsion.rules.state import Cluster
from torsion.store.interface import ListedJob

# The reasons for waiting that one page has worked out. The jobs of a request group share them.
ReasonCache = dict[RequestGroup, str]


class JobView(Struct, gc=False):
    """A job, a whole array or one element. It holds only committed facts, which survive a crash."""

    job: Job
    name: str
    element: int | None
    state: JobState
    run: Run | None = None  # The current run, or the run that gave the outcome.
    outcome: Outcome | None = None
    throttled: bool = False  # The element waits because of its array's limit on running elements.


def view_of(listed: ListedJob, element: int | None) -> JobView:
    """Returns the view of a job, or of one of its elements."""
    job = listed.job
    if element is None or job.array is None:
        return view_job(*listed)
    return view_element(job, listed.name, element, listed.last_run, job.array.first_throttled())


def view_job(job: Job, name: str, last_run: Run | None) -> JobView:
    run = _unless_requeued(last_run) if last_run else None
    run_outcome = run.outcome if run else None
    return JobView(job, name, None, job.state, run, run_outcome or job.outcome)


def view_element(
    job: Job, array_name: str, element: int, last_run: Run | None, first_throttled: int | None
) -> JobView:
    assert job.array is not None
    name = job_name(array_name, element)
    if job.array.is_waiting(element):
        throttled = first_throttled is not None and element >= first_throttled
        if throttled or job.dependent or job.array.is_held(element):
            state = JobState.HELD
        elif job.state is JobState.WAITING:
            state = JobState.WAITING
        else:
            state = JobState.QUEUED
        return JobView(job, name, element, state, throttled=throttled)
    run = _unless_requeued(last_run) if last_run else None
    if run is None:
        # No outcome is stored for an element that ended while it waited.
        reason = job.array.cancellation_of(element) or DELETED_WHILE_WAITING
        outcome = Outcome(reason.at or job.modified_at, reason.exit_status, reason.comment)
        return JobView(job, name, element, JobState.COMPLETE, None, outcome)
    if run.outcome:
        return JobView(job, name, element, JobState.COMPLETE, run, run.outcome)
    return JobView(job, name, element, lifecycle.state_in(run), run)


def _unless_requeued(run: Run) -> Run | None:
    return run if run.outcome or run.phase <= RunPhase.STOPPING else None


def job_name(name: str, element: int | None) -> str:
    return name if element is None else f"{name}-{element}"


def with_live_usage(cluster: Cluster, run: Run) -> Run:
    """Adds the usage and session of a running job, which are kept in memory and not committed."""
    live = None if run.outcome else cluster.live_run(run.number, run.element)
    if live is None or live.record.attempt != run.attempt:
        return run
    return replace(live.record, usage=live.usage())


def outcome_kind(view: JobView) -> OutcomeKind | None:
    if view.outcome is None:
        return None
    if view.job.array and view.element is None:
        return kind_of_array(view.job.array)
    return kind_of(view.outcome, view.run)


def start_count(view: JobView) -> int:
    if view.run:
        return view.run.start_count
    if view.job.array is None:
        return view.job.starts
    if view.element is None:
        return 0
    return view.job.array.earlier_starts.get(view.element, 0)


def retry_of(view: JobView) -> RetryState | None:
    """Returns the retry that the view's run is, or that its job or element waits for."""
    if view.run:
        return view.run.retry
    is_whole_array = view.job.array is not None and view.element is None
    return None if is_whole_array else view.job.retry_of(view.element)


def holds_of(view: JobView) -> str:
    """Returns the letters of the holds. A whole array shows them only if no element is ready."""
    array = view.job.array
    if array is None:
        return view.job.holds
    if view.element is not None:
        return array.holds_on(view.element)
    if array.ready():
        return ""
    return array.holds_on_waiting(array.every)


def hold_types(view: JobView) -> str:
    """Returns TORQUE's `Hold_Types`, where a dependency is `s` and an array's limit is `l`."""
    holds = holds_of(view)
    is_held = view.state is JobState.HELD
    if is_held and "s" not in holds and element_dependencies.is_dependent(view.job, view.element):
        holds = f"s{holds}"
    if holds:
        return holds
    return "l" if view.throttled else "n"


def comment(cluster: Cluster, view: JobView, reasons: ReasonCache) -> str:
    """Returns the `comment` attribute: why the job is in its state, and any earlier trouble."""
    present = _comment_on_state(cluster, view, reasons)
    requeued = ""
    # An array has one requeue reason for all its elements, so only those that wait show it.
    if view.job.requeue_reason and (view.element is None or not (view.run or view.outcome)):
        requeued = f"requeued earlier: {view.job.requeue_reason}"
    return "; ".join(filter(None, (present, requeued, array_output_troubles(view))))


def array_output_troubles(view: JobView) -> str:
    """Describes a whole array's undelivered output. Any other view has that in its comment."""
    array = view.job.array
    return output_location.describe_troubles(array) if array and view.element is None else ""


def _comment_on_state(cluster: Cluster, view: JobView, reasons: ReasonCache) -> str:
    job = view.job
    if view.outcome:
        return view.outcome.comment
    if view.run:
        live = cluster.live_run(job.number, view.element)
        return pending_reason.about_run(cluster, live) if live else ""
    if view.state is JobState.RUNNING:
        return pending_reason.about_elements(cluster, job)
    if job.request_group.queue not in cluster.queues:
        return ""
    return pending_reason.why_waiting(
        cluster, job, holds_of(view), view.throttled, reasons, view.element
    )
