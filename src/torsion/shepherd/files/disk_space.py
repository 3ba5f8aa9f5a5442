"""Watching the disks that a run's output is on, so that no job fills the spool for the others.

The last part of the spool's disk is a reserve, and a run whose output uses too much of the reserve
is killed. While the spool is short of space, each run also keeps a little space allocated beyond
the end of its files. Its own output is then safe for the moment that it takes to kill the run that
is filling the disk.
"""

import errno
import math
import os
from contextlib import suppress

from torsion.pbs.units import format_size
from torsion.shepherd.files.output_stream import MIN_BLOCK_BYTES, OutputStream
from torsion.system.files import allocate_blocks

# Checks are so frequent that a job which writes at this rate cannot fill the disk between two.
_MAX_BYTES_PER_S = 2 << 30
_MIN_SPOOL_CHECK_INTERVAL_S = 0.01
_MIN_OTHER_CHECK_INTERVAL_S = 0.1
_MAX_CHECK_INTERVAL_S = 30.0
_MAX_RESERVE_BYTES = 4 << 30
_MAX_ALLOCATED_AHEAD_BYTES = 1 << 20
# A smaller file is never what fills a disk, unless the disk is very small.
_HARMLESS_BYTES = 1 << 20


class SpoolFilling(Exception):
    """A stream is taking the space that other jobs need."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes


def check(stream: OutputStream) -> float:
    """Checks the stream's disk, and returns the seconds until the next check is due.

    Raises SpoolFilling.
    """
    earlier_size = stream.size_bytes
    status = stream.measure()
    if status is None:
        return math.inf
    disk = os.fstatvfs(stream.descriptor)
    if not disk.f_blocks:
        return _MAX_CHECK_INTERVAL_S
    size = status.st_size
    total, free = _total_and_free_bytes(disk)
    if stream.spooled and size > earlier_size and is_filling(size, total, free):
        raise SpoolFilling(size)
    if not free and size >= stream.allocated_bytes and size % MIN_BLOCK_BYTES == 0:
        stream.loss = stream.loss or os.strerror(errno.ENOSPC)
    if stream.spooled and free < _MAX_RESERVE_BYTES:
        _allocate_ahead(stream, size, min(_MAX_ALLOCATED_AHEAD_BYTES, total // 512))
    min_interval_s = _MIN_SPOOL_CHECK_INTERVAL_S if stream.spooled else _MIN_OTHER_CHECK_INTERVAL_S
    reaches_reserve_s = (free - _reserve_bytes(total)) / _MAX_BYTES_PER_S
    return max(min_interval_s, min(_MAX_CHECK_INTERVAL_S, reaches_reserve_s))


def check_spool_is_not_full(stream: OutputStream) -> None:
    """Raises SpoolFilling if the spool is full to the last block, and this stream is a cause."""
    if not stream.spooled:
        return
    size = os.fstat(stream.descriptor).st_size
    if not size:
        return
    total, free = _total_and_free_bytes(os.fstatvfs(stream.descriptor))
    if total and not free and size % MIN_BLOCK_BYTES == 0 and is_filling(size, total, free):
        raise SpoolFilling(size)


def require_space_for_user(spool_directory: bytes) -> None:
    """Raises OSError if the output that one user has left in the spool is filling it."""
    total, free = _total_and_free_bytes(os.statvfs(spool_directory))
    if free >= _reserve_bytes(total):
        return
    size = 0
    for parent, _, names in os.walk(spool_directory):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    if is_filling(size, total, free):
        whole_megabytes = size >> 20 << 20
        amount = format_size(whole_megabytes or size)
        cause = f"{amount} of undelivered output there is filling the spool; move or remove it"
        raise OSError(errno.EDQUOT, cause, spool_directory)


def is_filling(size_bytes: int, total_bytes: int, free_bytes: int) -> bool:
    """Whether a file of this size has used up its share of the disk's reserve.

    The larger a file's share of the disk's contents, the less of the reserve it may use. So the
    largest file is stopped first, although no run can see the files of other users.
    """
    if size_bytes < harmless_bytes(total_bytes):
        return False
    used_bytes = max(size_bytes, total_bytes - free_bytes)
    return free_bytes < _reserve_bytes(total_bytes) * size_bytes / used_bytes


def harmless_bytes(total_bytes: int) -> int:
    """Returns the size below which a file is never blamed for filling a disk of this size."""
    return min(_HARMLESS_BYTES, total_bytes // 16)


def _total_and_free_bytes(disk: os.statvfs_result) -> tuple[int, int]:
    return disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize


def _reserve_bytes(total_bytes: int) -> int:
    return min(_MAX_RESERVE_BYTES, total_bytes // 4)


def _allocate_ahead(stream: OutputStream, size_bytes: int, ahead_bytes: int) -> None:
    """Keeps space allocated beyond the stream's end, on a file system that can do that."""
    is_running_low = stream.allocated_bytes - size_bytes < ahead_bytes // 2
    if is_running_low and allocate_blocks(stream.descriptor, size_bytes, ahead_bytes):
        stream.allocated_bytes = size_bytes + ahead_bytes
