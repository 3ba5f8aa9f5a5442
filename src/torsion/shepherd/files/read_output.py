"""Reading a job's output for its owner, in a transfer server."""

import os
import stat

from torsion.pbs import collected_output
from torsion.pbs.escaping import describe_error
from torsion.shepherd.files import collected_files
from torsion.state_directory import StateDirectory

# Some of a stream and the stream's whole size, or else why it cannot be read.
Chunk = tuple[bytes, int] | str

_CHUNK_BYTES = 1 << 18
_REPLY_BYTES = 1 << 20


def spool_of(state_directory: StateDirectory, user: str) -> bytes:
    """Returns the user's directory in this host's own spool."""
    spool = state_directory.undelivered
    return os.fsencode(f"{spool}/{user}" if state_directory.roles() else spool)


def read_chunk(spool: bytes, path: bytes, offset: int) -> Chunk:
    """Reads from a file, or from the address of collected output.

    A relative path is in the spool, and an empty path stands for an empty stream. A negative offset
    counts from the end.
    """
    if not path:
        return b"", 0
    address = collected_output.parse_address(path)
    path = os.path.join(spool, address.path if address else path)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        return describe_error(error)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "it is not a plain file", path)
        if address:
            return collected_files.read(descriptor, address, offset, _CHUNK_BYTES)
        start = max(0, status.st_size + offset) if offset < 0 else offset
        return os.pread(descriptor, _CHUNK_BYTES, start), status.st_size
    except OSError as error:
        return describe_error(error)
    finally:
        os.close(descriptor)


def read_chunks(spool: bytes, paths_and_offsets: list[tuple[bytes, int]]) -> list[Chunk]:
    """Reads a chunk of each stream, until they fill a reply. It always reads the first."""
    chunks: list[Chunk] = []
    size_bytes = 0
    for path, offset in paths_and_offsets:
        chunk = read_chunk(spool, path, offset)
        chunks.append(chunk)
        size_bytes += len(chunk if isinstance(chunk, str) else chunk[0])
        if size_bytes >= _REPLY_BYTES:
            break
    return chunks
