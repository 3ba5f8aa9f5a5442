"""Noticing that an open SQLite database's files were removed, replaced or overwritten.

SQLite goes on writing to a file that has been unlinked, and all of that data is lost when it stops.
"""

import os
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from torsion.store.sqlite_copies import PAGE_BYTES


class _FileStatus(NamedTuple):
    identity: tuple[int, int]  # The device and the inode.
    size_bytes: int
    modified_ns: int


class FileChange(Enum):
    """What another process has done to the database's file or to its write-ahead log."""

    LOG_IS_GONE = auto()
    FILE_IS_GONE = auto()
    # The open connections may lack some pages, but the pages that they have are right.
    TRUNCATED = auto()
    # The open connections would read old pages among the new ones, without any error.
    OVERWRITTEN = auto()


class FileProblem(NamedTuple):
    """A change to the files, with a description for messages."""

    change: FileChange
    text: str


class FileWatch:
    """Compares the database's file and its log with how they were at the previous check."""

    def __init__(self, path: str, find_marker_page: Callable[[], int]) -> None:
        """`find_marker_page` returns the number of a page that most commits change.

        That page's bytes show whether the file was overwritten with an old copy or only touched.
        """
        self._path = path
        self._log_path = f"{path}-wal"
        self._find_marker_page = find_marker_page
        self._marker_page_number = find_marker_page()
        self._descriptor = os.open(path, os.O_RDONLY)
        self._database = _status_of(self._path)
        self._log = _status_of(self._log_path)
        self._marker_page = self._read_marker_page()
        # The store sets this when it writes, so that its own changes are not reported.
        self.was_written = False

    def check(self) -> FileProblem | None:
        """Returns what has happened to the files, if anything. It must not run during a commit.

        Once it has found a problem, every later check finds that problem again.
        """
        database = _status_of(self._path)
        log = _status_of(self._log_path)
        if not (database and self._database) or database.identity != self._database.identity:
            verb = "replaced" if database else "removed"
            return FileProblem(FileChange.FILE_IS_GONE, f"{self._path} was {verb}")
        if not database.size_bytes:
            return FileProblem(FileChange.TRUNCATED, f"{self._path} was emptied")

        marker_page = self._marker_page
        if database != self._database:
            if self.was_written:
                self._marker_page_number = self._find_marker_page()  # A VACUUM moves the page.
            marker_page = self._read_marker_page()
        if not self.was_written and marker_page != self._marker_page:
            # Until the log is first copied into the database, the log holds every page.
            log_had_every_page = self._database.size_bytes <= PAGE_BYTES
            change = FileChange.TRUNCATED if log_had_every_page else FileChange.OVERWRITTEN
            return FileProblem(change, f"{self._path} was overwritten")

        if self._log:
            if not log or log.identity != self._log.identity:
                verb = "replaced" if log else "removed"
                return FileProblem(FileChange.LOG_IS_GONE, f"{self._log_path} was {verb}")
            if not self.was_written and log.size_bytes < self._log.size_bytes:
                return FileProblem(FileChange.TRUNCATED, f"{self._log_path} was cut short")

        self._database = database
        self._log = log
        self._marker_page = marker_page
        self.was_written = False
        return None

    def close(self) -> None:
        """Stops watching. The store's connections must be closed first.

        Closing any descriptor of a file drops all the locks that the process has on that file.
        """
        os.close(self._descriptor)

    def _read_marker_page(self) -> bytes:
        offset = (self._marker_page_number - 1) * PAGE_BYTES
        return os.pread(self._descriptor, PAGE_BYTES, offset)


def _status_of(path: str) -> _FileStatus | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _FileStatus((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)
