"""Where a run's progress is written down, in case whoever tends the run is killed."""

import math
import mmap
from contextlib import suppress
from typing import Protocol

from torsion.shepherd import journal
from torsion.shepherd.untyped_messages import EndFields
from torsion.system.clock import boot_clock

SETTING_UP, RUNNING, ENDING = range(3)
_STAGE, _BEGAN_AT, _LEASE, _LEADER, _STATUS, _USED = range(6)


class ProgressRecorder(Protocol):
    def begin(self, at: float) -> None:
        """Before anything of the user's can run. `at` is when the walltime starts."""

    def spawned(self, pid: int) -> None: ...

    def set_clock(self, began_at: float, used_s: float) -> None:
        """When it is suspended or resumed. `began_at` is infinite while it is suspended."""

    def ending(self, status: int) -> None:
        """The exit status is settled, and the processes are about to be killed."""

    def concluded(self, end: EndFields) -> None:
        """Only the delivery of its output is left, and that may take long."""

    def expect_word_within(self, seconds: float) -> None: ...


class JournalProgress:
    """For a shepherd that tends a run itself."""

    def __init__(self, writer: journal.JournalWriter) -> None:
        self._writer = writer

    def begin(self, at: float) -> None:
        self._writer.add(journal.BEGAN, at)

    def spawned(self, pid: int) -> None:
        with suppress(OSError):
            self._writer.add(journal.SPAWNED, (pid, boot_clock()))

    def set_clock(self, began_at: float, used_s: float) -> None:
        """pbs_mom is told instead."""

    def ending(self, status: int) -> None:
        """The end itself is journalled within moments."""

    def concluded(self, end: EndFields) -> None:
        with suppress(OSError):
            self._writer.add(journal.CONCLUDED, end)

    def expect_word_within(self, seconds: float) -> None:
        """pbs_mom has its own deadlines for such a shepherd."""


class SharedProgress:
    """Memory that a deputy shares with its shepherd. Writing to it costs no system call."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("d")
        self.reset(math.inf)

    def reset(self, lease_s: float) -> None:
        self._cells[_STAGE], self._cells[_BEGAN_AT], self._cells[_LEADER] = SETTING_UP, math.inf, 0
        self._cells[_USED] = 0
        self.expect_word_within(lease_s)

    def begin(self, at: float) -> None:
        self._cells[_STAGE], self._cells[_BEGAN_AT] = RUNNING, at

    def spawned(self, pid: int) -> None:
        self._cells[_LEADER] = pid

    def set_clock(self, began_at: float, used_s: float) -> None:
        self._cells[_USED], self._cells[_BEGAN_AT] = used_s, began_at

    def used_s(self, now: float) -> float:
        return max(self._cells[_USED], now - self.began_at)

    def ending(self, status: int) -> None:
        self._cells[_STATUS], self._cells[_STAGE] = status, ENDING

    def concluded(self, end: EndFields) -> None:
        """Its shepherd journals that."""

    def expect_word_within(self, seconds: float) -> None:
        self._cells[_LEASE] = boot_clock() + seconds

    @property
    def stage(self) -> int:
        return int(self._cells[_STAGE])

    @property
    def began_at(self) -> float:
        return self._cells[_BEGAN_AT]

    @property
    def lease(self) -> float:
        return self._cells[_LEASE]

    @property
    def leader(self) -> int:
        return int(self._cells[_LEADER])

    @property
    def status(self) -> int:
        return int(self._cells[_STATUS])
