"""Making a substitute for a record that cannot be read, from the other rows of its job."""

from collections.abc import Iterable
from typing import NamedTuple

from torsion.model.job import Job, JobSpec, JobState, Outcome, SetAside
from torsion.model.job_array import DELETED_WHILE_WAITING, JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.run import Allocation, Ended, Run, Running, RunPhase, Termination
from torsion.pbs import errors, exit_status, input_limits
from torsion.pbs.array_spec import parse_array

# This takes the place of a name, a queue or a host that has been lost.
UNKNOWN = "unknown"


class JobRow(NamedTuple):
    """What the store knows about a job without decoding its record."""

    number: int
    queue: str
    is_complete: bool
    is_array: bool
    created_at: float
    finished_at: float | None


class _LastRun(NamedTuple):
    """The last run of a job or of one element."""

    outcome: Outcome | None
    is_running: bool
    was_deleted: bool


def job_for(row: JobRow, spec: JobSpec, runs: Iterable[Run], cause: str) -> Job:
    """Returns a substitute for a job. Each element's `runs` must be in order of attempt.

    The job's holds, dependencies and limits are lost, so the substitute is set aside and never
    starts.
    """
    request_group = RequestGroup(
        spec.user, spec.group or spec.user, "", row.queue, ResourceRequest()
    )
    job = Job(row.number, request_group, row.created_at, row.finished_at or row.created_at)
    job.set_aside = SetAside(f"its record in the store is damaged ({cause})", lasting=True)
    last_runs: dict[int | None, _LastRun] = {}  # By element.
    for run in runs:
        job.attempts = max(job.attempts, run.attempt)
        job.starts += 1
        if run.phase is RunPhase.UNCONFIRMED:
            job.unconfirmed_kills += 1
        last_runs[run.element] = _LastRun(
            run.outcome, is_running=run.phase <= RunPhase.STOPPING, was_deleted=bool(run.deletion)
        )
    if any(last_run.is_running for last_run in last_runs.values()):
        job.state = JobState.RUNNING
    if row.is_array:
        job.array = _array_for(spec, last_runs, job.modified_at if row.is_complete else None)
    else:
        job.holds = "s"
        if None in last_runs:
            job.outcome = last_runs[None].outcome
    if row.is_complete and not job.outcome:
        job.outcome = Outcome(job.modified_at, _exit_status_of(job.array), job.set_aside.cause)
    if job.outcome:
        job.state = JobState.COMPLETE
    return job


def spec_for(user: str, cause: str) -> JobSpec:
    """Returns a substitute for a spec. Its field `damage` keeps the job from running."""
    return JobSpec(
        name=UNKNOWN,
        user=user,
        uid=-1,
        submit_host=UNKNOWN,
        work_dir=b"",
        output_path=b"",
        error_path=b"",
        resources={},
        script_digest=b"",
        variables_digest=b"",
        umask=0o077,
        damage=f"the record of its submission is damaged ({cause})",
    )


def run_for(number: int, element: int | None, attempt: int, at: float, cause: str) -> Run:
    """Returns a substitute for a run, which started at the time `at` and has ended as lost."""
    comment = f"lost: the record of its run is damaged ({cause})"
    return Run(
        number,
        attempt,
        element,
        allocations=(Allocation(UNKNOWN, ()),),
        boots=("",),
        eligible_at=at,
        started_at=at,
        start_count=1,
        state=Ended(Termination(Running()), Outcome(at, exit_status.LOST, comment)),
    )


def _array_for(
    spec: JobSpec, last_runs: dict[int | None, _LastRun], finished_at: float | None
) -> JobArray:
    """Rebuilds an array's state from its elements' last runs, and holds the remaining elements.

    An element that was deleted before it ran looks the same as one that is still waiting.
    """
    array = _new_array(spec, last_runs)
    started_ranges = []
    failed_elements = []
    for element, (outcome, is_running, _) in sorted(last_runs.items()):
        if element is None or not (outcome or is_running):
            continue
        position = array.position(element)
        started_ranges.append((position, position + 1))
        if is_running:
            array.running += 1
        if outcome and outcome.exit_status == 0:
            array.succeeded += 1
        elif outcome:
            failed_elements.append(element)
            array.failure = array.failure or (element, outcome.exit_status or exit_status.DELETED)
    array.failed = array.positions_of(failed_elements)
    array.killed = array.positions_of(
        element for element in failed_elements if last_runs[element].was_deleted
    )
    array.drop(Ranges.of(started_ranges))
    if finished_at is None:
        array.hold("s", array.every)
    elif array.waiting:
        array.cancel(array.waiting, DELETED_WHILE_WAITING, finished_at)
    return array


def _new_array(spec: JobSpec, elements_with_runs: Iterable[int | None]) -> JobArray:
    """Returns the array as it was submitted, or, if that is lost, of the elements that have run."""
    try:
        return JobArray.of(*parse_array(spec.array_request), input_limits.ARRAY_RANGES)
    except (errors.PbsError, ValueError):
        indices = [element or 0 for element in elements_with_runs]
        ranges = Ranges.of((index, index + 1) for index in indices) or Ranges.single(0)
        return JobArray(0, 1, ranges, ranges)


def _exit_status_of(array: JobArray | None) -> int:
    """Returns the exit status for a complete job whose own outcome has been lost."""
    if array and array.succeeded == len(array.every):
        return 0
    if array and array.failure:
        _, first_failed_status = array.failure
        return first_failed_status
    return exit_status.LOST
