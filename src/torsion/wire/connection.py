"""A framed connection on an asyncio loop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import cast

import msgspec

from torsion.wire import unix
from torsion.wire.framing import FrameError, FrameReader, frame

log = logging.getLogger(__name__)
_encode = msgspec.msgpack.Encoder().encode


class Connection(asyncio.Protocol):
    """Subclasses define `received`. Input that cannot be decoded closes this connection alone."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._reader = FrameReader()
        self._unsent: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            for payload in self._reader.feed(data):
                if not self.transport.is_closing():
                    self.received(payload)
        except (FrameError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.garbled(str(error))

    def received(self, payload: bytes) -> None:
        raise NotImplementedError

    def garbled(self, cause: str) -> None:
        log.warning("closed a connection that sent a bad message: %s", cause)
        self.abort()

    def peer(self) -> tuple[int, int]:
        """The pid and uid at the other end of a Unix socket."""
        return unix.peer(self.transport.get_extra_info("socket"))

    def send(self, message: object) -> None:
        """Messages sent in one turn of the loop go out in one write."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        self._unsent.append(frame(_encode(message)))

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


async def serve_unix(path: str, factory: Callable[[], Connection]) -> asyncio.AbstractServer:
    listener = socket.socket(fileno=unix.listen(path))
    return await asyncio.get_running_loop().create_server(factory, sock=listener, backlog=4096)


async def connect_unix(path: str, connection: Connection) -> None:
    connected = socket.socket(fileno=unix.connect(path, 0).detach())
    await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=connected)
