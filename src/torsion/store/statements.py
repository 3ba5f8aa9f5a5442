"""A batch of changes as a few multi-row statements.

The committing thread must win back the GIL after each statement, which takes milliseconds beside
a busy event loop. So the number of statements must not grow with the number of rows.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec import msgpack

from torsion.model.job import Job
from torsion.model.records import Changes, Tidying
from torsion.model.run import Run, RunPhase
from torsion.store.schema import NO_ELEMENT

Row = tuple[object, ...]
Statement = tuple[str, Sequence[object]]

# Larger batches are cut to these sizes, so that a few prepared statements serve them all.
_ROW_COUNTS = (256, 64, 16)
_TIDY_ROWS = 2000
_encode = msgpack.Encoder().encode

_OBJECTS = (
    "INSERT INTO objects VALUES {} ON CONFLICT (kind, name) DO UPDATE SET record = excluded.record"
)
_JOBS = (
    "INSERT INTO jobs VALUES {} ON CONFLICT (number) DO UPDATE SET presence = excluded.presence,"
    " queue = excluded.queue, state = excluded.state, finished_at = excluded.finished_at,"
    " record = excluded.record"
)
_RUNS = (
    "INSERT INTO runs VALUES {} ON CONFLICT (number, element, attempt)"
    " DO UPDATE SET live = excluded.live, record = excluded.record"
)
_SPECS = "INSERT INTO specs VALUES {}"
_CONTENTS = "INSERT INTO contents VALUES {} ON CONFLICT (digest) DO NOTHING"
_HISTORY = "INSERT INTO history (at, happening, number, element, attempt, detail) VALUES {}"
_ANSWERS = "INSERT INTO answers VALUES {}"


def statements(changes: Changes, most_parameters: int) -> list[Statement]:
    objects = _objects(changes)
    tables: dict[str, Sequence[Row]] = {
        _OBJECTS: [row for row in objects if row[2] is not None],
        _JOBS: [_job_row(job) for job in changes.jobs.values()],
        _RUNS: [_run_row(run) for run in changes.runs.values()],
        _SPECS: [(number, spec.name, _encode(spec)) for number, spec in changes.specs.items()],
        _CONTENTS: list(changes.contents.items()),
        _HISTORY: [
            (at, happening.value, number, element_key(element), attempt, detail)
            for at, happening, number, element, attempt, detail in changes.history
        ],
        _ANSWERS: [(*key, *answer) for key, answer in changes.answers.items()],
    }
    found: list[Statement] = []
    for template, rows in tables.items():
        if rows:
            found += _inserts(template, rows, most_parameters)
    deleted = (row[:2] for row in objects if row[2] is None)
    found += (("DELETE FROM objects WHERE kind = ? AND name = ?", key) for key in deleted)
    if changes.tidying:
        found += _tidying(changes.tidying)
    return found


def element_key(element: int | None) -> int:
    return NO_ELEMENT if element is None else element


def _objects(changes: Changes) -> list[Row]:
    rows: list[Row] = [("cursor", name, cursor) for name, cursor in changes.cursors.items()]
    if changes.server:
        rows.append(("server", "", _encode(changes.server)))
    if changes.authority:
        rows.append(("authority", "", changes.authority))
    named = (("queue", changes.queues), ("node", changes.nodes), ("token", changes.tokens))
    for kind, records in named:
        rows += ((kind, name, record and _encode(record)) for name, record in records.items())
    return rows


def _job_row(job: Job) -> Row:
    finished_at = None if job.live else job.modified_at
    presence = 2 if job.live else 1
    return (job.number, presence, job.shape.queue, job.state.value, finished_at, _encode(job))


def _run_row(run: Run) -> Row:
    live = int(run.phase is not RunPhase.ENDED)
    return (run.number, element_key(run.element), run.attempt, live, _encode(run))


def _inserts(template: str, rows: Sequence[Row], most_parameters: int) -> Iterator[Statement]:
    width = len(rows[0])
    placeholders = f"({','.join('?' * width)})"
    start = 0
    while start < len(rows):
        most = min(len(rows) - start, most_parameters // width)
        count = most if most <= 16 else next(count for count in _ROW_COUNTS if count <= most)
        values = ",".join([placeholders] * count)
        yield template.format(values), list(chain.from_iterable(rows[start : start + count]))
        start += count


def _tidying(tidying: Tidying) -> Iterator[Statement]:
    yield (
        "UPDATE jobs SET presence = 0 WHERE number IN"
        " (SELECT number FROM jobs WHERE presence = 1 AND finished_at < ? LIMIT ?)",
        (tidying.unlist_before, _TIDY_ROWS),
    )
    yield (
        "DELETE FROM answers WHERE rowid IN (SELECT rowid FROM"
        " (SELECT rowid, at FROM answers ORDER BY rowid LIMIT ?) WHERE at < ?)",
        (_TIDY_ROWS, tidying.forget_answers_before),
    )
