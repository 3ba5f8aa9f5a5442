"""Bringing an older store up to this format, in one transaction.

The records of runs are not rewritten. `format_3_runs` converts each one when it is read.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import msgpack

from torsion.model.job import JobSpec
from torsion.model.scheduler_records import SchedulerConfig
from torsion.scheduler.config.keys import parser_of, split_key
from torsion.store.erasing import erased
from torsion.store.interface import StoreError
from torsion.store.rows import Statement

log = logging.getLogger(__name__)

_OLDEST_RELEASED = 3

Query = Callable[[str, Sequence[object]], list[Any]]


def migration(title: str, version: int, query: Query) -> Iterator[Statement]:
    """The statements for either database. Each must be run before the next is asked for."""
    if version < _OLDEST_RELEASED:
        raise StoreError(f"{title} has format {version}, which no release of Torsion wrote")
    for step in _STEPS[version - _OLDEST_RELEASED :]:
        yield from step(query)


def _from_3(query: Query) -> Iterator[Statement]:
    yield from _end_cached_logins(query)
    yield from _drop_meaningless_policy(query)
    yield from _erase_purged_jobs(query)
    # A backup of an older store on PostgreSQL has this format's indexes already.
    yield "CREATE INDEX IF NOT EXISTS history_by_element ON history (number, element)", ()
    # Also the variables that qalter has replaced.
    yield (
        "DELETE FROM contents WHERE NOT EXISTS (SELECT 1 FROM specs WHERE script = digest)"
        " AND NOT EXISTS (SELECT 1 FROM specs WHERE variables = digest)",
        (),
    )


def _end_cached_logins(query: Query) -> Iterator[Statement]:
    rows = query("SELECT kind, name, record FROM objects WHERE kind IN ('server', 'queue')", ())
    for kind, name, record in rows:
        settings = msgpack.decode(record)
        if settings.get("login_shell") == "cached":
            changed = msgpack.encode(settings | {"login_shell": "always"})
            yield "UPDATE objects SET record = ? WHERE kind = ? AND name = ?", (changed, kind, name)


def _drop_meaningless_policy(query: Query) -> Iterator[Statement]:
    """Format 3 could hold a few values that had no effect, and that cannot be parsed now."""
    for (record,) in query("SELECT record FROM objects WHERE kind = 'configuration'", ()):
        configuration = msgpack.decode(record, type=SchedulerConfig)
        for key, setting in list(configuration.settings.items()):
            try:
                parser_of(split_key(key))(setting.value)
            except ValueError as error:
                log.warning("policy: %s %s is dropped: %s", key, setting.value, error)
                del configuration.settings[key]
        changed = msgpack.encode(configuration)
        yield "UPDATE objects SET record = ? WHERE kind = 'configuration'", (changed,)


def _erase_purged_jobs(query: Query) -> Iterator[Statement]:
    def content(digest: bytes) -> bytes:
        found = query("SELECT content FROM contents WHERE digest = ?", (digest,))
        return found[0][0] if found else b""

    # In format 3, `purged` is the last field of a job's record, and takes one byte.
    purged = query(
        "SELECT number, specs.record FROM jobs JOIN specs USING (number)"
        " WHERE substr(jobs.record, length(jobs.record), 1) = ?",
        (msgpack.encode(True),),
    )
    for number, record in purged:
        spec, contents = erased(msgpack.decode(record, type=JobSpec), content)
        for row in contents.items():
            yield "INSERT INTO contents VALUES (?, ?) ON CONFLICT (digest) DO NOTHING", row
        yield (
            "UPDATE specs SET record = ?, script = ?, variables = ? WHERE number = ?",
            (msgpack.encode(spec), spec.script_digest, spec.variables_digest, number),
        )


_STEPS = (_from_3,)
