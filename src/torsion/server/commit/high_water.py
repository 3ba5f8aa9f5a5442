"""The high-water mark: the next job number and the history's sequence number, in their own file.

The file outlasts the store. It shows when a store is an old copy, and it keeps job ids from being
given out twice. The exact figures are written before each reply without a sync, so they survive a
crash of the server. To survive a crash of the host as well, job numbers are reserved in blocks,
and each block is synced.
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
_NUMBERS_PER_BLOCK = 10_000
# The file never changes its size, so it can be written on a full disk. It fits in one sector.
_FILE_BYTES = 256
_JOB_NUMBER_IN_LINE = re.compile(rb";(?:[QSE]|Job);([0-9]{1,18})[.\[]")


class Mark(msgspec.Struct, frozen=True):
    """The content of the file."""

    incarnation: str
    next_number: int
    sequence: int  # The sequence number of a history event that is known to be committed.
    reserved_number: int = 0  # The end of the reserved block of job numbers.
    boot: str = ""  # The host's boot id, if a server wrote the mark.

    def unused_number(self) -> int:
        """Returns a job number such that neither it nor a higher one has been given out."""
        if self.boot == boot_id():
            return self.next_number
        return max(self.next_number, self.reserved_number)

    def encode(self) -> bytes:
        return msgspec.json.encode(self).ljust(_FILE_BYTES - 1) + b"\n"


def read(state_dir: StateDirectory) -> Mark | None:
    """Returns the mark, or None if the file is missing or unreadable."""
    try:
        with open(state_dir.high_water, "rb") as file:
            return msgspec.json.decode(file.read(_FILE_BYTES), type=Mark)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def write(state_dir: StateDirectory, mark: Mark) -> None:
    write_whole(state_dir.high_water, mark.encode())


def has_had_a_store(state_dir: StateDirectory) -> bool:
    """Whether a server has ever run with a store in this state directory.

    Release 0.1.0 kept no mark, but its server made the other files only once it had a store.
    """
    signs = (
        state_dir.high_water,
        state_dir.accounting,
        state_dir.backups,
        state_dir.server_identity,
        state_dir.peer_identity,
    )
    return any(map(os.path.exists, signs)) or number_in_files(state_dir) > 0


def number_in_files(state_dir: StateDirectory, max_days: int | None = None) -> int:
    """Returns the job number after the highest one in the accounting files and the server's logs.

    This is the fallback when there is no mark. `max_days` limits the search to the newest files.
    """
    highest = -1
    for directory in (state_dir.accounting, state_dir.server_logs):
        days = []
        with suppress(OSError):
            days = sorted(filter(str.isdigit, os.listdir(directory)), reverse=True)
        for day in days[:max_days]:
            with suppress(OSError), open(f"{directory}/{day}", "rb") as file:
                matches = filter(None, map(_JOB_NUMBER_IN_LINE.search, file))
                highest_of_day = max((int(match[1]) for match in matches), default=-1)
                highest = max(highest, highest_of_day)
    return highest + 1


class HighWaterWriter:
    """Keeps the mark up to date while a server leads. A failure to write it stops no job."""

    def __init__(
        self, state_dir: StateDirectory, incarnation: str, next_number: int, sequence: int
    ) -> None:
        self._state_dir = state_dir
        self._incarnation = incarnation
        self._boot = boot_id()
        self._next_number = next_number
        self._sequence = sequence
        self._reserved_number = next_number + _NUMBERS_PER_BLOCK
        self._synced_number = self._reserved_number  # The reservation that is safely on disk.
        self._descriptor: int | None = None
        self.failure = ""  # Why the last write failed, for `torsion doctor`.
        self._write(with_sync=True)

    def note_number(self, next_number: int) -> None:
        """Records the next job number. Call it after a commit, before anyone is told a new id."""
        if next_number == self._next_number:
            return
        self._next_number = next_number
        is_beyond_block = next_number > self._synced_number
        if is_beyond_block:
            self._reserved_number = next_number + _NUMBERS_PER_BLOCK
            self._synced_number = self._reserved_number
        self._write(with_sync=is_beyond_block)

    def note_sequence(self, sequence: int) -> None:
        if sequence > self._sequence:
            self._sequence = sequence
            self._write(with_sync=False)

    async def maintain(self) -> None:
        """Writes the file again if it was removed, and syncs the next block before it is needed."""
        if self.failure or not os.path.exists(self._state_dir.high_water):
            self._close_file()
            self._write(with_sync=True)
        if self._synced_number - self._next_number < _NUMBERS_PER_BLOCK // 2:
            reserved_number = self._next_number + _NUMBERS_PER_BLOCK
            self._reserved_number = reserved_number
            self._write(with_sync=False)
            with suppress(OSError):
                await asyncio.to_thread(sync, self._state_dir.high_water)
                self._synced_number = max(self._synced_number, reserved_number)

    def close(self) -> None:
        """Gives up the rest of the block, so that a reboot leaves no gap in the job numbers."""
        self._reserved_number = self._next_number
        self._write(with_sync=True)
        self._close_file()

    def _write(self, *, with_sync: bool) -> None:
        path = self._state_dir.high_water
        mark = Mark(
            self._incarnation, self._next_number, self._sequence, self._reserved_number, self._boot
        )
        try:
            if self._descriptor is None:
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
                sync(self._state_dir.path)
            os.pwrite(self._descriptor, mark.encode(), 0)
            if with_sync:
                os.fsync(self._descriptor)
        except OSError as error:
            failure = f"cannot write {path}: {describe_error(error)}"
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
