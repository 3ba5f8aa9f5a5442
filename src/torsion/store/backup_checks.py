"""Reading a backup: whether it is whole, and whether it holds what has been erased since."""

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
from torsion.store.sqlite_copies import address_of, check_integrity
from torsion.store.sqlite_errors import store_error

# The server's loop gets the GIL for a while after each page.
_PAGE_ROWS, _PAUSE_S = 100, 0.0002
_ONLY_READ = "mode=ro&immutable=1"
_RECORDS: dict[str, Callable[[bytes], object]] = {
    "SELECT 'job ' || number, record FROM jobs": checksums.decoder(Job),
    "SELECT 'job ' || number, record FROM specs": checksums.decoder(JobSpec),
    "SELECT 'job ' || number, record FROM runs": checksums.decoder(Run, format_3_runs.decode),
    "SELECT rtrim(kind || ' ' || name), record FROM objects"
    " WHERE kind NOT IN ('cursor', 'authority')": checksums.decoder(object),
}
_WITHOUT_CONTENT = (
    "SELECT number FROM specs WHERE script NOT IN (SELECT digest FROM contents)"
    " OR variables NOT IN (SELECT digest FROM contents) LIMIT 1"
)
_ERASED_SINCE = (
    "SELECT 1 FROM main.specs AS old JOIN newer.specs AS new USING (number)"
    " WHERE old.script != new.script OR old.variables != new.variables LIMIT 1"
)


def first_damaged_record(path: str, title: str) -> str:
    """What it belongs to, if there is one. Raises StoreDamaged if the tables are not whole."""
    with _reading(path) as backup:
        check_integrity(backup, title)
        for query, decode in _RECORDS.items():
            for owner, record in _rows(backup, query):
                try:
                    decode(record)
                except (msgspec.DecodeError, TypeError, ValueError):
                    return owner.decode(errors="replace")
        for digest, content in _rows(backup, "SELECT digest, CAST(content AS BLOB) FROM contents"):
            if sha256(content).digest() != digest:
                return "a job's script or variables"
        for (number,) in backup.execute(_WITHOUT_CONTENT):
            return f"job {number}"
    return ""


def opens(path: str) -> bool:
    """A quick look, which finds a file that is cut short or has lost its settings."""
    with suppress(StoreError), _reading(path) as backup:
        return bool(backup.execute("SELECT record FROM objects WHERE kind = 'server'").fetchall())
    return False


def last_erasure(path: str) -> bytes | None:
    with _reading(path) as backup:
        query = "SELECT record FROM objects WHERE kind = 'cursor' AND name = ?"
        return next((record for (record,) in backup.execute(query, (ERASURE_CURSOR,))), None)


def holds_erased(path: str, newer_path: str) -> bool:
    """Whether it has a job's script or variables that the newer backup has replaced."""
    with _reading(path) as backup:
        backup.execute("ATTACH ? AS newer", (address_of(newer_path, _ONLY_READ),))
        return bool(backup.execute(_ERASED_SINCE).fetchall())


@contextmanager
def _reading(path: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(address_of(path, _ONLY_READ), uri=True)) as backup:
            yield backup
    except sqlite3.Error as error:
        raise store_error(f"cannot read {path}", error) from error


def _rows(backup: sqlite3.Connection, query: str) -> Iterator[tuple[bytes, bytes]]:
    backup.text_factory = bytes
    found = backup.execute(query)
    while page := found.fetchmany(_PAGE_ROWS):
        yield from page
        time.sleep(_PAUSE_S)
