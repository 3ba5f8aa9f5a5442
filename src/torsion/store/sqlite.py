"""The store on SQLite, which one process at a time can use.

"The log" in this module is SQLite's write-ahead log, the file whose name ends in `-wal`.
"""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from torsion.model.changes import Changes
from torsion.pbs.escaping import describe_error
from torsion.store import replaced_stores, sqlite_copies
from torsion.store.interface import RowSource, StoreDamaged, StoreError
from torsion.store.migrations import migration_statements
from torsion.store.prune import pruning_statements
from torsion.store.queries import StoreQueries
from torsion.store.replaced_contents import ReplacedContents
from torsion.store.rows import Row, Statement, deleted_objects, rows_of
from torsion.store.schema import (
    COLUMNS,
    FORMAT_VERSION,
    ON_CONFLICT,
    SQLITE_FORMAT_4_TABLES,
    SQLITE_TABLES,
    describe_newer_format,
    placeholders,
)
from torsion.store.sqlite_copies import PAGE_BYTES, file_uri
from torsion.store.sqlite_errors import require_version, store_error
from torsion.store.sqlite_file_watch import FileChange, FileProblem, FileWatch

log = logging.getLogger(__name__)

IN_MEMORY = ":memory:"
_MAX_RESERVE_BYTES = 64 * 1024 * 1024
_DUMP_PAGE_ROWS = 256
# Larger batches are cut to these numbers of rows, so that a few prepared statements serve them all.
_ROWS_PER_INSERT = (256, 64, 16)
_DELETE_OBJECT = "DELETE FROM objects WHERE kind = ? AND name = ?"
_DELETE_OLD_ANSWERS = (
    "DELETE FROM answers WHERE rowid IN (SELECT rowid FROM"
    " (SELECT rowid, at FROM answers ORDER BY rowid LIMIT ?) WHERE at < ?)"
)
_DELETE_CONTENT_IF_UNUSED = (
    "DELETE FROM contents WHERE digest = ?"
    " AND NOT EXISTS (SELECT 1 FROM specs WHERE script = digest)"
    " AND NOT EXISTS (SELECT 1 FROM specs WHERE variables = digest)"
)
# A statement that begins with one of these may delete private data.
_ERASING_PREFIXES = ("DELETE FROM contents", "DELETE FROM specs", "DELETE FROM sweep_rows")
# Commits wait during a VACUUM. So only a small file is vacuumed, and for at most 1% of the time.
_MAX_VACUUM_BYTES = 32 * 1024 * 1024
_VACUUM_PAUSE_FACTOR = 100


