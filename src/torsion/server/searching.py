"""Finding jobs among all that are remembered, newest first."""

from msgspec import json

from torsion.cluster import rights
from torsion.cluster.events import Caller
from torsion.model.request import Shape
from torsion.pbs.text import is_number
from torsion.server import job_views
from torsion.server.engine import Engine
from torsion.server.job_facts import facts_of
from torsion.store.interface import Listed, Sieve
from torsion.wire.replies import Lines
from torsion.wire.requests import Search

# A page looks at no more numbers than this, so that a rare word holds up nobody.
_PAGE_NUMBERS = 10_000


def search(engine: Engine, caller: Caller, request: Search, now: float) -> Lines:
    cluster, store, text = engine.cluster, engine.store, request.text
    newest = cluster.server.next_job_number - 1
    highest = newest if request.resume is None else min(newest, request.resume)
    sees_all = cluster.server.query_other_jobs or caller.operator
    sieve = Sieve(
        text, request.states, request.user or ("" if sees_all else caller.user), request.queue
    )
    with store.one_moment():
        lowest = max(0, highest - _PAGE_NUMBERS + 1)
        found = store.search(sieve, lowest, highest, request.limit)
        if len(found) == request.limit:
            lowest = found[-1].job.number
        found = [it for it in found if _passes(it, sieve)]
        if is_number(number := text.partition(".")[0].partition("[")[0]):
            found = [it for it in found if it.job.number != int(number)]
            if request.resume is None:
                sieve = sieve._replace(text="")
                named = store.search(sieve, int(number), int(number), 1)
                found = [it for it in named if _passes(it, sieve)] + found
        oldest_at = now - cluster.remembered_for_s()
        found = [
            it
            for it in found
            if rights.may_see(cluster.server, caller, it.job)
            and (it.job.live or (it.job.modified_at > oldest_at and not it.job.purged))
        ]
        if len(found) > request.limit:
            lowest = found.pop().job.number + 1
        specs = store.specs([it.job.number for it in found])
        known: dict[Shape, str] = {}
        views = [job_views.view_job(*it) for it in found]
        rows = [
            facts_of(cluster, it, specs[it.job.number], job_views.comment(cluster, it, known))
            for it in views
        ]
        resume = store.number_up_to(lowest - 1)
    return Lines([json.encode(it).decode() for it in rows], resume)


def _passes(listed: Listed, sieve: Sieve) -> bool:
    shape, text = listed.job.shape, sieve.text
    named = text.lower() in listed.name.lower() or text in (shape.user, shape.account)
    return named and sieve.user in ("", shape.user)
