"""What a daemon tells systemd, if that started it: that it is ready, and still alive."""

import asyncio
import os
import socket
from contextlib import suppress

_address = ""
_watchdog_s = 0.0


def take_over() -> None:
    """Takes systemd's variables out of the environment, so that no child speaks for the daemon."""
    global _address, _watchdog_s
    _address = os.environ.pop("NOTIFY_SOCKET", "")
    microseconds = os.environ.pop("WATCHDOG_USEC", "")
    if os.environ.pop("WATCHDOG_PID", "") in ("", str(os.getpid())) and microseconds.isdecimal():
        _watchdog_s = int(microseconds) / 1e6


def notify(state: str) -> None:
    if _address:
        address = f"\0{_address[1:]}" if _address.startswith("@") else _address
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def feed_watchdog() -> None:
    """From the event loop, and again and again, so that it stops if the loop hangs."""
    if _watchdog_s:
        notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(_watchdog_s / 4, feed_watchdog)
