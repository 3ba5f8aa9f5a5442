"""A run's journal: one small file, which pbs_mom creates and the run's shepherd adds records to.

The journal is synced only when a job stops at a checkpoint. What a crashed process wrote survives
in the page cache. After a crash of the machine, the boot in the file's name shows that a missing
record proves nothing.

The file is a series of frames, each of which holds `[kind, fields]`. The first frame gives the
file's length, so a truncation shows even between two records. Each record is followed by a
checksum, which also covers the file's name. A reader skips kinds that it does not know, so a
shepherd and pbs_mom may be of different releases. Version 1 has neither a length nor checksums.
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

# The kinds of record.
CLAIM = "claim"  # Written by pbs_mom, before the shepherd hears of the run.
PREPARED = "prepared"  # This node's part of a parallel run is set up.
BEGAN = "began"  # Written before any of the user's code can run. It holds the boot clock's time.
SPAWNED = "spawned"  # The pid of the script, and a time by which the script had started.
IMAGE = "image"  # The latest checkpoint Image.
CONCLUDED = "concluded"  # A RunEnd. The script is over, but its files may still be on their way.
ENDED = "ended"  # A RunEnd. Nothing of the run is left.
REWRITTEN = "rewritten"  # The shepherd found the file damaged, and wrote it again from memory.

_NUMBER_BYTES = 4
# These two frames are complete once a number has been appended.
_LENGTH_FRAME_START = frame(pack(["length", bytes(_NUMBER_BYTES)]))[:-_NUMBER_BYTES]
_CHECKSUM_FRAME_START = frame(pack(["checksum", bytes(_NUMBER_BYTES)]))[:-_NUMBER_BYTES]
_RECORDS_OFFSET = len(_LENGTH_FRAME_START) + _NUMBER_BYTES
_MAX_BYTES = 64 << 20


class JournalRecords(NamedTuple):
    """What could be read from a journal."""

    records: dict[str, Any]  # The fields of the last sound record of each kind.
    damage: str = ""  # Such as "empty". With any damage, a missing record proves nothing.
    is_checked: bool = True  # False for version 1, in which a truncation may not show.


def create(path: str, encoded_claim: bytes) -> None:
    """Creates a journal with its claim. Raises FileExistsError if the run was claimed before."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        write_all(descriptor, _new_journal(path, encoded_claim))
    except OSError:
        os.unlink(path)
        raise
    finally:
        os.close(descriptor)


def create_from_spare(spare_path: str, path: str, encoded_claim: bytes) -> None:
    """Does what `create` does, but reuses an old journal's inode. The spare's name is removed."""
    try:
        descriptor = os.open(spare_path, os.O_WRONLY)
        try:
            # After a truncation to 0 bytes, ext4 would write the file out when it is closed.
            os.ftruncate(descriptor, 1)
            write_all(descriptor, _new_journal(path, encoded_claim))
        finally:
            os.close(descriptor)
        os.link(spare_path, path)
    except OSError:
        create(path, encoded_claim)
    finally:
        with suppress(OSError):
            os.unlink(spare_path)


def rewrite(path: str, records: dict[str, Any]) -> None:
    """Replaces all the records of a run whose shepherd is gone."""
    name = _file_name(path)
    frames = [_with_checksum(name, pack(record)) for record in records.items()]
    data = _with_length(b"".join(frames))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        write_all(descriptor, data)
        os.ftruncate(descriptor, len(data))
    finally:
        os.close(descriptor)


