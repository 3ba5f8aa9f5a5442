"""Answering `SearchJobs`: finding jobs among all that are remembered, newest first."""

from collections.abc import Iterator

from msgspec import json

from torsion.model.job import Job
from torsion.pbs.escaping import is_number
from torsion.protocol.replies import Lines
from torsion.protocol.requests import SearchJobs
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.commit.engine import Engine
from torsion.server.queries import job_view
from torsion.server.queries.find_job import remembered_since
from torsion.server.queries.job_info import job_info
from torsion.server.queries.page_budget import (
    FIRST_READ_JOBS,
    MAX_READ_JOBS,
    NUMBERS_PER_SCAN,
    PageBudget,
)
from torsion.store.interface import ListedJob, SearchFilter

_PAGE_STEPS = 250  # Each job that is found is a step, and so is each read from the store.


def search_jobs(engine: Engine, caller: Caller, request: SearchJobs, now: float) -> Lines:
    """Returns one page of matches. `resume` is the highest job number that is still to search."""
    cluster = engine.cluster
    oldest_at = remembered_since(cluster, now)

    def is_shown(job: Job) -> bool:
        is_remembered = job.live or (job.modified_at > oldest_at and not job.purged)
        return is_remembered and permissions.may_see(cluster.server, caller, job)

    budget = PageBudget(_PAGE_STEPS)
    lines: list[str] = []
    reasons: job_view.ReasonCache = {}
    with engine.store.one_moment():
        for matches, resume in _read_matches(engine, caller, request):
            shown = [listed for listed in matches if is_shown(listed.job)]
            specs = engine.store.specs([listed.job.number for listed in shown])
            for listed in shown:
                if len(lines) == request.limit or (lines and budget.is_spent):
                    return Lines(lines, listed.job.number)
                view = job_view.view_job(*listed)
                comment = job_view.comment(cluster, view, reasons)
                info = job_info(cluster, view, specs[listed.job.number], comment)
                line = json.encode(info).decode()
                lines.append(line)
                budget.spend(len(line))
            budget.spend()
            if len(lines) == request.limit or budget.is_spent:
                return Lines(lines, resume)
    return Lines(lines, None)


def _read_matches(
    engine: Engine, caller: Caller, request: SearchJobs
) -> Iterator[tuple[list[ListedJob], int | None]]:
    """Yields a few matches at a time, each time with the highest number that is still to search."""
    store = engine.store
    server = engine.cluster.server
    may_see_all = server.query_other_jobs or caller.operator
    user = request.user or ("" if may_see_all else caller.user)
    criteria = SearchFilter(request.text, request.states, user, request.queue)
    only_unfinished = bool(request.states) and "C" not in request.states
    newest = server.next_job_number - 1

    # If the text is a job's id, that job comes first, whatever its name is.
    digits = request.text.partition(".")[0].partition("[")[0]
    named_number = int(digits) if is_number(digits) else None
    if named_number is not None and request.resume is None:
        any_name = criteria._replace(text="")
        candidates = store.search(any_name, named_number, named_number, 1)
        matches = [listed for listed in candidates if _is_match(listed, any_name)]
        yield matches, store.number_up_to(newest)

    highest: int | None = newest if request.resume is None else min(newest, request.resume)
    limit = FIRST_READ_JOBS
    while highest is not None:
        lowest = max(0, highest - NUMBERS_PER_SCAN + 1)
        candidates = store.search(criteria, lowest, highest, limit)
        if len(candidates) == limit:
            lowest = candidates[-1].job.number
        highest = store.number_up_to(lowest - 1, listed=only_unfinished)
        matches = [
            listed
            for listed in candidates
            if listed.job.number != named_number and _is_match(listed, criteria)
        ]
        yield matches, highest
        limit = min(2 * limit, MAX_READ_JOBS)


def _is_match(listed: ListedJob, criteria: SearchFilter) -> bool:
    """Tests a candidate exactly, because the store's search may return too many."""
    group = listed.job.request_group
    text = criteria.text
    has_text = text.lower() in listed.name.lower() or text in (group.user, group.account)
    return has_text and criteria.user in ("", group.user)
