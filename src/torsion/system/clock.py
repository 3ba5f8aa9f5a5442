"""The clock by which a node measures walltimes and deadlines."""

import time


def boot_clock() -> float:
    """Returns the seconds since the machine booted, including any time that it was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
