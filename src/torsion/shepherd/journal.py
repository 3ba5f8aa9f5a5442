"""A run's journal: one small file, which pbs_mom creates and the shepherd adds to.

It is synced only when a job stops at a checkpoint. What a crashed process wrote survives in the
page cache, and after a crash of the machine the boot in the file's name shows that a missing record
proves nothing.

The file is a series of frames that each hold [kind, fields]. The first gives the file's length, so
a cut shows even between two records. Each record is followed by a checksum, which also covers the
file's name. A reader skips kinds that it does not know, so shepherds and pbs_mom may be of
different versions. Version 1 has neither a length nor checksums.
"""

import errno
import os
from binascii import crc32
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torsion.protocol.framing import HEADER_BYTES, frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.system.descriptors import write_all
from torsion.system.files import sync_directory

VERSION = 2
CLAIM = "claim"  # By pbs_mom, before the shepherd hears of the run.
PREPARED = "prepared"
BEGAN = "began"  # Before anything of the user's can run.
SPAWNED = "spawned"
IMAGE = "image"
CONCLUDED = "concluded"  # The script is over, and its files may still be on their way.
ENDED = "ended"  # When nothing of the run is left.
REWRITTEN = "rewritten"  # The shepherd found the file damaged, and wrote it again from memory.

_NUMBER_BYTES = 4
# Each of these frames is complete once its number is added.
_LENGTH_FRAME = frame(pack(["length", bytes(_NUMBER_BYTES)]))[:-_NUMBER_BYTES]
_CHECKSUM_FRAME = frame(pack(["checksum", bytes(_NUMBER_BYTES)]))[:-_NUMBER_BYTES]
_RECORDS_START = len(_LENGTH_FRAME) + _NUMBER_BYTES
_LARGEST_BYTES = 64 << 20


class JournalRecords(NamedTuple):
    records: dict[str, Any]  # The last sound one of each kind.
    damage: str = ""  # Such as "empty". With any damage, a missing record proves nothing.
    is_checked: bool = True  # False for version 1, in which a cut may not show.


