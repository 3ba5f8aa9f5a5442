"""Finding jobs among all that are remembered, newest first."""

from collections.abc import Iterator

from msgspec import json

from torsion.model.resource_request import RequestGroup
from torsion.pbs.escaping import is_number
from torsion.protocol.replies import Lines
from torsion.protocol.requests import SearchJobs
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.commit.engine import Engine
from torsion.server.queries import job_view
from torsion.server.queries.job_info import facts_of
from torsion.server.queries.list_jobs import (
    BATCH_NUMBERS,
    FIRST_BATCH_JOBS,
    LARGEST_BATCH_JOBS,
    remembered_since,
)
from torsion.server.queries.page_budget import PageBudget
from torsion.store.interface import ListedJob, SearchFilter

_PAGE_STEPS = 250  # Each job that is found is a step, and so is each batch.


def search(engine: Engine, caller: Caller, request: SearchJobs, now: float) -> Lines:
    cluster, store = engine.cluster, engine.store
    oldest_at = remembered_since(cluster, now)
    budget, lines = PageBudget(_PAGE_STEPS), list[str]()
    known: dict[RequestGroup, str] = {}
    with store.one_moment():
        for found, resume in _batches(engine, caller, request):
            shown = [
                listed
                for listed in found
                if permissions.may_see(cluster.server, caller, listed.job)
                and (
                    listed.job.live
                    or (listed.job.modified_at > oldest_at and not listed.job.purged)
                )
            ]
            specs = store.specs([listed.job.number for listed in shown])
            for listed in shown:
                if len(lines) == request.limit or (lines and budget.is_spent):
                    return Lines(lines, listed.job.number)
                view = job_view.view_job(*listed)
                reason = job_view.comment(cluster, view, known)
                facts = facts_of(cluster, view, specs[listed.job.number], reason)
                lines.append(json.encode(facts).decode())
                budget.spend(len(lines[-1]))
            budget.spend()
            if len(lines) == request.limit or budget.is_spent:
                return Lines(lines, resume)
    return Lines(lines, None)


def _batches(
    engine: Engine, caller: Caller, request: SearchJobs
) -> Iterator[tuple[list[ListedJob], int | None]]:
    """Each batch of jobs comes with the highest number that is still to be looked at."""
    cluster, store, text = engine.cluster, engine.store, request.text
    sees_all = cluster.server.query_other_jobs or caller.operator
    sieve = SearchFilter(
        text, request.states, request.user or ("" if sees_all else caller.user), request.queue
    )
    unfinished = bool(request.states) and "C" not in request.states
    newest = cluster.server.next_job_number - 1
    highest: int | None = newest if request.resume is None else min(newest, request.resume)
    digits = text.partition(".")[0].partition("[")[0]
    named = int(digits) if is_number(digits) else None
    if named is not None and request.resume is None:
        any_name = sieve._replace(text="")
        found = store.search(any_name, named, named, 1)
        yield [listed for listed in found if _passes(listed, any_name)], store.number_up_to(newest)
    size = FIRST_BATCH_JOBS
    while highest is not None:
        lowest = max(0, highest - BATCH_NUMBERS + 1)
        found = store.search(sieve, lowest, highest, size)
        if len(found) == size:
            lowest = found[-1].job.number
        highest = store.number_up_to(lowest - 1, listed=unfinished)
        found = [listed for listed in found if listed.job.number != named]
        yield [listed for listed in found if _passes(listed, sieve)], highest
        size = min(2 * size, LARGEST_BATCH_JOBS)


def _passes(listed: ListedJob, sieve: SearchFilter) -> bool:
    shape, text = listed.job.shape, sieve.text
    named = text.lower() in listed.name.lower() or text in (shape.user, shape.account)
    return named and sieve.user in ("", shape.user)
