"""A job's output files. They are written in place, so they can be followed while it runs."""

import os
import stat
from contextlib import suppress

from torsion.pbs.text import one_line
from torsion.shepherd.journal import write_all

# Without O_NONBLOCK, opening a pipe that nobody reads would hang the shepherd.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
_COPY_BYTES = 1 << 20


class Stream:
    def __init__(self, path: bytes, spare_path: bytes, start_count: int) -> None:
        """Writes to `spare_path` if `path` cannot be opened. Raises OSError if neither can."""
        self._path = path
        self._spare_path: bytes | None = None
        try:
            if start_count > 1:
                _set_aside(path, start_count - 1)
            self.descriptor = _open(path)
        except OSError:
            os.makedirs(os.path.dirname(spare_path), 0o700, exist_ok=True)
            self.descriptor = _open(spare_path)
            self._spare_path = spare_path

    def say(self, text: str) -> None:
        with suppress(OSError):
            os.set_blocking(self.descriptor, False)
            os.write(self.descriptor, f"{text}\n".encode())
            os.set_blocking(self.descriptor, True)

    def close(self) -> str:
        """Returns what the user must be told. The job may have made the missing folder itself."""
        try:
            os.close(self.descriptor)
        except OSError as error:
            return f"{one_line(self._path)} may be incomplete: {error.strerror}"
        if self._spare_path is None:
            return ""
        try:
            _copy(self._spare_path, self._path)
            os.unlink(self._spare_path)
        except OSError as error:
            return (
                f"cannot write {one_line(self._path)} ({error.strerror});"
                f" the output is in {one_line(self._spare_path)}"
            )
        return ""


def _open(path: bytes) -> int:
    descriptor = os.open(path, _FLAGS, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor


def _set_aside(path: bytes, start_count: int) -> None:
    """An earlier run's output is kept. That run may even be writing still, on a silent node."""
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            os.rename(path, b"%s.run%d" % (path, start_count))


def _copy(source: bytes, target: bytes) -> None:
    with open(source, "rb") as reading:
        descriptor = _open(target)
        try:
            while data := reading.read(_COPY_BYTES):
                write_all(descriptor, data)
        finally:
            os.close(descriptor)
