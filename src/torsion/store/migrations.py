"""The statements that bring a store of an older format up to the current format.

The records of runs are not rewritten. `format_3_runs` converts each one when it is read.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import msgpack

from torsion.model.job import Job, JobSpec
from torsion.model.job_array import DELETED_WHILE_WAITING, Cancellation
from torsion.model.outcome_kind import OutcomeKind, kind_of
from torsion.model.run import Run, RunPhase
from torsion.model.scheduler_records import SchedulerConfig
from torsion.scheduler.config.keys import parser_of, split_key
from torsion.store import checksums, format_3_runs, substitutes
from torsion.store.decoding import UNREADABLE
from torsion.store.erasing import without_private_parts
from torsion.store.interface import StoreError
from torsion.store.rows import Statement, totals_row
from torsion.store.schema import COLUMNS, IS_REMEMBERED, NO_ELEMENT, placeholders
from torsion.store.totals import totals_from_records

log = logging.getLogger(__name__)

# The format of release 0.1.0.
_OLDEST_RELEASED_FORMAT = 3
_PAGE_ROWS = 1000

_decode_job = checksums.decoder(Job)
_decode_run = checksums.decoder(Run, format_3_runs.decode)

# Runs a query within the migration's transaction, and returns its rows.
Query = Callable[[str, Sequence[object]], list[Any]]


def migration_statements(title: str, version: int, query: Query) -> Iterator[Statement]:
    """Yields the statements that migrate a store from that format, on either database.

    The caller must run them in one transaction, and run each before it asks for the next.
    """
    if version < _OLDEST_RELEASED_FORMAT:
        raise StoreError(f"{title} has format {version}, which no release of Torsion wrote")
    for step in _STEPS[version - _OLDEST_RELEASED_FORMAT :]:
        yield from step(query)


def _from_format_3(query: Query) -> Iterator[Statement]:
    yield from _replace_cached_logins(query)
    yield from _drop_unparsable_policy(query)
    yield from _erase_purged_jobs(query)
    yield from _list_unsuccessful_elements(query)
    yield from add_up_totals(query)
    # A backup of an older store on PostgreSQL may have this index already.
    yield "CREATE INDEX IF NOT EXISTS history_by_element ON history (number, element)", ()
    # This deletes the contents of the purged jobs, and also the variables that qalter has replaced.
    yield (
        "DELETE FROM contents WHERE NOT EXISTS (SELECT 1 FROM specs WHERE script = digest)"
        " AND NOT EXISTS (SELECT 1 FROM specs WHERE variables = digest)",
        (),
    )


def _replace_cached_logins(query: Query) -> Iterator[Statement]:
    """Changes `login_shell = cached`, which format 4 does not have, to `always`."""
    rows = query("SELECT kind, name, record FROM objects WHERE kind IN ('server', 'queue')", ())
    for kind, name, record in rows:
        settings = msgpack.decode(record)
        if settings.get("login_shell") == "cached":
            changed = msgpack.encode(settings | {"login_shell": "always"})
            yield "UPDATE objects SET record = ? WHERE kind = ? AND name = ?", (changed, kind, name)


def _drop_unparsable_policy(query: Query) -> Iterator[Statement]:
    """Drops the scheduler settings that cannot be parsed. In format 3, those had no effect."""
    for (record,) in query("SELECT record FROM objects WHERE kind = 'configuration'", ()):
        configuration = msgpack.decode(record, type=SchedulerConfig)
        for key, setting in list(configuration.settings.items()):
            try:
                parse = parser_of(split_key(key))
                parse(setting.value)
            except ValueError as error:
                log.warning("policy: %s %s is dropped: %s", key, setting.value, error)
                del configuration.settings[key]
        changed = msgpack.encode(configuration)
        yield "UPDATE objects SET record = ? WHERE kind = 'configuration'", (changed,)


def _erase_purged_jobs(query: Query) -> Iterator[Statement]:
    """Erases the private parts of purged jobs, which format 3 kept."""

    def read_content(digest: bytes) -> bytes:
        rows = query("SELECT content FROM contents WHERE digest = ?", (digest,))
        return rows[0][0] if rows else b""

    # In format 3, `purged` is the last field of a job's record, and takes one byte.
    purged_specs = query(
        "SELECT number, specs.record FROM jobs JOIN specs USING (number)"
        " WHERE substr(jobs.record, length(jobs.record), 1) = ?",
        (msgpack.encode(True),),
    )
    for number, record in purged_specs:
        old_spec = msgpack.decode(record, type=JobSpec)
        spec, contents = without_private_parts(old_spec, read_content)
        for row in contents.items():
            yield "INSERT INTO contents VALUES (?, ?) ON CONFLICT (digest) DO NOTHING", row
        yield (
            "UPDATE specs SET record = ?, script = ?, variables = ? WHERE number = ?",
            (msgpack.encode(spec), spec.script_digest, spec.variables_digest, number),
        )


def _list_unsuccessful_elements(query: Query) -> Iterator[Statement]:
    """Makes each array list its failed and its deleted elements, which format 3 only counted."""
    for job in _readable_jobs(query, "is_array"):
        array = job.array
        if array is None or array.failure is None:
            continue
        # The kind of outcome of each element that a run has ended, and None for one that runs.
        kinds: dict[int | None, OutcomeKind | None] = {}
        for run in _runs_of(query, job):
            if run.outcome:
                kinds[run.element] = kind_of(run.outcome, run)
            elif run.phase <= RunPhase.STOPPING:
                kinds[run.element] = None
        array.killed = array.positions_of(index for index in kinds if kinds[index] == "deleted")
        array.failed = array.positions_of(index for index in kinds if kinds[index] == "failed")
        array.failed |= array.killed
        if cancelled := array.finished(kinds):
            reason = DELETED_WHILE_WAITING
            if job.outcome and not job.starts and job.outcome.comment.startswith("Job "):
                reason = Cancellation(job.outcome.comment)  # The array was ended as a whole.
            array.cancel(cancelled, reason, job.modified_at)
        yield "UPDATE jobs SET record = ? WHERE number = ?", (checksums.encode(job), job.number)


def add_up_totals(query: Query) -> Iterator[Statement]:
    """Fills the table `totals` afresh from the records of jobs and runs."""
    insert = f"INSERT INTO totals VALUES ({placeholders(len(COLUMNS['totals']))})"
    yield "DELETE FROM totals", ()
    for job in _readable_jobs(query, "(is_array OR state = 'C')"):
        for period, totals in totals_from_records(job, _runs_of(query, job)).items():
            yield insert, totals_row(job, period, totals)


def _readable_jobs(query: Query, condition: str) -> Iterator[Job]:
    """Yields the jobs that meet an SQL condition. The server reports a damaged one later."""
    select = (
        f"SELECT number, record FROM jobs WHERE {IS_REMEMBERED} AND {condition} AND number > ?"
        f" ORDER BY number LIMIT {_PAGE_ROWS}"
    )
    last_number = -1
    while rows := query(select, (last_number,)):
        for _, record in rows:
            try:
                yield _decode_job(record)
            except UNREADABLE:
                continue
        last_number = rows[-1][0]


def _runs_of(query: Query, job: Job) -> Iterator[Run]:
    """Yields a job's runs in order of element and attempt. An unreadable one counts as lost."""
    select = (
        "SELECT element, attempt, record FROM runs WHERE number = ?"
        f" AND (element, attempt) > (?, ?) ORDER BY element, attempt LIMIT {_PAGE_ROWS}"
    )
    last_key = (NO_ELEMENT, -1)
    while True:
        rows = query(select, (job.number, *last_key))
        for key, attempt, record in rows:
            try:
                yield _decode_run(record)
            except UNREADABLE as error:
                element = None if key == NO_ELEMENT else key
                yield substitutes.run_for(job.number, element, attempt, job.created_at, str(error))
        if len(rows) < _PAGE_ROWS:
            return
        last_key = rows[-1][:2]


# One step for each format from the oldest on, which converts that format to the next.
_STEPS = (_from_format_3,)
