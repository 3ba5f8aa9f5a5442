"""A batch of changes as the rows of each table."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import msgpack

from torsion.model.changes import Changes
from torsion.model.job import Job
from torsion.model.run import Run, RunPhase
from torsion.store import checksums
from torsion.store.schema import NO_ELEMENT

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[object]]
_encode = msgpack.Encoder().encode


def rows_of(changes: Changes) -> dict[str, Sequence[Row]]:
    """By table, for those that have any. The history's have no sequence numbers yet."""
    # A job may have been altered or purged in the very batch that brought it.
    used = used_by(changes)
    tables: dict[str, Sequence[Row]] = {
        "objects": _objects(changes),
        "jobs": [_job_row(job) for job in changes.jobs.values()],
        "runs": [_run_row(run) for run in changes.runs.values()],
        "specs": [
            (number, spec.name, checksums.encode(spec), spec.script_digest, spec.variables_digest)
            for number, spec in changes.specs.items()
        ],
        "contents": [row for row in changes.contents.items() if row[0] in used],
        "history": [
            (at, happening.value, number, element_key(element), attempt, detail)
            for at, happening, number, element, attempt, detail in changes.history
        ],
        "answers": [(*key, *answer) for key, answer in changes.answers.items()],
    }
    return {table: rows for table, rows in tables.items() if rows}


def deleted_objects(changes: Changes) -> list[tuple[str, str]]:
    deleted = [(kind, name) for kind, name, record in _named(changes) if record is None]
    deleted += (key for key, block in changes.array_blocks.items() if block is None)
    return deleted + _still_dropped(changes)


def used_by(changes: Changes) -> set[bytes]:
    """The digests of its jobs' scripts and variables."""
    specs = changes.specs.values()
    return {spec.script_digest for spec in specs} | {spec.variables_digest for spec in specs}


def element_key(element: int | None) -> int:
    return NO_ELEMENT if element is None else element


def _objects(changes: Changes) -> list[Row]:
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
    return rows + [
        (kind, name, _encode(it)) for kind, name, it in _named(changes) if it is not None
    ]


def _named(changes: Changes) -> Iterator[tuple[str, str, object]]:
    named = (
        *(("queue", changes.queues), ("node", changes.nodes), ("token", changes.tokens)),
        *(("reservation", changes.reservations), ("ledger", changes.ledgers)),
        *(("progress", changes.progress), ("litter", changes.litter)),
        ("api_token", changes.api_tokens),
        ("delivery", changes.deliveries),
        ("release", changes.releases),
        ("damage", changes.damage),
    )
    for kind, records in named:
        for name, record in records.items():
            yield kind, name, record


def _still_dropped(changes: Changes) -> list[tuple[str, str]]:
    """A record of the same name may have been made since, in the same batch."""
    if not changes.dropped:
        return []
    written = {(kind, name) for kind, name, _ in _named(changes)}
    return [key for key in changes.dropped if key not in written]


def _job_row(job: Job) -> Row:
    finished_at = None if job.live else job.modified_at
    presence = 2 if job.live else int(not job.purged)
    facts = (presence, job.shape.queue, job.state.value, finished_at)
    return (job.number, *facts, checksums.encode(job), job.array is not None)


def _run_row(run: Run) -> Row:
    live = run.phase is not RunPhase.ENDED
    return (run.number, element_key(run.element), run.attempt, live, checksums.encode(run))
