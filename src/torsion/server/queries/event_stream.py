"""Answering `FollowEvents`: the history as a stream of events, for the APIs."""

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
from torsion.server.queries.find_job import find_job
from torsion.server.queries.job_history import entries_after
from torsion.server.queries.page_budget import PageBudget
from torsion.store.interface import HistoryRow

_PAGE_EVENTS = 500


def follow_events(engine: Engine, caller: Caller, request: FollowEvents, now: float) -> Lines:
    """Returns one page of events.

    The reply's `resume` says how far the history was read. That may be beyond the last event in the
    page, because the caller may not be allowed to see the later ones.
    """
    cluster = engine.cluster
    store = engine.store
    resume = request.after
    with store.one_moment():
        number = element = None
        if request.job:
            listed, element = find_job(engine, caller, request.job, now, include_purged=True)
            number = listed.job.number
        if resume is None:
            return Lines([], store.last_sequence())
        budget = PageBudget(_PAGE_EVENTS)
        lines = []
        jobs: dict[int, Job | None] = {}
        for history_entry in entries_after(store, resume, number, element):
            if budget.is_spent:
                break
            resume, entry, _ = history_entry
            if entry.number not in jobs:
                in_memory = cluster.jobs.get(entry.number)
                jobs[entry.number] = in_memory or engine.array_cache.job(entry.number)
            job = jobs[entry.number]
            is_event = entry.kind is not HistoryKind.MAIL_DUE
            if job and is_event and permissions.may_see(cluster.server, caller, job):
                lines.append(json.encode(_as_event(cluster, job, history_entry)).decode())
            budget.spend()
    return Lines(lines, resume)


def _as_event(cluster: Cluster, job: Job, history_entry: HistoryRow) -> Event:
    sequence, entry, run = history_entry
    kind = entry.kind
    event_kind = cast(EventKind, kind.name.lower() if kind.accounted else "noted")
    exit_status = None
    if kind is HistoryKind.ENDED and run and run.outcome:
        exit_status = run.outcome.exit_status
    job_id = cluster.job_id(job, entry.element)
    return Event(sequence, entry.at, event_kind, job_id, one_line(entry.detail), exit_status)