class SqliteStore(StoreQueries):
    """A store in one SQLite file. `interface.Store` describes the methods that all stores have."""

    epoch = 0

    def __init__(self, path: str, *, migrates: bool = True) -> None:
        """Opens the store, and creates its tables if the file is new.

        Without `migrates`, a store of an older format stays as it is, and is fit only for copying.
        """
        self._path = path
        self.title = path
        self._replaced_contents = ReplacedContents(self._rows)
        self._is_closed = False

        # Erased data can linger in the log and in the file. See `_finish_erasing`.
        self._log_holds_erased_rows = True  # A server that was killed may have left some there.
        self._needs_vacuum = False
        self._next_vacuum_at = 0.0

        # The files can be removed under a running server. See `keep_files_in_place`.
        self._watch: FileWatch | None = None
        self._needs_reopening = False
        self._unrecoverable_error: StoreDamaged | None = None

        # `copy_to` holds this lock while it reads through a connection of its own.
        self._copy_lock = threading.Lock()
        self._copy_connection: sqlite3.Connection | None = None

        require_version()
        try:
            self._open(migrates)
        except sqlite3.Error as error:
            raise store_error(f"cannot open {path}", error) from error
        self._max_parameters = self._writer.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)

    # Opening and closing.

    def _open(self, migrates: bool) -> None:
        self._writer = self._connect()
        self._reader = self._writer if self._path == IN_MEMORY else self._connect()
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version == 0:  # The file is empty.
            self._create_tables()
        elif version > FORMAT_VERSION:
            raise StoreError(describe_newer_format(self._path, version))
        elif version < FORMAT_VERSION and migrates:
            self._migrate(version)
        # Nothing else writes. The writer could only wait for a reader, which may be a long backup.
        self._writer.execute("PRAGMA busy_timeout = 0")
        if self._path != IN_MEMORY:
            # The log is copied into the database all at once, so it must fit in the reserve.
            log_pages = reserve_bytes(os.statvfs(self._path)) // 4 // PAGE_BYTES
            self._writer.execute(f"PRAGMA wal_autocheckpoint = {max(8, min(log_pages, 1000))}")

    def _connect(self, mode: str = "rwc") -> sqlite3.Connection:
        # unix-excl keeps the log's index in this process, not in a mapped file. That works on NFS
        # and on a full disk, and shuts out every other process.
        uri = file_uri(self._path, f"vfs=unix-excl&mode={mode}")
        connection = sqlite3.connect(
            uri, uri=True, isolation_level=None, check_same_thread=False, cached_statements=256
        )
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA temp_store = MEMORY")
        # Only some builds of SQLite overwrite deleted rows by default.
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    def _create_tables(self) -> None:
        statements = [(sql, ()) for sql in SQLITE_TABLES.split(";\n")]
        self._commit([*statements, _set_format(FORMAT_VERSION)])

    def _migrate(self, version: int) -> None:
        def query(sql: str, parameters: Sequence[object]) -> list[Any]:
            return self._writer.execute(sql, parameters).fetchall()

        statements = migration_statements(self._path, version, query)
        new_tables = [(sql, ()) for sql in SQLITE_FORMAT_4_TABLES.split(";\n")]
        self._commit(chain(new_tables, statements, [_set_format(FORMAT_VERSION)]))
        # An older release left deleted rows in free pages, which a VACUUM removes. Its temporary
        # copy goes to disk, because the file may be larger than memory.
        self._writer.execute("PRAGMA temp_store = FILE")
        self._vacuum()
        self._writer.execute("PRAGMA temp_store = MEMORY")
        self._empty_log()

    def close(self) -> None:
        self._is_closed = True
        with suppress(sqlite3.Error):
            if self._copy_connection:
                self._copy_connection.interrupt()
        # Wait for any copy to end, because only the last connection to close copies the log into
        # the database.
        with self._copy_lock:
            with suppress(StoreError):
                self.keep_files_in_place()
            self._needs_reopening = False
            self._disconnect()

    def _disconnect(self) -> None:
        with suppress(sqlite3.Error):
            self._reader.close()
            self._writer.close()
        if self._watch:
            self._watch.close()
            self._watch = None

    # Reading.

    def leads(self) -> bool:
        return True

    def format(self) -> int:
        """Returns the store's format version."""
        return int(self._rows("PRAGMA user_version")[0][0])

    def last_sequence(self) -> int:
        return int(self._rows("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")[0][0])

    @contextmanager
    def one_moment(self) -> Iterator[None]:
        self._rows("BEGIN")
        try:
            yield
        finally:
            self._reader.rollback()

    def check_whole(self) -> None:
        """Reads the whole file, and raises StoreDamaged if its structure is damaged."""
        try:
            sqlite_copies.check_integrity(self._reader, self._path)
        except sqlite3.Error as error:
            raise store_error(f"cannot read {self._path}", error) from error

    def shortage(self) -> str:
        if self._path == IN_MEMORY:
            return ""
        try:
            disk = os.statvfs(os.path.dirname(self._path) or os.curdir)
        except OSError as error:
            return f"cannot examine {self._path}: {error.strerror}"
        free_bytes = disk.f_bavail * disk.f_frsize
        reserved_bytes = reserve_bytes(disk)
        if free_bytes >= reserved_bytes:
            return ""
        return (
            f"the disk that holds {self._path} is nearly full ({free_bytes >> 10}kb free), and"
            f" {reserved_bytes >> 10}kb is kept for the jobs already accepted; free some space"
        )

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        try:
            return self._reader.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise store_error(f"cannot read {self._path}", error) from error

    def _contains(self, whole: str, part: str) -> str:
        return f"instr({whole}, {part})"

    # Writing.

    def prepare(self, changes: Changes) -> Callable[[], None]:
        self.keep_files_in_place()
        statements: list[Statement] = []
        for table, rows in rows_of(changes).items():
            statements += self._inserts(table, rows)
        for kind_and_name in deleted_objects(changes):
            statements.append((_DELETE_OBJECT, kind_and_name))
        released_contents = self._replaced_contents.released_by(changes)
        for digest_row in released_contents:
            statements.append((_DELETE_CONTENT_IF_UNUSED, digest_row))
        if changes.pruning:
            statements += pruning_statements(changes.pruning, _DELETE_OLD_ANSWERS)
        return partial(self._commit, statements, erases=bool(released_contents))

    def _inserts(self, table: str, rows: Sequence[Row]) -> Iterator[Statement]:
        """Yields the statements that insert or replace the rows, with many rows in each.

        Few statements are much faster, because the committing thread must regain the GIL after
        each one.
        """
        column_count = len(rows[0])
        max_rows = self._max_parameters // column_count
        start = 0
        while start < len(rows):
            row_count = _rows_for_one_insert(min(len(rows) - start, max_rows))
            values = list(chain.from_iterable(rows[start : start + row_count]))
            yield _insert_sql(table, column_count, row_count), values
            start += row_count

    def _commit(self, statements: Iterable[Statement], *, erases: bool = False) -> None:
        """Runs the statements in one transaction. `erases` says that they replace private data."""
        writer = self._writer
        if self._watch:
            self._watch.was_written = True
        try:
            writer.execute("BEGIN IMMEDIATE")
            for sql, parameters in statements:
                changed_rows = writer.execute(sql, parameters).rowcount
                if changed_rows > 0 and sql.startswith(_ERASING_PREFIXES):
                    erases = True
            writer.execute("COMMIT")
        except sqlite3.Error as error:
            with suppress(sqlite3.Error):
                writer.rollback()
                # If the disk is full, this lets the next commit reuse the log's space.
                writer.execute("PRAGMA wal_checkpoint(RESTART)")
            raise store_error(f"cannot write to {self._path}", error) from error
        if erases:
            self._needs_vacuum = True
            self._log_holds_erased_rows = True
        if self._path != IN_MEMORY:
            self._finish_erasing()

    # Removing the remnants of erased data from the files.

    def _finish_erasing(self) -> None:
        """Removes the copies of deleted rows that may remain in the file and in the log.

        SQLite overwrites a row when it deletes it, but not a copy that it left behind when it moved
        the row earlier. The log also holds earlier versions of pages.
        """
        if self._needs_vacuum and time.monotonic() >= self._next_vacuum_at:
            with suppress(sqlite3.Error):
                (page_count,) = self._writer.execute("PRAGMA page_count").fetchone()
                if page_count * PAGE_BYTES <= _MAX_VACUUM_BYTES and not self.shortage():
                    self._vacuum()
        if self._log_holds_erased_rows:
            self._empty_log()

    def _vacuum(self) -> None:
        """Rewrites the whole file. If that fails, as on a full disk, the store is unchanged."""
        began_at = time.monotonic()
        with suppress(sqlite3.Error):
            self._writer.execute("VACUUM")
            self._needs_vacuum = False
        ended_at = time.monotonic()
        self._next_vacuum_at = ended_at + (ended_at - began_at) * _VACUUM_PAUSE_FACTOR
        self._log_holds_erased_rows = True

    def _empty_log(self) -> None:
        """Empties the log. If a reader still needs the log, a later commit tries again."""
        with suppress(sqlite3.Error):
            self._log_holds_erased_rows = not self._truncate_log()

    def _truncate_log(self) -> bool:
        """Copies the log into the database and truncates it. Returns False if it is in use."""
        is_busy = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        return not is_busy

    # Backups and restores.

    def dump(self, table: str) -> Iterator[Sequence[Row]]:
        query = f"SELECT {', '.join(COLUMNS[table])} FROM {table}"
        if table == "answers":
            query += " ORDER BY rowid"  # Pruning relies on the oldest answers coming first.
        try:
            if table not in sqlite_copies.tables_of(self._reader):
                return
            cursor = self._reader.execute(query)
            while page := cursor.fetchmany(_DUMP_PAGE_ROWS):
                yield page
        except sqlite3.Error as error:
            raise store_error(f"cannot read {self._path}", error) from error

    def fill(self, source: RowSource) -> None:
        self._replaced_contents = ReplacedContents(self._rows)
        self._commit(self._fill_statements(source, source.last_sequence()))

    def _fill_statements(self, source: RowSource, last_sequence: int) -> Iterator[Statement]:
        for table in COLUMNS:
            yield f"DELETE FROM {table}", ()
        for table in COLUMNS:
            for rows in source.dump(table):
                yield from self._inserts(table, rows)
        yield "DELETE FROM sqlite_sequence", ()
        yield "INSERT INTO sqlite_sequence VALUES ('history', ?)", (last_sequence,)

    def mark_as(self, version: int) -> None:
        """Sets the format version, after this store was filled from a store of that format.

        That is enough because later formats have only added tables.
        """
        self._commit([_set_format(version)])

    def limit_size(self, max_bytes: int) -> None:
        """Limits the disk space that `fill` may use."""
        # During a fill, the log grows as large as the database itself.
        max_pages = max(1, max_bytes // 2 // PAGE_BYTES)
        self._writer.execute(f"PRAGMA max_page_count = {max_pages}")

    def copy_to(self, path: str, max_bytes: int | None = None) -> None:
        """Copies the store into an existing, empty file.

        It may run in any thread, at the same time as commits.
        """
        try:
            with self._copy_lock, closing(self._connect("rw")) as connection:
                self._copy_connection = connection
                sqlite_copies.copy_rows(connection, path, max_bytes, lambda: not self._is_closed)
        except sqlite3.Error as error:
            raise store_error(f"cannot copy {self._path}", error) from error

    # Surviving the removal of the files.

    def watch_files(self) -> None:
        """Starts watching the files for `keep_files_in_place`, which does nothing until then."""
        # SQLite keeps a closed connection's descriptor for the next connection. Making a spare one
        # here means that the server's number of descriptors does not grow at the first backup.
        try:
            self._connect("rw").close()
        except sqlite3.Error as error:
            raise store_error(f"cannot open {self._path}", error) from error
        self._watch = FileWatch(self._path, self._page_of_last_sequence)

    def _page_of_last_sequence(self) -> int:
        """Returns the number of the page with the history's counter, which most commits change."""
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'sqlite_sequence'"
        page_number: int = self._rows(query)[0][0]
        return page_number

    def keep_files_in_place(self) -> None:
        """Writes the database's files back if they were removed or replaced.

        It must not run during a commit.
        """
        if self._unrecoverable_error:
            raise self._unrecoverable_error
        action = f"cannot examine {self._path}"
        try:
            if self._needs_reopening:
                self._reopen()
            if self._watch and (problem := self._watch.check()):
                action = f"{problem.text}, and cannot be written back"
                self._put_files_back(problem)
        except sqlite3.Error as error:
            raise store_error(action, error) from error
        except OSError as error:
            raise StoreError(f"{action}: {describe_error(error)}") from error

    def _put_files_back(self, problem: FileProblem) -> None:
        """Recreates the files from the connections, which still have the old files open."""
        try:
            displaced_path = self._write_files(problem.change)
        except StoreDamaged as error:
            message = f"{problem.text} under the running server: {error}"
            self._unrecoverable_error = StoreDamaged(message)
            raise self._unrecoverable_error from None
        self._reopen()
        message = f"{problem.text} under the running server, which has written it back"
        if displaced_path:
            message += f"; the file that was in its place is now {displaced_path}"
        log.error("%s", message)

    def _write_files(self, change: FileChange) -> str | None:
        """Writes what was committed to the store's path, and returns where any file there went."""
        if change is FileChange.OVERWRITTEN:
            kept_path = replaced_stores.set_aside(self._path)
            raise StoreDamaged(f"what is left of it is kept as {kept_path}")
        if change is FileChange.LOG_IS_GONE and self._move_log_into_database():
            return None
        may_lack_pages = change is FileChange.TRUNCATED
        return sqlite_copies.write_back(self._writer, self._path, verify=may_lack_pages)

    def _move_log_into_database(self) -> bool:
        """Saves the log's contents and disconnects. Returns False if a copy still needs the log."""
        if not self._copy_lock.acquire(blocking=False):
            return False
        try:
            assert self._watch
            self._watch.was_written = True
            if not self._truncate_log():
                return False
            self._disconnect()
            return True
        finally:
            self._copy_lock.release()

    def _reopen(self) -> None:
        self._needs_reopening = True  # If this attempt fails, the next check tries again.
        self._disconnect()
        self._open(migrates=False)
        self.watch_files()
        self._needs_reopening = False


def reserve_bytes(disk: os.statvfs_result) -> int:
    """Returns how much of the disk is kept free for the jobs that were already accepted."""
    return min(_MAX_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8)


def _set_format(version: int) -> Statement:
    return f"PRAGMA user_version = {version}", ()


def _rows_for_one_insert(available_rows: int) -> int:
    for row_count in _ROWS_PER_INSERT:
        if row_count <= available_rows:
            return row_count
    return available_rows


@lru_cache(maxsize=256)
def _insert_sql(table: str, column_count: int, row_count: int) -> str:
    # A new row of the history lacks the first column, so SQLite gives it the next sequence number.
    columns = ", ".join(list(COLUMNS[table])[-column_count:])
    values = ",".join([f"({placeholders(column_count)})"] * row_count)
    return f"INSERT INTO {table} ({columns}) VALUES {values} {ON_CONFLICT.get(table, '')}"
