"""The kernel's out-of-memory killer: steering its choice, and counting its kills."""

from contextlib import suppress

_SCORE_FILE = "/proc/self/oom_score_adj"


def _read_own_score() -> int:
    with suppress(OSError), open(_SCORE_FILE) as file:
        return int(file.read())
    return 0


# Only root can go below the score that the daemon was given. The daemon itself may be exempt from
# the killer, but no job should be.
_MIN_SCORE = max(0, _read_own_score())
_current_score: int | None = None


def set_score(score: int) -> None:
    """Sets `oom_score_adj` for this process, and so for the processes that it starts."""
    global _current_score
    if score != _current_score:
        _current_score = score
        with suppress(OSError), open(_SCORE_FILE, "w") as file:
            file.write(str(max(score, _MIN_SCORE)))


def count_kills() -> int:
    """Returns how many processes the killer has killed since the boot, or 0 if that is unknown."""
    with suppress(OSError), open("/proc/vmstat", "rb") as file:
        _, _, rest = file.read().partition(b"\noom_kill ")
        return int(rest.partition(b"\n")[0] or 0)
    return 0
