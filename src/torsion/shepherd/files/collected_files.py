"""Writing and reading the files in which a sweep's output is collected.

`torsion.pbs.collected_output` has their format. Appending from several hosts is not safe on NFS,
but appending from one is, because its kernel lets only one process at a time write to the file. So
each host has a file of its own, and writes each piece with a single call. No lock is needed.
"""

import errno
import mmap
import os
from contextlib import suppress
from functools import cache

from torsion.pbs import collected_output
from torsion.pbs.collected_output import MAX_HEADER_BYTES, PIECE_BYTES, Address, Header
from torsion.shepherd.files.output_stream import ProgressCallback
from torsion.state_directory import host_name

_APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK


def append(directory: bytes, source: int, label: bytes, progress: ProgressCallback) -> bytes:
    """Appends the file that is open as `source`, and returns its place. Raises OSError.

    An empty file is not written, and has no place.
    """
    size_bytes = os.fstat(source).st_size
    if not size_bytes:
        return b""
    target = _open_own_file(directory)
    offsets = []
    try:
        for start in range(0, size_bytes, PIECE_BYTES):
            piece_bytes = min(PIECE_BYTES, size_bytes - start)
            offsets.append(_append_piece(target, source, label, piece_bytes, start))
            progress()
    finally:
        os.close(target)  # On NFS, this is where a failed write shows.
    return collected_output.format_place(_own_file_name(), offsets)


def read(descriptor: int, address: Address, offset: int, max_bytes: int) -> tuple[bytes, int]:
    """Returns some of a run's output from the open file, and the output's whole size."""
    piece_count = len(address.offsets)
    last = _read_header(descriptor, address, piece_count - 1)
    size_bytes = last.start + last.size_bytes
    offset = max(0, size_bytes + offset) if offset < 0 else offset
    if offset >= size_bytes:
        return b"", size_bytes
    piece, within = divmod(offset, PIECE_BYTES)
    header = last if piece == piece_count - 1 else _read_header(descriptor, address, piece)
    wanted_bytes = min(max_bytes, header.size_bytes - within)
    data = os.pread(descriptor, wanted_bytes, address.offsets[piece] + header.length + within)
    if len(data) < wanted_bytes:
        raise OSError(0, "the file has been cut short", address.path)
    return data, size_bytes


def search(directory: bytes, label: bytes, progress: ProgressCallback) -> bytes:
    """Returns the place of a run's output, or b"" if it is not there. It reads all the files.

    This is only for a run whose shepherd was killed before it could report the place.
    """
    names = []
    with suppress(OSError):
        names = [
            name for name in os.listdir(directory) if name.endswith(collected_output.FILE_SUFFIX)
        ]
    for name in names:
        progress()
        # An empty file cannot be mapped, which raises ValueError.
        with (
            suppress(OSError, ValueError),
            open(os.path.join(directory, name), "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            if offsets := _find_pieces(content, label):
                return collected_output.format_place(name, offsets)
    return b""


@cache
def _own_file_name() -> bytes:
    """Returns a name that includes the boot, because a power loss may cut a file short.

    If later output were appended there, it would take the place of what the server knows of.
    """
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        boot = file.read(8)
    return b"%s.%s%s" % (os.fsencode(host_name()), boot, collected_output.FILE_SUFFIX)


def _open_own_file(directory: bytes) -> int:
    path = os.path.join(directory, _own_file_name())
    try:
        return os.open(path, _APPEND_FLAGS, 0o666)
    except FileNotFoundError:
        os.makedirs(directory, exist_ok=True)
        return os.open(path, _APPEND_FLAGS, 0o666)


def _append_piece(target: int, source: int, label: bytes, size_bytes: int, start: int) -> int:
    """Appends one piece, and returns the offset of its header."""
    # A mapping takes none of the memory that the job has reserved, however large the piece is.
    with mmap.mmap(source, size_bytes, access=mmap.ACCESS_READ, offset=start) as content:
        header = collected_output.format_header(label, size_bytes, start)
        line_end = b"" if content[-1:] == b"\n" else b"\n"
        written = os.writev(target, (header, content, line_end))
    if written < len(header) + size_bytes + len(line_end):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return os.lseek(target, 0, os.SEEK_CUR) - written


def _read_header(descriptor: int, address: Address, piece: int) -> Header:
    text = os.pread(descriptor, MAX_HEADER_BYTES, address.offsets[piece])
    header = collected_output.parse_header(text, address.label)
    if header is None or header.start != piece * PIECE_BYTES:
        raise OSError(0, "the file has been changed, and no longer has this output", address.path)
    return header


def _find_pieces(content: mmap.mmap, label: bytes) -> list[int]:
    """Returns the offsets of a run's pieces. If a delivery was repeated, the last one counts."""
    offset_by_start = {}
    wanted = collected_output.header_start(label)
    offset = content.find(wanted)
    while offset >= 0:
        text = content[offset : offset + MAX_HEADER_BYTES]
        if header := collected_output.parse_header(text, label):
            offset_by_start[header.start] = offset
        offset = content.find(wanted, offset + 1)
    return [offset_by_start[start] for start in sorted(offset_by_start)]
