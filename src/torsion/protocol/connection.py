"""A framed connection on an asyncio loop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import msgspec

from torsion.protocol import unix_socket
from torsion.protocol.framing import LARGEST_FRAME_BYTES, FrameError, FrameReader, frame

log = logging.getLogger(__name__)
_LOOK_FOR_SOCKET_EVERY_S = 0.6
_encode = msgspec.msgpack.Encoder().encode


class Connection(asyncio.Protocol):
    """Subclasses define `received`. Input that cannot be decoded closes this connection alone."""

    transport: asyncio.Transport

    # Whether the peer is a command, so that its hanging up is news and not a fault of the path.
    faces_command = False

    def __init__(self, largest_frame_bytes: int = LARGEST_FRAME_BYTES) -> None:
        self._reader = FrameReader(largest_frame_bytes)
        self._unsent: list[bytes] = []
        self._successor: Connection | None = None
        self.partner: Connection | None = None
        self._hung_up = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for payload in self._reader.feed(data):
                taker = self._successor or self
                if taker.partner:
                    taker.partner.send_payload(payload)
                elif not self.transport.is_closing():
                    taker.received(payload)
        except (FrameError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            (self._successor or self).garbled(str(error))

    def eof_received(self) -> None:
        self._hung_up = True

    def connection_lost(self, error: Exception | None) -> None:
        if partner := self.partner:
            if self.faces_command and (self._hung_up or error):
                partner.send_payload(b"")
            partner.close()

    def pause_writing(self) -> None:
        if self.partner and not self.partner.transport.is_closing():
            self.partner.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.partner and not self.partner.transport.is_closing():
            self.partner.transport.resume_reading()

    def hand_over(self, successor: "Connection") -> None:
        """From within `received`. Everything after the present message is the successor's."""
        self._reader.largest_bytes = LARGEST_FRAME_BYTES
        successor._reader, self._successor = self._reader, successor
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)

    def splice(self, other: "Connection") -> None:
        """From now on each passes its frames to the other, no faster than they are taken."""
        self.partner, other.partner = other, self

    def received(self, payload: bytes) -> None:
        raise NotImplementedError

    def garbled(self, cause: str) -> None:
        log.warning("closed a connection that sent a bad message: %s", cause)
        self.abort()

    def peer(self) -> tuple[int, int]:
        """The pid and uid at the other end of a Unix socket."""
        return unix_socket.peer(self.transport.get_extra_info("socket"))

    def send(self, message: object) -> None:
        self.send_payload(_encode(message))

    def send_payload(self, payload: bytes) -> None:
        """Messages sent in one turn of the loop go out in one write."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(frame(payload))

    def has_unsent(self) -> bool:
        return bool(self._unsent) or self.transport.get_write_buffer_size() > 0

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self.transport.is_closing():
            self.transport.write(b"".join(unsent))

    def close(self) -> None:
        self.flush()
        self.transport.close()

    def abort(self) -> None:
        self.transport.abort()


class IdleConnection(Connection):
    """One on which nothing is expected, unless it is spliced."""

    def received(self, payload: bytes) -> None:
        self.garbled("nothing was asked")


class UnixListener:
    """Listens at a path until it is closed, and makes the socket again if that is removed."""

    def __init__(self, path: str, factory: Callable[[], Connection], mode: int) -> None:
        self._path, self._factory, self._mode = path, factory, mode

    async def open(self) -> None:
        self._server = await self._listen()
        self._watching = asyncio.create_task(self._watch())

    def close(self) -> None:
        self._watching.cancel()
        self._server.close()

    async def _listen(self) -> asyncio.AbstractServer:
        listener = socket.socket(fileno=unix_socket.listen(self._path, self._mode))
        loop = asyncio.get_running_loop()
        return await loop.create_server(self._factory, sock=listener, backlog=4096)

    async def _watch(self) -> None:
        was_missing = False
        while True:
            await asyncio.sleep(_LOOK_FOR_SOCKET_EVERY_S)
            with suppress(OSError):
                is_missing = not Path(self._path).is_socket()
                # Twice in a row, so that a daemon whose whole home was removed has stopped by then.
                if is_missing and was_missing:
                    earlier, self._server = self._server, await self._listen()
                    earlier.close()
                    log.warning("%s was removed, and has been put back", self._path)
                was_missing = is_missing


async def serve_unix(
    path: str, factory: Callable[[], Connection], *, public: bool = False
) -> UnixListener:
    listener = UnixListener(path, factory, 0o666 if public else 0o600)
    await listener.open()
    return listener


async def connect_unix(path: str, connection: Connection) -> None:
    connected = socket.socket(fileno=unix_socket.connect(path, 0).detach())
    await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=connected)
