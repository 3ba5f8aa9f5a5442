"""Answers about jobs, a short page at a time, so that no listing holds up the server."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from msgspec.structs import replace

from torsion.cluster import rights
from torsion.cluster.control import named_job
from torsion.cluster.events import Caller
from torsion.model.job import Job
from torsion.pbs import errors
from torsion.pbs.ids import parse_destination, parse_id, with_server
from torsion.pbs.variables import format_variables
from torsion.server.engine import Engine
from torsion.server.job_views import View, brief_row, full_row, view_element, view_job
from torsion.store.interface import Listed
from torsion.wire.requests import JobPage, ListJobs, Waited

_BRIEF_PAGE_ROWS = 400
_FULL_PAGE_ROWS = 60
_PAGE_CHARACTERS = 512 * 1024

# A job's number, and whether it is the whole job or an element.
Awaited = tuple[int, bool]

_variable_list = lru_cache(maxsize=4)(format_variables)


def list_jobs(engine: Engine, caller: Caller, request: ListJobs, now: float) -> JobPage:
    limit = _FULL_PAGE_ROWS if request.full else _BRIEF_PAGE_ROWS
    rows: list[str] = []
    characters = 0
    with engine.store.one_moment():
        views, resume = _select(engine, request, now, limit)
        for view, name in views:
            if len(rows) == limit or characters > _PAGE_CHARACTERS:
                return JobPage(rows, (view.job.number, view.element or 0))
            rows.append(_row(engine, caller, view, name, request.full))
            characters += len(rows[-1])
    return JobPage(rows, resume)


def look_up(engine: Engine, text: str) -> tuple[Listed, int | None]:
    """The job that an id names, however long ago it finished, and the element if it names one."""
    server = engine.cluster.server.name
    try:
        ref = parse_id(text, server)
        job = named_job(engine.store.job(ref.number), ref)
    except errors.PbsError as error:
        separator = " " if error.code == errors.UNKNOWN_JOB[0] else ": "
        named = f"{error.text}{separator}{with_server(text, server)}"
        raise errors.PbsError(error.code, named, error.cause) from None
    last_run = engine.store.last_run(job.number, ref.element)
    return Listed(job, engine.spec(job.number).name, last_run), ref.element


def check_wait(engine: Engine, text: str) -> tuple[Awaited, Waited]:
    with engine.store.one_moment():
        listed, element = look_up(engine, text)
    outcome = _view(listed, element).outcome
    waited = Waited(True, outcome.exit_status, outcome.comment) if outcome else Waited(False)
    return (listed.job.number, element is None), waited


def _select(
    engine: Engine, request: ListJobs, now: float, limit: int
) -> tuple[Iterator[tuple[View, str]], tuple[int, int] | None]:
    """The views to show, and where to resume if they run out before the listing does."""
    if request.target[:1].isdigit():
        listed, element = look_up(engine, request.target)
        if element is not None:
            return iter([(_view(listed, element), listed.name)]), None
        return _views(engine, [listed], request, limit), None
    cluster = engine.cluster
    queue = parse_destination(request.target, cluster.server.name)
    if queue and queue not in cluster.queues:
        raise errors.refusal(errors.UNKNOWN_QUEUE, detail=f"destination {queue}")
    found = engine.store.listed_jobs(request.resume[0], now - cluster.server.keep_completed, limit)
    resume = (found[-1].job.number + 1, 0) if len(found) == limit else None
    wanted = [listed for listed in found if queue in ("", listed.job.shape.queue)]
    return _views(engine, wanted, request, limit), resume


def _views(
    engine: Engine, found: list[Listed], request: ListJobs, limit: int
) -> Iterator[tuple[View, str]]:
    for job, name, last_run in found:
        if request.elements and job.array:
            lowest = request.resume[1] if job.number == request.resume[0] else 0
            # One more than fits, which tells the caller where the next page starts.
            yield from ((view, name) for view in _elements(engine, job, lowest, limit + 1))
        else:
            yield view_job(job, last_run), name


def _elements(engine: Engine, job: Job, lowest: int, most: int) -> Iterator[View]:
    assert job.array is not None
    if indices := list(islice(job.array.indices(lowest), most)):
        runs = engine.store.element_runs(job.number, indices[0], indices[-1])
        first_throttled = job.array.first_throttled()
        for index in indices:
            yield view_element(job, index, runs.get(index), first_throttled)


def _view(listed: Listed, element: int | None) -> View:
    job = listed.job
    if element is None or job.array is None:
        return view_job(job, listed.last_run)
    return view_element(job, element, listed.last_run, job.array.first_throttled())


def _row(engine: Engine, caller: Caller, view: View, name: str, full: bool) -> str:
    if not full:
        return brief_row(engine.cluster, view, name)
    spec = engine.spec(view.job.number)
    private = rights.may_change(caller, view.job)
    variables = _variable_list(engine.content(spec.variables_digest), private)
    if not private:
        # Both can hold the values of variables.
        spec = replace(spec, submit_args="", arguments=())
    return full_row(engine.cluster, view, spec, variables)
