"""Files and folders that one run after another uses under its own name.

To allocate and free an inode costs several times as much as to name one, and each run needs three.
Spares are named for their shepherd, which removes them when it has been idle for a moment.
"""

import os
import re
from contextlib import suppress

from torsion.system.descriptors import write_all

_PREFIX = b".torsion-spare-"
_NAME = re.compile(re.escape(_PREFIX) + rb"([0-9]+)-.*")


class SpareFile:
    def __init__(self, label: bytes) -> None:
        self._label = label
        self._path = b""
        self._holds: object = None
        self._signature: object = None

    def lend(self, path: bytes, content: bytes, mode: int, owner: int) -> None:
        """Makes the file appear at `path`, for the caller to unlink. Owner -1 is ourselves."""
        if self._holds != (content, mode, owner) or self._signature != self._look():
            self.discard()
            self._path = spare_path(os.path.dirname(path), os.getpid(), self._label)
            _write(self._path, content, mode, owner)
            self._holds, self._signature = (content, mode, owner), self._look()
        try:
            os.link(self._path, path)
        except OSError:  # The name is taken, or the file system has no links.
            _write(path, content, mode, owner)

    def discard(self) -> None:
        if self._path:
            remove_file(self._path)
        self._path, self._holds = b"", None

    def _look(self) -> object:
        """It changes if a job has changed the file, or kept a link to it."""
        with suppress(OSError):
            status = os.stat(self._path)
            return status.st_mtime_ns, status.st_size, status.st_mode, status.st_nlink
        return None


class SpareFolder:
    """An empty TMPDIR."""

    def __init__(self, shepherd: int) -> None:
        self._shepherd = shepherd
        self._parked = b""

    def take(self, path: bytes) -> bool:
        parked, self._parked = self._parked, b""
        if parked != self.path_beside(path):
            return False
        try:
            os.rename(parked, path)
        except OSError:
            return False
        return True

    def park(self, path: bytes) -> bool:
        """Only if the run has left it as it was made."""
        try:
            if os.lstat(path).st_mode != 0o40700 or os.listdir(path):
                return False
            os.rename(path, parked := self.path_beside(path))
        except OSError:
            return False
        self._parked = parked
        return True

    def path_beside(self, path: bytes) -> bytes:
        return spare_path(path.rpartition(b"/")[0], self._shepherd, b"tmp")


def spare_path(folder: bytes, shepherd: int, label: bytes) -> bytes:
    return b"%s/%s%d-%s" % (folder, _PREFIX, shepherd, label)


def remove_abandoned_spares(folder: str) -> None:
    """Removes the spare files of shepherds that were killed."""
    for match in filter(None, map(_NAME.fullmatch, os.listdir(os.fsencode(folder)))):
        if not os.path.exists(b"/proc/%s" % match[1]):
            os.unlink(os.path.join(os.fsencode(folder), match[0]))


def _write(path: bytes, content: bytes, mode: int, owner: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.fchown(descriptor, owner, -1)
        os.fchmod(descriptor, mode)
        write_all(descriptor, content)
        # A second back, so that a write within the same tick of the clock still shows.
        written_ns = os.fstat(descriptor).st_mtime_ns - 10**9
        os.utime(descriptor, ns=(written_ns, written_ns))
    finally:
        os.close(descriptor)


def remove_file(path: bytes) -> None:
    with suppress(OSError):
        os.unlink(path)


def make_folders(path: bytes) -> None:
    """Any that are missing, so that every user can pass through them."""
    if not os.path.isdir(path):
        make_folders(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o711)
