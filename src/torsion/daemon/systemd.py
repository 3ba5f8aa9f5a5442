"""Telling systemd that a daemon is ready and still alive, if systemd started that daemon."""

import asyncio
import os
import socket
from contextlib import suppress

_notify_socket = ""
_watchdog_s = 0.0


def consume_environment() -> None:
    """Reads systemd's variables and removes them, so that no child can speak for the daemon."""
    global _notify_socket, _watchdog_s
    _notify_socket = os.environ.pop("NOTIFY_SOCKET", "")
    microseconds = os.environ.pop("WATCHDOG_USEC", "")
    watched_pid = os.environ.pop("WATCHDOG_PID", "")
    if watched_pid in ("", str(os.getpid())) and microseconds.isdecimal():
        _watchdog_s = int(microseconds) / 1e6


def notify(state: str) -> None:
    """Sends a message of sd_notify(3), such as "READY=1"."""
    if _notify_socket:
        # A leading @ names a socket in the abstract namespace.
        address = f"\0{_notify_socket[1:]}" if _notify_socket.startswith("@") else _notify_socket
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def feed_watchdog() -> None:
    """Keeps notifying systemd's watchdog from the event loop, so that a hung loop is noticed."""
    if _watchdog_s:
        notify("WATCHDOG=1")
        asyncio.get_running_loop().call_later(_watchdog_s / 4, feed_watchdog)
