"""The daemons' connections, which exchange framed messages on an asyncio loop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import msgspec

from torsion.protocol import unix_socket
from torsion.protocol.framing import MAX_FRAME_BYTES, FrameError, FrameReader, frame

log = logging.getLogger(__name__)
_SOCKET_CHECK_INTERVAL_S = 0.6
_encode = msgspec.msgpack.Encoder().encode


class Connection(asyncio.Protocol):
    """One connection that sends and receives frames. A subclass handles them in `received`.

    Input that cannot be decoded closes this connection and affects no other.
    """

    transport: asyncio.Transport

    # True if the peer is a command. When a command hangs up, the other end of its stream is told.
    # When any other connection breaks, only the route has failed, and the stream can be resumed.
    peer_is_command = False

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self._reader = FrameReader(max_frame_bytes)
        self._unsent: list[bytes] = []
        self._successor: Connection | None = None  # See `hand_over`.
        self.partner: Connection | None = None  # See `splice`.
        self._peer_hung_up = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for payload in self._reader.feed(data):
                # The previous payload may have caused a hand-over or a splice.
                receiver = self._successor or self
                if receiver.partner:
                    receiver.partner.send_payload(payload)
                elif not self.transport.is_closing():
                    receiver.received(payload)
        except (FrameError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            receiver = self._successor or self
            receiver.garbled(str(error))

    def eof_received(self) -> None:
        self._peer_hung_up = True

    def connection_lost(self, error: Exception | None) -> None:
        if partner := self.partner:
            if self.peer_is_command and (self._peer_hung_up or error):
                partner.send_payload(b"")  # An empty frame says that the command has gone.
            partner.close()

    def pause_writing(self) -> None:
        if self.partner and not self.partner.transport.is_closing():
            self.partner.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.partner and not self.partner.transport.is_closing():
            self.partner.transport.resume_reading()

    def hand_over(self, successor: "Connection") -> None:
        """Gives the transport to another connection object, which receives all later messages.

        It may be called from within `received`.
        """
        self._reader.max_frame_bytes = MAX_FRAME_BYTES
        successor._reader = self._reader
        self._successor = successor
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)

    def splice(self, other: "Connection") -> None:
        """Makes each of the two connections forward every frame that it receives to the other.

        Each connection reads no faster than the other can write.
        """
        self.partner = other
        other.partner = self

    def received(self, payload: bytes) -> None:
        """Handles the payload of one frame."""
        raise NotImplementedError

    def garbled(self, cause: str) -> None:
        """Handles input that cannot be decoded or was not expected."""
        log.warning("closed a connection that sent a bad message: %s", cause)
        self.abort()

    def peer(self) -> tuple[int, int]:
        """Returns the pid and uid of the process at the other end of a Unix socket."""
        return unix_socket.peer(self.transport.get_extra_info("socket"))

    def send(self, message: object) -> None:
        self.send_payload(_encode(message))

    def send_payload(self, payload: bytes) -> None:
        """Queues an encoded message. All messages from one turn of the loop go in one write."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(frame(payload))

    def has_unsent(self) -> bool:
        return bool(self._unsent) or self.transport.get_write_buffer_size() > 0

    def flush(self) -> None:
        frames = self._unsent
        self._unsent = []
        if frames and not self.transport.is_closing():
            self.transport.write(b"".join(frames))

    def close(self) -> None:
        """Closes the connection once the queued messages have been sent."""
        self.flush()
        self.transport.close()

    def abort(self) -> None:
        """Closes the connection at once, and discards the queued messages."""
        self.transport.abort()


class IdleConnection(Connection):
    """A connection on which no message is expected until it is spliced or handed over."""

    def received(self, payload: bytes) -> None:
        self.garbled("no message was expected")


class UnixListener:
    """Accepts connections on a Unix socket, and recreates the socket if someone removes it."""

    def __init__(self, path: str, factory: Callable[[], Connection], mode: int) -> None:
        self._path = path
        self._factory = factory
        self._mode = mode

    async def open(self) -> None:
        self._server = await self._listen()
        self._watch_task = asyncio.create_task(self._recreate_when_removed())

    def close(self) -> None:
        self._watch_task.cancel()
        self._server.close()

    async def _listen(self) -> asyncio.AbstractServer:
        listener = socket.socket(fileno=unix_socket.listen(self._path, self._mode))
        loop = asyncio.get_running_loop()
        return await loop.create_server(self._factory, sock=listener, backlog=4096)

    async def _recreate_when_removed(self) -> None:
        was_missing = False
        while True:
            await asyncio.sleep(_SOCKET_CHECK_INTERVAL_S)
            with suppress(OSError):
                is_missing = not Path(self._path).is_socket()
                # The socket must be missing twice in a row. That gives a daemon whose whole state
                # directory was removed the time to stop.
                if is_missing and was_missing:
                    old_server = self._server
                    self._server = await self._listen()
                    old_server.close()
                    log.warning("%s was removed, and has been put back", self._path)
                was_missing = is_missing


async def serve_unix(
    path: str, factory: Callable[[], Connection], *, public: bool = False
) -> UnixListener:
    """Starts listening at the path. Other users can connect only to a `public` socket."""
    listener = UnixListener(path, factory, 0o666 if public else 0o600)
    await listener.open()
    return listener


async def connect_unix(path: str, connection: Connection) -> None:
    connected = socket.socket(fileno=unix_socket.connect(path, timeout_s=0).detach())
    await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=connected)
