"""Copying every row that can still be read out of an SQLite store with damaged pages."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from torsion.store import checksums, substitutes
from torsion.store.interface import StoreDamaged
from torsion.store.rows import Row
from torsion.store.schema import COLUMNS, NO_ELEMENT
from torsion.store.sqlite import SqliteStore
from torsion.store.sqlite_copies import address_of
from torsion.store.sqlite_errors import store_error

_Key = tuple[int, ...]
_PAGE_ROWS = 256
_LOWEST, _HIGHEST = -(2**62), 2**62
_MAY_BE_NULL = {("jobs", "finished_at"), ("history", "attempt")}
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
    tables: list[str]  # Those of which some rows could not be read.
    jobs: list[int]  # Those that are known to have lost a record.


def salvage(path: str, new_path: str, least_sequence: int) -> Losses:
    """The file at `new_path` must be empty. Raises StoreDamaged if the settings cannot be read."""
    try:
        with closing(sqlite3.connect(address_of(path, "mode=rw&vfs=unix-excl"), uri=True)) as old:
            source = _ReadableRows(old, least_sequence)
            with closing(SqliteStore(new_path)) as new:
                new.fill(source)
                if new.server() is None:
                    raise StoreDamaged(f"{path} has lost the server's own record")
                new.mark_as(old.execute("PRAGMA user_version").fetchone()[0])
        with (
            closing(sqlite3.connect(address_of(new_path, "vfs=unix-excl"), uri=True)) as copy,
            copy,
        ):
            jobs = {number for (number,) in copy.execute(_INCOMPLETE_JOBS)} | _replace_runs(copy)
    except sqlite3.Error as error:
        raise store_error(f"cannot read the settings in {path}", error) from error
    return Losses(sorted(source.damaged_tables), sorted(jobs))


def _replace_runs(copy: sqlite3.Connection) -> set[int]:
    """An element without a run would look as if it had never started. Returns the jobs' numbers."""
    starts = copy.execute(_STARTS_WITHOUT_RUNS).fetchall()
    for number, element, attempt, at in starts:
        if element != NO_ELEMENT:
            run = substitutes.run_for(number, element, attempt, at, "it was on a damaged page")
            row = (number, element, attempt, False, checksums.encode(run))
            copy.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?)", row)
    return {number for number, *_ in starts}


class _ReadableRows:
    def __init__(self, connection: sqlite3.Connection, least_sequence: int) -> None:
        self._connection, self._least_sequence = connection, least_sequence
        self.damaged_tables: set[str] = set()
        # A lost setting might let through what it kept out, so these are all or nothing.
        self._objects = connection.execute("SELECT kind, name, record FROM objects").fetchall()

    def last_sequence(self) -> int:
        stored = 0
        with suppress(sqlite3.DatabaseError):
            query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence"
            stored = self._connection.execute(query).fetchone()[0]
        return max(stored, self._least_sequence)

    def dump(self, table: str) -> Iterator[Sequence[Row]]:
        if table == "objects":
            # Doctor is not to go on telling of the pages that this mends.
            yield [row for row in self._objects if row[:2] != ("damage", "page ")]
            return
        key_length = 3 if table == "runs" else 1
        for page in self._pages(table, (_LOWEST,) * key_length):
            rows = [row[key_length:] for row in page]
            if whole := [row for row in rows if _has_its_values(table, row)]:
                yield whole

    def _pages(self, table: str, after: _Key) -> Iterator[list[Row]]:
        """Each row starts with its key."""
        while True:
            page = self._read(table, after, _PAGE_ROWS) or self._read(table, after, 1)
            if page is None:
                self.damaged_tables.add(table)
                # A search for a key beyond the damaged page does not touch that page.
                readable = (
                    key for key in _keys_beyond(after) if self._read(table, key, 1) is not None
                )
                if (beyond := next(readable, None)) is None:
                    return
                yield from self._back_to_the_damage(table, beyond, after)
                after = beyond
            elif page:
                yield page
                after = page[-1][: len(after)]
            else:
                return

    def _back_to_the_damage(self, table: str, start: _Key, lowest: _Key) -> Iterator[list[Row]]:
        """The search may have stepped over rows that are whole."""
        below = (*start[:-1], start[-1] + 1)
        while (page := self._read(table, below, 1, backward=True)) and page[0][
            : len(below)
        ] > lowest:
            yield page
            below = page[0][: len(below)]

    def _read(
        self, table: str, start: _Key, limit: int, *, backward: bool = False
    ) -> list[Row] | None:
        """The rows next to this key, or None if they cannot be read."""
        key = ["number", "element", "attempt"] if table == "runs" else ["rowid"]
        comparison, direction = ("<", "DESC") if backward else (">", "ASC")
        query = (
            f"SELECT {', '.join([*key, *COLUMNS[table]])} FROM {table}"
            f" WHERE ({', '.join(key)}) {comparison} ({', '.join('?' * len(key))})"
            f" ORDER BY {', '.join(f'{column} {direction}' for column in key)} LIMIT {limit}"
        )
        try:
            page = self._connection.execute(query, start).fetchall()
            # A garbled page can give keys in any order, or of any type.
            last = page[-1][: len(key)] if page else None
            return page if last is None or (last < start if backward else last > start) else None
        except (sqlite3.DatabaseError, TypeError):
            return None


def _keys_beyond(key: _Key) -> Iterator[_Key]:
    """Rising, at first one by one. For a run, its job's later elements come before later jobs."""
    if len(key) > 1 and key[1] > _LOWEST:
        yield from ((key[0], element, _HIGHEST) for element in _numbers_from(key[1], 2**31))
    padding = (_HIGHEST,) * (len(key) - 1)
    yield from ((number, *padding) for number in _numbers_from(max(key[0], -1), _HIGHEST))


def _numbers_from(first: int, last: int) -> Iterator[int]:
    distance = 0
    while first + distance < last:
        yield first + distance
        distance += 1 + distance // 1000


def _has_its_values(table: str, row: Row) -> bool:
    values = zip(COLUMNS[table], row, strict=True)
    return all(value is not None or (table, column) in _MAY_BE_NULL for column, value in values)
