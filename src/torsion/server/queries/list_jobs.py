"""Answers about jobs, a short page at a time, so that no listing holds up the server."""

from collections.abc import Generator, Iterator
from functools import lru_cache

from msgspec.structs import replace

from torsion.model.job import Job
from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.pbs import errors
from torsion.pbs.ids import parse_destination, parse_id, split_range, with_server
from torsion.pbs.input_limits import ARRAY_INDEX
from torsion.protocol.replies import JobPage, WaitResult
from torsion.protocol.requests import ListJobs
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.jobs import selection
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.formats.qstat_rows import QstatRows
from torsion.server.queries.await_scheduler import when_reviewed
from torsion.server.queries.job_filter import JobFilter
from torsion.server.queries.job_view import JobView, view_element, view_job
from torsion.server.queries.list_elements import ElementListing, ListingStep
from torsion.server.queries.page_budget import PageBudget
from torsion.store.interface import ListedJob

_PAGE_STEPS = {
    "brief": 500,
    "alternate": 200,
    "schedule": 200,
    "facts": 200,
    "script": 1,
} | dict.fromkeys(("full", "document", "diagnosis"), 100)
# A record may be large, so jobs are read a few at a time, and more as the page goes on.
FIRST_BATCH_JOBS, LARGEST_BATCH_JOBS = 4, 32
# A query that may find nothing looks at no more job numbers than this.
BATCH_NUMBERS = 1000

# A job's number, and whether it is the whole job or an element.
Awaited = tuple[int, bool]


def list_jobs(
    engine: Engine, caller: Caller, request: ListJobs, now: float
) -> JobPage | Generator[None, None, JobPage]:
    def page() -> JobPage:
        with engine.store.one_moment():
            return _Page(engine, caller, request, now).fill()

    shows_plans = request.layout in ("schedule", "diagnosis")
    return when_reviewed(engine.cluster, page) if shows_plans else page()


def look_up(
    engine: Engine, caller: Caller, text: str, now: float, *, purged_too: bool = False
) -> tuple[ListedJob, int | None]:
    """The job that an id names, listed or not, and the element if it names one."""
    server = engine.cluster.server
    try:
        ref = parse_id(split_range(text)[0], server.name)
        job = engine.array_cache.job(ref.number)
        if job and not job.live and job.modified_at < remembered_since(engine.cluster, now):
            job = None
        job = selection.named_job(replace(job, purged=False) if job and purged_too else job, ref)
        if not permissions.may_see(server, caller, job):
            raise errors.refusal(errors.UNAUTHORIZED)
    except errors.PbsError as error:
        separator = ": " if error.code == errors.BAD_JOB_ID[0] else " "
        named = f"{error.text}{separator}{with_server(text, server.name)}"
        raise errors.PbsError(error.code, named, error.cause) from None
    last_run = engine.store.last_run(job.number, ref.element)
    return ListedJob(job, engine.spec(job.number).name, last_run), ref.element


def remembered_since(cluster: Cluster, now: float) -> float:
    """Jobs that ended before this are forgotten. A clock that has jumped ahead hides none."""
    return cluster.now._replace(wall=now).ago(cluster.remembered_for_s())


def check_wait(engine: Engine, caller: Caller, text: str, now: float) -> tuple[Awaited, WaitResult]:
    with engine.store.one_moment():
        listed, element = look_up(engine, caller, text, now, purged_too=True)
    outcome = view_of(listed, element).outcome
    waited = (
        WaitResult(True, outcome.exit_status, outcome.comment) if outcome else WaitResult(False)
    )
    return (listed.job.number, element is None), waited


def view_of(listed: ListedJob, element: int | None) -> JobView:
    job = listed.job
    if element is None or job.array is None:
        return view_job(*listed)
    return view_element(job, listed.name, element, listed.last_run, job.array.first_throttled())


