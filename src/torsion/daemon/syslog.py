"""Sending lines to the system log.

The standard library's handlers wait for a slow syslogd. This module drops the line instead.
"""

import logging
import os
import socket
from contextlib import suppress

_DAEMON_FACILITY = 3 << 3
_SEVERITIES = {logging.INFO: 6, logging.WARNING: 4}
_ERROR_SEVERITY = 3
_MAX_LINE_BYTES = 2048


class Syslog:
    """Sends one daemon's lines to /dev/log, where syslogd or systemd's journal listens."""

    def __init__(self, daemon: str) -> None:
        path = os.environ.get("TORSION_SYSLOG", "/dev/log")
        # A leading @ names a socket in the abstract namespace.
        self._path = f"\0{path[1:]}" if path.startswith("@") else path
        self._tag = f"{daemon}[{os.getpid()}]"

    def send(self, level: int, text: str) -> None:
        priority = _DAEMON_FACILITY | _SEVERITIES.get(level, _ERROR_SEVERITY)
        line = f"<{priority}>{self._tag}: {text}".encode()
        if self._path:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(line[:_MAX_LINE_BYTES], socket.MSG_DONTWAIT, self._path)
