"""Keeping track of the retries that wait to start. `retries` decides when there is one.

While a retry waits, its state is in its job's record. When it starts, the state moves to its run.
"""

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.model.resource_request import RetryState
from torsion.model.run import Run

# Each retry with raised limits waits by itself. An array whose elements all need one would slow the
# server, so it starts no new elements while this many of them wait.
_MAX_RAISED = 200


def add(job: Job, element: int | None, retry: RetryState) -> None:
    if job.retries is None:
        job.retries = {}
    job.retries[element or 0] = retry
    if job.array and retry.is_raised:
        job.array.raised |= job.array.positions_of([element])


def take(job: Job, element: int | None) -> RetryState | None:
    """Removes and returns the retry that a job or an element waits for, if there is one."""
    retry = job.retries.pop(element or 0, None) if job.retries else None
    if job.array and retry and retry.is_raised:
        job.array.raised -= job.array.positions_of([element])
    return retry


def forget_raised_limits(job: Job) -> None:
    """Makes the waiting retries use the job's own request, when that has been changed."""
    if job.retries:
        job.retries = {
            element: replace(retry, memory_bytes=0, walltime_s=0)
            for element, retry in job.retries.items()
        }
    if job.array:
        job.array.raised = Ranges()


def has_one_left(job: Job, run: Run) -> bool:
    """Whether a failure of this run would be followed by a retry."""
    policy = job.request_group.failure_policy
    if policy is None or job.rerunnable is False or has_too_many_failures(job):
        return False
    return (run.retry.count if run.retry else 0) < policy.retries


def has_too_many_failures(job: Job) -> bool:
    """Whether an array has reached its `max_failures`."""
    policy = job.request_group.failure_policy
    return bool(job.array and policy and 0 < policy.max_failures <= job.array.failure_count)


def are_too_many(array: JobArray) -> bool:
    """Whether the array's other elements must wait until some of its retries have started."""
    return bool(array.raised) and len(array.raised & array.ready()) >= _MAX_RAISED
