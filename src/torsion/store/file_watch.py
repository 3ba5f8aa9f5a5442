"""Noticing that an open database's files were removed, replaced or overwritten.

SQLite goes on writing to a file that has lost its name, and all of that is gone when it stops.
"""

import os
from typing import NamedTuple


class _File(NamedTuple):
    identity: tuple[int, int]
    size: int
    modified_ns: int


class Disturbance(NamedTuple):
    text: str
    only_the_log_is_gone: bool = False


class FileWatch:
    def __init__(self, path: str) -> None:
        self._path, self._log_path = path, f"{path}-wal"
        self._database, self._log = _examine(self._path), _examine(self._log_path)
        self.was_written = False  # By the store itself, since the last look.

    def look(self) -> Disturbance | None:
        """Never beside a commit. Once it has found something, it keeps finding it."""
        database, log = _examine(self._path), _examine(self._log_path)
        if not (database and self._database) or database.identity != self._database.identity:
            return Disturbance(f"{self._path} was {'replaced' if database else 'removed'}")
        if not self.was_written and database != self._database:
            return Disturbance(f"{self._path} was changed by another program")
        if self._log and (not log or log.identity != self._log.identity):
            return Disturbance(f"{self._log_path} was {'replaced' if log else 'removed'}", True)
        if not self.was_written and log and self._log and log.size != self._log.size:
            return Disturbance(f"{self._log_path} was changed by another program")
        self._database, self._log, self.was_written = database, log, False
        return None


def _examine(path: str) -> _File | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _File((status.st_dev, status.st_ino), status.st_size, status.st_mtime_ns)