class _Page:
    def __init__(self, engine: Engine, caller: Caller, request: ListJobs, now: float) -> None:
        self._engine, self._caller, self._request, self._now = engine, caller, request, now
        self._cluster = cluster = engine.cluster
        self._names_job = request.target[:1].isdigit()
        queue = "" if self._names_job else parse_destination(request.target, cluster.server.name)
        if queue and queue not in cluster.queues:
            raise errors.refusal(errors.UNKNOWN_QUEUE, detail=f"destination {queue}")
        self._filter = JobFilter(cluster, caller, request, queue or "")
        self._rows = QstatRows(engine, caller, request)
        self._budget = PageBudget(_PAGE_STEPS[request.layout])

    def fill(self) -> JobPage:
        request, wanted, server = self._request, self._filter, self._cluster.server.name
        budget, rows = self._budget, list[str]()
        for step in self._steps_of_target() if self._names_job else self._steps_of_all():
            if budget.is_spent and step.resume > request.resume:
                return JobPage(rows, step.resume, server)
            characters = 0
            for view, count in step.views:
                if wanted.admits_all_views or (
                    wanted.admits_view(view) and wanted.admits_name(view)
                ):
                    rows.append(row := self._rows.row(view, count))
                    characters += len(row)
            budget.spend(characters)
        return JobPage(rows, None, server)

    def _steps_of_target(self) -> Iterator[ListingStep]:
        target, lowest = self._request.target, self._request.resume[1]
        listed, element = look_up(self._engine, self._caller, target, self._now)
        job, indices = listed.job, split_range(target)[1]
        if not self._filter.admits_job(job):
            return
        if element is not None:
            yield ListingStep((job.number, element), [(view_of(listed, element), 1)])
        elif job.array and indices:
            chosen = _positions_named(job.array.first, job.array.step, indices)
            yield from self._element_steps(listed, chosen, lowest)
        else:
            yield from self._steps_of_jobs([listed], lowest)

    def _steps_of_all(self) -> Iterator[ListingStep]:
        engine, (number, index) = self._engine, self._request.resume
        ended_after = self._earliest_end()
        job = engine.array_cache.job(number) if index and self._request.elements else None
        if job and job.array:
            listed = ListedJob(job, engine.spec(number).name, None)
            yield from self._steps_of_jobs(self._wanted_among([listed], ended_after), index)
            number += 1
        lowest: int | None = number
        size = FIRST_BATCH_JOBS
        while lowest is not None:
            found, following = self._batch(lowest, size, ended_after)
            wanted = self._wanted_among(found, ended_after)
            self._rows.expect([listed.job.number for listed in wanted])
            yield from self._steps_of_jobs(wanted, 0)
            if following is not None and not wanted:
                yield ListingStep((following, 0), [])
            # One job more than fits tells where the next page starts.
            room = max(0, self._budget.steps_left) + 1
            lowest, size = following, min(2 * size, LARGEST_BATCH_JOBS, room)

    def _earliest_end(self) -> float:
        if self._request.history:
            return max(remembered_since(self._cluster, self._now), self._request.ended_after - 1)
        return self._now - self._cluster.longest_listed_s()

    def _batch(
        self, lowest: int, size: int, ended_after: float
    ) -> tuple[list[ListedJob], int | None]:
        """Returns some jobs, and the number to go on from, or None after the last."""
        store, request = self._engine.store, self._request
        if not request.history:
            found = store.listed_jobs(lowest, ended_after, size)
        elif not request.ended_after:
            found = store.remembered_jobs(lowest, ended_after, size)
        else:
            found = store.ended_jobs(lowest, lowest + BATCH_NUMBERS - 1, ended_after, size)
            if len(found) < size:
                return found, store.number_from(lowest + BATCH_NUMBERS)
        return found, found[-1].job.number + 1 if len(found) == size else None

    def _wanted_among(self, found: list[ListedJob], ended_after: float) -> list[ListedJob]:
        if not self._filter.admits_all_jobs:
            found = [listed for listed in found if self._filter.admits_job(listed.job)]
        if self._request.history:
            found = [listed for listed in found if not listed.job.purged]
        return [
            listed for listed in found if listed.job.live or self._is_kept(listed.job, ended_after)
        ]

    def _is_kept(self, finished: Job, ended_after: float) -> bool:
        if not self._request.history:
            ended_after = self._now - self._cluster.listed_for_s(finished.shape.queue)
        return finished.modified_at > ended_after and not finished.purged

    def _steps_of_jobs(self, found: list[ListedJob], lowest_index: int) -> Iterator[ListingStep]:
        for listed in found:
            job = listed.job
            if self._request.elements and job.array:
                yield from self._element_steps(listed, job.array.every, lowest_index)
            else:
                yield ListingStep((job.number, 0), [(view_job(*listed), 1)])

    def _element_steps(
        self, listed: ListedJob, chosen: Ranges, lowest: int
    ) -> Iterator[ListingStep]:
        request, named = self._request, self._filter.admits_element_names(listed.name)
        if named is False:
            yield ListingStep((listed.job.number, lowest), [])
            return
        complete_too = not request.states or "C" in request.states
        elements = ElementListing(
            self._engine.store, listed, self._filter.admits_view, complete_too=complete_too
        )
        yield from elements.steps(chosen, lowest, fold=request.fold and named is True)


@lru_cache(maxsize=4)
def _positions_named(first: int, step: int, indices: str) -> Ranges:
    """As if the array had no gaps, so that the result holds for every page."""
    every = Ranges.of([(0, ARRAY_INDEX + 1)])
    return selection.select(JobArray(first, step, every, every), indices)
