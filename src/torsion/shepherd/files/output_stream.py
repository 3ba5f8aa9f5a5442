"""One of a job's output files while it is open, in the spool or under its final name."""

import errno
import os
import resource
import stat
from collections.abc import Callable
from contextlib import suppress

from torsion.pbs.escaping import one_line
from torsion.system.descriptors import write_all
from torsion.system.files import remove_file, temporary_path

# It is called throughout a long copy, to show that the process is not hung.
ProgressCallback = Callable[[], object]

# A write that runs out of space stops at the end of a block. So a file whose size is no multiple
# of this has not been cut short by a full disk.
MIN_BLOCK_BYTES = 512

# Without O_NONBLOCK, opening a FIFO that nobody reads would hang the shepherd.
_APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
_CHUNK_BYTES = 1 << 20
_PROBE_BYTES = 4096
_COMPARED_START_BYTES = 256
_PLENTY_FREE_BYTES = 16 << 20
_TRUNCATED = "it was truncated while the job ran"


class OutputStream:
    """A job's standard output or error, and any signs that some of it was lost."""

    def __init__(self, descriptor: int, path: bytes = b"", *, spooled: bool = False) -> None:
        self.descriptor = descriptor
        self.path = path  # Empty for a terminal, and for output that goes nowhere.
        self.spooled = spooled
        self.size_bytes = 0  # When it was last measured.
        self.allocated_bytes = 0  # How far disk blocks have been allocated to it in advance.
        self.loss = ""  # Why some of what the job wrote may be missing.
        self._start = b""  # Its first bytes, as last seen.

    @classmethod
    def create(cls, path: bytes, spool_path: bytes) -> "OutputStream":
        """Opens `path`, or else the spool file if `path` is empty or cannot be opened."""
        if path:
            with suppress(OSError):
                return cls(open_truncated(path), path)
        _make_private_directory(os.path.dirname(spool_path))
        return cls(open_truncated(spool_path), spool_path, spooled=True)

    @classmethod
    def append_to(cls, path: bytes, *, spooled: bool) -> "OutputStream":
        """Opens a file that exists already."""
        return cls(_open(path, _APPEND_FLAGS), path, spooled=spooled)

    @classmethod
    def nowhere(cls) -> "OutputStream":
        return cls(os.open(os.devnull, os.O_WRONLY))

    @property
    def proc_path(self) -> bytes:
        """A path that leads to the file even when the file's own name is gone."""
        return b"/proc/self/fd/%d" % self.descriptor

    def append(self, data: bytes) -> None:
        """Writes as much of the data as it can without blocking, and ignores a failure."""
        if not data:
            return
        with suppress(OSError):
            os.set_blocking(self.descriptor, False)
            try:
                write_all(self.descriptor, data)
            finally:
                os.set_blocking(self.descriptor, True)

    def restore_from(self, path: bytes, size_bytes: int) -> None:
        """Copies in the output that a checkpoint saved. A negative size means the whole copy."""
        copy_into(self.descriptor, path, progress=lambda: None)
        if os.path.getsize(path) < size_bytes:
            self.loss = f"{one_line(path)} was removed or truncated"
        elif size_bytes >= 0:
            os.ftruncate(self.descriptor, size_bytes)
            os.lseek(self.descriptor, size_bytes, os.SEEK_SET)

    def measure(self) -> os.stat_result | None:
        """Returns the file's status, and notes if it has shrunk. None if it is no regular file."""
        # The job's processes share this offset, so it is where their last write ended.
        offset = 0
        with suppress(OSError):
            offset = os.lseek(self.descriptor, 0, os.SEEK_CUR)
        status = os.fstat(self.descriptor)
        if not self.path or not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size < max(offset, self.size_bytes) and not self.loss:
            self.loss = _TRUNCATED
        self.size_bytes = status.st_size
        return status

    def compare_start(self) -> None:
        """Notes if the file was truncated, as by `> /dev/stderr`, and has since grown back."""
        if not self.path or self.loss:
            return
        status = os.fstat(self.descriptor)
        if stat.S_ISREG(status.st_mode) and (status.st_size or self._start):
            with suppress(OSError), open(self.proc_path, "rb", buffering=0) as file:
                start = file.read(_COMPARED_START_BYTES)
                if not start.startswith(self._start):
                    self.loss = _TRUNCATED
                self._start = start

    def check_for_loss(self, size_limit_bytes: int) -> None:
        """Looks for signs of failed writes, when the job's processes are gone.

        Only those processes saw the errors, so the signs must come from the file and its disk.
        """
        if self._start:
            self.compare_start()
        status = self.measure()
        if status is None or self.loss:
            return
        size_bytes = status.st_size
        if size_limit_bytes != resource.RLIM_INFINITY and size_bytes >= size_limit_bytes:
            self.loss = "it reached the job's limit on the size of a file"
            return
        if size_bytes % MIN_BLOCK_BYTES or size_bytes < self.allocated_bytes:
            return
        # Most jobs leave an empty file in the spool, and the probe costs as much as such a job.
        if size_bytes or not self.spooled or _free_bytes(self.descriptor) < _PLENTY_FREE_BYTES:
            self._probe_for_space()

    def _probe_for_space(self) -> None:
        """Writes a small file beside this one, since only a write shows that a quota is used up."""
        path = temporary_path(os.path.dirname(self.path))
        try:
            with open(path, "xb") as file:
                file.write(os.urandom(_PROBE_BYTES))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.loss = os.strerror(error.errno)
        finally:
            remove_file(path)


def open_truncated(path: bytes) -> int:
    """Creates or empties a file, and returns a descriptor that appends to it."""
    return _open(path, _APPEND_FLAGS | os.O_CREAT | os.O_TRUNC)


def copy_into(descriptor: int, source: bytes, progress: ProgressCallback) -> None:
    with open(source, "rb", buffering=0) as file:
        while data := file.read(_CHUNK_BYTES):
            write_all(descriptor, data)
            progress()


def _open(path: bytes, flags: int) -> int:
    descriptor = os.open(path, flags, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _free_bytes(descriptor: int) -> int:
    disk = os.fstatvfs(descriptor)
    has_size = disk.f_blocks > 0
    return disk.f_bavail * disk.f_frsize if has_size else 1 << 62


def _make_private_directory(path: bytes) -> None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.lstat(path)
    # A spool on shared storage may be open to all, so another user could have taken the name.
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "the spool directory belongs to another user", path)
