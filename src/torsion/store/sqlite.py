"""The store on SQLite."""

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
from torsion.store.interface import Source, StoreDamaged, StoreError
from torsion.store.migrations import migration
from torsion.store.prune import tidying_statements
from torsion.store.queries import StoreQueries
from torsion.store.replaced_contents import Replacements
from torsion.store.rows import Row, Statement, deleted_objects, rows_of
from torsion.store.schema import COLUMNS, FORMAT_VERSION, REPLACED, TABLES, too_new
from torsion.store.sqlite_copies import PAGE_BYTES, address_of
from torsion.store.sqlite_errors import require_version, store_error
from torsion.store.sqlite_file_watch import FileChange, FileProblem, FileWatch

log = logging.getLogger(__name__)

IN_MEMORY = ":memory:"
_RESERVE_BYTES = 64 * 1024 * 1024
_DUMP_PAGE_ROWS = 256
# Larger batches are cut to these sizes, so that a few prepared statements serve them all.
_ROW_COUNTS = (256, 64, 16)
_OLD_ANSWERS = (
    "DELETE FROM answers WHERE rowid IN (SELECT rowid FROM"
    " (SELECT rowid, at FROM answers ORDER BY rowid LIMIT ?) WHERE at < ?)"
)
_DELETE_IF_UNUSED = (
    "DELETE FROM contents WHERE digest = ?"
    " AND NOT EXISTS (SELECT 1 FROM specs WHERE script = digest)"
    " AND NOT EXISTS (SELECT 1 FROM specs WHERE variables = digest)"
)
# How the statements begin that can delete what was private.
_ERASING = ("DELETE FROM contents", "DELETE FROM specs")
# Commits wait while the file is rewritten, so only a small one is, for 1% of the time at most.
_REWRITE_UP_TO_BYTES = 32 * 1024 * 1024
_REST_PER_REWRITE = 100


