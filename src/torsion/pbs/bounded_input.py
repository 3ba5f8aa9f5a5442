"""Reading a file or a pipe that may never end, such as /dev/zero."""

from __future__ import annotations

from torsion.pbs.errors import PbsError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO, AnyStr

MEGABYTE = 2**20


class InputTooLarge(PbsError):
    def __init__(self, text: str) -> None:
        super().__init__(1, text)


def read_all(stream: IO[bytes], most_bytes: int, source: str) -> bytes:
    """Reads to the end. `source` names the stream in the error."""
    data = stream.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise InputTooLarge(f"{source} is larger than {_size(most_bytes)}")
    return data


def read_line(stream: IO[AnyStr], longest: int, source: str) -> AnyStr:
    """Reads the next line, which is empty at the end."""
    line = stream.readline(longest + 1)
    if len(line) > longest:
        raise InputTooLarge(f"{source} has a line longer than {_size(longest)}")
    return line


def read_lines(stream: IO[AnyStr], longest: int, most_lines: int, source: str) -> Iterator[AnyStr]:
    count = 0
    while line := read_line(stream, longest, source):
        count += 1
        if count > most_lines:
            raise InputTooLarge(f"{source} has more than {most_lines:,} lines")
        yield line


def _size(size: int) -> str:
    return f"{size // MEGABYTE}mb" if size >= MEGABYTE else f"{size // 1024}kb"
