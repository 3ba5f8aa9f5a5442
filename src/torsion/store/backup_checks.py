"""Checking whether a backup is intact, and whether it holds data that has since been erased."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256

import msgspec

from torsion.model.job import Job, JobSpec
from torsion.model.run import Run
from torsion.store import checksums, format_3_runs
from torsion.store.erasing import ERASURE_CURSOR
from torsion.store.interface import StoreError
from torsion.store.sqlite_copies import check_integrity, file_uri
from torsion.store.sqlite_errors import store_error

# A check pauses after each page of rows, so that the server's event loop can have the GIL.
_PAGE_ROWS = 100
_PAUSE_S = 0.0002
_READ_ONLY = "mode=ro&immutable=1"
_ENCODED_OBJECTS = (
    "SELECT rtrim(kind || ' ' || name), record FROM objects"
    " WHERE kind NOT IN ('cursor', 'authority')"
)
# Each query gives records, together with a description of what each record belongs to.
_DECODER_BY_QUERY: dict[str, Callable[[bytes], object]] = {
    "SELECT 'job ' || number, record FROM jobs": checksums.decoder(Job),
    "SELECT 'job ' || number, record FROM specs": checksums.decoder(JobSpec),
    "SELECT 'job ' || number, record FROM runs": checksums.decoder(Run, format_3_runs.decode),
    _ENCODED_OBJECTS: checksums.decoder(object),
}
_JOB_WITHOUT_CONTENT = (
    "SELECT number FROM specs WHERE script NOT IN (SELECT digest FROM contents)"
    " OR variables NOT IN (SELECT digest FROM contents) LIMIT 1"
)
_HAS_REPLACED_CONTENT = (
    "SELECT 1 FROM main.specs AS old JOIN newer.specs AS new USING (number)"
    " WHERE old.script != new.script OR old.variables != new.variables LIMIT 1"
)


def first_damaged_record(path: str, title: str) -> str:
    """Describes the first damaged record, as in "job 7". Returns an empty string if none is.

    Raises StoreDamaged if the database's own structure is damaged. That error names it `title`.
    """
    with _opened_read_only(path) as backup:
        check_integrity(backup, title)
        for query, decode in _DECODER_BY_QUERY.items():
            for owner, record in _rows_with_pauses(backup, query):
                try:
                    decode(record)
                except (msgspec.DecodeError, TypeError, ValueError):
                    return owner.decode(errors="replace")
        contents = _rows_with_pauses(backup, "SELECT digest, CAST(content AS BLOB) FROM contents")
        for digest, content in contents:
            if sha256(content).digest() != digest:
                return "a job's script or variables"
        if row := backup.execute(_JOB_WITHOUT_CONTENT).fetchone():
            return f"job {row[0]}"
    return ""


def opens(path: str) -> bool:
    """Returns whether the backup passes a quick check for truncation and for lost settings."""
    with suppress(StoreError), _opened_read_only(path) as backup:
        return bool(backup.execute("SELECT record FROM objects WHERE kind = 'server'").fetchall())
    return False


def last_erasure(path: str) -> bytes | None:
    """Returns the value that the erasure cursor had when the backup was taken."""
    with _opened_read_only(path) as backup:
        query = "SELECT record FROM objects WHERE kind = 'cursor' AND name = ?"
        rows = backup.execute(query, (ERASURE_CURSOR,)).fetchall()
        return rows[0][0] if rows else None


def holds_erased(path: str, newer_path: str) -> bool:
    """Returns whether a backup has a script or variables that a newer backup shows as replaced."""
    with _opened_read_only(path) as backup:
        backup.execute("ATTACH ? AS newer", (file_uri(newer_path, _READ_ONLY),))
        return bool(backup.execute(_HAS_REPLACED_CONTENT).fetchall())


@contextmanager
def _opened_read_only(path: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(file_uri(path, _READ_ONLY), uri=True)) as backup:
            yield backup
    except sqlite3.Error as error:
        raise store_error(f"cannot read {path}", error) from error


def _rows_with_pauses(backup: sqlite3.Connection, query: str) -> Iterator[tuple[bytes, bytes]]:
    """Yields the query's rows, with pauses. Text comes as bytes, as it may not be valid UTF-8."""
    backup.text_factory = bytes
    cursor = backup.execute(query)
    while page := cursor.fetchmany(_PAGE_ROWS):
        yield from page
        time.sleep(_PAUSE_S)
