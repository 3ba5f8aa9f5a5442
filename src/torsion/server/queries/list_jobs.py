"""Answering `ListJobs`, for qstat, showq and the APIs.

Each request gets one short page, so that no listing holds up the server. The reply says from which
job number and array index the client is to resume.
"""

from collections.abc import Generator, Iterator
from functools import lru_cache

from torsion.model.job import Job
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.pbs import errors
from torsion.pbs.ids import parse_destination, split_range
from torsion.pbs.input_limits import ARRAY_INDEX
from torsion.protocol.replies import JobPage
from torsion.protocol.requests import ListJobs
from torsion.rules.events import Caller
from torsion.rules.jobs import selection
from torsion.server.commit.engine import Engine
from torsion.server.formats.qstat_rows import RowFormatter
from torsion.server.queries.await_scheduler import after_review
from torsion.server.queries.find_job import find_job, remembered_since
from torsion.server.queries.job_filter import JobFilter
from torsion.server.queries.job_view import view_job, view_of
from torsion.server.queries.list_elements import ElementListing, ListingStep
from torsion.server.queries.page_budget import (
    FIRST_READ_JOBS,
    MAX_READ_JOBS,
    NUMBERS_PER_SCAN,
    PageBudget,
)
from torsion.store.interface import ListedJob

_PAGE_STEPS_BY_LAYOUT = {
    "brief": 500,
    "alternate": 200,
    "schedule": 200,
    "facts": 200,
    "full": 100,
    "document": 100,
    "diagnosis": 100,
    "script": 1,
}


def list_jobs(
    engine: Engine, caller: Caller, request: ListJobs, now: float
) -> JobPage | Generator[None, None, JobPage]:
    def build_page() -> JobPage:
        with engine.store.one_moment():
            return _PageBuilder(engine, caller, request, now).build()

    if request.layout in ("schedule", "diagnosis"):
        return after_review(engine.cluster, build_page)
    return build_page()


