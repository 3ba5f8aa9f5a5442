"""The format of the one file that holds a checkpoint image.

The file has the length of a header, the header, and then the files of a flat directory, one after
another. The header is `[version, [[name, size], ...]]` in MessagePack.

The job's owner could change the file, so it is used only if it matches the digest that the server
keeps. The digest is the SHA-256 of the header followed by the SHA-256 of the rest. So the header is
checked before any name or size in it is believed.
"""

import os
import stat
from hashlib import sha256
from typing import BinaryIO

from torsion.pbs.escaping import one_line
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd.checkpoint.image_paths import UNFINISHED_NAME
from torsion.shepherd.checkpoint.worker import CheckpointFailure, ImageMissing
from torsion.system.descriptors import write_all
from torsion.system.files import remove_file, sync_directory
from torsion.system.switch_user import ProcessOwner

VERSION = 1
_LENGTH_BYTES = 4
_MAX_HEADER_BYTES = 1 << 26
_CHUNK_BYTES = 1 << 20


def store(scratch: bytes, path: bytes, owner: ProcessOwner) -> bytes:
    """Writes the files in `scratch` to an image file, as its owner, and returns the digest.

    When this returns, the file is whole and synced under its name.
    """
    entries = os.scandir(scratch)
    names = sorted(entry.name for entry in entries if entry.is_file(follow_symlinks=False))
    members = [(name, os.path.getsize(os.path.join(scratch, name))) for name in names]
    header = pack((VERSION, members))
    content_hash = sha256()
    directory = os.path.dirname(path)
    unfinished_path = os.path.join(directory, UNFINISHED_NAME)
    try:
        with owner.acting():
            remove_file(unfinished_path)
            target = os.open(unfinished_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            write_all(target, len(header).to_bytes(_LENGTH_BYTES) + header)
        for name in names:
            with open(os.path.join(scratch, name), "rb") as source, owner.acting():
                while chunk := source.read(_CHUNK_BYTES):
                    content_hash.update(chunk)
                    write_all(target, chunk)
        with owner.acting():
            os.fsync(target)
            os.close(target)
            os.rename(unfinished_path, path)
            sync_directory(directory)
    except OSError as error:
        with owner.acting():
            remove_file(unfinished_path)
        note = f"cannot write its image in {one_line(directory)}: {error.strerror}"
        raise CheckpointFailure(note) from None
    return sha256(header).digest() + content_hash.digest()


def unpack_into(scratch: bytes, path: bytes, digest: bytes, owner: ProcessOwner) -> None:
    """Copies the files of an image into `scratch`. They must not be used if this raises."""
    mismatch = CheckpointFailure(f"its image {one_line(path)} is damaged or has been changed")
    with _open_as_owner(path, owner) as source:
        header_bytes = int.from_bytes(source.read(_LENGTH_BYTES))
        header = source.read(min(header_bytes, _MAX_HEADER_BYTES))
        if not digest.startswith(sha256(header).digest()):
            raise mismatch
        version, members = unpack(header)
        if version > VERSION:
            raise CheckpointFailure("its image was taken by a newer version of Torsion")
        content_hash = sha256()
        for name, left_bytes in members:
            with open(os.path.join(scratch, os.path.basename(name)), "xb") as target:
                while left_bytes and (chunk := source.read(min(left_bytes, _CHUNK_BYTES))):
                    content_hash.update(chunk)
                    left_bytes -= target.write(chunk)
        if source.read(1) or not digest.endswith(content_hash.digest()):
            raise mismatch


def _open_as_owner(path: bytes, owner: ProcessOwner) -> BinaryIO:
    try:
        with owner.acting():
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        failure = ImageMissing if isinstance(error, FileNotFoundError) else CheckpointFailure
        raise failure(f"cannot read its image {one_line(path)}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise CheckpointFailure(f"its image {one_line(path)} is not a file any more")
    return open(descriptor, "rb")
