"""Adding up the usage of the jobs that have ended, for `Client.usage`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from msgspec import json

from torsion.client.api_session import Ask
from torsion.model.clock import PERIOD_S
from torsion.model.totals import Credentials, Totals
from torsion.protocol.api_types import Job, UsageKey, UsageReport, UsageRow

# The end of a span of time that has none.
FOR_EVER = PERIOD_S * 2**24
Sums = Iterable[tuple[Credentials, Totals]]
# Given two times, this returns the sums over what ended between them.
ReadSums = Callable[[float, float], Sums]


class _Span(NamedTuple):
    month: str | None
    since: float
    until: float


def make_report(
    ask: Ask,
    read_sums: ReadSums,
    by: Sequence[UsageKey],
    since: float,
    until: float,
    zone: tzinfo | None,
) -> UsageReport:
    """Returns rows in order of month, and within a month with the most core-hours first."""

    def capacity(start: float, end: float) -> Any:
        return ask({"type": "capacity", "since": start, "until": end})

    whole = capacity(since, until)
    spans = [_Span(None, since, until)]
    if "month" in by:
        spans = list(_months(since, until, whole["since"], whole["until"], zone))
    keys = [key for key in by if key != "month"]
    rows = []
    total = Totals()
    for span in spans:
        capacity_s = (capacity(span.since, span.until) if span.month else whole)["slot_s"]
        by_names: dict[tuple[str, ...], Totals] = defaultdict(Totals)
        if not keys:
            by_names[()] = Totals()  # A month without jobs still gets its row.
        for credentials, totals in read_sums(span.since, span.until):
            names = tuple(getattr(credentials, key) for key in keys)
            by_names[names] = by_names[names].plus(totals)
            total = total.plus(totals)
        for names in sorted(by_names, key=lambda names: (-by_names[names].slot_s, names)):
            labels = dict(zip(keys, names, strict=True))
            rows.append(_row(by_names[names], capacity_s, month=span.month, **labels))
    return UsageReport(whole["since"], whole["until"], rows, _row(total, whole["slot_s"]))


def stored_sums(ask: Ask, since: float, until: float) -> Sums:
    """Reads the sums that the store keeps. Both times must be at the start of a period."""
    period: int | None = int(since)
    number = 0
    while period is not None:
        reply = ask({"type": "totals", "since": period, "until": int(until), "from_number": number})
        for line in reply["lines"]:
            yield json.decode(line, type=tuple[Credentials, Totals])
        period, number = reply["resume"], reply["resume_index"]


def only(wanted: Sequence[list[str]], sums: Sums) -> Sums:
    """Filters the sums. `wanted` has a list for each credential, which is empty to allow any."""
    for credentials, totals in sums:
        if all(name in names or not names for name, names in zip(credentials, wanted, strict=True)):
            yield credentials, totals


def sums_of_jobs(jobs: Iterable[Job]) -> Sums:
    """Works the sums out from a history, as `model.totals.of_run` does from the stored runs."""
    for job in jobs:
        count = job.elements.total if job.elements else 1
        all_attempts_s = job.walltime_s + job.retried_walltime_s
        memory_s = job.walltime_s if job.memory_limit_bytes and job.peak_memory_bytes else 0.0
        totals = Totals(
            succeeded=count if job.outcome == "succeeded" else 0,
            failed=count if job.outcome == "failed" else 0,
            deleted=count if job.outcome == "deleted" else 0,
            started=int(job.started_at is not None),
            waited_s=max(0.0, job.started_at - job.submitted_at) if job.started_at else 0.0,
            slot_s=job.slots * all_attempts_s,
            cpu_s=job.cpu_s + job.retried_cpu_s,
            gpu_s=job.gpus * all_attempts_s,
            used_byte_s=job.peak_memory_bytes * memory_s,
            requested_byte_s=(job.memory_limit_bytes or 0) * memory_s,
        )
        yield Credentials(job.user, job.group, job.account, job.queue), totals


def _months(
    since: float, until: float, first_at: float, last_at: float, zone: tzinfo | None
) -> Iterator[_Span]:
    """Yields the months from `first_at` to `last_at`, cut off at `since` and `until`."""
    first_day = datetime.fromtimestamp(first_at, zone)
    start = datetime(first_day.year, first_day.month, 1, tzinfo=zone)
    while start.timestamp() < last_at:
        end = (start + timedelta(days=31)).replace(day=1)
        yield _Span(f"{start:%Y-%m}", max(since, start.timestamp()), min(until, end.timestamp()))
        start = end


def _row(totals: Totals, capacity_s: float | None, **labels: str | None) -> UsageRow:
    return UsageRow(
        **labels,
        jobs=totals.succeeded + totals.failed + totals.deleted,
        succeeded=totals.succeeded,
        failed=totals.failed,
        deleted=totals.deleted,
        core_hours=totals.slot_s / 3600,
        cpu_efficiency=_ratio(totals.cpu_s, totals.slot_s),
        memory_efficiency=_ratio(totals.used_byte_s, totals.requested_byte_s),
        gpu_hours=totals.gpu_s / 3600,
        mean_wait_s=_ratio(totals.waited_s, totals.started),
        capacity_core_hours=None if capacity_s is None else capacity_s / 3600,
        utilisation=_ratio(totals.slot_s, capacity_s),
    )


def _ratio(part: float, whole: float | None) -> float | None:
    return part / whole if whole else None
