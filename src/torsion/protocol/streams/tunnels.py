"""Forwarding several sockets over one resumable stream, as X11 forwarding needs.

Each tunnel has its own flow control, so a tunnel that stalls does not hold up the others.
"""

import _socket
import select
from collections.abc import Container
from typing import Any

from torsion.protocol.streams.resumable_stream import TUNNEL, ResumableStream

# The kinds of message about a tunnel.
OPEN = 0
DATA = 1
CREDIT = 2  # The other end may send this many more bytes.
CLOSE = 3

MAX_TUNNELS = 256
_WINDOW_BYTES = 512 * 1024
_CHUNK_BYTES = 64 * 1024


class Tunnel:
    """One end of one forwarded socket."""

    def __init__(self, socket: _socket.socket | None) -> None:
        self.socket = socket  # None until this end has been connected to anything.
        self.unwritten = bytearray()  # Data from the other end that the socket has yet to take.
        self.credit_bytes = _WINDOW_BYTES  # How much more the other end is willing to receive.
        self.uncredited_bytes = 0  # Written to the socket since the other end last got credit.
        self.answered = False  # The other end has sent some data.
        self.closing = False  # The other end has closed the tunnel.


class Tunnels:
    """One end of all the tunnels on a stream. A subclass opens the tunnels and their sockets."""

    def __init__(self, stream: ResumableStream) -> None:
        self._stream = stream
        self._open: dict[int, Tunnel] = {}  # By number.

    def watch(self, poll: "select.poll") -> None:
        """Registers each socket with `poll`, for the events that `move` can act on."""
        for tunnel in self._open.values():
            events = 0
            if self._may_read(tunnel):
                events |= select.POLLIN
            if tunnel.unwritten:
                events |= select.POLLOUT
            if tunnel.socket and events:
                poll.register(tunnel.socket, events)

    def move(self, ready: Container[int]) -> None:
        """Writes to and reads from each socket whose descriptor is in `ready`."""
        for number, tunnel in list(self._open.items()):
            if tunnel.socket and tunnel.socket.fileno() in ready:
                self._write(number, tunnel, tunnel.socket)
                if number in self._open and self._may_read(tunnel):
                    self._read(number, tunnel, tunnel.socket)

    def handle(self, number: int, kind: int, value: Any = None) -> None:
        """Handles a message that the other end has sent about a tunnel."""
        tunnel = self._open.get(number)
        if tunnel is None:
            return  # The other end sent this before it learned that the tunnel was closed.
        if kind == DATA:
            tunnel.unwritten += value
            tunnel.answered = True
            if len(tunnel.unwritten) > 2 * _WINDOW_BYTES:
                self._close(number)  # The other end ignores the flow control.
        elif kind == CREDIT:
            tunnel.credit_bytes += value
        elif kind == CLOSE:
            tunnel.closing = True
            if not (tunnel.socket and tunnel.unwritten):
                self._close(number)

    def _send(self, number: int, *message: object) -> None:
        self._stream.send(TUNNEL, number, *message)

    def _may_read(self, tunnel: Tunnel) -> bool:
        return tunnel.credit_bytes > 0 and not (tunnel.closing or self._stream.congested)

    def _read(self, number: int, tunnel: Tunnel, socket: _socket.socket) -> None:
        try:
            data = socket.recv(min(tunnel.credit_bytes, _CHUNK_BYTES))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            tunnel.credit_bytes -= len(data)
            self._send(number, DATA, data)
        else:
            self._close(number)

    def _write(self, number: int, tunnel: Tunnel, socket: _socket.socket) -> None:
        try:
            written_bytes = socket.send(tunnel.unwritten) if tunnel.unwritten else 0
        except BlockingIOError:
            return
        except OSError:
            # The data is dropped. A later read detects the break, after it has returned what the
            # socket's peer sent before.
            written_bytes = len(tunnel.unwritten)
        del tunnel.unwritten[:written_bytes]
        tunnel.uncredited_bytes += written_bytes
        if tunnel.closing and not tunnel.unwritten:
            self._close(number)
        elif tunnel.uncredited_bytes >= _CHUNK_BYTES:
            self._send(number, CREDIT, tunnel.uncredited_bytes)
            tunnel.uncredited_bytes = 0

    def _close(self, number: int) -> None:
        tunnel = self._open.pop(number)
        if tunnel.socket:
            tunnel.socket.close()
        if not tunnel.closing:
            self._send(number, CLOSE)