class _PageBuilder:
    """Reads jobs from the store, filters them and formats their rows, until a page is full."""

    def __init__(self, engine: Engine, caller: Caller, request: ListJobs, now: float) -> None:
        cluster = engine.cluster
        self._engine = engine
        self._cluster = cluster
        self._caller = caller
        self._request = request
        self._now = now
        # The target is a job's id, or else a destination, which may name a queue.
        self._target_is_job = request.target[:1].isdigit()
        queue = ""
        if not self._target_is_job:
            queue = parse_destination(request.target, cluster.server.name) or ""
        if queue and queue not in cluster.queues:
            raise errors.refusal(errors.UNKNOWN_QUEUE, detail=f"destination {queue}")
        self._filter = JobFilter(cluster, caller, request, queue)
        self._formatter = RowFormatter(engine, caller, request)
        self._budget = PageBudget(_PAGE_STEPS_BY_LAYOUT[request.layout])

    def build(self) -> JobPage:
        job_filter = self._filter
        budget = self._budget
        server_name = self._cluster.server.name
        rows: list[str] = []
        steps = self._steps_for_target() if self._target_is_job else self._steps_for_all_jobs()
        for step in steps:
            # A page must get beyond the place where it began, or the listing would never end.
            if budget.is_spent and step.resume > self._request.resume:
                return JobPage(rows, step.resume, server_name)
            characters = 0
            for view, count in step.views:
                if job_filter.matches_all_views or (
                    job_filter.matches_view(view) and job_filter.matches_name(view)
                ):
                    row = self._formatter.row(view, count)
                    rows.append(row)
                    characters += len(row)
            budget.spend(characters)
        return JobPage(rows, None, server_name)

    def _steps_for_target(self) -> Iterator[ListingStep]:
        target = self._request.target
        _, from_index = self._request.resume
        listed, element = find_job(self._engine, self._caller, target, self._now)
        job = listed.job
        _, indices = split_range(target)
        if not self._filter.matches_job(job):
            return
        if element is not None:
            yield ListingStep((job.number, element), [(view_of(listed, element), 1)])
        elif job.array and indices:
            chosen = positions_of(job.array.first, job.array.step, indices)
            yield from self._steps_for_elements(listed, chosen, from_index)
        else:
            yield from self._steps_for_jobs([listed], from_index)

    def _steps_for_all_jobs(self) -> Iterator[ListingStep]:
        engine = self._engine
        number, from_index = self._request.resume
        ended_after = self._earliest_end()
        if from_index and self._request.elements:
            # The last page ended inside an array, whose record is in the cache.
            job = engine.array_cache.job(number)
            if job and job.array:
                listed = ListedJob(job, engine.spec(number).name, None)
                yield from self._steps_for_jobs(self._select([listed], ended_after), from_index)
                number += 1
        next_number: int | None = number
        limit = FIRST_READ_JOBS
        while next_number is not None:
            jobs, next_number = self._read_jobs(next_number, limit, ended_after)
            selected = self._select(jobs, ended_after)
            self._formatter.prefetch([listed.job.number for listed in selected])
            yield from self._steps_for_jobs(selected, 0)
            if next_number is not None and not selected:
                # An empty step lets the page end here.
                yield ListingStep((next_number, 0), [])
            # Reading one job more than fits on the page shows where the next page starts.
            jobs_needed = max(0, self._budget.steps_left) + 1
            limit = min(2 * limit, MAX_READ_JOBS, jobs_needed)

    def _earliest_end(self) -> float:
        """Returns the time after which a finished job must have ended, to be listed at all."""
        if self._request.history:
            return max(remembered_since(self._cluster, self._now), self._request.ended_after - 1)
        return self._now - self._cluster.longest_listed_s()

    def _read_jobs(
        self, from_number: int, limit: int, ended_after: float
    ) -> tuple[list[ListedJob], int | None]:
        """Returns some jobs, and the number from which to read on, or None after the last job."""
        store = self._engine.store
        if not self._request.history:
            jobs = store.listed_jobs(from_number, ended_after, limit)
        elif not self._request.ended_after:
            jobs = store.remembered_jobs(from_number, ended_after, limit)
        else:
            scan_end = from_number + NUMBERS_PER_SCAN
            jobs = store.ended_jobs(from_number, scan_end - 1, ended_after, limit)
            if len(jobs) < limit:
                return jobs, store.number_from(scan_end)
        next_number = jobs[-1].job.number + 1 if len(jobs) == limit else None
        return jobs, next_number

    def _select(self, jobs: list[ListedJob], ended_after: float) -> list[ListedJob]:
        if not self._filter.matches_all_jobs:
            jobs = [listed for listed in jobs if self._filter.matches_job(listed.job)]
        if self._request.history:
            jobs = [listed for listed in jobs if not listed.job.purged]
        return [
            listed
            for listed in jobs
            if listed.job.live or self._is_still_listed(listed.job, ended_after)
        ]

    def _is_still_listed(self, finished: Job, ended_after: float) -> bool:
        if not self._request.history:
            # Each queue may have its own `keep_completed`.
            ended_after = self._now - self._cluster.listed_for_s(finished.request_group.queue)
        return finished.modified_at > ended_after and not finished.purged

    def _steps_for_jobs(self, jobs: list[ListedJob], from_index: int) -> Iterator[ListingStep]:
        for listed in jobs:
            job = listed.job
            if self._request.elements and job.array:
                yield from self._steps_for_elements(listed, job.array.every, from_index)
            else:
                yield ListingStep((job.number, 0), [(view_job(*listed), 1)])

    def _steps_for_elements(
        self, listed: ListedJob, chosen: Ranges, from_index: int
    ) -> Iterator[ListingStep]:
        request = self._request
        names_match = self._filter.matches_element_names(listed.name)
        if names_match is False:
            yield ListingStep((listed.job.number, from_index), [])
            return
        elements = ElementListing(self._engine.store, listed, self._filter)
        # Elements cannot be folded if their names must be tested one by one.
        yield from elements.steps(chosen, from_index, fold=request.fold and names_match is True)


@lru_cache(maxsize=4)
def positions_of(first: int, step: int, indices: str) -> Ranges:
    """Parses a list of indices into positions. It ignores the array's gaps, so it can be cached."""
    all_positions = Ranges.of([(0, ARRAY_INDEX + 1)])
    return selection.select(JobArray(first, step, all_positions, all_positions), indices)
