"""Converting a batch of changes to the rows that each table gets."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import msgpack

from torsion.model.changes import Changes
from torsion.model.job import Job
from torsion.model.run import Run, RunPhase
from torsion.model.totals import Totals
from torsion.store import checksums
from torsion.store.schema import LISTED, LIVE, NO_ELEMENT, UNLISTED

Row = tuple[Any, ...]
# The text of an SQL statement, and its parameters.
Statement = tuple[str, Sequence[object]]
_encode = msgpack.Encoder().encode


def rows_of(changes: Changes) -> dict[str, Sequence[Row]]:
    """Returns the rows to insert or replace, for each table that has any.

    The rows of the history lack their first column, the sequence number, which the commit assigns.
    """
    # A content may already be unused, if its job was altered or purged within the same batch.
    used_digests = content_digests(changes)
    rows_by_table: dict[str, Sequence[Row]] = {
        "objects": _object_rows(changes),
        "jobs": [_job_row(job) for job in changes.jobs.values()],
        "runs": [_run_row(run) for run in changes.runs.values()],
        "specs": [
            (number, spec.name, checksums.encode(spec), spec.script_digest, spec.variables_digest)
            for number, spec in changes.specs.items()
        ],
        "contents": [
            (digest, content)
            for digest, content in changes.contents.items()
            if digest in used_digests
        ],
        "sweep_rows": [
            (table, first_row, values.count(b"\0"), checksums.encode(values))
            for table, first_row, values in changes.row_blocks.values()
        ],
        "sweep_claims": list(changes.table_claims.values()),
        "history": [
            (at, kind.value, number, element_key(element), attempt, detail)
            for at, kind, number, element, attempt, detail in changes.history
        ],
        "totals": [
            totals_row(changes.jobs.get(number) or changes.labelling_jobs[number], period, totals)
            for (period, number), totals in changes.totals.items()
        ],
        "answers": [
            (user, request_id, at, answer)
            for (user, request_id), (at, answer) in changes.answers.items()
        ],
    }
    return {table: rows for table, rows in rows_by_table.items() if rows}


def deleted_objects(changes: Changes) -> list[tuple[str, str]]:
    """Returns the kind and name of each row that the batch deletes from `objects`."""
    deleted = [(kind, name) for kind, name, record in _named_records(changes) if record is None]
    deleted += (key for key, block in changes.array_blocks.items() if block is None)
    if changes.dropped:
        # The same batch may have made a new record in place of an unreadable one.
        changed = {(kind, name) for kind, name, _ in _named_records(changes)}
        deleted += (key for key in changes.dropped if key not in changed)
    return deleted


def content_digests(changes: Changes) -> set[bytes]:
    """Returns the digests of the scripts and variables that the batch's specs refer to."""
    specs = changes.specs.values()
    return {spec.script_digest for spec in specs} | {spec.variables_digest for spec in specs}


def element_key(element: int | None) -> int:
    """Returns the value of the column `element` for an element, or for a job as a whole."""
    return NO_ELEMENT if element is None else element


def totals_row(job: Job, period: int, totals: Totals) -> Row:
    group = job.request_group
    labels = (group.user, group.group, group.account, group.queue, job.purged)
    return (period, job.number, *labels, *totals)


def _object_rows(changes: Changes) -> list[Row]:
    rows: list[Row] = [("cursor", name, cursor) for name, cursor in changes.cursors.items()]
    for (kind, name), block in changes.array_blocks.items():
        if block is not None:
            rows.append((kind, name, checksums.encode(block)))
    if changes.server:
        rows.append(("server", "", _encode(changes.server)))
    if changes.authority:
        rows.append(("authority", "", changes.authority))
    if changes.configuration:
        rows.append(("configuration", "", _encode(changes.configuration)))
    for kind, name, record in _named_records(changes):
        if record is not None:
            rows.append((kind, name, _encode(record)))
    return rows


def _named_records(changes: Changes) -> Iterator[tuple[str, str, object]]:
    """Yields the kind, name and record of each named object. A deleted object's record is None."""
    # The kinds are stored, and `StoreQueries.load` reads them back. Never change one.
    records_by_kind = (
        ("queue", changes.queues),
        ("node", changes.nodes),
        ("token", changes.tokens),
        ("reservation", changes.reservations),
        ("ledger", changes.ledgers),
        ("progress", changes.progress),
        ("litter", changes.pending_deletions),  # Stored under this older name.
        ("api_token", changes.api_tokens),
        ("delivery", changes.deliveries),
        ("release", changes.releases),
        ("damage", changes.damage),
    )
    for kind, records in records_by_kind:
        for name, record in records.items():
            yield kind, name, record


def _job_row(job: Job) -> Row:
    if job.live:
        presence = LIVE
        finished_at = None
    else:
        presence = UNLISTED if job.purged else LISTED
        finished_at = job.modified_at
    record = checksums.encode(job)
    is_array = job.array is not None
    return (
        job.number,
        presence,
        job.request_group.queue,
        job.state.value,
        finished_at,
        record,
        is_array,
    )


def _run_row(run: Run) -> Row:
    is_live = run.phase is not RunPhase.ENDED
    return (run.number, element_key(run.element), run.attempt, is_live, checksums.encode(run))
