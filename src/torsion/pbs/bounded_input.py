"""Reading a file or a pipe that may never end, such as /dev/zero.

In each function, `source` names the stream in the error.
"""

from __future__ import annotations

from torsion.pbs.errors import PbsError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO, AnyStr

MEGABYTE = 2**20


class InputTooLarge(PbsError):
    """A stream, or one of its lines, is longer than its reader allows."""

    def __init__(self, text: str) -> None:
        super().__init__(1, text)


def read_all(stream: IO[bytes], max_bytes: int, source: str) -> bytes:
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputTooLarge(f"{source} is larger than {_format_size(max_bytes)}")
    return data


def read_line(stream: IO[AnyStr], max_length: int, source: str) -> AnyStr:
    """Returns the next line, which is empty at the end of the stream."""
    line = stream.readline(max_length + 1)
    if len(line) > max_length:
        raise InputTooLarge(f"{source} has a line longer than {_format_size(max_length)}")
    return line


def read_lines(
    stream: IO[AnyStr], max_length: int, max_lines: int, source: str
) -> Iterator[AnyStr]:
    count = 0
    while line := read_line(stream, max_length, source):
        count += 1
        if count > max_lines:
            raise InputTooLarge(f"{source} has more than {max_lines:,} lines")
        yield line


def _format_size(size_bytes: int) -> str:
    return f"{size_bytes // MEGABYTE}mb" if size_bytes >= MEGABYTE else f"{size_bytes // 1024}kb"
