"""Finding a job's family: the job that was first submitted, and the reruns that stem from it."""

from collections import deque
from collections.abc import Callable

from torsion.model.changes import HistoryKind
from torsion.model.job import Job, JobSpec
from torsion.store.interface import Store

# Of a larger family, only the job's nearest relatives count.
_MAX_JOBS = 200


def family_of(
    number: int,
    store: Store,
    job_of: Callable[[int], Job | None],
    spec_of: Callable[[int], JobSpec],
) -> list[Job]:
    """Returns the family's jobs that are still remembered, newest first."""
    found: dict[int, Job] = {}
    unvisited = deque([number])
    while unvisited and len(found) < _MAX_JOBS:
        current = unvisited.popleft()
        if current in found or (job := job_of(current)) is None:
            continue
        found[current] = job
        if (original := spec_of(current).rerun_of) is not None:
            unvisited.append(original)
        unvisited += reversed(store.related_jobs(current, HistoryKind.RESUBMITTED, _MAX_JOBS))
    return [found[each] for each in sorted(found, reverse=True)]
