"""What stands for a record that cannot be read, made from the other rows of its job."""

from collections.abc import Iterable
from typing import NamedTuple

from torsion.model.job import Job, JobSpec, JobState, Outcome, SetAside
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.run import Allocation, Ended, Run, Running, RunPhase, Termination
from torsion.pbs import errors, exit_status, input_limits
from torsion.pbs.array_spec import parse_array

# For a name, a user or a node that is no longer known.
UNKNOWN = "unknown"


class JobRow(NamedTuple):
    """The columns that are stored beside a job's record."""

    number: int
    queue: str
    is_complete: bool
    is_array: bool
    created_at: float
    finished_at: float | None


def job_for(row: JobRow, spec: JobSpec, runs: Iterable[Run], cause: str) -> Job:
    """It never starts, for its holds, dependencies and limits are lost. `runs` go by attempt."""
    shape = RequestGroup(spec.user, spec.group or spec.user, "", row.queue, ResourceRequest())
    job = Job(row.number, shape, row.created_at, row.finished_at or row.created_at)
    job.set_aside = SetAside(f"its record in the store is damaged ({cause})", lasting=True)
    # By element: how its last run ended, and whether that is still under way.
    last: dict[int | None, tuple[Outcome | None, bool]] = {}
    for run in runs:
        job.attempts, job.starts = max(job.attempts, run.attempt), job.starts + 1
        job.unconfirmed_kills += run.phase is RunPhase.UNCONFIRMED
        last[run.element] = (run.outcome, run.phase <= RunPhase.STOPPING)
    if any(is_running for _, is_running in last.values()):
        job.state = JobState.RUNNING
    if row.is_array:
        job.array = _array_for(spec, last, is_complete=row.is_complete)
    else:
        job.holds, job.outcome = "s", last.get(None, (None, False))[0]
    if row.is_complete and not job.outcome:
        job.outcome = Outcome(job.modified_at, _status_of(job.array), job.set_aside.cause)
    if job.outcome:
        job.state = JobState.COMPLETE
    return job


def spec_for(user: str, cause: str) -> JobSpec:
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
    """It has ended as lost."""
    comment = f"lost: the record of its run is damaged ({cause})"
    return Run(
        number,
        attempt,
        element,
        allotments=(Allocation(UNKNOWN, ()),),
        boots=("",),
        eligible_at=at,
        started_at=at,
        start_count=1,
        state=Ended(Termination(Running()), Outcome(at, exit_status.LOST, comment)),
    )


def _array_for(
    spec: JobSpec, last: dict[int | None, tuple[Outcome | None, bool]], *, is_complete: bool
) -> JobArray:
    """Elements that were deleted before they ran cannot be told from those that wait."""
    try:
        array = JobArray.of(*parse_array(spec.array_request), input_limits.ARRAY_RANGES)
    except (errors.PbsError, ValueError):
        indices = Ranges.of((index or 0, (index or 0) + 1) for index in last) or Ranges.single(0)
        array = JobArray(0, 1, indices, indices)
    started = []
    for element, (outcome, is_running) in sorted(last.items()):
        if element is not None and (outcome or is_running):
            started.append((array.position(element), array.position(element) + 1))
            array.running += is_running
            if outcome and outcome.exit_status == 0:
                array.succeeded += 1
            elif outcome and not array.failure:
                array.failure = (element, outcome.exit_status or exit_status.DELETED)
    array.drop(array.every if is_complete else Ranges.of(started))
    if not is_complete:
        array.hold("s", array.every)
    return array


def _status_of(array: JobArray | None) -> int:
    if array and array.succeeded == len(array.every):
        return 0
    return array.failure[1] if array and array.failure else exit_status.LOST
