"""Whom the kernel kills when the node runs out of memory, and noticing that it has."""

import math
import signal
from contextlib import suppress

from torsion.pbs import exit_status
from torsion.shepherd.journal import boot_clock
from torsion.shepherd.orders import Verdict

# The kernel adds a thousandth of the node's memory to a process's size for each point. So any job
# that reserved nothing is killed before any that is held to what it reserved.
RESERVED_SCORE, UNENFORCED_SCORE, UNRESERVED_SCORE = 0, 500, 1000
NODE_RAN_OUT = Verdict(
    exit_status.OVER_MEMORY, "job killed: its node ran out of memory, not the job", 0
)
_SCORE_FILE = "/proc/self/oom_score_adj"
_COUNT_IS_RECENT_S = 1.0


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


def recent_oom_kills() -> int:
    """On the whole machine. The count is reused for a moment, as it is slow beside a short job."""
    if boot_clock() - _counted[0] > _COUNT_IS_RECENT_S:
        _count_oom_kills()
    return _counted[1]


def was_oom_killed(status: int, kills_before: int) -> bool:
    """Without a cgroup, the best evidence is a KILL while the kernel was killing for memory."""
    return status == exit_status.SIGNAL_BASE + signal.SIGKILL and _count_oom_kills() > kills_before


def _count_oom_kills() -> int:
    global _counted
    count = 0
    with suppress(OSError), open("/proc/vmstat", "rb") as file:
        count = int(file.read().partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)
    _counted = (boot_clock(), count)
    return count
