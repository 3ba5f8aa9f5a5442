"""Copying an open SQLite database, for a backup or to put back a file that was removed.

SQLite does the copying without holding the GIL, so the server is not held up.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from urllib.parse import quote

from torsion.store import replaced_stores
from torsion.store.interface import StoreDamaged
from torsion.store.schema import tables_of_format

PAGE_BYTES = 4096


def file_uri(path: str, options: str) -> str:
    return f"file:{quote(os.fsencode(path))}?{options}"


def tables_of(connection: sqlite3.Connection) -> list[str]:
    """Returns the tables that the database has in its format."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    return tables_of_format(version)


def copy_rows(
    source: sqlite3.Connection,
    path: str,
    max_bytes: int | None,
    should_continue: Callable[[], bool],
) -> None:
    """Copies the source's tables into the empty file at `path`.

    It copies rows and not pages, because the pages may hold remnants of erased rows.
    """
    uri = file_uri(path, "mode=rw")
    _copy_schema(source, uri)
    source.execute("ATTACH ? AS copy", (uri,))
    source.executescript("PRAGMA copy.journal_mode = OFF; PRAGMA copy.synchronous = OFF")
    if max_bytes is not None:
        source.execute(f"PRAGMA copy.max_page_count = {max(1, max_bytes // PAGE_BYTES)}")
    source.execute("BEGIN")
    for table in (*tables_of(source), "sqlite_sequence"):
        if not should_continue():
            raise sqlite3.OperationalError("interrupted")
        source.execute(f"DELETE FROM copy.{table}")
        source.execute(f"INSERT INTO copy.{table} SELECT * FROM main.{table}")
    source.execute("COMMIT")


def _copy_schema(source: sqlite3.Connection, uri: str) -> None:
    """Gives an empty database the source's tables, indexes and format version."""
    query = "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY rowid"
    with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as copy:
        copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
        for (statement,) in source.execute(query).fetchall():
            copy.execute(statement)
        (version,) = source.execute("PRAGMA user_version").fetchone()
        copy.execute(f"PRAGMA user_version = {version}")
        copy.execute("COMMIT")


def check_integrity(connection: sqlite3.Connection, title: str) -> None:
    """Runs SQLite's own check of the database, and raises StoreDamaged if it finds a fault."""
    (result,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if result != "ok":
        raise StoreDamaged(f"{title} is damaged: {result.splitlines()[-1]}")


def write_back(source: sqlite3.Connection, path: str, *, verify: bool) -> str | None:
    """Writes an open database to a new file at `path`, after its own file was lost or changed.

    If another file is at that path, it is set aside, and its new path is returned. With `verify`,
    this raises StoreDamaged if what the connection could still read is not intact.
    """
    directory = os.path.dirname(path)
    temporary_path = f"{path}.rescued"
    with suppress(FileExistsError):
        os.mkdir(directory, 0o700)
    try:
        os.close(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        with closing(sqlite3.connect(file_uri(temporary_path, "vfs=unix-excl"), uri=True)) as copy:
            source.backup(copy)
            if verify:
                check_integrity(copy, path)
                copy.execute("SELECT name FROM objects")  # An empty database passes that check.
    except StoreDamaged:
        kept_path = replaced_stores.set_aside(temporary_path)
        raise StoreDamaged(f"what could be read is damaged, and is kept as {kept_path}") from None
    except (OSError, sqlite3.Error):
        for suffix in ("", "-wal", "-journal"):
            with suppress(OSError):
                os.unlink(temporary_path + suffix)
        raise
    displaced_path = None
    if os.path.exists(path):
        displaced_path = replaced_stores.new_name(directory)
        os.replace(path, displaced_path)
    with suppress(FileNotFoundError):
        os.unlink(f"{path}-wal")
    os.replace(temporary_path, path)
    _sync_directory(directory)
    return displaced_path


def _sync_directory(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
