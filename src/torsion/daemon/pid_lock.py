"""The lock that a daemon holds while it runs. The lock file contains the pid, as in TORQUE.

The daemon also locks the file's directory, so removing the file does not let a second daemon start.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# `holder` takes the lock for an instant, and a killed daemon needs a moment to release it.
_ACQUIRE_WITHIN_S = 2.0
_MAX_PID_BYTES = 32


class PidLock:
    """The locks that this process holds on a pid file and on the file's directory."""

    def __init__(self, path: str, file_descriptor: int, directory_descriptor: int) -> None:
        self.path = path
        self.directory = os.path.dirname(path)
        self._file_descriptor = file_descriptor
        self._directory_descriptor = directory_descriptor

    def has_lost_directory(self) -> bool:
        """Returns whether the locked directory was removed or replaced.

        Other errors, such as those of a network file system, do not prove that it was.
        """
        with suppress(OSError):
            return not _is_open_as(self.directory, self._directory_descriptor)
        return False

    def repair(self) -> bool:
        """Restores the pid file if it was removed or changed, and returns whether it did."""
        if _is_open_as(self.path, self._file_descriptor):
            if os.pread(self._file_descriptor, _MAX_PID_BYTES, 0) == _own_pid_line():
                return False
            _write_pid(self._file_descriptor)
            return True
        descriptor = _open_locked(self.path, os.O_RDWR | os.O_CREAT, _try_lock_file, timeout_s=0)
        if descriptor is None:
            return False
        os.close(self._file_descriptor)
        self._file_descriptor = descriptor
        return True


def acquire(path: str) -> PidLock | None:
    """Takes the lock for this process. Returns None if another daemon holds it."""
    directory = os.path.dirname(path)
    directory_descriptor = _open_locked(
        directory, os.O_RDONLY, _try_lock_directory, _ACQUIRE_WITHIN_S
    )
    if directory_descriptor is None:
        return None
    file_descriptor = _open_locked(path, os.O_RDWR | os.O_CREAT, _try_lock_file, _ACQUIRE_WITHIN_S)
    if file_descriptor is None:
        os.close(directory_descriptor)
        return None
    return PidLock(os.fspath(path), file_descriptor, directory_descriptor)


def holder(path: str) -> int | None:
    """Returns the pid of the daemon that holds the lock. A leftover pid file does not count."""
    return _pid_in_locked_file(path) or _pid_locking_directory(os.path.dirname(path))


@contextmanager
def exclusive_lock(path: str) -> Iterator[None]:
    """Holds an exclusive lock on the file during the block, and waits for that lock if need be."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _pid_in_locked_file(path: str) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        if _try_lock(descriptor, fcntl.LOCK_SH):
            return None
        first_line = os.read(descriptor, _MAX_PID_BYTES).partition(b"\n")[0]
        return int(first_line) if first_line.isdigit() else None
    finally:
        os.close(descriptor)


def _pid_locking_directory(directory: str) -> int | None:
    """Finds a daemon that has not restored its pid file yet, perhaps because it is stopped."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            if _try_lock(descriptor, fcntl.LOCK_SH):
                return None
            pids = _exclusive_lockers(os.fstat(descriptor).st_ino)
            return next((pid for pid in pids if _has_open(pid, descriptor)), None)
        finally:
            os.close(descriptor)
    return None


def _exclusive_lockers(inode: int) -> list[int]:
    """Returns the pids that hold an exclusive lock on an inode with this number.

    The device is ignored, because on btrfs and overlayfs /proc/locks and stat disagree about it.
    """
    with open("/proc/locks") as file:
        rows = [line.split() for line in file]
    return [
        int(row[4])
        for row in rows
        if row[1:4] == ["FLOCK", "ADVISORY", "WRITE"] and row[5].endswith(f":{inode}")
    ]


def _has_open(pid: int, descriptor: int) -> bool:
    """Returns whether that process has the same file open as our descriptor."""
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
    path: str, flags: int, try_lock: Callable[[int], bool], timeout_s: float
) -> int | None:
    """Opens and locks the path. Returns its descriptor, or None if the lock stays taken."""
    descriptor = os.open(path, flags, 0o644)
    give_up_at = time.monotonic() + timeout_s
    try:
        while not try_lock(descriptor):
            if time.monotonic() >= give_up_at:
                os.close(descriptor)
                return None
            time.sleep(0.01)
    except OSError as error:
        os.close(descriptor)
        raise OSError(error.errno, error.strerror, path) from None
    return descriptor


def _try_lock_directory(descriptor: int) -> bool:
    with suppress(OSError):
        return _try_lock(descriptor, fcntl.LOCK_EX)
    # This file system cannot lock directories, so the lock on the file has to be enough.
    return True


def _try_lock_file(descriptor: int) -> bool:
    """Locks the pid file and writes this process's pid into it.

    The pid is first written under a shared lock. Otherwise `holder` could see the exclusive
    lock together with an earlier daemon's pid, which may belong to another process by now.
    """
    for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
        if not _try_lock(descriptor, kind):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            return False
        _write_pid(descriptor)
    return True


def _write_pid(descriptor: int) -> None:
    # Overwriting the old pid before truncating needs no free disk space.
    size_bytes = os.pwrite(descriptor, _own_pid_line(), 0)
    os.ftruncate(descriptor, size_bytes)


def _own_pid_line() -> bytes:
    return b"%d\n" % os.getpid()


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
