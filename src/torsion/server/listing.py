"""Answers about jobs, a short page at a time, so that no listing holds up the server."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from math import inf

from msgspec.structs import replace

from torsion.cluster import rights, targets
from torsion.cluster.events import Caller
from torsion.model.job import Job
from torsion.model.ranges import Ranges
from torsion.pbs import errors
from torsion.pbs.ids import parse_destination, parse_id, split_range, with_server
from torsion.server.engine import Engine
from torsion.server.job_rows import Rows
from torsion.server.job_views import View, view_element, view_job
from torsion.store.interface import Listed
from torsion.wire.replies import JobPage, Waited
from torsion.wire.requests import ListJobs

_PAGE_ROWS = {
    "brief": 500,
    "alternate": 200,
    "schedule": 200,
    "facts": 200,
    "script": 1,
} | dict.fromkeys(("full", "document", "diagnosis"), 100)
_PAGE_CHARACTERS = 512 * 1024
_PAGE_NUMBERS = 10_000

# A job's number, and whether it is the whole job or an element.
Awaited = tuple[int, bool]


def list_jobs(engine: Engine, caller: Caller, request: ListJobs, now: float) -> JobPage:
    limit, server = _PAGE_ROWS[request.layout], engine.cluster.server.name
    rows: list[str] = []
    characters = 0
    with engine.store.one_moment():
        found, views, resume = _select(engine, caller, request, now, limit)
        row_of = Rows(engine, caller, request, [listed.job.number for listed in found]).maker()
        for count, view in enumerate(views):
            if count == limit or characters > _PAGE_CHARACTERS:
                return JobPage(rows, (view.job.number, view.element or 0), server)
            if (not request.states or view.state in request.states) and _is_wanted(view, request):
                rows.append(row := row_of(view))
                characters += len(row)
    return JobPage(rows, resume, server)


def look_up(
    engine: Engine, caller: Caller, text: str, now: float, *, purged_too: bool = False
) -> tuple[Listed, int | None]:
    """The job that an id names, listed or not, and the element if it names one."""
    server = engine.cluster.server
    try:
        ref = parse_id(split_range(text)[0], server.name)
        job = engine.remembered(ref.number, now)
        job = targets.named_job(replace(job, purged=False) if job and purged_too else job, ref)
        if not rights.may_see(server, caller, job):
            raise errors.refusal(errors.UNAUTHORIZED)
    except errors.PbsError as error:
        separator = ": " if error.code == errors.BAD_JOB_ID[0] else " "
        named = f"{error.text}{separator}{with_server(text, server.name)}"
        raise errors.PbsError(error.code, named, error.cause) from None
    last_run = engine.store.last_run(job.number, ref.element)
    return Listed(job, engine.spec(job.number).name, last_run), ref.element


def check_wait(engine: Engine, caller: Caller, text: str, now: float) -> tuple[Awaited, Waited]:
    with engine.store.one_moment():
        listed, element = look_up(engine, caller, text, now, purged_too=True)
    outcome = view_of(listed, element).outcome
    waited = Waited(True, outcome.exit_status, outcome.comment) if outcome else Waited(False)
    return (listed.job.number, element is None), waited


def _select(
    engine: Engine, caller: Caller, request: ListJobs, now: float, limit: int
) -> tuple[list[Listed], Iterator[View], tuple[int, int] | None]:
    """The jobs, their views, and where to resume if those run out before the listing does."""
    tests = _tests(engine, request)
    if request.target[:1].isdigit():
        listed, element = look_up(engine, caller, request.target, now)
        job, indices = listed.job, split_range(request.target)[1]
        if not all(test(job) for test in tests):
            return [], iter(()), None
        if element is not None:
            return [listed], iter([view_of(listed, element)]), None
        if job.array and indices:
            chosen = targets.select(job.array, indices)
            return [listed], _elements(engine, listed, chosen, request.resume[1], limit + 1), None
        return [listed], _views(engine, [listed], request, limit), None
    cluster, store, lowest = engine.cluster, engine.store, request.resume[0]
    if queue := parse_destination(request.target, cluster.server.name):
        if queue not in cluster.queues:
            raise errors.refusal(errors.UNKNOWN_QUEUE, detail=f"destination {queue}")
        tests.append(lambda job: job.shape.queue == queue)
    if not cluster.server.query_other_jobs:
        tests.append(lambda job: rights.may_change(caller, job))
    resume = None
    if request.history:
        after = max(now - cluster.remembered_for_s(), request.ended_after - 1)
        if request.ended_after:
            highest = lowest + _PAGE_NUMBERS
            found = store.ended_jobs(lowest, highest, after, limit)
            following = store.number_from(highest + 1)
            resume = None if following is None else (following, 0)
        else:
            found = store.remembered_jobs(lowest, after, limit)
        tests.append(lambda job: not job.purged)
    else:
        found = store.listed_jobs(lowest, now - cluster.longest_listed_s(), limit)
        if any(it.keep_completed is not None for it in cluster.queues.values()):
            kept_s = cluster.listed_for_s
            tests.append(lambda job: job.live or job.modified_at > now - kept_s(job.shape.queue))
    resume = (found[-1].job.number + 1, 0) if len(found) == limit else resume
    for test in tests:
        found = [listed for listed in found if test(listed.job)]
    return found, _views(engine, found, request, limit), resume


def _tests(engine: Engine, request: ListJobs) -> list[Callable[[Job], bool]]:
    tests: list[Callable[[Job], bool]] = []
    if users := {user.partition("@")[0] for user in request.users}:
        tests.append(lambda job: job.shape.user in users)
    if request.groups:
        tests.append(lambda job: job.shape.group in request.groups)
    if request.accounts:
        tests.append(lambda job: job.shape.account in request.accounts)
    if request.executing:
        routes = {name for name, queue in engine.cluster.queues.items() if queue.routes}
        tests.append(lambda job: job.shape.queue not in routes)
    return tests


def _is_wanted(view: View, request: ListJobs) -> bool:
    if request.name and not _is_named(view, request.name):
        return False
    if request.nodes and not _ran_on(view, request.nodes):
        return False
    if not (request.ended_after or request.ended_before):
        return True
    at = view.outcome.at if view.outcome else None
    return at is not None and request.ended_after <= at < (request.ended_before or inf)


def _is_named(view: View, pattern: str) -> bool:
    """An element goes by its own name, which ends in its index, and by its array's."""
    if fnmatchcase(view.name, pattern):
        return True
    return view.element is not None and fnmatchcase(view.name.rpartition("-")[0], pattern)


