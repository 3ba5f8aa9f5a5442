"""Sockets carried over a tether. Each has its own window, so one that stalls holds up no other."""

import _socket
import select
from collections.abc import Container
from typing import Any

from torsion.protocol.streams.resumable_stream import TUNNEL, ResumableStream

OPEN, DATA, ROOM, CLOSE = range(4)
MOST_TUNNELS = 256
_WINDOW_BYTES = 512 * 1024
_PIECE_BYTES = 64 * 1024


class Tunnel:
    def __init__(self, socket: _socket.socket | None) -> None:
        self.socket = socket  # None while it leads nowhere yet.
        self.unwritten = bytearray()
        self.room = _WINDOW_BYTES  # At the other end.
        self.written = 0  # Since the other end was last given room.
        self.answered = False
        self.closing = False


class Tunnels:
    """One end of them all. Subclasses say where the sockets come from."""

    def __init__(self, tether: ResumableStream) -> None:
        self._tether = tether
        self._open: dict[int, Tunnel] = {}

    def watch(self, poll: "select.poll") -> None:
        for tunnel in self._open.values():
            mask = select.POLLIN * self._may_read(tunnel) | select.POLLOUT * bool(tunnel.unwritten)
            if tunnel.socket and mask:
                poll.register(tunnel.socket, mask)

    def move(self, ready: Container[int]) -> None:
        for number, tunnel in list(self._open.items()):
            if tunnel.socket and tunnel.socket.fileno() in ready:
                self._write(number, tunnel, tunnel.socket)
                if number in self._open and self._may_read(tunnel):
                    self._read(number, tunnel, tunnel.socket)

    def obey(self, number: int, kind: int, value: Any = None) -> None:
        """What comes for a closed tunnel was sent before the other end heard of that."""
        tunnel = self._open.get(number)
        if tunnel is None:
            return
        if kind == DATA:
            tunnel.unwritten += value
            tunnel.answered = True
            if len(tunnel.unwritten) > 2 * _WINDOW_BYTES:
                self._close(number)
        elif kind == ROOM:
            tunnel.room += value
        elif kind == CLOSE:
            tunnel.closing = True
            if not (tunnel.socket and tunnel.unwritten):
                self._close(number)

    def _send(self, number: int, *message: object) -> None:
        self._tether.send(TUNNEL, number, *message)

    def _may_read(self, tunnel: Tunnel) -> bool:
        return tunnel.room > 0 and not (tunnel.closing or self._tether.congested)

    def _read(self, number: int, tunnel: Tunnel, socket: _socket.socket) -> None:
        try:
            data = socket.recv(min(tunnel.room, _PIECE_BYTES))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            tunnel.room -= len(data)
            self._send(number, DATA, data)
        else:
            self._close(number)

    def _write(self, number: int, tunnel: Tunnel, socket: _socket.socket) -> None:
        try:
            count = socket.send(tunnel.unwritten) if tunnel.unwritten else 0
        except BlockingIOError:
            return
        except OSError:
            # A read finds the break, after whatever was sent before it.
            count = len(tunnel.unwritten)
        del tunnel.unwritten[:count]
        tunnel.written += count
        if tunnel.closing and not tunnel.unwritten:
            self._close(number)
        elif tunnel.written >= _PIECE_BYTES:
            self._send(number, ROOM, tunnel.written)
            tunnel.written = 0

    def _close(self, number: int) -> None:
        tunnel = self._open.pop(number)
        if tunnel.socket:
            tunnel.socket.close()
        if not tunnel.closing:
            self._send(number, CLOSE)
