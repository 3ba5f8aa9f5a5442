"""The job's end of `qsub -I -X`: a display on the node, whose clients are tunnelled to qsub."""

import _socket
import errno
import os
import select
from collections.abc import Container
from itertools import count
from typing import NamedTuple

from torsion.protocol.streams import tunnels, xauthority
from torsion.protocol.streams.resumable_stream import ResumableStream

# By number, because someone else could listen at another of localhost's addresses. And by TCP,
# because a client that finds a Unix socket expects to share memory with the X server.
_ADDRESS = "127.0.0.1"
# Above those that real servers and sshd usually take.
_NUMBERS = range(50, 1000)
_COOKIE_BYTES = 16


class Display(NamedTuple):
    listener: int
    cookie: bytes  # Made up. qsub checks it, and the real one never leaves qsub's host.


def open_display(private_folder: bytes) -> tuple[Display, dict[bytes, bytes]]:
    """Also returns the variables that lead the job to it."""
    listener = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
    try:
        number, cookie = b"%d" % _bind(listener), os.urandom(_COOKIE_BYTES)
        listener.listen(128)
        host, path = os.fsencode(os.uname().nodename), private_folder + b"/.Xauthority"
        entry = xauthority.XauthorityEntry(
            xauthority.LOCAL, host, number, xauthority.COOKIE_SCHEME, cookie
        )
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(entry.encode())
        variables = {b"DISPLAY": b"%s:%s.0" % (_ADDRESS.encode(), number), b"XAUTHORITY": path}
        return Display(listener.detach(), cookie), variables
    finally:
        listener.close()


def _bind(listener: _socket.socket) -> int:
    for number in _NUMBERS:
        try:
            listener.bind((_ADDRESS, xauthority.FIRST_PORT + number))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return number
    raise OSError(errno.EADDRINUSE, "every display number is taken")


class DisplayTunnels(tunnels.Tunnels):
    def __init__(self, tether: ResumableStream, display: Display) -> None:
        super().__init__(tether)
        self._listener = _socket.socket(fileno=display.listener)
        self._listener.setblocking(False)
        self._cookie = display.cookie
        self._numbers = count()

    def watch(self, poll: "select.poll") -> None:
        super().watch(poll)
        if not self._tether.congested:
            poll.register(self._listener, select.POLLIN)

    def move(self, ready: Container[int]) -> None:
        super().move(ready)
        if self._listener.fileno() in ready:
            self._accept()

    def _accept(self) -> None:
        try:
            # The `socket` module, which wraps this, would add to every shepherd's memory.
            descriptor, _ = self._listener._accept()  # type: ignore[attr-defined]
        except OSError:
            return
        client = _socket.socket(fileno=descriptor)
        client.setblocking(False)
        client.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._open[number := next(self._numbers)] = tunnels.Tunnel(client)
        # Anyone on the node can connect, so those that have shown no cookie make way.
        if len(self._open) > tunnels.MOST_TUNNELS:
            self._close(next(old for old, it in self._open.items() if not it.answered))
        if number in self._open:
            self._send(number, tunnels.OPEN, self._cookie)
