"""Whom the kernel kills when the node runs out of memory, and noticing that it has."""

import math
import signal
from contextlib import suppress

from torsion.pbs import exit_status
from torsion.shepherd.untyped_messages import KillReason
from torsion.system.cgroups import Cgroup, CgroupLayout
from torsion.system.clock import boot_clock

# The kernel adds a thousandth of the node's memory to a process's size for each point. So any job
# that reserved nothing is killed before any that is held to what it reserved.
RESERVED_SCORE, UNENFORCED_SCORE, UNRESERVED_SCORE = 0, 500, 1000
NODE_RAN_OUT = KillReason(exit_status.OVER_MEMORY, "job killed: its node ran out of memory", 0)
_SCORE_FILE = "/proc/self/oom_score_adj"
_COUNT_IS_RECENT_S = 1.0
_TOO_SHORT_S = 0.1  # To use up a node's memory.


def _own_score() -> int:
    with suppress(OSError), open(_SCORE_FILE) as file:
        return int(file.read())
    return 0


# Only root can go below what the daemon was given, and no job should be exempt as a daemon may be.
_LEAST_SCORE = max(0, _own_score())
_score: int | None = None
_counted = (-math.inf, 0)  # When, and how many.


def set_oom_score(score: int) -> None:
    """For this process, and so for those that it starts."""
    global _score
    if score != _score:
        _score = score
        with suppress(OSError), open(_SCORE_FILE, "w") as file:
            file.write(str(max(score, _LEAST_SCORE)))


class OomEvidence:
    """For a shepherd that tends runs itself, outside any cgroup of theirs."""

    def __init__(self) -> None:
        self._cgroup: Cgroup | None = None
        self._kills_before = 0

    def begin(self, layout: list[str]) -> None:
        """Where it can, this process joins a group with no limit, which counts its runs' kills."""
        if self._cgroup and self._cgroup.oom_cause():
            self.close()  # A fresh group starts from a clean count.
        if layout and not self._cgroup:
            with suppress(OSError):
                self._cgroup = Cgroup(CgroupLayout(*layout))
                try:
                    self._cgroup.enter()
                except OSError:
                    self.close()
        # The machine's count is reused for a moment, as it is slow to read beside a short job.
        if not self._cgroup and boot_clock() - _counted[0] > _COUNT_IS_RECENT_S:
            _count_oom_kills()
        self._kills_before = _counted[1]

    def judge(self, status: int, walltime_s: float) -> tuple[bool, str]:
        """Whether one of the run's processes was killed, or else what its owner must be told."""
        if self._cgroup:
            return self._cgroup.oom_cause() is not None, ""
        was_killed = status == exit_status.SIGNAL_BASE + signal.SIGKILL
        if (
            not (was_killed or walltime_s > _TOO_SHORT_S)
            or _count_oom_kills() == self._kills_before
        ):
            return False, ""
        doubt = "its node killed a process for memory meanwhile, which may have been one of its own"
        return was_killed, "" if was_killed else doubt

    def close(self) -> None:
        if cgroup := self._cgroup:
            self._cgroup = None
            with suppress(OSError):
                cgroup.leave()
                cgroup.remove()


def _count_oom_kills() -> int:
    global _counted
    count = 0
    with suppress(OSError), open("/proc/vmstat", "rb") as file:
        count = int(file.read().partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)
    _counted = (boot_clock(), count)
    return count
