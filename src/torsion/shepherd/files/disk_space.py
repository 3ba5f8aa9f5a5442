"""Watching the disks that a run's output is on, so that no job fills the spool for the others.

While the spool is short of space, each run keeps a little allocated beyond the end of its files.
Its output is then safe for the moment that it takes to stop the run which is filling the disk.
"""

import ctypes
import errno
import math
import os
from contextlib import suppress

from torsion.pbs.units import format_size
from torsion.shepherd.files.output_stream import SMALLEST_BLOCK_BYTES, OutputStream

# Looks are so frequent that a job which writes at this rate cannot fill the disk between two.
_FASTEST_BYTES_PER_S = 2 << 30
_SPOOL_LOOKS_S, _OTHER_LOOKS_S = (0.01, 30.0), (0.1, 30.0)
_SHORT_BYTES = 4 << 30
_MOST_AHEAD_BYTES = 1 << 20
# Less than this is never what fills a disk, unless the disk is very small.
_HARMLESS_BYTES = 1 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE, which os.posix_fallocate lacks.
_libc = ctypes.CDLL(None, use_errno=True)
_fallocate = getattr(_libc, "fallocate64", _libc.fallocate)
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class SpoolFilling(Exception):
    """This stream takes the space that other jobs need."""

    def __init__(self, size: int) -> None:
        self.size = size


def look_at(stream: OutputStream) -> float:
    """Returns how soon to look again. Raises SpoolFilling."""
    earlier_size = stream.largest_bytes
    if (status := stream.measure()) is None:
        return math.inf
    disk = os.fstatvfs(stream.descriptor)
    if not disk.f_blocks:
        return _OTHER_LOOKS_S[1]
    size, total, free = status.st_size, disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    if stream.spooled and size > earlier_size and is_filling(size, total, free):
        raise SpoolFilling(size)
    if not free and size >= stream.reserved_bytes and size % SMALLEST_BLOCK_BYTES == 0:
        stream.loss = stream.loss or os.strerror(errno.ENOSPC)
    if stream.spooled and free < _SHORT_BYTES:
        _reserve(stream, size, ahead=min(_MOST_AHEAD_BYTES, total // 512))
    soonest_s, latest_s = _SPOOL_LOOKS_S if stream.spooled else _OTHER_LOOKS_S
    return max(soonest_s, min(latest_s, (free - _reserve_of(total)) / _FASTEST_BYTES_PER_S))


def size_if_it_filled(stream: OutputStream) -> int:
    """0 unless the spool is full to the last block, and this stream is a cause of that."""
    if not stream.spooled or not (size := os.fstat(stream.descriptor).st_size):
        return 0
    disk = os.fstatvfs(stream.descriptor)
    is_full = disk.f_blocks and not disk.f_bavail and size % SMALLEST_BLOCK_BYTES == 0
    return size if is_full and is_filling(size, disk.f_blocks * disk.f_frsize, 0) else 0


def require_room_for_more(folder: bytes) -> None:
    """Raises OSError if what one user has left in the spool is filling it."""
    disk = os.statvfs(folder)
    total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    if free >= _reserve_of(total):
        return
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    if is_filling(size, total, free):
        amount = format_size(size >> 20 << 20 or size)
        cause = f"{amount} of undelivered output there is filling the spool; move or remove it"
        raise OSError(errno.EDQUOT, cause, folder)


def is_filling(size: int, total: int, free: int) -> bool:
    """The larger a file's share of the disk's contents, the less of the reserve it may use.

    So the largest file is stopped first, with no need to see other users' files.
    """
    if size < harmless_bytes(total):
        return False
    return free < _reserve_of(total) * size / max(size, total - free)


def harmless_bytes(total: int) -> int:
    return min(_HARMLESS_BYTES, total // 16)


def _reserve_of(total: int) -> int:
    return min(_SHORT_BYTES, total // 4)


def _reserve(stream: OutputStream, size: int, ahead: int) -> None:
    """A file system that cannot allocate ahead gives no such protection."""
    needed = stream.reserved_bytes - size < ahead // 2
    if needed and _fallocate(stream.descriptor, _KEEP_SIZE, size, ahead) == 0:
        stream.reserved_bytes = size + ahead
