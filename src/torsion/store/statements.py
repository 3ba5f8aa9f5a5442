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
_FORGOTTEN = "SELECT number FROM jobs INDEXED BY forgotten_jobs WHERE presence = -1"
_BARE = (
    f"{_FORGOTTEN} AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.number = jobs.number)"
    " AND NOT EXISTS (SELECT 1 FROM history WHERE history.number = jobs.number)"
)
# The jobs that are old enough, and of which no node and no accounting record is still to be heard.
EXPIRED = (
    "SELECT number FROM jobs INDEXED BY past_jobs WHERE presence = 0 AND finished_at < ?"
    " AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.number = jobs.number AND live)"
    " AND NOT EXISTS (SELECT 1 FROM history WHERE history.number = jobs.number AND sequence > ?)"
)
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
_SPECS = (
    "INSERT INTO specs VALUES {} ON CONFLICT (number) DO UPDATE SET name = excluded.name,"
    " record = excluded.record, variables = excluded.variables"
)
_CONTENTS = "INSERT INTO contents VALUES {} ON CONFLICT (digest) DO NOTHING"
_HISTORY = "INSERT INTO history (at, happening, number, element, attempt, detail) VALUES {}"
_ANSWERS = "INSERT INTO answers VALUES {}"


def statements(changes: Changes, most_parameters: int) -> list[Statement]:
    objects = _objects(changes)
    tables: dict[str, Sequence[Row]] = {
        _OBJECTS: [row for row in objects if row[2] is not None],
        _JOBS: [_job_row(job) for job in changes.jobs.values()],
        _RUNS: [_run_row(run) for run in changes.runs.values()],
        _SPECS: [
            (number, spec.name, _encode(spec), spec.script_digest, spec.variables_digest)
            for number, spec in changes.specs.items()
        ],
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
    if changes.configuration:
        rows.append(("configuration", "", _encode(changes.configuration)))
    named = (
        *(("queue", changes.queues), ("node", changes.nodes), ("token", changes.tokens)),
        *(("reservation", changes.reservations), ("ledger", changes.ledgers)),
        *(("progress", changes.progress), ("litter", changes.litter)),
        ("api_token", changes.api_tokens),
    )
    for kind, records in named:
        rows += ((kind, name, record and _encode(record)) for name, record in records.items())
    return rows


def _job_row(job: Job) -> Row:
    finished_at = None if job.live else job.modified_at
    presence = 2 if job.live else int(not job.purged)
    facts = (presence, job.shape.queue, job.state.value, finished_at)
    return (job.number, *facts, _encode(job), job.array is not None)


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
    yield from _pruning(tidying)


def _pruning(tidying: Tidying) -> Iterator[Statement]:
    """A little at a time, for one array may have millions of rows."""
    yield (
        f"UPDATE jobs SET presence = -1 WHERE number IN ({EXPIRED} LIMIT ?)"
        f" AND NOT EXISTS ({_FORGOTTEN})",
        (tidying.forget_jobs_before, tidying.accounted_through, _TIDY_ROWS // 4),
    )
    for table, key in (("runs", "number, element, attempt"), ("history", "sequence")):
        rows = f"SELECT {key} FROM {table} WHERE number IN ({_FORGOTTEN}) LIMIT ?"
        yield f"DELETE FROM {table} WHERE ({key}) IN ({rows})", (_TIDY_ROWS,)
    used = " UNION ".join(
        f"SELECT {column} FROM specs WHERE number IN ({_BARE})"
        for column in ("script", "variables")
    )
    unused = " AND ".join(
        f"NOT EXISTS (SELECT 1 FROM specs WHERE {column} = digest AND number NOT IN ({_BARE}))"
        for column in ("script", "variables")
    )
    yield f"DELETE FROM contents WHERE digest IN ({used}) AND {unused}", ()
    for table in ("specs", "jobs"):
        yield f"DELETE FROM {table} WHERE number IN ({_BARE})", ()
