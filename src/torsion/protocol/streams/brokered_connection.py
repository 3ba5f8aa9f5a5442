"""A blocking connection that the server's stream broker relays to a process on another host.

This module uses only the standard library.
"""

import os
from collections import deque
from typing import TYPE_CHECKING, Any

from torsion.pbs.errors import PbsError
from torsion.protocol import unix_socket
from torsion.protocol.framing import OLDEST_PROTOCOL, FrameError, FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import StreamRequestDict

_READ_BYTES = 256 * 1024


class RetryLater(ConnectionError):
    """The stream cannot be connected yet. The attributes are those of `replies.Retry`."""

    def __init__(self, cause: str, *, reached: bool, queued: bool) -> None:
        super().__init__(cause)
        self.reached = reached
        self.queued = queued


class BrokeredConnection:
    """One end of a stream. It connects to this host's daemon, and sends the request for the stream.

    A break anywhere between the two ends raises OSError.
    """

    def __init__(
        self,
        socket_path: str,
        request: "StreamRequestDict",
        timeout_s: float,
        token: bytes | None = None,
    ) -> None:
        self.socket = unix_socket.connect(socket_path, timeout_s)
        self.frames: deque[bytes] = deque()  # Payloads that have arrived and not been taken.
        self._reader = FrameReader()
        try:
            self.send((OLDEST_PROTOCOL, os.urandom(16), request, token))
        except (BrokenPipeError, ConnectionResetError):
            return  # The daemon may have sent a reason before it hung up, which can still be read.

    def await_connection(self) -> dict[str, Any]:
        """Waits for the server's `Connected` reply, and returns it.

        Raises RetryLater if asking again may help, and PbsError if it cannot.
        """
        reply: dict[str, Any] = self.receive()
        if reply["type"] == "problem":
            raise PbsError(reply["code"], reply["text"], reply["cause"])
        if reply["type"] == "retry":
            raise RetryLater(reply["cause"], reached=reply["reached"], queued=reply["queued"])
        return reply

    def send(self, message: object) -> None:
        self.socket.sendall(frame(pack(message)))

    def read(self) -> None:
        """Reads from the socket once, and appends the completed frames to `frames`."""
        data = self.socket.recv(_READ_BYTES)
        if not data:
            raise ConnectionResetError("the connection was lost")
        try:
            self.frames += self._reader.feed(data)
        except FrameError as error:
            raise ConnectionError(str(error)) from None

    def receive(self) -> Any:
        """Waits for the next message, and returns it decoded."""
        while not self.frames:
            self.read()
        try:
            return unpack(self.frames.popleft())
        except ValueError:
            raise ConnectionResetError("the other end hung up") from None

    def close(self) -> None:
        self.socket.close()
