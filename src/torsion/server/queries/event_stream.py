"""The history as a stream of events."""

from typing import cast

from msgspec import json

from torsion.model.changes import HistoryKind
from torsion.model.job import Job
from torsion.pbs.escaping import one_line
from torsion.protocol.api_types import Event, EventKind
from torsion.protocol.replies import Lines
from torsion.protocol.requests import FollowEvents
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.rules.state import Cluster
from torsion.server.commit.engine import Engine
from torsion.server.queries.history_batches import entries_after
from torsion.server.queries.list_jobs import look_up
from torsion.server.queries.page_budget import PageBudget
from torsion.store.interface import Told

_PAGE_ENTRIES = 500


def follow(engine: Engine, caller: Caller, request: FollowEvents, now: float) -> Lines:
    """`resume` is how far it has looked, which may be beyond the last event that it may show."""
    cluster, store, resume = engine.cluster, engine.store, request.after
    with store.one_moment():
        named = None
        if request.job:
            named = look_up(engine, caller, request.job, now, purged_too=True)
        if resume is None:
            return Lines([], store.last_sequence())
        if named:
            entries = entries_after(store, resume, named[0].job.number, named[1])
        else:
            entries = entries_after(store, resume)
        budget, lines = PageBudget(_PAGE_ENTRIES), []
        jobs: dict[int, Job | None] = {}
        for told in entries:
            if budget.is_spent:
                break
            resume, entry, _ = told
            if entry.number not in jobs:
                live = cluster.jobs.get(entry.number)
                jobs[entry.number] = live or engine.array_cache.job(entry.number)
            job = jobs[entry.number]
            is_event = entry.happening is not HistoryKind.MAIL_DUE
            if job and is_event and permissions.may_see(cluster.server, caller, job):
                lines.append(json.encode(_event(cluster, job, told)).decode())
            budget.spend()
    return Lines(lines, resume)


def _event(cluster: Cluster, job: Job, told: Told) -> Event:
    sequence, entry, run = told
    happening = entry.happening
    kind = cast(EventKind, happening.name.lower() if happening.accounted else "noted")
    outcome = run.outcome if run and happening is HistoryKind.ENDED else None
    job_id, status = cluster.job_id(job, entry.element), outcome.exit_status if outcome else None
    return Event(sequence, entry.at, kind, job_id, one_line(entry.detail), status)
