"""Helpers for file descriptors: whole writes, waking at signals, and closing after a fork."""

import os
import signal
from contextlib import suppress


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        written = os.write(descriptor, data)
        data = data[written:]


def signal_pipe() -> int:
    """Returns a descriptor that becomes readable at each signal that has a handler."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    return reading


def close_all_but(*kept: int) -> None:
    """Closes every descriptor but the standard streams and `kept`, in the child of a fork.

    The objects that owned the closed descriptors must never be used or freed afterwards.
    """
    signal.set_wakeup_fd(-1)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            with suppress(OSError):
                os.close(descriptor)
