"""Recording how far a run has come, in case the process that executes the run is killed or hangs.

A shepherd that executes a run itself writes to the run's journal, for pbs_mom to read. An executor
writes to memory that it shares with its shepherd.
"""

import math
import mmap
from contextlib import suppress
from typing import Protocol

from torsion.shepherd import journal
from torsion.shepherd.records import RunEnd
from torsion.system.clock import boot_clock

# The stages of a run.
SETTING_UP, RUNNING, ENDING = range(3)
# The positions of the numbers in shared memory.
_STAGE, _BEGAN_AT, _DEADLINE, _LEADER, _EXIT_STATUS, _USED_S = range(6)


class ProgressRecorder(Protocol):
    """What a run's lifecycle tells about its progress."""

    def record_beginning(self, at: float) -> None:
        """Called before any of the user's code can run. The walltime starts `at`."""

    def record_leader(self, pid: int) -> None:
        """Called when the login shell or the script has been started."""

    def record_clock(self, began_at: float, used_s: float) -> None:
        """Called when the run is suspended or resumed. `began_at` is infinite while suspended."""

    def record_exit_status(self, status: int) -> None:
        """Called when the exit status is settled, and the processes are about to be killed."""

    def record_conclusion(self, end: RunEnd) -> None:
        """Called when only the delivery of the output is left, if that may take long."""

    def expect_progress_within(self, seconds: float) -> None:
        """Sets the deadline after which the caller is taken to be hung."""


class JournalProgress:
    """The recorder of a shepherd that executes a run itself."""

    def __init__(self, writer: journal.JournalWriter) -> None:
        self._writer = writer

    def record_beginning(self, at: float) -> None:
        self._writer.add(journal.BEGAN, at)

    def record_leader(self, pid: int) -> None:
        with suppress(OSError):
            self._writer.add(journal.SPAWNED, (pid, boot_clock()))

    def record_clock(self, began_at: float, used_s: float) -> None:
        """Does nothing, because pbs_mom gets a SuspensionReport."""

    def record_exit_status(self, status: int) -> None:
        """Does nothing, because the run's end is journalled moments later."""

    def record_conclusion(self, end: RunEnd) -> None:
        with suppress(OSError):
            self._writer.add(journal.CONCLUDED, end)

    def expect_progress_within(self, seconds: float) -> None:
        """Does nothing, because pbs_mom has its own deadlines for such a shepherd."""


class SharedProgress:
    """The recorder of an executor, in memory that its shepherd reads. It makes no system calls."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("d")
        self.reset(math.inf)

    def reset(self, first_step_s: float) -> None:
        """Prepares for a new run, whose first step may take so long."""
        self._cells[_STAGE] = SETTING_UP
        self._cells[_BEGAN_AT] = math.inf
        self._cells[_LEADER] = 0
        self._cells[_USED_S] = 0
        self.expect_progress_within(first_step_s)

    def record_beginning(self, at: float) -> None:
        self._cells[_STAGE] = RUNNING
        self._cells[_BEGAN_AT] = at

    def record_leader(self, pid: int) -> None:
        self._cells[_LEADER] = pid

    def record_clock(self, began_at: float, used_s: float) -> None:
        self._cells[_USED_S] = used_s
        self._cells[_BEGAN_AT] = began_at

    def record_exit_status(self, status: int) -> None:
        # In this order, a shepherd that sees the stage also sees the status.
        self._cells[_EXIT_STATUS] = status
        self._cells[_STAGE] = ENDING

    def record_conclusion(self, end: RunEnd) -> None:
        """Does nothing, because the executor's shepherd journals the conclusion."""

    def expect_progress_within(self, seconds: float) -> None:
        self._cells[_DEADLINE] = boot_clock() + seconds

    def used_s(self, now: float) -> float:
        """Returns the walltime that the run has used."""
        return max(self._cells[_USED_S], now - self.began_at)

    @property
    def stage(self) -> int:
        return int(self._cells[_STAGE])

    @property
    def began_at(self) -> float:
        return self._cells[_BEGAN_AT]

    @property
    def deadline(self) -> float:
        return self._cells[_DEADLINE]

    @property
    def leader(self) -> int:
        return int(self._cells[_LEADER])

    @property
    def exit_status(self) -> int:
        return int(self._cells[_EXIT_STATUS])
