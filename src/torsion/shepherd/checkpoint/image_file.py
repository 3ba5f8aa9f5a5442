"""An image's one file, which its owner could change. Only what matches the digest is used.

It holds a header's length, the header, and the files of a flat folder, one after another. The
digest is the header's SHA-256 and then the rest's, so no name or size is believed unchecked.
"""

import os
import stat
from hashlib import sha256
from typing import BinaryIO

from torsion.pbs.escaping import one_line
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd.checkpoint.image_paths import UNFINISHED
from torsion.shepherd.checkpoint.worker import CheckpointFailure, ImageMissing, JobOwner
from torsion.shepherd.files.inode_cache import remove_file
from torsion.system.descriptors import write_all
from torsion.system.files import sync_directory

VERSION = 1
_LENGTH_BYTES, _MOST_HEADER_BYTES = 4, 1 << 26
_PIECE_BYTES = 1 << 20


def store(scratch: bytes, path: bytes, owner: JobOwner) -> bytes:
    """Returns the digest, once the file is whole and synced under its name."""
    names = sorted(it.name for it in os.scandir(scratch) if it.is_file(follow_symlinks=False))
    header = pack((VERSION, [(it, os.path.getsize(os.path.join(scratch, it))) for it in names]))
    folder, rest = os.path.dirname(path), sha256()
    draft = os.path.join(folder, UNFINISHED)
    try:
        with owner.acting():
            remove_file(draft)
            target = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            write_all(target, len(header).to_bytes(_LENGTH_BYTES) + header)
        for name in names:
            with open(os.path.join(scratch, name), "rb") as source, owner.acting():
                while piece := source.read(_PIECE_BYTES):
                    rest.update(piece)
                    write_all(target, piece)
        with owner.acting():
            os.fsync(target)
            os.close(target)
            os.rename(draft, path)
            sync_directory(folder)
    except OSError as error:
        with owner.acting():
            remove_file(draft)
        raise CheckpointFailure(
            f"cannot write its image in {one_line(folder)}: {error.strerror}"
        ) from None
    return sha256(header).digest() + rest.digest()


def fetch(path: bytes, digest: bytes, scratch: bytes, owner: JobOwner) -> None:
    """Copies the files into `scratch`. They must not be used unless this returns."""
    altered = CheckpointFailure(f"its image {one_line(path)} is damaged or has been changed")
    with _open(path, owner) as source:
        length = int.from_bytes(source.read(_LENGTH_BYTES))
        header, rest = source.read(min(length, _MOST_HEADER_BYTES)), sha256()
        if not digest.startswith(sha256(header).digest()):
            raise altered
        version, members = unpack(header)
        if version > VERSION:
            raise CheckpointFailure("its image was taken by a newer version of Torsion")
        for name, size in members:
            with open(os.path.join(scratch, os.path.basename(name)), "xb") as target:
                while size and (piece := source.read(min(size, _PIECE_BYTES))):
                    rest.update(piece)
                    size -= target.write(piece)
        if source.read(1) or not digest.endswith(rest.digest()):
            raise altered


def _open(path: bytes, owner: JobOwner) -> BinaryIO:
    try:
        with owner.acting():
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        kind = ImageMissing if isinstance(error, FileNotFoundError) else CheckpointFailure
        raise kind(f"cannot read its image {one_line(path)}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise CheckpointFailure(f"its image {one_line(path)} is not a file any more")
    return open(descriptor, "rb")
