"""One of a job's output files. Where it can be, it is written in place and can be followed live."""

import os
import stat
from contextlib import suppress

from torsion.shepherd.journal import write_all

# Without O_NONBLOCK, opening a pipe that nobody reads would hang the shepherd.
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
_AFRESH = _APPEND | os.O_CREAT | os.O_TRUNC
_COPY_BYTES = 1 << 20


class Stream:
    def __init__(self, descriptor: int, spool_path: bytes | None = None, path: bytes = b"") -> None:
        self.descriptor = descriptor
        self.path = path  # If it is written in place.
        self.spool_path = spool_path

    @classmethod
    def open(cls, path: bytes, spool_path: bytes, start_count: int) -> "Stream":
        """Spools if `path` is empty or cannot be opened. Raises OSError if that fails too."""
        if path:
            with suppress(OSError):
                return cls(open_in_place(path, start_count), path=path)
        os.makedirs(os.path.dirname(spool_path), 0o700, exist_ok=True)
        return cls(_open(spool_path, _AFRESH), spool_path)

    @classmethod
    def reopen(cls, path: bytes, spool_path: bytes) -> "Stream":
        """Whichever of the two an earlier process opened."""
        with suppress(OSError):
            return cls(_open(spool_path, _APPEND), spool_path)
        with suppress(OSError):
            return cls(_open(path, _APPEND))
        return cls.nowhere()

    @classmethod
    def resume(cls, path: bytes, spool_path: bytes) -> "Stream":
        """After a restart, which has put the file back as it was."""
        if path:
            return cls(_open(path, _APPEND), path=path)
        return cls(_open(spool_path, _APPEND), spool_path)

    @classmethod
    def nowhere(cls) -> "Stream":
        return cls(os.open(os.devnull, os.O_WRONLY))

    def add(self, data: bytes) -> None:
        if data:
            with suppress(OSError):
                os.set_blocking(self.descriptor, False)
                try:
                    write_all(self.descriptor, data)
                finally:
                    os.set_blocking(self.descriptor, True)


def open_in_place(path: bytes, start_count: int) -> int:
    if start_count > 1:
        _set_aside(path, b"%s.run%d" % (path, start_count - 1))
    return _open(path, _AFRESH)


def copy(source: bytes, target: bytes) -> None:
    with open(source, "rb") as reading:
        descriptor = _open(target, _AFRESH)
        try:
            while data := reading.read(_COPY_BYTES):
                write_all(descriptor, data)
        finally:
            os.close(descriptor)


def _open(path: bytes, flags: int) -> int:
    descriptor = os.open(path, flags, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _set_aside(path: bytes, new_path: bytes) -> None:
    """An earlier run's output is kept. That run may even be writing still, on a silent node."""
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            os.rename(path, new_path)
