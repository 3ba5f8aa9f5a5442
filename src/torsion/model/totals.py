"""Sums over the jobs and elements that have ended: their outcomes, and what they used.

The store keeps these for each job and each period of a quarter of an hour, so that a report need
not read the record of every run.
"""

from operator import add, sub
from typing import NamedTuple

from torsion.model.outcome_kind import OutcomeKind, kind_of
from torsion.model.run import Run, Usage

_NO_USAGE = Usage()


class Totals(NamedTuple):
    """Each element of an array counts as a job. The fields are also columns in the store."""

    succeeded: int = 0
    failed: int = 0
    deleted: int = 0
    started: int = 0
    waited_s: float = 0.0  # From submission to start, for those that started.
    slot_s: float = 0.0
    cpu_s: float = 0.0
    gpu_s: float = 0.0
    # Each byte counts for as long as its job ran, and only if that job asked for memory.
    used_byte_s: float = 0.0
    requested_byte_s: float = 0.0

    def plus(self, other: "Totals") -> "Totals":
        return Totals._make(map(add, self, other))

    def minus(self, other: "Totals") -> "Totals":
        return Totals._make(map(sub, self, other))


class Credentials(NamedTuple):
    """What the totals can be grouped by."""

    user: str
    group: str
    account: str
    queue: str


def without_run(kind: OutcomeKind, count: int = 1) -> Totals:
    """Returns the totals of jobs or elements that ended while they waited."""
    return Totals(**{kind: count})


def of_run(run: Run, submitted_at: float) -> Totals:
    """Returns the totals of the job or element that has got its outcome from this run."""
    assert run.outcome is not None
    kind = kind_of(run.outcome, run)
    usage = run.usage or _NO_USAGE
    walltime_s = usage.walltime_s if run.usage else run.used_s(run.outcome.at)
    all_attempts_s = walltime_s + (run.retry.spent_walltime_s if run.retry else 0.0)
    slots = gpus = requested_bytes = 0
    for allocation in run.allocations:
        slots += len(allocation.slots)
        gpus += len(allocation.gpus)
        requested_bytes += allocation.memory_bytes
    memory_s = walltime_s if requested_bytes and usage.memory_kb else 0.0
    return Totals(
        succeeded=int(kind == "succeeded"),
        failed=int(kind == "failed"),
        deleted=int(kind == "deleted"),
        started=1,
        waited_s=max(0.0, run.started_at - submitted_at),
        slot_s=slots * all_attempts_s,
        cpu_s=usage.cpu_s + (run.retry.spent_cpu_s if run.retry else 0.0),
        gpu_s=gpus * all_attempts_s,
        used_byte_s=usage.memory_kb * 1024 * memory_s,
        requested_byte_s=requested_bytes * memory_s,
    )
