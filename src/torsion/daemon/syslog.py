"""The system's log. Unlike the standard library's handlers, it never waits for a slow syslogd."""

import logging
import os
import socket
from contextlib import suppress

_DAEMON = 3 << 3
_SEVERITIES = {logging.INFO: 6, logging.WARNING: 4}
_ERROR = 3
_LONGEST_BYTES = 2048


class Syslog:
    """The journal listens on the same socket."""

    def __init__(self, daemon: str) -> None:
        path = os.environ.get("TORSION_SYSLOG", "/dev/log")
        self._path = f"\0{path[1:]}" if path.startswith("@") else path
        self._tag = f"{daemon}[{os.getpid()}]"

    def send(self, level: int, text: str) -> None:
        line = f"<{_DAEMON | _SEVERITIES.get(level, _ERROR)}>{self._tag}: {text}".encode()
        if self._path:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(line[:_LONGEST_BYTES], socket.MSG_DONTWAIT, self._path)
