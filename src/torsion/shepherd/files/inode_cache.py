"""Spare files and directories, which one run after another uses under a name of its own.

Allocating and freeing an inode costs several times as much as giving one a new name, and each run
needs three: its script, its node file and its TMPDIR. A spare's name has the pid of its shepherd,
which removes the spare after being idle for a moment.
"""

import os
import re
import stat
from contextlib import suppress

from torsion.system.descriptors import write_all
from torsion.system.files import remove_file

SAME_OWNER = -1  # As for `chown`.

_PREFIX = b".torsion-spare-"
_SPARE_NAME = re.compile(re.escape(_PREFIX) + rb"([0-9]+)-.*")
_PRIVATE_DIRECTORY_MODE = stat.S_IFDIR | 0o700


class SpareFile:
    """A file that is kept between runs, and is written again only if its content must change."""

    def __init__(self, label: bytes) -> None:
        self._label = label
        self._path = b""
        self._written_with: tuple[bytes, int, int] | None = None
        self._signature: object = None

    def provide(self, path: bytes, content: bytes, mode: int, owner: int) -> None:
        """Makes a file with this content appear at `path`. The caller removes it afterwards."""
        wanted = (content, mode, owner)
        if self._written_with != wanted or self._signature != self._read_signature():
            self.discard()
            self._path = _spare_path(os.path.dirname(path), os.getpid(), self._label)
            _write_file(self._path, content, mode, owner)
            self._written_with = wanted
            self._signature = self._read_signature()
        try:
            os.link(self._path, path)
        except OSError:  # The name is taken, or the file system has no hard links.
            _write_file(path, content, mode, owner)

    def discard(self) -> None:
        if self._path:
            remove_file(self._path)
        self._path = b""
        self._written_with = None

    def _read_signature(self) -> object:
        """Returns a value that changes if a job has changed the file, or kept a link to it."""
        with suppress(OSError):
            status = os.stat(self._path)
            return status.st_mtime_ns, status.st_size, status.st_mode, status.st_nlink
        return None


class SpareDirectory:
    """An empty TMPDIR that is kept for the next run."""

    def __init__(self, shepherd_pid: int) -> None:
        self._shepherd_pid = shepherd_pid
        self._kept_path = b""

    def take(self, path: bytes) -> bool:
        """Moves the spare to `path`, and returns whether there was one to move."""
        kept_path = self._kept_path
        self._kept_path = b""
        if kept_path != self.path_beside(path):
            return False
        try:
            os.rename(kept_path, path)
        except OSError:
            return False
        return True

    def keep(self, path: bytes) -> bool:
        """Makes a directory the spare if it is still empty and private. Returns whether it was."""
        try:
            if os.lstat(path).st_mode != _PRIVATE_DIRECTORY_MODE or os.listdir(path):
                return False
            kept_path = self.path_beside(path)
            os.rename(path, kept_path)
        except OSError:
            return False
        self._kept_path = kept_path
        return True

    def path_beside(self, path: bytes) -> bytes:
        """Returns where the spare for this TMPDIR is kept."""
        return _spare_path(path.rpartition(b"/")[0], self._shepherd_pid, b"tmp")


def remove_abandoned_spares(directory: str) -> None:
    """Removes the spare files of shepherds that were killed."""
    directory_path = os.fsencode(directory)
    for name in os.listdir(directory_path):
        match = _SPARE_NAME.fullmatch(name)
        if match and not os.path.exists(b"/proc/%s" % match[1]):
            os.unlink(os.path.join(directory_path, name))


def _spare_path(directory: bytes, shepherd_pid: int, label: bytes) -> bytes:
    return b"%s/%s%d-%s" % (directory, _PREFIX, shepherd_pid, label)


def _write_file(path: bytes, content: bytes, mode: int, owner: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchown(descriptor, owner, -1)
        os.fchmod(descriptor, mode)
        write_all(descriptor, content)
        # The time is set back a second, so that a write in the same tick of the clock still shows.
        modified_ns = os.fstat(descriptor).st_mtime_ns - 10**9
        os.utime(descriptor, ns=(modified_ns, modified_ns))
    finally:
        os.close(descriptor)
