"""A command's connection into a running job: to its tasks on one node, or to its terminal."""

import os
import select
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

from torsion.protocol.streams.brokered_connection import BrokeredConnection, RetryLater
from torsion.protocol.streams.resumable_stream import ResumableStream
from torsion.protocol.streams.tunnels import Tunnels
from torsion.state_directory import StateDirectory

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import AttachTarget, AttachToJobDict

# ssh exits with this status when it loses its connection.
EXIT_LOST = 255
_CONNECT_TIMEOUT_S = 5.0
_REPLY_TIMEOUT_S = 60.0
_MIN_PAUSE_S = 0.02
_MAX_PAUSE_S = 1.0


class TaskClient:
    """Keeps a resumable stream attached to a job's task server, for as long as the job runs.

    It reconnects whenever the connection is lost. A refusal by the server raises PbsError.
    """

    def __init__(
        self,
        job: str,
        *,
        state_dir: StateDirectory | None = None,
        token: bytes | None = None,
        session_prefix: bytes = b"",
        **fields: "Unpack[AttachTarget]",
    ) -> None:
        self.stream = ResumableStream()
        self.request: AttachToJobDict = {
            "type": "reach",
            "job": job,
            "session": session_prefix + os.urandom(16),
            **fields,
        }
        self.wait_reason = ""  # Why the last attempt to attach failed.
        self._socket_path = (state_dir or StateDirectory.find()).client_socket
        self._token = token
        self._attempt: BrokeredConnection | None = None  # A request that awaits its answer.
        self._deadline = 0.0  # When that attempt times out or, without one, the next begins.
        self._pause_s = _MIN_PAUSE_S

    def watch(self, poll: "select.poll") -> float:
        """Registers its sockets, and returns the seconds until `exchange` must be called anyway."""
        self.stream.watch(poll)
        if self._attempt:
            poll.register(self._attempt.socket, select.POLLIN)
        if self.stream.connection or self.stream.peer_gone:
            return _REPLY_TIMEOUT_S
        return max(0.0, self._deadline - time.monotonic())

    def exchange(self) -> list[list[Any]]:
        """Sends what it can without blocking, and returns the messages that have arrived."""
        self.connect()
        return self.stream.exchange()

    def connect(self) -> None:
        """Takes the next step toward a connection, if one is needed and due."""
        if self.stream.connection or self.stream.peer_gone:
            return
        try:
            self._advance_attempt()
        except BlockingIOError:
            pass
        except OSError as error:
            is_explained = isinstance(error, RetryLater)
            self.wait_reason = str(error) if is_explained else "waiting for the server"
            self._abandon_attempt()

    def close(self) -> None:
        """Tells the other end that nothing more will come."""
        self.stream.detach()
        self._abandon_attempt()

    def _advance_attempt(self) -> None:
        now = time.monotonic()
        if self._attempt is None:
            if now >= self._deadline:
                self._attempt = BrokeredConnection(
                    self._socket_path, self.request, _CONNECT_TIMEOUT_S, self._token
                )
                self._attempt.socket.setblocking(False)
                self._deadline = now + _REPLY_TIMEOUT_S
            return
        if now >= self._deadline:
            raise TimeoutError
        self._attempt.await_connection()
        self.stream.attach(self._attempt)
        self._attempt = None
        self._deadline = 0.0
        self._pause_s = _MIN_PAUSE_S

    def _abandon_attempt(self) -> None:
        if self._attempt:
            self._attempt.close()
        self._attempt = None
        self._deadline = time.monotonic() + self._pause_s
        self._pause_s = min(self._pause_s * 2, _MAX_PAUSE_S)


def wait(
    clients: Iterable[TaskClient],
    readers: Iterable[int],
    timeout_s: float = 60,
    tunnels: Tunnels | None = None,
) -> set[int]:
    """Waits until there is something to do, and returns the descriptors that are ready."""
    poll = select.poll()
    timeout_s = min(timeout_s, *(client.watch(poll) for client in clients))
    if tunnels:
        tunnels.watch(poll)
    for descriptor in readers:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(timeout_s * 1000)}


def write_out(descriptor: int, data: bytes) -> None:
    """Writes all the data, even if a process that shares the descriptor made it non-blocking."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def read_in(descriptor: int) -> bytes | None:
    """Returns some input. It is empty at the end, and None if nothing is ready after all."""
    try:
        return os.read(descriptor, 64 * 1024)
    except BlockingIOError:
        return None
    except OSError:
        return b""
