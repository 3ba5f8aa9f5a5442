"""Noticing that an open database's files were removed, replaced or overwritten.

SQLite goes on writing to a file that has lost its name, and all of that is gone when it stops.
"""

import os
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from torsion.store.sqlite_copies import PAGE_BYTES


class _File(NamedTuple):
    identity: tuple[int, int]
    size: int
    modified_ns: int


class FileChange(Enum):
    LOG_IS_GONE = auto()
    FILE_IS_GONE = auto()
    # The open connections may lack pages, but those that they have are right.
    CUT = auto()
    # They would read old pages among the new, without an error.
    OVERWRITTEN = auto()


class FileProblem(NamedTuple):
    harm: FileChange
    text: str


class FileWatch:
    def __init__(self, path: str, find_page: Callable[[], int]) -> None:
        """It finds a page that most commits change, which tells an old copy from a `touch`."""
        self._path, self._log_path = path, f"{path}-wal"
        self._find_page, self._page_number = find_page, find_page()
        self._descriptor = os.open(path, os.O_RDONLY)
        self._database, self._log = _examine(self._path), _examine(self._log_path)
        self._page = self._read_page()
        self.was_written = False  # By the store itself, since the last look.

    def look(self) -> FileProblem | None:
        """Never beside a commit. Once it has found something, it keeps finding it."""
        database, log = _examine(self._path), _examine(self._log_path)
        if not (database and self._database) or database.identity != self._database.identity:
            verb = "replaced" if database else "removed"
            return FileProblem(FileChange.FILE_IS_GONE, f"{self._path} was {verb}")
        if not database.size:
            return FileProblem(FileChange.CUT, f"{self._path} was emptied")
        if self.was_written and database != self._database:
            self._page_number = self._find_page()  # A VACUUM moves it.
        page = self._page if database == self._database else self._read_page()
        if not self.was_written and page != self._page:
            # Until the log is first copied into the database, it holds every page.
            harm = FileChange.OVERWRITTEN if self._database.size > PAGE_BYTES else FileChange.CUT
            return FileProblem(harm, f"{self._path} was overwritten")
        if self._log and (not log or log.identity != self._log.identity):
            verb = "replaced" if log else "removed"
            return FileProblem(FileChange.LOG_IS_GONE, f"{self._log_path} was {verb}")
        if not self.was_written and log and self._log and log.size < self._log.size:
            return FileProblem(FileChange.CUT, f"{self._log_path} was cut short")
        self._database, self._log, self._page, self.was_written = database, log, page, False
        return None

    def close(self) -> None:
        """Only after the connections, because closing any descriptor drops the process's locks."""
        os.close(self._descriptor)

    def _read_page(self) -> bytes:
        return os.pread(self._descriptor, PAGE_BYTES, (self._page_number - 1) * PAGE_BYTES)


def _examine(path: str) -> _File | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _File((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)
