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

# The address is numeric, because someone else could listen at another address of "localhost". The
# display uses TCP, because a client that finds a Unix socket expects to share memory with it.
_ADDRESS = "127.0.0.1"
# These are above the numbers that real X servers and sshd usually take.
_DISPLAY_NUMBERS = range(50, 1000)
_COOKIE_BYTES = 16


class Display(NamedTuple):
    """A display that has been opened for a job."""

    listener: int  # The descriptor of its listening socket.
    cookie: bytes  # A made-up cookie, which qsub checks. The real one never leaves qsub's host.


def open_display(private_directory: bytes) -> tuple[Display, dict[bytes, bytes]]:
    """Opens a display, and returns it with the variables that lead the job's programs to it."""
    listener = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
    try:
        number = b"%d" % _bind_free_display(listener)
        cookie = os.urandom(_COOKIE_BYTES)
        listener.listen(128)
        host = os.fsencode(os.uname().nodename)
        entry = xauthority.XauthorityEntry(
            xauthority.LOCAL, host, number, xauthority.COOKIE_SCHEME, cookie
        )
        path = private_directory + b"/.Xauthority"
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(entry.encode())
        variables = {b"DISPLAY": b"%s:%s.0" % (_ADDRESS.encode(), number), b"XAUTHORITY": path}
        return Display(listener.detach(), cookie), variables
    finally:
        listener.close()


def _bind_free_display(listener: _socket.socket) -> int:
    """Binds the socket to the port of the first free display number, and returns that number."""
    for number in _DISPLAY_NUMBERS:
        try:
            listener.bind((_ADDRESS, xauthority.FIRST_PORT + number))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return number
    raise OSError(errno.EADDRINUSE, "every display number is taken")


class DisplayTunnels(tunnels.Tunnels):
    """Accepts X clients on the job's display, and opens a tunnel to qsub for each."""

    def __init__(self, stream: ResumableStream, display: Display) -> None:
        super().__init__(stream)
        self._stream = stream
        self._listener = _socket.socket(fileno=display.listener)
        self._listener.setblocking(False)
        self._cookie = display.cookie
        self._tunnel_numbers = count()

    def watch(self, poll: "select.poll") -> None:
        super().watch(poll)
        if not self._stream.congested:
            poll.register(self._listener, select.POLLIN)

    def move(self, ready: Container[int]) -> None:
        super().move(ready)
        if self._listener.fileno() in ready:
            self._accept()

    def _accept(self) -> None:
        try:
            # The `socket` module, which wraps this call, would add to every shepherd's memory.
            descriptor, _ = self._listener._accept()  # type: ignore[attr-defined]
        except OSError:
            return
        client = _socket.socket(fileno=descriptor)
        client.setblocking(False)
        client.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        number = next(self._tunnel_numbers)
        self._open[number] = tunnels.Tunnel(client)
        # Anyone on the node can connect, so the oldest client that has shown no cookie must go.
        if len(self._open) > tunnels.MAX_TUNNELS:
            self._close(next(old for old, tunnel in self._open.items() if not tunnel.answered))
        if number in self._open:
            self._send(number, tunnels.OPEN, self._cookie)
