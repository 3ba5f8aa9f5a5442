"""A connection that the server puts through to a process on another host. Standard library only."""

import os
from collections import deque
from typing import TYPE_CHECKING, Any

from torsion.pbs.errors import PbsError
from torsion.protocol import unix_socket
from torsion.protocol.framing import OLDEST_PROTOCOL, FrameError, FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import StreamRequestDict


class RetryLater(ConnectionError):
    """The fields are those of torsion.protocol.replies.Retry."""

    def __init__(self, cause: str, *, reached: bool, queued: bool) -> None:
        super().__init__(cause)
        self.reached, self.queued = reached, queued


class BrokeredConnection:
    """It starts at the host's own daemon. Any break in it raises OSError."""

    def __init__(
        self,
        socket_path: str,
        request: "StreamRequestDict",
        timeout_s: float,
        token: bytes | None = None,
    ) -> None:
        self.socket = unix_socket.connect(socket_path, timeout_s)
        self.frames: deque[bytes] = deque()
        self._reader = FrameReader()
        try:
            self.send((OLDEST_PROTOCOL, os.urandom(16), request, token))
        except (BrokenPipeError, ConnectionResetError):
            return  # The daemon may have said why before it hung up.

    def await_connection(self) -> dict[str, Any]:
        """Takes the server's reply. Raises PbsError if asking again cannot help."""
        reply: dict[str, Any] = self.receive()
        if reply["type"] == "problem":
            raise PbsError(reply["code"], reply["text"], reply["cause"])
        if reply["type"] == "retry":
            raise RetryLater(reply["cause"], reached=reply["reached"], queued=reply["queued"])
        return reply

    def send(self, message: object) -> None:
        self.socket.sendall(frame(pack(message)))

    def read(self) -> None:
        """Adds to `frames` what one read brings."""
        data = self.socket.recv(1 << 18)
        if not data:
            raise ConnectionResetError("the connection was lost")
        try:
            self.frames += self._reader.feed(data)
        except FrameError as error:
            raise ConnectionError(str(error)) from None

    def receive(self) -> Any:
        while not self.frames:
            self.read()
        try:
            return unpack(self.frames.popleft())
        except ValueError:
            raise ConnectionResetError("the other end hung up") from None

    def close(self) -> None:
        self.socket.close()
