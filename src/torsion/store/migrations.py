"""The statements that bring a store of an older format up to the current format.

The records of runs are not rewritten. `format_3_runs` converts each one when it is read.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import msgpack

from torsion.model.job import Job, JobSpec
from torsion.model.job_array import DELETED_WHILE_WAITING, Cancellation
from torsion.model.run import Run, RunPhase
from torsion.model.scheduler_records import SchedulerConfig
from torsion.pbs import exit_status
from torsion.scheduler.config.keys import parser_of, split_key
from torsion.store import checksums, format_3_runs
from torsion.store.decoding import UNREADABLE
from torsion.store.erasing import without_private_parts
from torsion.store.interface import StoreError
from torsion.store.rows import Statement
from torsion.store.schema import NO_ELEMENT

log = logging.getLogger(__name__)

# The format of release 0.1.0.
_OLDEST_RELEASED_FORMAT = 3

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
    for (number,) in query("SELECT number FROM jobs WHERE is_array", ()):
        ((record,),) = query("SELECT record FROM jobs WHERE number = ?", (number,))
        try:
            job = _decode_job(record)
        except UNREADABLE:
            continue  # The server reports the damage when it reads the record.
        array = job.array
        if array is None or array.failure is None:
            continue
        last_runs = _last_runs(query, number)
        failed = [element for element, status in last_runs.items() if status not in (0, None)]
        array.failed = array.positions_of(failed)
        array.own_failures = len(failed)
        if cancelled := array.finished(last_runs):
            reason = DELETED_WHILE_WAITING
            if job.outcome and not job.starts and job.outcome.comment.startswith("Job "):
                reason = Cancellation(job.outcome.comment)  # The array was ended as a whole.
            array.cancel(cancelled, reason)
        yield "UPDATE jobs SET record = ? WHERE number = ?", (checksums.encode(job), number)


def _last_runs(query: Query, number: int) -> dict[int, int | None]:
    """Returns the exit status of each element that a run has ended, and None for one that runs."""
    statuses: dict[int, int | None] = {}
    select = (
        "SELECT element, attempt, record FROM runs WHERE number = ?"
        " AND (element, attempt) > (?, ?) ORDER BY element, attempt LIMIT 10000"
    )
    last_key = (NO_ELEMENT, -1)
    while rows := query(select, (number, *last_key)):
        for element, _, record in rows:
            try:
                run = _decode_run(record)
            except UNREADABLE:
                statuses[element] = exit_status.LOST
                continue
            if run.outcome:
                statuses[element] = run.outcome.exit_status
            elif run.phase <= RunPhase.STOPPING:
                statuses[element] = None
        last_key = rows[-1][:2]
    return statuses


# One step for each format from the oldest on, which converts that format to the next.
_STEPS = (_from_format_3,)
