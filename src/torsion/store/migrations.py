"""The statements that bring a store of an older format up to the current format.

The records of runs are not rewritten. `format_3_runs` converts each one when it is read.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import msgpack

from torsion.model.job import JobSpec
from torsion.model.scheduler_records import SchedulerConfig
from torsion.scheduler.config.keys import parser_of, split_key
from torsion.store.erasing import without_private_parts
from torsion.store.interface import StoreError
from torsion.store.rows import Statement

log = logging.getLogger(__name__)

# The format of release 0.1.0.
_OLDEST_RELEASED_FORMAT = 3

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


# One step for each format from the oldest on, which converts that format to the next.
_STEPS = (_from_format_3,)
