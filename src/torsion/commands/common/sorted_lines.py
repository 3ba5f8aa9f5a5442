"""Sorts the lines of a listing in bounded memory, however many there are."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from torsion.pbs.errors import PbsError

_KEY_LENGTH = 4
_BATCH_LINES = 500
_BATCH_CHARACTERS = 256 * 1024


class SortedLines:
    """Collects lines, and yields them sorted by their keys. Equal keys keep the lines' order.

    The lines are kept in a temporary SQLite database. It takes a few megabytes of memory, and
    spills the rest into an unnamed file that only this process can read.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE lines (key1, key2, key3, key4, line)")
        self._batch: list[tuple[float | str, ...]] = []
        self._batch_characters = 0

    def add(self, line: str, *key: float) -> None:
        """Adds a line with its sort key, which is up to four numbers."""
        padding = (0,) * (_KEY_LENGTH - len(key))
        self._batch.append((*key, *padding, line))
        self._batch_characters += len(line)
        if len(self._batch) == _BATCH_LINES or self._batch_characters > _BATCH_CHARACTERS:
            self._store_batch()

    def __iter__(self) -> Iterator[str]:
        self._store_batch()
        query = "SELECT line FROM lines ORDER BY key1, key2, key3, key4, rowid"
        with _temporary_file_errors():
            for (line,) in self._database.execute(query):
                yield line

    def _store_batch(self) -> None:
        with _temporary_file_errors():
            self._database.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", self._batch)
        self._batch = []
        self._batch_characters = 0


@contextmanager
def _temporary_file_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        cause = f"{error}; set TMPDIR to a directory that has free space"
        raise PbsError(1, "cannot sort this long listing in a temporary file", cause) from None
