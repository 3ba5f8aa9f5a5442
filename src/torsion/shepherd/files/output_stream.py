"""One of a job's output files while it is open, in the spool or under its final name."""

import errno
import os
import resource
import stat
from collections.abc import Callable
from contextlib import suppress

from torsion.pbs.escaping import one_line
from torsion.shepherd.files.inode_cache import remove_file
from torsion.system.descriptors import write_all

# Without O_NONBLOCK, opening a pipe that nobody reads would hang the shepherd.
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
_COPY_BYTES = 1 << 20
# A write that runs out of room stops at the end of a block.
SMALLEST_BLOCK_BYTES = 512
_PROBE_BYTES, _START_BYTES = 4096, 256
_TRUNCATED = "it was truncated while the job ran"
_PLENTY_BYTES = 16 << 20


class OutputStream:
    def __init__(self, descriptor: int, path: bytes = b"", *, spooled: bool = False) -> None:
        """`path` is empty for a terminal, or for output that goes nowhere."""
        self.descriptor = descriptor
        self.path = path
        self.spooled = spooled
        self.largest_bytes = 0  # The most that it has been seen to hold.
        self._start = b""  # Its first bytes, as last seen.
        self.reserved_bytes = 0  # How far the disk's blocks have been allocated to it.
        self.loss = ""  # Why some of what the job wrote may be missing.

    @classmethod
    def create(cls, path: bytes, spool_path: bytes) -> "OutputStream":
        """Spools if `path` is empty or cannot be opened. Raises OSError if that fails too."""
        if path:
            with suppress(OSError):
                return cls(open_afresh(path), path)
        _make_private_folder(os.path.dirname(spool_path))
        return cls(open_afresh(spool_path), spool_path, spooled=True)

    @classmethod
    def append_to(cls, path: bytes, *, spooled: bool) -> "OutputStream":
        return cls(_open(path, _APPEND), path, spooled=spooled)

    @classmethod
    def nowhere(cls) -> "OutputStream":
        return cls(os.open(os.devnull, os.O_WRONLY))

    @property
    def handle(self) -> bytes:
        """A path that leads to the file even when its own name is gone."""
        return b"/proc/self/fd/%d" % self.descriptor

    def add(self, data: bytes) -> None:
        if data:
            with suppress(OSError):
                os.set_blocking(self.descriptor, False)
                try:
                    write_all(self.descriptor, data)
                finally:
                    os.set_blocking(self.descriptor, True)

    def go_on_from(self, path: bytes, size: int) -> None:
        """Takes the output up to a checkpoint from its copy. A negative size is all of it."""
        copy_into(self.descriptor, path)
        if os.path.getsize(path) < size:
            self.loss = f"{one_line(path)} was removed or truncated"
        elif size >= 0:
            os.ftruncate(self.descriptor, size)
            os.lseek(self.descriptor, size, os.SEEK_SET)

    def measure(self) -> os.stat_result | None:
        """Notes if the file has shrunk. None for anything but a plain file."""
        # The offset is shared with the job's processes, and is where their last write ended.
        offset = 0
        with suppress(OSError):
            offset = os.lseek(self.descriptor, 0, os.SEEK_CUR)
        status = os.fstat(self.descriptor)
        if not self.path or not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size < max(offset, self.largest_bytes):
            self.loss = self.loss or _TRUNCATED
        self.largest_bytes = status.st_size
        return status

    def compare_start(self) -> None:
        """Notes a file that was truncated, as by `> /dev/stderr`, and has grown back."""
        if not self.path or self.loss:
            return
        status = os.fstat(self.descriptor)
        if stat.S_ISREG(status.st_mode) and (status.st_size or self._start):
            with suppress(OSError), open(self.handle, "rb", buffering=0) as file:
                earlier, self._start = self._start, file.read(_START_BYTES)
                if not self._start.startswith(earlier):
                    self.loss = _TRUNCATED

    def check_for_loss(self, size_limit: int) -> None:
        """When the job's processes are gone. They alone saw their writes fail."""
        if self._start:
            self.compare_start()
        if (status := self.measure()) is None or self.loss:
            return
        size = status.st_size
        if size_limit != resource.RLIM_INFINITY and size >= size_limit:
            self.loss = "it reached the job's limit on the size of a file"
        if self.loss or size % SMALLEST_BLOCK_BYTES or size < self.reserved_bytes:
            return
        # Most jobs leave an empty file in the spool, and the probe costs as much as they do.
        if size or not self.spooled or free_bytes(self.descriptor) < _PLENTY_BYTES:
            self.loss = _why_no_room(os.path.dirname(self.path))


def free_bytes(descriptor: int) -> int:
    disk = os.fstatvfs(descriptor)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else 1 << 62


def temporary_path(folder: bytes) -> bytes:
    return b"%s/.torsion-%s" % (folder, os.urandom(6).hex().encode())


def open_afresh(path: bytes) -> int:
    return _open(path, _APPEND | os.O_CREAT | os.O_TRUNC)


def copy_into(descriptor: int, source: bytes, progress: Callable[[], object] = bool) -> None:
    with open(source, "rb", buffering=0) as file:
        while data := file.read(_COPY_BYTES):
            write_all(descriptor, data)
            progress()


def _open(path: bytes, flags: int) -> int:
    descriptor = os.open(path, flags, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _make_private_folder(folder: bytes) -> None:
    """A spool on shared storage may be open to all, so another user could have taken the name."""
    try:
        status = os.lstat(folder)
    except FileNotFoundError:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "the spool folder belongs to another user", folder)


def _why_no_room(folder: bytes) -> str:
    """Only a write shows whether a quota is used up."""
    path = temporary_path(folder)
    try:
        with open(path, "xb") as file:
            file.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return os.strerror(error.errno)
    finally:
        remove_file(path)
    return ""
