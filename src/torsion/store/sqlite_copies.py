"""Copying an SQLite database. SQLite does the work without the GIL, so a server is not held up."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from urllib.parse import quote

from torsion.store import replaced_stores
from torsion.store.interface import StoreDamaged
from torsion.store.schema import COLUMNS

PAGE_BYTES = 4096


def address_of(path: str, options: str) -> str:
    return f"file:{quote(os.fsencode(path))}?{options}"


def copy_rows(
    source: sqlite3.Connection, path: str, most_bytes: int | None, go_on: Callable[[], bool]
) -> None:
    """Into an empty file. A copy of the pages would also have what SQLite left of erased rows."""
    address = address_of(path, "mode=rw")
    query = "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY rowid"
    with closing(sqlite3.connect(address, uri=True, isolation_level=None)) as copy:
        copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
        for (statement,) in source.execute(query).fetchall():
            copy.execute(statement)
        copy.execute(f"PRAGMA user_version = {source.execute('PRAGMA user_version').fetchone()[0]}")
        copy.execute("COMMIT")
    source.execute("ATTACH ? AS copy", (address,))
    source.executescript("PRAGMA copy.journal_mode = OFF; PRAGMA copy.synchronous = OFF")
    if most_bytes is not None:
        source.execute(f"PRAGMA copy.max_page_count = {max(1, most_bytes // PAGE_BYTES)}")
    source.execute("BEGIN")
    for table in (*COLUMNS, "sqlite_sequence"):
        if not go_on():
            raise sqlite3.OperationalError("interrupted")
        source.execute(f"DELETE FROM copy.{table}")
        source.execute(f"INSERT INTO copy.{table} SELECT * FROM main.{table}")
    source.execute("COMMIT")


def check_integrity(connection: sqlite3.Connection, title: str) -> None:
    verdict = connection.execute("PRAGMA integrity_check(1)").fetchone()[0]
    if verdict != "ok":
        raise StoreDamaged(f"{title} is damaged: {verdict.splitlines()[-1]}")


def write_back(source: sqlite3.Connection, path: str, *, checks: bool) -> str | None:
    """Writes an open database to its path anew. Returns where the file that was there went."""
    folder, draft, aside = os.path.dirname(path), f"{path}.rescued", None
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    try:
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        with closing(sqlite3.connect(address_of(draft, "vfs=unix-excl"), uri=True)) as copy:
            source.backup(copy)
            if checks:
                check_integrity(copy, path)
                copy.execute("SELECT name FROM objects")
    except StoreDamaged:
        kept = replaced_stores.set_aside(draft)
        raise StoreDamaged(f"what could be read is damaged, and is kept as {kept}") from None
    except (OSError, sqlite3.Error):
        for suffix in ("", "-wal", "-journal"):
            with suppress(OSError):
                os.unlink(draft + suffix)
        raise
    if os.path.exists(path):
        os.replace(path, aside := replaced_stores.new_name(folder))
    with suppress(FileNotFoundError):
        os.unlink(f"{path}-wal")
    os.replace(draft, path)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return aside