def create(path: str, encoded_claim: bytes) -> None:
    """Raises FileExistsError if the run was claimed before."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        write_all(descriptor, _with_length(_with_checksum(_name_of(path), encoded_claim)))
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def create_from_spare(spare: str, path: str, encoded_claim: bytes) -> None:
    """As `create`, with an old journal's inode. The spare's name is gone afterwards."""
    try:
        descriptor = os.open(spare, os.O_WRONLY)
        try:
            os.ftruncate(descriptor, 1)  # At 0, ext4 would write the file out when it is closed.
            write_all(descriptor, _with_length(_with_checksum(_name_of(path), encoded_claim)))
        finally:
            os.close(descriptor)
        os.link(spare, path)
    except OSError:
        create(path, encoded_claim)
    finally:
        with suppress(OSError):
            os.unlink(spare)


def rewrite(path: str, records: dict[str, Any]) -> None:
    """Replaces all the records of a run whose shepherd is gone."""
    name = _name_of(path)
    data = _with_length(b"".join(_with_checksum(name, pack(record)) for record in records.items()))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        write_all(descriptor, data)
        os.ftruncate(descriptor, len(data))
    finally:
        os.close(descriptor)


def read(path: str) -> JournalRecords:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_BYTES)
    except FileNotFoundError:
        return JournalRecords({}, "missing")
    except OSError as error:
        return JournalRecords({}, f"unreadable ({error.strerror})")
    if not data:
        return JournalRecords({}, "empty")
    return _parse_version_1(data) or _parse(_name_of(path), data)


class JournalWriter:
    """Keeps the whole journal in memory, so that it can undo damage to the file."""

    def __init__(self, path: bytes) -> None:
        self._path, self._name = path, _name_of(path)
        self._descriptor = os.open(path, os.O_RDWR)
        try:
            self._data = os.read(self._descriptor, os.fstat(self._descriptor).st_size)
            if not self._data.startswith(_length_frame(len(self._data))):
                raise OSError(errno.EIO, "its journal was damaged before it began")
        except OSError:
            self.close()
            raise

    def add(self, kind: str, fields: object) -> None:
        # Changed bytes need no repair of their own, because all of them are written again.
        status = os.fstat(self._descriptor)
        if status.st_nlink == 0 or status.st_size != len(self._data):
            self.repair()
        try:
            self._append(kind, fields)
        except OSError:
            # A write that failed half way must not be taken for damage.
            with suppress(OSError):
                self._write(self._data)
                os.ftruncate(self._descriptor, len(self._data))
            raise

    def repair(self) -> None:
        """Writes the file again if it was changed or removed."""
        if os.fstat(self._descriptor).st_nlink == 0:
            # The folder is pbs_mom's to make, for the whole home may have been removed on purpose.
            replacement = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            os.close(self._descriptor)
            self._descriptor = replacement
        if os.pread(self._descriptor, len(self._data) + 1, 0) != self._data:
            self._append(REWRITTEN, True)
            os.ftruncate(self._descriptor, len(self._data))

    def sync(self) -> None:
        os.fsync(self._descriptor)
        sync_directory(os.path.dirname(self._path))

    def close(self) -> None:
        os.close(self._descriptor)

    def _append(self, kind: str, fields: object) -> None:
        """One write changes the length and adds the record, so a kill cannot come between them."""
        record = _with_checksum(self._name, pack([kind, fields]))
        data = _with_length(self._data[_RECORDS_START:] + record)
        self._write(data)
        self._data = data

    def _write(self, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], written)


def _name_of(path: str | bytes) -> bytes:
    return os.fsencode(path).rpartition(b"/")[2]


def _length_frame(length: int) -> bytes:
    return _LENGTH_FRAME + length.to_bytes(_NUMBER_BYTES, "big")


def _with_length(records: bytes) -> bytes:
    return _length_frame(_RECORDS_START + len(records)) + records


def _with_checksum(name: bytes, payload: bytes) -> bytes:
    checksum = crc32(payload, crc32(name)).to_bytes(_NUMBER_BYTES, "big")
    return frame(payload) + _CHECKSUM_FRAME + checksum


def _parse(name: bytes, data: bytes) -> JournalRecords:
    records, sound_bytes = {}, _RECORDS_START
    for start, payload in _frames(data, _RECORDS_START):
        whole = _with_checksum(name, payload)
        if data.startswith(whole, start) and (record := _unpack_record(payload)):
            records[record[0]] = record[1]
            sound_bytes += len(whole)
    if sound_bytes == len(data) and data.startswith(_length_frame(len(data))) and CLAIM in records:
        return JournalRecords(records)
    stated_length = int.from_bytes(data[len(_LENGTH_FRAME) : _RECORDS_START], "big")
    is_cut = data.startswith(_LENGTH_FRAME) and len(data) < stated_length
    return JournalRecords(records, "cut short" if is_cut else "garbled")


def _parse_version_1(data: bytes) -> JournalRecords | None:
    """None unless the data begins with a claim of that version."""
    records: dict[str, Any] = {}
    sound_bytes = 0
    for _, payload in _frames(data, 0):
        if (record := _unpack_record(payload)) is None:
            break
        kind, fields = record
        is_old_claim = kind == CLAIM and isinstance(fields, dict) and fields.get("version") == 1
        if not records and not is_old_claim:
            break
        records[kind] = fields
        sound_bytes += HEADER_BYTES + len(payload)
    if not records:
        return None
    return JournalRecords(records, "" if sound_bytes == len(data) else "garbled", is_checked=False)


def _frames(data: bytes, start: int) -> Iterator[tuple[int, bytes]]:
    """Each frame's place and payload, up to the first that is empty or incomplete."""
    while True:
        size = int.from_bytes(data[start : start + HEADER_BYTES], "big")
        end = start + HEADER_BYTES + size
        if not size or end > len(data):
            return
        yield start, data[start + HEADER_BYTES : end]
        start = end


def _unpack_record(payload: bytes) -> tuple[str, Any] | None:
    with suppress(ValueError, TypeError):
        kind, fields = unpack(payload)
        if isinstance(kind, str):
            return kind, fields
    return None