def read(path: str) -> JournalRecords:
    """Reads as much of a journal as is sound. A missing or unreadable file counts as damage."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES)
    except FileNotFoundError:
        return JournalRecords({}, "missing")
    except OSError as error:
        return JournalRecords({}, f"unreadable ({error.strerror})")
    if not data:
        return JournalRecords({}, "empty")
    return _parse_version_1(data) or _parse(_file_name(path), data)


class JournalWriter:
    """Adds records to a journal. It keeps a copy in memory, with which it repairs any damage."""

    def __init__(self, path: bytes) -> None:
        self._path = path
        self._name = _file_name(path)
        self._descriptor = os.open(path, os.O_RDWR)
        try:
            self._data = os.read(self._descriptor, os.fstat(self._descriptor).st_size)
            if not self._data.startswith(_length_frame(len(self._data))):
                raise OSError(errno.EIO, "its journal was damaged before it began")
        except OSError:
            self.close()
            raise

    def add(self, kind: str, fields: object) -> None:
        # Changed bytes need no check here, because `_append` writes all of them again.
        status = os.fstat(self._descriptor)
        if status.st_nlink == 0 or status.st_size != len(self._data):
            self.repair()
        try:
            self._append(kind, fields)
        except OSError:
            # Undo a write that failed half way, which a reader would take for damage.
            with suppress(OSError):
                self._write(self._data)
                os.ftruncate(self._descriptor, len(self._data))
            raise

    def repair(self) -> None:
        """Writes the file again if it was changed or removed."""
        if os.fstat(self._descriptor).st_nlink == 0:
            # Only pbs_mom makes the directory again, because the whole state directory may have
            # been removed on purpose.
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
        """Adds a record and updates the length in one write, so that no kill can come between."""
        record = _with_checksum(self._name, pack([kind, fields]))
        data = _with_length(self._data[_RECORDS_OFFSET:] + record)
        self._write(data)
        self._data = data

    def _write(self, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], written)


def _file_name(path: str | bytes) -> bytes:
    return os.fsencode(path).rpartition(b"/")[2]


def _new_journal(path: str, encoded_claim: bytes) -> bytes:
    return _with_length(_with_checksum(_file_name(path), encoded_claim))


def _length_frame(length: int) -> bytes:
    return _LENGTH_FRAME_START + length.to_bytes(_NUMBER_BYTES, "big")


def _with_length(records: bytes) -> bytes:
    return _length_frame(_RECORDS_OFFSET + len(records)) + records


def _with_checksum(file_name: bytes, payload: bytes) -> bytes:
    """Returns the frame of a record, followed by the frame of its checksum."""
    checksum = crc32(payload, crc32(file_name)).to_bytes(_NUMBER_BYTES, "big")
    return frame(payload) + _CHECKSUM_FRAME_START + checksum


def _parse(file_name: bytes, data: bytes) -> JournalRecords:
    records = {}
    sound_bytes = _RECORDS_OFFSET
    for offset, payload in _frames(data, _RECORDS_OFFSET):
        expected = _with_checksum(file_name, payload)
        if data.startswith(expected, offset) and (record := _unpack_record(payload)):
            kind, fields = record
            records[kind] = fields
            sound_bytes += len(expected)
    is_whole = sound_bytes == len(data) and data.startswith(_length_frame(len(data)))
    if is_whole and CLAIM in records:
        return JournalRecords(records)
    stated_length = int.from_bytes(data[len(_LENGTH_FRAME_START) : _RECORDS_OFFSET], "big")
    is_truncated = data.startswith(_LENGTH_FRAME_START) and len(data) < stated_length
    return JournalRecords(records, "cut short" if is_truncated else "garbled")


def _parse_version_1(data: bytes) -> JournalRecords | None:
    """Parses a journal of release 0.1.0. Returns None unless the data begins with such a claim."""
    records: dict[str, Any] = {}
    sound_bytes = 0
    for _, payload in _frames(data, 0):
        record = _unpack_record(payload)
        if record is None:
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


def _frames(data: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yields each frame's offset and payload, up to the first frame that is empty or incomplete."""
    while True:
        size = int.from_bytes(data[offset : offset + HEADER_BYTES], "big")
        end = offset + HEADER_BYTES + size
        if not size or end > len(data):
            return
        yield offset, data[offset + HEADER_BYTES : end]
        offset = end


def _unpack_record(payload: bytes) -> tuple[str, Any] | None:
    with suppress(ValueError, TypeError):
        kind, fields = unpack(payload)
        if isinstance(kind, str):
            return kind, fields
    return None