def _ran_on(view: View, names: list[str]) -> bool:
    """A node may be named without its domain."""
    nodes = [allotment.node for allotment in view.run.allotments] if view.run else []
    return any(node in names or node.partition(".")[0] in names for node in nodes)


def _views(engine: Engine, found: list[Listed], request: ListJobs, limit: int) -> Iterator[View]:
    for listed in found:
        job = listed.job
        if request.elements and job.array:
            lowest = request.resume[1] if job.number == request.resume[0] else 0
            # One more than fits, which tells the caller where the next page starts.
            yield from _elements(engine, listed, job.array.every, lowest, limit + 1)
        else:
            yield view_job(*listed)


def _elements(
    engine: Engine, listed: Listed, positions: Ranges, lowest: int, most: int
) -> Iterator[View]:
    job, array = listed.job, listed.job.array
    assert array is not None
    if indices := list(islice(array.indices(lowest, positions), most)):
        runs = engine.store.element_runs(job.number, indices[0], indices[-1])
        first_throttled = array.first_throttled()
        for index in indices:
            yield view_element(job, listed.name, index, runs.get(index), first_throttled)


def view_of(listed: Listed, element: int | None) -> View:
    job = listed.job
    if element is None or job.array is None:
        return view_job(*listed)
    return view_element(job, listed.name, element, listed.last_run, job.array.first_throttled())
