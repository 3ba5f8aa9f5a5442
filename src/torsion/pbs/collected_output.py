"""The format of a sweep's collected output.

Each of a sweep's streams goes to a directory, which has one file for each host that writes there.
A run's output is appended to such a file when the run has ended, in one or more pieces. A piece is
a header line, such as `==> 12[3] run 5, 80 bytes from 0 <==`, and then those bytes.

The server stores each run's *place*: the file's name and the offsets of the pieces. A reader gets
an *address*, which is the directory, the place and the run's label. Both use NUL to join their
parts, so an address can go wherever a path does, and is never mistaken for one.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

PIECE_BYTES = 64 << 20  # Every piece but a run's last has this size.
MAX_HEADER_BYTES = 200
FILE_SUFFIX = b".log"

_HEADER = re.compile(rb"==> ([^,]+), ([0-9]+) bytes from ([0-9]+) <==\n")


class Header(NamedTuple):
    """What a piece's header says."""

    length: int  # That of the header itself.
    size_bytes: int
    start: int


class Address(NamedTuple):
    """All that is needed to read one stream of one run."""

    path: bytes
    offsets: list[int]  # Those of the pieces' headers.
    label: bytes


def label_of(job_id: str, attempt: int) -> bytes:
    """Returns the name by which headers know a run."""
    return f"{job_id.partition('.')[0]} run {attempt}".encode()


def format_header(label: bytes, size_bytes: int, start: int) -> bytes:
    """`start` is how many bytes of the run's output come before this piece."""
    return b"==> %s, %d bytes from %d <==\n" % (label, size_bytes, start)


def header_start(label: bytes) -> bytes:
    """Returns what all of a run's headers begin with."""
    return b"==> %s, " % label


def parse_header(text: bytes, label: bytes) -> Header | None:
    """Reads the header at the start of the text. Returns None unless it is one of that run's."""
    match = _HEADER.match(text)
    if match is None or match[1] != label:
        return None
    return Header(match.end(), int(match[2]), int(match[3]))


def format_place(file_name: bytes, offsets: Iterable[int]) -> bytes:
    return b"/%s\0%s" % (file_name, b",".join(b"%d" % offset for offset in offsets))


def format_address(directory: bytes, place: bytes, label: bytes) -> bytes:
    return b"%s%s\0%s" % (directory, place, label)


def parse_address(text: bytes) -> Address | None:
    """Returns None if the text is a plain path."""
    if b"\0" not in text:
        return None
    path, offsets, label = text.split(b"\0")
    return Address(path, list(map(int, offsets.split(b","))), label)
