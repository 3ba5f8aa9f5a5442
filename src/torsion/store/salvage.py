"""Copying every row that can still be read out of an SQLite store that has damaged pages."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from torsion.store import checksums, substitutes
from torsion.store.interface import StoreDamaged
from torsion.store.migrations import add_up_totals
from torsion.store.rows import Row
from torsion.store.schema import COLUMNS, NO_ELEMENT, placeholders
from torsion.store.sqlite import SqliteStore
from torsion.store.sqlite_copies import file_uri, tables_of
from torsion.store.sqlite_errors import store_error

# The values by which SQLite orders a table's rows on its pages. See `_key_columns`.
_Key = tuple[int, ...]
_MIN_KEY_VALUE = -(2**62)
_MAX_KEY_VALUE = 2**62
_MAX_ELEMENT = 2**31
_ROWS_PER_READ = 256
_NULLABLE_COLUMNS = {("jobs", "finished_at"), ("history", "attempt")}
_INCOMPLETE_JOBS = (
    "SELECT number FROM jobs WHERE number NOT IN (SELECT number FROM specs)"
    " UNION SELECT number FROM specs WHERE number NOT IN (SELECT number FROM jobs)"
    " OR script NOT IN (SELECT digest FROM contents)"
    " OR variables NOT IN (SELECT digest FROM contents)"
)
_STARTS_WITHOUT_RUNS = (
    "SELECT number, element, attempt, at FROM history WHERE happening = 'S' AND NOT EXISTS"
    " (SELECT 1 FROM runs WHERE runs.number = history.number AND runs.element = history.element"
    " AND runs.attempt = history.attempt)"
)


class Losses(NamedTuple):
    """What a salvage could not recover."""

    tables: list[str]  # The tables in which some rows could not be read.
    jobs: list[int]  # The numbers of the jobs that are known to have lost a record.


def salvage(path: str, new_path: str, min_sequence: int) -> Losses:
    """Copies what can be read from the store at `path` into the empty file at `new_path`.

    The copy's history continues from `min_sequence` at the earliest. Raises StoreDamaged if the
    settings cannot be read.
    """
    try:
        damaged_tables = _copy_readable_rows(path, new_path, min_sequence)
        copy = sqlite3.connect(file_uri(new_path, "vfs=unix-excl"), uri=True)
        with closing(copy), copy:
            damaged_jobs = {number for (number,) in copy.execute(_INCOMPLETE_JOBS)}
            damaged_jobs |= _replace_lost_runs(copy)
            if "totals" in damaged_tables:
                for statement in add_up_totals(lambda *query: copy.execute(*query).fetchall()):
                    copy.execute(*statement)
                damaged_tables.remove("totals")
    except sqlite3.Error as error:
        raise store_error(f"cannot read the settings in {path}", error) from error
    return Losses(sorted(damaged_tables), sorted(damaged_jobs))


def _copy_readable_rows(path: str, new_path: str, min_sequence: int) -> set[str]:
    """Makes the new store, and returns the names of the tables that had unreadable rows."""
    with closing(sqlite3.connect(file_uri(path, "mode=rw&vfs=unix-excl"), uri=True)) as damaged:
        source = _ReadableRows(damaged, min_sequence)
        with closing(SqliteStore(new_path)) as new_store:
            new_store.fill(source)
            if new_store.server() is None:
                raise StoreDamaged(f"{path} has lost the server's own record")
            (version,) = damaged.execute("PRAGMA user_version").fetchone()
            new_store.mark_as(version)
    return source.damaged_tables


def _replace_lost_runs(copy: sqlite3.Connection) -> set[int]:
    """Adds a substitute for each lost run of an element, and returns all jobs that lost a run.

    An element without a run would look as if it had never started.
    """
    numbers = set()
    for number, element, attempt, started_at in copy.execute(_STARTS_WITHOUT_RUNS).fetchall():
        numbers.add(number)
        if element != NO_ELEMENT:
            cause = "it was on a damaged page"
            run = substitutes.run_for(number, element, attempt, started_at, cause)
            row = (number, element, attempt, False, checksums.encode(run))
            copy.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?)", row)
    return numbers


class _ReadableRows:
    """A `RowSource` that reads a damaged database in order of key, and skips the damaged pages."""

    def __init__(self, connection: sqlite3.Connection, min_sequence: int) -> None:
        self._connection = connection
        self._min_sequence = min_sequence
        self.damaged_tables: set[str] = set()
        # The settings must be read in full, because a lost setting might allow what it forbade.
        self._objects = connection.execute("SELECT kind, name, record FROM objects").fetchall()

    def last_sequence(self) -> int:
        stored_sequence = 0
        with suppress(sqlite3.DatabaseError):
            query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence"
            (stored_sequence,) = self._connection.execute(query).fetchone()
        return max(stored_sequence, self._min_sequence)

    def dump(self, table: str) -> Iterator[Sequence[Row]]:
        if table == "objects":
            # The record of the damaged pages is dropped, so that doctor stops reporting them.
            yield [row for row in self._objects if row[:2] != ("damage", "page ")]
            return
        if table not in tables_of(self._connection):
            return
        key_length = len(_key_columns(table))
        for keyed_rows in self._readable_batches(table):
            rows = [keyed_row[key_length:] for keyed_row in keyed_rows]
            complete_rows = [row for row in rows if _has_required_values(table, row)]
            if complete_rows:
                yield complete_rows

    def _readable_batches(self, table: str) -> Iterator[list[Row]]:
        """Yields all the rows that can be read, some at a time. Each row starts with its key."""
        key_length = len(_key_columns(table))
        position: _Key = (_MIN_KEY_VALUE,) * key_length
        while True:
            rows = self._read(table, position, _ROWS_PER_READ)
            if not rows:
                # Some rows may still lie between this position and the damage.
                rows = self._read(table, position, 1)
            if rows:
                yield rows
                position = rows[-1][:key_length]
                continue
            if rows is not None:
                return  # This is the end of the table.
            self.damaged_tables.add(table)
            next_position = self._first_readable_position(table, position)
            if next_position is None:
                return
            yield from self._read_back_to_damage(table, next_position, position)
            position = next_position

    def _first_readable_position(self, table: str, damaged_position: _Key) -> _Key | None:
        """Returns a key beyond the damage, after which the table can be read again."""
        # A search for a key beyond the damaged page does not touch that page.
        for key in _keys_from(damaged_position):
            if self._read(table, key, 1) is not None:
                return key
        return None

    def _read_back_to_damage(self, table: str, start: _Key, stop: _Key) -> Iterator[list[Row]]:
        """Yields the intact rows that the search for a readable position has stepped over.

        It reads backward from `start`, until it meets the damage or reaches `stop`.
        """
        position = (*start[:-1], start[-1] + 1)
        while rows := self._read(table, position, 1, backward=True):
            position = rows[0][: len(start)]
            if position <= stop:
                return
            yield rows

    def _read(
        self, table: str, position: _Key, limit: int, *, backward: bool = False
    ) -> list[Row] | None:
        """Returns the rows after the position, or before it, or None if they cannot be read."""
        key_columns = _key_columns(table)
        comparison = "<" if backward else ">"
        direction = "DESC" if backward else "ASC"
        columns = ", ".join([*key_columns, *COLUMNS[table]])
        condition = f"({', '.join(key_columns)}) {comparison} ({placeholders(len(key_columns))})"
        order = ", ".join(f"{column} {direction}" for column in key_columns)
        query = f"SELECT {columns} FROM {table} WHERE {condition} ORDER BY {order} LIMIT {limit}"
        try:
            rows = self._connection.execute(query, position).fetchall()
            if not rows:
                return rows
            # A garbled page can give keys in any order, and of any type.
            last_key = rows[-1][: len(key_columns)]
            has_advanced = last_key < position if backward else last_key > position
        except (sqlite3.DatabaseError, TypeError):
            return None
        return rows if has_advanced else None


def _key_columns(table: str) -> list[str]:
    return ["number", "element", "attempt"] if table == "runs" else ["rowid"]


def _keys_from(key: _Key) -> Iterator[_Key]:
    """Yields ever higher keys at which to try reading.

    For a run, the same job's later elements come before the later jobs.
    """
    if len(key) > 1 and key[1] > _MIN_KEY_VALUE:
        number, damaged_element, _ = key
        for element in _with_growing_steps(damaged_element, _MAX_ELEMENT):
            yield number, element, _MAX_KEY_VALUE
    padding = (_MAX_KEY_VALUE,) * (len(key) - 1)
    for first_value in _with_growing_steps(max(key[0], -1), _MAX_KEY_VALUE):
        yield first_value, *padding


def _with_growing_steps(start: int, stop: int) -> Iterator[int]:
    """Counts from `start` up to `stop`, one by one at first, and then in ever larger steps."""
    distance = 0
    while start + distance < stop:
        yield start + distance
        distance += 1 + distance // 1000


def _has_required_values(table: str, row: Row) -> bool:
    return all(
        value is not None or (table, column) in _NULLABLE_COLUMNS
        for column, value in zip(COLUMNS[table], row, strict=True)
    )
