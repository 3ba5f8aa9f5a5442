"""Answering `ListTotals` and `GetCapacity`, from which the reports of usage are made."""

from msgspec import json

from torsion.model.clock import period_of
from torsion.protocol.replies import Capacity, Lines
from torsion.protocol.requests import GetCapacity, ListTotals
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.capacity_history import CapacityHistory
from torsion.server.commit.engine import Engine
from torsion.server.queries.find_job import remembered_since

_PAGE_ROWS = 2000


def list_totals(engine: Engine, caller: Caller, request: ListTotals) -> Lines:
    """Returns one page of sums. Each line has a `Credentials` and its `Totals`, as JSON."""
    first = (request.since, request.from_number)
    with engine.store.one_moment():
        sums, next_key = engine.store.totals_from(first, request.until, _PAGE_ROWS)
    may_see_all = permissions.may_see_all(engine.cluster.server, caller)
    lines = [
        json.encode((credentials, totals)).decode()
        for credentials, totals in sums.items()
        if may_see_all or credentials.user == caller.user
    ]
    return Lines(lines, *next_key) if next_key else Lines(lines)


def get_capacity(
    engine: Engine, history: CapacityHistory, request: GetCapacity, now: float
) -> Capacity:
    """Returns the capacity in the part of a period for which ended jobs are remembered."""
    known_since = history.known_since or now
    first_key = engine.store.first_totals_key(0)
    # A store from release 0.1.0 has jobs from before its capacity was first recorded.
    has_earlier_jobs = first_key is not None and first_key[0] < period_of(known_since)
    began_at = first_key[0] if first_key and has_earlier_jobs else known_since
    since = max(request.since, began_at, remembered_since(engine.cluster, now))
    until = min(request.until, now)
    slot_s = history.slot_seconds(since, until) if known_since <= since < until else None
    return Capacity(min(since, until), until, slot_s)
