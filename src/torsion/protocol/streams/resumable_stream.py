"""A stream of messages between two processes that survives the loss of its connection.

The data of a task or a terminal passes through three daemons. Only the two ends of the stream keep
any state, so all those daemons may restart, and the network may be down for any length of time.

Each end keeps the messages that it has sent until the other end acknowledges them. On each new
connection, both ends first say how many messages they have received, and then send the rest again.
"""

import os
import select
from collections import deque
from typing import Any

from torsion.protocol.framing import frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.protocol.streams.brokered_connection import BrokeredConnection

# The kinds of message that a command sends to a task server.
PROCESS_CONTEXT = "surroundings"
START = "start"
START_ATTACHED = "start attached"
INPUT = "input"
SIGNAL = "signal"
RESIZE = "resize"
# The kinds that a task server sends to a command.
OUTPUT = "output"
EXIT = "exit"
JOB_ENDING = "job ending"
# Both send this kind. See `tunnels`.
TUNNEL = "tunnel"

# The session id of a `torsion attach` starts with this, which tells the run what kind of task
# server to fork. The daemons only pass the id on, so they may be of any release.
ATTACH_SESSION_PREFIX = b"torsion attach "

_WINDOW_BYTES = 512 * 1024

# The kinds of frame.
_HELLO = 0  # The sender's identity, and how many messages the sender has received.
_MESSAGE = 1  # One message.
_ACKNOWLEDGEMENT = 2  # How many messages the sender has received.


class ResumableStream:
    """One end of a stream that delivers each message exactly once and in order.

    The stream never blocks. Its owner polls with `watch`, calls `exchange`, and supplies a new
    connection with `attach` whenever the stream has none.
    """

    def __init__(self) -> None:
        self.connection: BrokeredConnection | None = None
        self.peer_gone = False  # The other end has left, and will not come back.
        self._identity = os.urandom(8)
        self._peer_identity: bytes | None = None
        self._has_peer_hello = False  # The peer's hello has arrived on the present connection.
        self._write_buffer = bytearray()
        # The frames that this end has sent, and that the peer has yet to acknowledge.
        self._unacknowledged: deque[bytes] = deque()
        self._unacknowledged_bytes = 0
        self._delivered_count = 0  # This end's messages that the peer has acknowledged.
        self._received_count = 0  # The peer's messages that have arrived.
        self._acknowledged_count = 0  # The peer's messages that this end has acknowledged.

    @property
    def congested(self) -> bool:
        """Whether bulk data should wait. Small messages may always be sent."""
        return self._unacknowledged_bytes >= _WINDOW_BYTES

    @property
    def drained(self) -> bool:
        """Whether the peer has acknowledged every message."""
        return not self._unacknowledged

    def attach(self, connection: BrokeredConnection) -> None:
        """Resumes the stream on a new connection, and closes the previous connection."""
        self.detach()
        self.connection = connection
        connection.socket.setblocking(False)
        self._write_buffer += frame(pack((_HELLO, self._identity, self._received_count)))

    def detach(self) -> None:
        """Closes the connection, and keeps the unacknowledged messages for the next one."""
        if self.connection:
            self.connection.close()
        self.connection = None
        self._has_peer_hello = False
        self._write_buffer.clear()

    def send(self, *message: object) -> None:
        """Queues a message, which a later `exchange` writes."""
        data = frame(pack((_MESSAGE, *message)))
        self._unacknowledged.append(data)
        self._unacknowledged_bytes += len(data)
        if self._has_peer_hello:
            self._write_buffer += data

    def watch(self, poll: "select.poll") -> None:
        """Registers the connection with `poll`, for the events that `exchange` can act on."""
        if self.connection:
            events = select.POLLIN
            if self._write_buffer:
                events |= select.POLLOUT
            poll.register(self.connection.socket, events)

    def exchange(self, *, acknowledge: bool = True) -> list[list[Any]]:
        """Reads and writes what it can without blocking, and returns the messages that arrived.

        A caller that cannot keep up passes `acknowledge=False`, which makes the peer slow down.
        """
        connection = self.connection
        if connection is None:
            return []
        is_broken = False
        try:
            connection.read()
        except BlockingIOError:
            pass
        except OSError:
            is_broken = True
        messages = self._handle_frames(connection)
        owes_acknowledgement = self._acknowledged_count != self._received_count
        if acknowledge and self._has_peer_hello and owes_acknowledgement:
            self._acknowledged_count = self._received_count
            self._write_buffer += frame(pack((_ACKNOWLEDGEMENT, self._received_count)))
        if is_broken or self.peer_gone:
            self.detach()
        elif self._write_buffer:
            self._write(connection)
        return messages

    def _write(self, connection: BrokeredConnection) -> None:
        try:
            written_bytes = connection.socket.send(self._write_buffer)
        except BlockingIOError:
            pass
        except OSError:
            # A later read detects the break, after it has returned what the peer sent before.
            self._write_buffer.clear()
        else:
            del self._write_buffer[:written_bytes]

    def _handle_frames(self, connection: BrokeredConnection) -> list[list[Any]]:
        """Handles the frames that have arrived, and returns the messages among them."""
        messages = []
        while connection.frames and not self.peer_gone:
            payload = connection.frames.popleft()
            if not payload:
                # The peer has hung up. If it never said hello here, it has given up on only this
                # connection, and may come back on another.
                self.peer_gone = self._has_peer_hello
                continue
            kind, *fields = unpack(payload)
            if kind == _MESSAGE:
                self._received_count += 1
                messages.append(fields)
            elif kind == _ACKNOWLEDGEMENT:
                self._discard_delivered(fields[0])
            else:
                self._handle_hello(identity=fields[0], delivered_count=fields[1])
        return messages

    def _handle_hello(self, identity: bytes, delivered_count: int) -> None:
        if self._peer_identity not in (None, identity):
            self.peer_gone = True  # Another process has taken the peer's place.
            return
        self._peer_identity = identity
        self._has_peer_hello = True
        self._discard_delivered(delivered_count)
        self._write_buffer += b"".join(self._unacknowledged)

    def _discard_delivered(self, delivered_count: int) -> None:
        while self._delivered_count < delivered_count and self._unacknowledged:
            self._unacknowledged_bytes -= len(self._unacknowledged.popleft())
            self._delivered_count += 1
