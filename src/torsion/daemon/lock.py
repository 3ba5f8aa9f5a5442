"""The lock that a daemon holds for life. Its file holds the pid, as in TORQUE."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

# `holder` takes the lock for an instant, and a killed daemon needs a moment to let go.
_PATIENCE_S = 2.0


def acquire(path: str) -> bool:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    give_up_at = time.monotonic() + _PATIENCE_S
    while not _take(descriptor):
        if time.monotonic() > give_up_at:
            os.close(descriptor)
            return False
        time.sleep(0.01)
    return True


def holder(path: str) -> int | None:
    """The pid of the daemon that holds the lock now. A leftover file fools nobody."""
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


@contextmanager
def in_turn(path: str) -> Iterator[None]:
    """Waits until nobody else is within this block for the same path."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _take(descriptor: int) -> bool:
    """The pid goes in first too, or `holder` could name an earlier daemon's, now another's."""
    for kind in (fcntl.LOCK_SH, fcntl.LOCK_EX):
        if not _try_lock(descriptor, kind):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            return False
        # Written over the old pid before the cut, which needs no free space.
        os.ftruncate(descriptor, os.pwrite(descriptor, b"%d\n" % os.getpid(), 0))
    return True


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
