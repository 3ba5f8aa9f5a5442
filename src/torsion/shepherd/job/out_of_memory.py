"""Which job the kernel kills when the node runs out of memory, and noticing that it has."""

import math
import signal
from contextlib import suppress
from enum import Enum

from torsion.pbs import exit_status
from torsion.shepherd.messages import KillReason
from torsion.system import oom_killer
from torsion.system.cgroups import Cgroup, CgroupLayout
from torsion.system.clock import boot_clock

# For each point of score, the kernel adds a thousandth of the node's memory to a process's size.
# So any job that reserved no memory is killed before any job that is held to what it reserved.
RESERVED_SCORE = 0
UNENFORCED_SCORE = 500
UNRESERVED_SCORE = 1000

NODE_RAN_OUT = KillReason(exit_status.OVER_MEMORY, "job killed: its node ran out of memory", 0)
POSSIBLY_KILLED_NOTE = (
    "its node killed a process for memory meanwhile, which may have been one of its own"
)

# The machine's count of kills is reused for this long, because reading it is slow compared with a
# short job.
_COUNT_IS_RECENT_S = 1.0
_TOO_SHORT_TO_EXHAUST_MEMORY_S = 0.1

_last_count = 0
_last_counted_at = -math.inf


class OomFinding(Enum):
    """Whether the kernel has killed one of a run's processes for memory."""

    NOT_KILLED = 0
    POSSIBLY_KILLED = 1
    KILLED = 2


class OomEvidence:
    """Finds out whether the kernel killed for memory in a run that has no cgroup of its own.

    If it can, this process joins a cgroup without a limit, which counts the kills among its runs.
    Otherwise the only evidence is the count of kills on the whole machine.
    """

    def __init__(self) -> None:
        self._cgroup: Cgroup | None = None
        self._kills_before = 0

    def begin(self, cgroup_layout: list[str]) -> None:
        """Starts counting for a new run."""
        if self._cgroup and self._cgroup.oom_cause():
            self.close()  # Only a new cgroup counts its kills from zero again.
        if cgroup_layout and not self._cgroup:
            self._join_cgroup(CgroupLayout(*cgroup_layout))
        if not self._cgroup and boot_clock() - _last_counted_at > _COUNT_IS_RECENT_S:
            _count_kills()
        self._kills_before = _last_count

    def examine(self, status: int, walltime_s: float) -> OomFinding:
        """Judges a run whose script has ended with this exit status."""
        if self._cgroup:
            return OomFinding.KILLED if self._cgroup.oom_cause() else OomFinding.NOT_KILLED
        got_sigkill = status == exit_status.SIGNAL_BASE + signal.SIGKILL
        if not got_sigkill and walltime_s <= _TOO_SHORT_TO_EXHAUST_MEMORY_S:
            return OomFinding.NOT_KILLED
        if _count_kills() == self._kills_before:
            return OomFinding.NOT_KILLED
        return OomFinding.KILLED if got_sigkill else OomFinding.POSSIBLY_KILLED

    def close(self) -> None:
        """Leaves and removes the cgroup, if there is one."""
        if cgroup := self._cgroup:
            self._cgroup = None
            with suppress(OSError):
                cgroup.leave()
                cgroup.remove()

    def _join_cgroup(self, layout: CgroupLayout) -> None:
        try:
            self._cgroup = Cgroup(layout)
            self._cgroup.enter()
        except OSError:
            self.close()


def _count_kills() -> int:
    global _last_count, _last_counted_at
    _last_count = oom_killer.count_kills()
    _last_counted_at = boot_clock()
    return _last_count
