"""The history as a stream of events."""

from typing import cast

from msgspec import json

from torsion.cluster import rights
from torsion.cluster.events import Caller
from torsion.model.job import Job
from torsion.model.records import Happening
from torsion.pbs.text import one_line
from torsion.server.engine import Engine
from torsion.server.listing import look_up
from torsion.wire.facts import Event, EventKind
from torsion.wire.replies import Lines
from torsion.wire.requests import Follow

_PAGE_ENTRIES = 500


def follow(engine: Engine, caller: Caller, request: Follow, now: float) -> Lines:
    """`resume` is how far it has looked, which may be beyond the last event that it may show."""
    cluster, store = engine.cluster, engine.store
    with store.one_moment():
        named = look_up(engine, caller, request.job, now, purged_too=True) if request.job else None
        if request.after is None:
            return Lines([], store.last_sequence())
        if named:
            page = store.history_of(named[0].job.number, named[1], request.after, _PAGE_ENTRIES)
        else:
            page = store.history(request.after, _PAGE_ENTRIES)
        jobs: dict[int, Job | None] = {it.number: None for _, it, _ in page}
        jobs = {number: cluster.jobs.get(number) or store.job(number) for number in jobs}
    lines = []
    for sequence, entry, run in page:
        job, happening = jobs[entry.number], entry.happening
        if (
            job
            and happening is not Happening.MAIL_DUE
            and rights.may_see(cluster.server, caller, job)
        ):
            kind = cast(EventKind, happening.name.lower() if happening.accounted else "noted")
            outcome = run.outcome if run and happening is Happening.ENDED else None
            job_id, status = (
                cluster.job_id(job, entry.element),
                outcome.exit_status if outcome else None,
            )
            event = Event(sequence, entry.at, kind, job_id, one_line(entry.detail), status)
            lines.append(json.encode(event).decode())
    return Lines(lines, page[-1][0] if page else request.after)
