"""Messages between two processes, each delivered once and in order, over one line after another.

A task's or a terminal's bytes pass through three daemons. Only the two ends keep any state, so all
of those may be restarted, and the network may be down for any time.
"""

import os
import select
from collections import deque
from typing import Any

from torsion.protocol.framing import frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.protocol.streams.brokered_connection import BrokeredConnection

# From a command to a keeper, and back.
SURROUNDINGS, START, INPUT, SIGNAL, RESIZE = "surroundings", "start", "input", "signal", "resize"
OUTPUT, EXIT = "output", "exit"
TUNNEL = "tunnel"  # Either way.

_WINDOW_BYTES = 512 * 1024
_HELLO, _MESSAGE, _TAKEN = range(3)


class ResumableStream:
    def __init__(self) -> None:
        self.line: BrokeredConnection | None = None
        self.peer_gone = False  # For good.
        self._identity = os.urandom(8)
        self._peer: bytes | None = None
        self._greeted = False
        self._output = bytearray()
        self._untaken: deque[bytes] = deque()
        self._untaken_bytes = 0
        self._taken = 0  # Of our messages.
        self._received = self._acknowledged = 0

    @property
    def congested(self) -> bool:
        """Bulk data should wait. Small messages may always be sent."""
        return self._untaken_bytes >= _WINDOW_BYTES

    @property
    def drained(self) -> bool:
        return not self._untaken

    def attach(self, line: BrokeredConnection) -> None:
        self.detach()
        self.line = line
        line.socket.setblocking(False)
        self._output += frame(pack((_HELLO, self._identity, self._received)))

    def detach(self) -> None:
        if self.line:
            self.line.close()
        self.line, self._greeted = None, False
        self._output.clear()

    def send(self, *message: object) -> None:
        data = frame(pack((_MESSAGE, *message)))
        self._untaken.append(data)
        self._untaken_bytes += len(data)
        if self._greeted:
            self._output += data

    def watch(self, poll: "select.poll") -> None:
        if self.line:
            poll.register(self.line.socket, select.POLLIN | (select.POLLOUT * bool(self._output)))

    def exchange(self, *, acknowledge: bool = True) -> list[list[Any]]:
        """Does what can be done without waiting. Not to acknowledge holds the peer back."""
        line = self.line
        if line is None:
            return []
        broken = False
        try:
            line.read()
        except BlockingIOError:
            pass
        except OSError:
            broken = True
        messages = self._take_frames(line)
        if acknowledge and self._greeted and self._acknowledged != self._received:
            self._acknowledged = self._received
            self._output += frame(pack((_TAKEN, self._received)))
        if broken or self.peer_gone:
            self.detach()
        elif self._output:
            self._write(line)
        return messages

    def _write(self, line: BrokeredConnection) -> None:
        try:
            del self._output[: line.socket.send(self._output)]
        except BlockingIOError:
            pass
        except OSError:
            # The next read finds the break, after whatever the peer sent before it.
            self._output.clear()

    def _take_frames(self, line: BrokeredConnection) -> list[list[Any]]:
        messages = []
        while line.frames and not self.peer_gone:
            payload = line.frames.popleft()
            if not payload:
                # A peer that never spoke on this line has only given up on the line.
                self.peer_gone = self._greeted
                continue
            kind, *fields = unpack(payload)
            if kind == _MESSAGE:
                self._received += 1
                messages.append(fields)
            elif kind == _TAKEN:
                self._forget_up_to(fields[0])
            elif self._peer in (None, fields[0]):
                self._peer, self._greeted = fields[0], True
                self._forget_up_to(fields[1])
                self._output += b"".join(self._untaken)
            else:
                self.peer_gone = True
        return messages

    def _forget_up_to(self, count: int) -> None:
        while self._taken < count and self._untaken:
            self._untaken_bytes -= len(self._untaken.popleft())
            self._taken += 1
