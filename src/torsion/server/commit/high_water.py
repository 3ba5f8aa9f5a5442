"""How far this home's cluster has got, kept outside the store so that it outlasts that.

The exact figures are written before each reply, without a sync: they survive a crash of the
server. For a crash of the host, numbers are reserved in blocks, and each block is synced.
"""

import asyncio
import logging
import os
import re
from contextlib import suppress

import msgspec

from torsion.daemon.clock import boot_id
from torsion.daemon.durable_files import sync, write_whole
from torsion.pbs.escaping import describe_error
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)
_BLOCK_NUMBERS = 10_000
# The file keeps its size, so it can be written on a full disk, and fits in one sector.
_FILE_BYTES = 256
_JOB_IN_A_LINE = re.compile(rb";(?:[QSE]|Job);([0-9]{1,18})[.\[]")


class Mark(msgspec.Struct, frozen=True):
    incarnation: str
    next_number: int
    sequence: int  # Of the history.
    reserved_number: int = 0
    boot: str = ""

    def unused_number(self) -> int:
        """Neither this job number nor a higher one has been given out."""
        if self.boot == boot_id():
            return self.next_number
        return max(self.next_number, self.reserved_number)

    def text(self) -> bytes:
        return msgspec.json.encode(self).ljust(_FILE_BYTES - 1) + b"\n"


def read(home: StateDirectory) -> Mark | None:
    with suppress(OSError, ValueError, msgspec.DecodeError), open(home.high_water, "rb") as file:
        return msgspec.json.decode(file.read(_FILE_BYTES), type=Mark)
    return None


def write(home: StateDirectory, mark: Mark) -> None:
    write_whole(home.high_water, mark.text())


def has_had_a_store(home: StateDirectory) -> bool:
    """Release 0.1.0 kept no mark. Its server made the other files once it had a store."""
    signs = (home.high_water, home.accounting, home.backups, home.server_identity)
    return any(map(os.path.exists, (*signs, home.peer_identity))) or number_in_files(home) > 0


def number_in_files(home: StateDirectory, most_days: int | None = None) -> int:
    """The number after the highest that the accounting files and logs name, for want of a mark."""
    highest = -1
    for folder in (home.accounting, home.server_logs):
        days = []
        with suppress(OSError):
            days = sorted(filter(str.isdigit, os.listdir(folder)), reverse=True)
        for day in days[:most_days]:
            with suppress(OSError), open(f"{folder}/{day}", "rb") as file:
                matches = filter(None, map(_JOB_IN_A_LINE.search, file))
                highest = max(highest, max((int(match[1]) for match in matches), default=-1))
    return highest + 1


class HighWater:
    """Keeps the mark for a server that leads. Jobs go on even if it cannot be written."""

    def __init__(
        self, home: StateDirectory, incarnation: str, next_number: int, sequence: int
    ) -> None:
        self._home, self._incarnation, self._boot = home, incarnation, boot_id()
        self._next_number, self._sequence = next_number, sequence
        self._reserved_number = self._synced_number = next_number + _BLOCK_NUMBERS
        self._descriptor: int | None = None
        self.failure = ""
        self._write(with_sync=True)

    def note_number(self, next_number: int) -> None:
        """Once the jobs are committed, and before anyone is told their ids."""
        if next_number == self._next_number:
            return
        self._next_number = next_number
        is_beyond_block = next_number > self._synced_number
        if is_beyond_block:
            self._reserved_number = self._synced_number = next_number + _BLOCK_NUMBERS
        self._write(with_sync=is_beyond_block)

    def note_sequence(self, sequence: int) -> None:
        if sequence > self._sequence:
            self._sequence = sequence
            self._write(with_sync=False)

    async def maintain(self) -> None:
        """Puts a removed file back, and syncs the next block before a submission needs it."""
        if self.failure or not os.path.exists(self._home.high_water):
            self._close_file()
            self._write(with_sync=True)
        if self._synced_number - self._next_number < _BLOCK_NUMBERS // 2:
            self._reserved_number = reserved = self._next_number + _BLOCK_NUMBERS
            self._write(with_sync=False)
            with suppress(OSError):
                await asyncio.to_thread(sync, self._home.high_water)
                self._synced_number = max(self._synced_number, reserved)

    def close(self) -> None:
        """Gives up the rest of the block, so that a reboot leaves no gap in the numbers."""
        self._reserved_number = self._next_number
        self._write(with_sync=True)
        self._close_file()

    def _write(self, *, with_sync: bool) -> None:
        mark = Mark(
            self._incarnation, self._next_number, self._sequence, self._reserved_number, self._boot
        )
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._home.high_water, os.O_WRONLY | os.O_CREAT, 0o600)
                sync(self._home.path)
            os.pwrite(self._descriptor, mark.text(), 0)
            if with_sync:
                os.fsync(self._descriptor)
        except OSError as error:
            failure = f"cannot write {self._home.high_water}: {describe_error(error)}"
            if not self.failure:
                log.warning("%s", failure)
            self.failure = failure
        else:
            self.failure = ""

    def _close_file(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
