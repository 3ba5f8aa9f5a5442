"""The loop that admits waiting jobs and runs scheduling passes, until a slice of work is used up.

If only one pending queue is eligible and the policy is simple, its jobs start without a full pass.
"""

from collections.abc import Callable, Iterator
from math import inf

from torsion.model.job import Job
from torsion.scheduler.placement.fit import place
from torsion.scheduler.scheduling_pass import QUEUES_PER_START, SchedulingPass, Start, any_could_fit
from torsion.scheduler.state import SchedulerState

# One slice of scheduling starts jobs with so many allocations in all, and admits so many jobs.
_ALLOCATIONS_PER_SLICE = 200
_ADMISSIONS_PER_SLICE = 1000


def starts(
    state: SchedulerState, now: float, on_admitted: Callable[[Job], None], *, one_slice: bool
) -> Iterator[Start]:
    """Runs passes until no more jobs can start, or the slice is used up. See `Scheduler.starts`."""
    waiting = state.waiting
    last_pass = state.last_pass
    allocations_left = max_admissions = inf
    if one_slice:
        queue_count = len(waiting.admitted.queues) + len(waiting.unadmitted.queues)
        extra = queue_count // QUEUES_PER_START
        allocations_left = _ALLOCATIONS_PER_SLICE + extra
        max_admissions = _ADMISSIONS_PER_SLICE + extra
    elif waiting.is_reviewing:
        waiting.continue_review(now, slices=inf)
    last_pass.unfinished = waiting.is_reviewing
    last_pass.due_at = inf
    needs_pass = True
    while needs_pass and not last_pass.unfinished:
        if waiting.unadmitted.queues:
            admissions = waiting.admit(now, max_admissions)
            for job in admissions.clock_restarted:
                on_admitted(job)
            if not admissions.complete:
                last_pass.unfinished = True
                break
        needs_pass = False
        for job, allocations in _one_pass(state, now, allocations_left):
            yield job, allocations
            allocations_left -= len(allocations)
            # A start may let more jobs past a limit on idle work.
            needs_pass = bool(waiting.unadmitted.queues)
        if allocations_left <= 0:
            last_pass.unfinished = True
    if state.has_work_left:
        last_pass.due_at = now


def _one_pass(state: SchedulerState, now: float, allocations_left: float) -> Iterator[Start]:
    if len(state.waiting.eligible) == 1 and _needs_no_plan(state):
        return _first_fit(state, allocations_left)
    if state.context.policy.reservation_policy == "HIGHEST" or any_could_fit(state, now):
        return SchedulingPass(state, now).run(allocations_left)
    return iter(())


def _needs_no_plan(state: SchedulerState) -> bool:
    """Whether the policy has no say in where and when the only eligible queue's jobs start."""
    (formula,) = state.waiting.eligible.values()
    job_policy = formula.job_policy
    return state.allows_first_fit and not (
        job_policy.has_sharing_constraints
        or job_policy.request.generic
        or job_policy.limits.scopes
        or formula.fairshare_caps
        or len(job_policy.pieces) > 1
        or state.waiting.unadmitted.queues
    )


def _first_fit(state: SchedulerState, allocations_left: float) -> Iterator[Start]:
    """Starts the jobs of the only eligible queue. Most bursts of short jobs take this path."""
    state.last_pass.starvation_reservation = None
    state.last_pass.reservations = []
    ((pending, formula),) = state.waiting.eligible.items()
    job_policy = formula.job_policy
    nodes = state.resources.open
    while pending.size and nodes and allocations_left > 0:
        offered = state.exclusions.offered(job_policy, nodes)
        allocations = place(job_policy.request, offered, job_policy.user)
        if allocations is None:
            return
        yield pending.head, allocations
        allocations_left -= len(allocations)
