"""The routes that list and add up the jobs that have ended."""

from io import StringIO
from itertools import islice
from typing import Annotated
from zoneinfo import ZoneInfo

from litestar import get
from litestar.exceptions import ClientException
from litestar.params import QueryParameter
from msgspec import Struct
from msgspec.structs import asdict

from torsion.client import spreadsheet
from torsion.client.api_arguments import parse_cursor
from torsion.pbs.ids import index_in, number_in
from torsion.protocol.api_types import Job, UsageKey, UsageReport
from torsion.web.routes.parameters import (
    BLOCKING,
    Client,
    Flag,
    JobCursor,
    Limit,
    ShortText,
    Timestamp,
)


class HistoryPage(Struct):
    """One page of ended jobs. Its cursor has the form NUMBER-INDEX."""

    items: list[Job]
    next: str | None


@get("/history", **BLOCKING)
def list_history(
    client: Client,
    since: Timestamp = 0,
    until: Timestamp = 0,
    user: ShortText = "",
    name: ShortText = "",
    node: ShortText = "",
    job: ShortText = "",
    failed: Flag = False,
    deleted: Flag = False,
    with_reruns: Flag = False,
    limit: Limit = 100,
    cursor: JobCursor = None,
) -> HistoryPage:
    """Lists the jobs and elements that have ended, oldest first. `name` is a shell pattern.

    `job` selects one job or array. The elements of a sweep come with their rows.
    """
    number, index = parse_cursor(cursor or "0-0")
    jobs = client.history(
        since=since,
        until=until,
        users=[user] if user else [],
        name=name,
        nodes=[node] if node else [],
        first=(number, index),
        job_id=job,
        failed=failed,
        deleted=deleted,
        with_reruns=with_reruns,
    )
    found = list(islice(jobs, limit + 1))
    if len(found) <= limit:
        return HistoryPage(found, None)
    next_id = found[limit].id
    return HistoryPage(found[:limit], f"{number_in(next_id)}-{index_in(next_id) or 0}")


_DEFAULT_KEYS: list[UsageKey] = ["user"]
Keys = Annotated[list[UsageKey] | None, QueryParameter()]
TimeZone = Annotated[
    str, QueryParameter(max_length=64, description="The zone of the months, such as Asia/Tokyo")
]


@get("/usage", **BLOCKING)
def get_usage(
    client: Client,
    by: Keys = None,
    since: Timestamp = 0,
    until: Timestamp = 0,
    time_zone: TimeZone = "",
) -> UsageReport:
    """Adds up the jobs and elements that have ended, as `torsion usage` does. `by` may repeat."""
    return client.usage(by or _DEFAULT_KEYS, since=since, until=until, time_zone=_zone(time_zone))


@get("/usage.csv", media_type="text/csv", **BLOCKING)
def export_usage(
    client: Client,
    by: Keys = None,
    since: Timestamp = 0,
    until: Timestamp = 0,
    time_zone: TimeZone = "",
) -> str:
    """Returns the same rows as CSV, as `torsion usage --csv` prints them."""
    keys = by or _DEFAULT_KEYS
    report = client.usage(keys, since=since, until=until, time_zone=_zone(time_zone))
    text = StringIO()
    spreadsheet.write_csv(text, (*keys, *spreadsheet.USAGE_FIGURES), map(asdict, report.rows))
    return text.getvalue()


def _zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name) if name else None
    except (KeyError, ValueError, OSError):
        raise ClientException(f"There is no time zone {name!r}") from None


HANDLERS = [list_history, get_usage, export_usage]
