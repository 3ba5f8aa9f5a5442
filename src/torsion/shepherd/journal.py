"""A run's journal: one small file, which pbs_mom creates and the shepherd adds to.

It is synced only when a job stops at a checkpoint. What a crashed process wrote survives in the
page cache, and after a crash of the machine the boot in the file's name shows that a missing record
proves nothing.

Each record is a frame that holds [kind, fields]. A reader skips kinds that it does not know, so
shepherds and pbs_mom may be of different versions.
"""

import os
import time
from contextlib import suppress
from typing import Any

from torsion.wire.framing import FrameError, FrameReader, frame
from torsion.wire.packing import pack, unpack

VERSION = 1
CLAIM = "claim"  # By pbs_mom, before the shepherd hears of the run.
PREPARED = "prepared"
BEGAN = "began"  # Before anything of the user's can run.
SPAWNED = "spawned"
IMAGE = "image"
CONCLUDED = "concluded"  # The script is over, and its files may still be on their way.
ENDED = "ended"  # When nothing of the run is left.


def boot_clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def create(path: str, encoded_claim: bytes) -> None:
    """Raises FileExistsError if the run was claimed before."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        write_all(descriptor, frame(encoded_claim))
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def create_from(spare: str, path: str, encoded_claim: bytes) -> None:
    """As `create`, with an old journal's inode. The spare's name is gone afterwards."""
    try:
        descriptor = os.open(spare, os.O_WRONLY)
        try:
            os.ftruncate(descriptor, 1)  # At 0, ext4 would write the file out when it is closed.
            write_all(descriptor, frame(encoded_claim))
        finally:
            os.close(descriptor)
        os.link(spare, path)
    except OSError:
        create(path, encoded_claim)
    finally:
        with suppress(OSError):
            os.unlink(spare)


def read(path: str) -> dict[str, Any]:
    """The last record of each kind, up to any damage."""
    records = {}
    with open(path, "rb") as file:
        data = file.read()
    reader = FrameReader()
    try:
        # Fed in pieces, so that damage at the end cannot hide the records before it.
        for start in range(0, len(data), 4):
            for payload in reader.feed(data[start : start + 4]):
                kind, fields = unpack(payload)
                records[kind] = fields
    except (FrameError, ValueError, TypeError):
        pass
    return records


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def sync_folder(path: bytes) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Writer:
    def __init__(self, path: bytes) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def add(self, kind: str, fields: object) -> None:
        write_all(self._descriptor, frame(pack([kind, fields])))

    def sync(self) -> None:
        os.fsync(self._descriptor)
        sync_folder(os.path.dirname(self._path))

    def close(self) -> None:
        os.close(self._descriptor)
