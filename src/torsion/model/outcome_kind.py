"""Whether a job or an element has succeeded, has failed, or was deleted.

The exit status alone does not tell. A deleted job has the status 271, and so has a job that was
stopped for another reason, such as preemption.
"""

from typing import Literal

from torsion.model.job import Outcome
from torsion.model.job_array import JobArray
from torsion.model.run import Run

OutcomeKind = Literal["succeeded", "failed", "deleted"]


def kind_of(outcome: Outcome, run: Run | None) -> OutcomeKind:
    """`run` is the run that gave the outcome, if there is one.

    A job that ends while it waits counts as deleted, also if a broken dependency is the cause.
    """
    if outcome.exit_status == 0:
        return "succeeded"
    if run:
        return "deleted" if run.deletion else "failed"
    # A negative status says that the job was lost, together with the record of its run.
    return "failed" if (outcome.exit_status or 0) < 0 else "deleted"


def kind_of_array(array: JobArray) -> OutcomeKind:
    """Returns the outcome of a complete array. One failure outweighs any number of deletions."""
    if array.failure_count:
        return "failed"
    return "succeeded" if array.succeeded == len(array.every) else "deleted"