class SqliteStore(StoreQueries):
    epoch = 0

    def __init__(self, path: str, *, migrates: bool = True) -> None:
        """Unless it `migrates`, one of an older format is fit only to be copied."""
        self._path = self.title = path
        self._replacements = Replacements(self._rows)
        # A killed server may have left some there.
        self._log_holds_erased_rows = True
        self._needs_rewriting, self._may_rewrite_at = False, 0.0
        self._watch: FileWatch | None = None
        self._loss: StoreDamaged | None = None
        self._copy_lock = threading.Lock()
        self._copier: sqlite3.Connection | None = None
        self._is_closed = self._needs_reopening = False
        require_version()
        try:
            self._open(migrates)
        except sqlite3.Error as error:
            raise store_error(f"cannot open {path}", error) from error
        self._most_parameters = self._writer.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)

    def watch_files(self) -> None:
        """For a server. From now on, `keep_files_in_place` has an effect."""
        # SQLite keeps a closed connection's descriptor for the next one. So the first backup finds
        # one, and the server's count of descriptors does not grow.
        try:
            self._connect("rw").close()
        except sqlite3.Error as error:
            raise store_error(f"cannot open {self._path}", error) from error
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'sqlite_sequence'"
        self._watch = FileWatch(self._path, lambda: self._rows(query)[0][0])

    def keep_files_in_place(self) -> None:
        """Writes the files back if they were removed or replaced. Never beside a commit."""
        if self._loss:
            raise self._loss
        action = f"cannot examine {self._path}"
        try:
            if self._needs_reopening:
                self._reopen()
            if self._watch and (disturbance := self._watch.look()):
                action = f"{disturbance.text}, and cannot be written back"
                self._put_files_back(disturbance)
        except sqlite3.Error as error:
            raise store_error(action, error) from error
        except OSError as error:
            raise StoreError(f"{action}: {describe_error(error)}") from error

    def prepare(self, changes: Changes) -> Callable[[], None]:
        self.keep_files_in_place()
        prepared = [
            it for table, rows in rows_of(changes).items() for it in self._inserts(table, rows)
        ]
        prepared += (
            ("DELETE FROM objects WHERE kind = ? AND name = ?", it)
            for it in deleted_objects(changes)
        )
        released = self._replacements.released_by(changes)
        prepared += ((_DELETE_IF_UNUSED, row) for row in released)
        if changes.tidying:
            prepared += tidying_statements(changes.tidying, _OLD_ANSWERS)
        return partial(self._commit, prepared, erases=bool(released))

    def leads(self) -> bool:
        return True

    def dump(self, table: str) -> Iterator[Sequence[Row]]:
        order = " ORDER BY rowid" * (table == "answers")
        try:
            found = self._reader.execute(f"SELECT {', '.join(COLUMNS[table])} FROM {table}{order}")
            yield from iter(partial(found.fetchmany, _DUMP_PAGE_ROWS), [])
        except sqlite3.Error as error:
            raise store_error(f"cannot read {self._path}", error) from error

    def fill(self, source: Source) -> None:
        self._replacements = Replacements(self._rows)
        tables = (
            statement
            for table in COLUMNS
            for rows in source.dump(table)
            for statement in self._inserts(table, rows)
        )
        numbering = [
            ("DELETE FROM sqlite_sequence", ()),
            ("INSERT INTO sqlite_sequence VALUES ('history', ?)", (source.last_sequence(),)),
        ]
        self._commit(chain([(f"DELETE FROM {it}", ()) for it in COLUMNS], tables, numbering))

    def format(self) -> int:
        return int(self._rows("PRAGMA user_version")[0][0])

    def mark_as(self, version: int) -> None:
        """For a copy of an older store. Every format so far has the same tables."""
        self._commit([(f"PRAGMA user_version = {version}", ())])

    def last_sequence(self) -> int:
        return int(self._rows("SELECT coalesce(max(seq), 0) FROM sqlite_sequence")[0][0])

    def check_whole(self) -> None:
        try:
            sqlite_copies.check_integrity(self._reader, self._path)
        except sqlite3.Error as error:
            raise store_error(f"cannot read {self._path}", error) from error

    def limit_size(self, most_bytes: int) -> None:
        """For a copy that is to be filled. Its log gets as large as the database itself."""
        self._writer.execute(f"PRAGMA max_page_count = {max(1, most_bytes // 2 // PAGE_BYTES)}")

    def copy_to(self, path: str, most_bytes: int | None = None) -> None:
        """In any thread, beside commits. The file must be there, and empty."""
        try:
            with self._copy_lock, closing(self._connect("rw")) as self._copier:
                sqlite_copies.copy_rows(self._copier, path, most_bytes, lambda: not self._is_closed)
        except sqlite3.Error as error:
            raise store_error(f"cannot copy {self._path}", error) from error

    @contextmanager
    def one_moment(self) -> Iterator[None]:
        self._rows("BEGIN")
        try:
            yield
        finally:
            self._reader.rollback()

    def shortage(self) -> str:
        if self._path == IN_MEMORY:
            return ""
        try:
            disk = os.statvfs(os.path.dirname(self._path) or os.curdir)
        except OSError as error:
            return f"cannot examine {self._path}: {error.strerror}"
        free, reserve = disk.f_bavail * disk.f_frsize, reserve_bytes(disk)
        if free >= reserve:
            return ""
        return (
            f"the disk that holds {self._path} is nearly full ({free >> 10}kb free), and"
            f" {reserve >> 10}kb is kept for the jobs already accepted; free some space"
        )

    def close(self) -> None:
        self._is_closed = True
        with suppress(sqlite3.Error):
            if self._copier:
                self._copier.interrupt()
        # Only the last connection to close copies the log into the database.
        with self._copy_lock:
            with suppress(StoreError):
                self.keep_files_in_place()
            self._needs_reopening = False
            self._disconnect()

    def _open(self, migrates: bool) -> None:
        self._writer = self._connect()
        self._reader = self._writer if self._path == IN_MEMORY else self._connect()
        self._set_up(migrates)

    def _reopen(self) -> None:
        self._needs_reopening = True
        self._disconnect()
        self._open(migrates=False)
        self.watch_files()
        self._needs_reopening = False

    def _disconnect(self) -> None:
        with suppress(sqlite3.Error):
            self._reader.close()
            self._writer.close()
        if self._watch:
            self._watch.close()
            self._watch = None

    def _put_files_back(self, disturbance: FileProblem) -> None:
        """The connections still hold the old files open, so all that was committed can be read."""
        aside, harm = None, disturbance.harm
        try:
            if harm is FileChange.OVERWRITTEN:
                aside = replaced_stores.set_aside(self._path)
                raise StoreDamaged(f"what is left of it is kept as {aside}")
            if not (harm is FileChange.LOG_IS_GONE and self._move_log_into_database()):
                aside = sqlite_copies.write_back(
                    self._writer, self._path, checks=harm is FileChange.CUT
                )
        except StoreDamaged as error:
            self._loss = StoreDamaged(f"{disturbance.text} under the running server: {error}")
            raise self._loss from None
        self._reopen()
        kept = f"; the file that was in its place is now {aside}" if aside else ""
        log.error(
            "%s under the running server, which has written it back%s", disturbance.text, kept
        )

    def _move_log_into_database(self) -> bool:
        """False if a copy that is being made still needs the old log."""
        if not self._copy_lock.acquire(blocking=False):
            return False
        try:
            assert self._watch
            self._watch.was_written = True
            if self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return False
            self._disconnect()
            return True
        finally:
            self._copy_lock.release()

    def _contains(self, whole: str, part: str) -> str:
        return f"instr({whole}, {part})"

    def _inserts(self, table: str, rows: Sequence[Row]) -> Iterator[Statement]:
        """A few, however many the rows: this thread must win back the GIL after each statement."""
        width, start = len(rows[0]), 0
        while start < len(rows):
            most = min(len(rows) - start, self._most_parameters // width)
            count = most if most <= 16 else next(count for count in _ROW_COUNTS if count <= most)
            yield (
                _insert(table, width, count),
                list(chain.from_iterable(rows[start : start + count])),
            )
            start += count

    def _connect(self, mode: str = "rwc") -> sqlite3.Connection:
        # unix-excl keeps the log's index in this process, not in a mapped file. That works on NFS
        # and on a full disk, and shuts out every other process.
        address = address_of(self._path, f"vfs=unix-excl&mode={mode}")
        connection = sqlite3.connect(
            address, uri=True, isolation_level=None, check_same_thread=False, cached_statements=256
        )
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA temp_store = MEMORY")
        # Only some builds of SQLite overwrite deleted rows by default.
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    def _set_up(self, migrates: bool) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version < FORMAT_VERSION and (migrates or not version):
            self._migrate(version)
        elif version > FORMAT_VERSION:
            raise StoreError(too_new(self._path, version))
        # Nothing else writes, so it could only wait for a reader, which may be a long backup.
        self._writer.execute("PRAGMA busy_timeout = 0")
        if self._path != IN_MEMORY:
            # The log is copied into the database in one go, which must fit in the reserve.
            pages = reserve_bytes(os.statvfs(self._path)) // 4 // PAGE_BYTES
            self._writer.execute(f"PRAGMA wal_autocheckpoint = {max(8, min(pages, 1000))}")

    def _migrate(self, version: int) -> None:
        """Version 0 is an empty file."""
        steps: Iterable[Statement] = [(it, ()) for it in TABLES.split(";\n")]
        if version:
            steps = migration(self._path, version, self._writers_rows)
        self._commit(chain(steps, [(f"PRAGMA user_version = {FORMAT_VERSION}", ())]))
        if version:
            # An older release left deleted rows in free pages. The file may be larger than memory.
            self._writer.execute("PRAGMA temp_store = FILE")
            self._rewrite()
            self._writer.execute("PRAGMA temp_store = MEMORY")
            self._empty_log()

    def _writers_rows(self, query: str, parameters: Sequence[object]) -> list[Any]:
        return self._writer.execute(query, parameters).fetchall()

    def _rewrite(self) -> None:
        """If it fails, as on a full disk, the store is as it was."""
        began_at = time.monotonic()
        with suppress(sqlite3.Error):
            self._writer.execute("VACUUM")
            self._needs_rewriting = False
        ended_at = time.monotonic()
        self._may_rewrite_at = ended_at + (ended_at - began_at) * _REST_PER_REWRITE
        self._log_holds_erased_rows = True

    def _finish_erasing(self) -> None:
        """SQLite overwrites a deleted row, but not a copy that it left when it moved the row."""
        if self._needs_rewriting and time.monotonic() >= self._may_rewrite_at:
            with suppress(sqlite3.Error):
                pages = self._writer.execute("PRAGMA page_count").fetchone()[0]
                if pages * PAGE_BYTES <= _REWRITE_UP_TO_BYTES and not self.shortage():
                    self._rewrite()
        if self._log_holds_erased_rows:
            self._empty_log()

    def _empty_log(self) -> None:
        """It holds earlier versions of pages. While a reader needs them, a later commit tries."""
        with suppress(sqlite3.Error):
            is_busy = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            self._log_holds_erased_rows = bool(is_busy)

    def _commit(self, prepared: Iterable[Statement], *, erases: bool = False) -> None:
        writer = self._writer
        if self._watch:
            self._watch.was_written = True
        try:
            writer.execute("BEGIN IMMEDIATE")
            for sql, parameters in prepared:
                if writer.execute(sql, parameters).rowcount > 0 and sql.startswith(_ERASING):
                    erases = True
            writer.execute("COMMIT")
        except sqlite3.Error as error:
            with suppress(sqlite3.Error):
                writer.rollback()
                # Lets the next commit reuse the log's space, if the disk is full.
                writer.execute("PRAGMA wal_checkpoint(RESTART)")
            raise store_error(f"cannot write to {self._path}", error) from error
        if erases:
            self._needs_rewriting = self._log_holds_erased_rows = True
        if self._path != IN_MEMORY:
            self._finish_erasing()

    def _rows(self, query: str, *parameters: object) -> list[Any]:
        try:
            return self._reader.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise store_error(f"cannot read {self._path}", error) from error


def reserve_bytes(disk: os.statvfs_result) -> int:
    return min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8)


@lru_cache(maxsize=256)
def _insert(table: str, width: int, count: int) -> str:
    """A history row that lacks its first column is given the next sequence number."""
    values = ",".join([f"({','.join('?' * width)})"] * count)
    columns = ", ".join([*COLUMNS[table]][-width:])
    return f"INSERT INTO {table} ({columns}) VALUES {values} {REPLACED.get(table, '')}"
