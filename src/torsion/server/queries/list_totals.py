"""Answering `ListTotals` and `GetCapacity`, from which the reports of usage are made."""

from msgspec import json

from torsion.model.clock import PERIOD_S
from torsion.protocol.replies import Capacity, Lines
from torsion.protocol.requests import GetCapacity, ListTotals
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
    may_see_all = engine.cluster.server.query_other_jobs or caller.operator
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
    first_end = first_key[0] if first_key else now
    remembered_at = max(min(known_since, first_end), remembered_since(engine.cluster, now))
    since, until = max(request.since, remembered_at), min(request.until, now)
    # A store from release 0.1.0 has jobs from before its capacity was first recorded.
    is_known = since >= known_since or first_end >= known_since - 2 * PERIOD_S
    slot_s = history.slot_seconds(since, until) if is_known and since < until else None
    return Capacity(min(since, until), until, slot_s)
