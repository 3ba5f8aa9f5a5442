"""The lock that a daemon holds for life. Its file holds the pid, as in TORQUE.

The daemon also locks the file's folder, so removing the file does not let a second daemon start.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# `holder` takes the lock for an instant, and a killed daemon needs a moment to let go.
_PATIENCE_S = 2.0


class PidLock:
    def __init__(self, path: str, file_descriptor: int, folder_descriptor: int) -> None:
        self.path, self.folder = path, os.path.dirname(path)
        self._file_descriptor = file_descriptor
        self._folder_descriptor = folder_descriptor

    def has_lost_folder(self) -> bool:
        """Any other error, such as a network file system's, is no proof of that."""
        with suppress(OSError):
            return not _is_open_as(self.folder, self._folder_descriptor)
        return False

    def repair(self) -> bool:
        """Returns whether the file had to be put back."""
        if _is_open_as(self.path, self._file_descriptor):
            if os.pread(self._file_descriptor, 32, 0) == _own_pid():
                return False
            _write_pid(self._file_descriptor)
            return True
        descriptor = _open_locked(self.path, os.O_RDWR | os.O_CREAT, _take_file, patience_s=0)
        if descriptor is None:
            return False
        os.close(self._file_descriptor)
        self._file_descriptor = descriptor
        return True


def acquire(path: str) -> PidLock | None:
    """None if another daemon has it."""
    folder = _open_locked(os.path.dirname(path), os.O_RDONLY, _take_folder, _PATIENCE_S)
    if folder is None:
        return None
    file = _open_locked(path, os.O_RDWR | os.O_CREAT, _take_file, _PATIENCE_S)
    if file is None:
        os.close(folder)
        return None
    return PidLock(os.fspath(path), file, folder)


def holder(path: str) -> int | None:
    """The pid of the daemon that holds the lock now. A leftover file fools nobody."""
    return _holder_of_file(path) or _holder_of_folder(os.path.dirname(path))


@contextmanager
def in_turn(path: str) -> Iterator[None]:
    """Waits until nobody else is within this block for the same path."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _holder_of_file(path: str) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        if _try_lock(descriptor, fcntl.LOCK_SH):
            return None
        text = os.read(descriptor, 32).partition(b"\n")[0]
        return int(text) if text.isdigit() else None
    finally:
        os.close(descriptor)


def _holder_of_folder(folder: str) -> int | None:
    """For a daemon that has yet to put its file back, as when it is stopped."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if _try_lock(descriptor, fcntl.LOCK_SH):
                return None
            pids = _exclusive_lockers(os.fstat(descriptor).st_ino)
            return next((pid for pid in pids if _has_open(pid, descriptor)), None)
        finally:
            os.close(descriptor)
    return None


def _exclusive_lockers(inode: int) -> list[int]:
    """Of that inode on any device, since btrfs and overlayfs report other devices than stat."""
    with open("/proc/locks") as file:
        rows = [line.split() for line in file]
    return [
        int(row[4])
        for row in rows
        if row[1:4] == ["FLOCK", "ADVISORY", "WRITE"] and row[5].endswith(f":{inode}")
    ]


def _has_open(pid: int, descriptor: int) -> bool:
    with suppress(OSError):
        paths = (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))
        return any(_is_open_as(path, descriptor) for path in paths)
    return False


def _is_open_as(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _open_locked(
    path: str, flags: int, take: Callable[[int], bool], patience_s: float
) -> int | None:
    descriptor, give_up_at = os.open(path, flags, 0o644), time.monotonic() + patience_s
    try:
        while not take(descriptor):
            if time.monotonic() >= give_up_at:
                os.close(descriptor)
                return None
            time.sleep(0.01)
    except OSError as error:
        os.close(descriptor)
        raise OSError(error.errno, error.strerror, path) from None
    return descriptor


def _take_folder(descriptor: int) -> bool:
    """Where a folder cannot be locked, the file's lock must do."""
    with suppress(OSError):
        return _try_lock(descriptor, fcntl.LOCK_EX)
    return True


def _take_file(descriptor: int) -> bool:
    """The pid goes in first too, or `holder` could name an earlier daemon's, now another's."""
    for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
        if not _try_lock(descriptor, kind):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            return False
        _write_pid(descriptor)
    return True


def _write_pid(descriptor: int) -> None:
    # Written over the old pid before the cut, which needs no free space.
    os.ftruncate(descriptor, os.pwrite(descriptor, _own_pid(), 0))


def _own_pid() -> bytes:
    return b"%d\n" % os.getpid()


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
