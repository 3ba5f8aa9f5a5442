"""A command's end of the way into a running job: to tasks on one node, or to its terminal."""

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

_CONNECT_WITHIN_S = 5.0
_REPLY_WITHIN_S = 60.0
_PAUSES_S = (0.02, 1.0)


class TaskClient:
    """It connects, and connects again, for as long as the job runs. Refusals raise PbsError."""

    def __init__(self, job: str, **fields: "Unpack[AttachTarget]") -> None:
        self.tether = ResumableStream()
        self.request: AttachToJobDict = {
            "type": "reach",
            "job": job,
            "session": os.urandom(16),
            **fields,
        }
        self.why_not = ""  # Why it is not through, the last time that it was told.
        self._socket_path = StateDirectory.find().client_socket
        self._calling: BrokeredConnection | None = None
        self._act_at, self._pause_s = 0.0, _PAUSES_S[0]

    def watch(self, poll: "select.poll") -> float:
        """Returns how long may pass before the next `exchange`."""
        self.tether.watch(poll)
        if self._calling:
            poll.register(self._calling.socket, select.POLLIN)
        if self.tether.line or self.tether.peer_gone:
            return _REPLY_WITHIN_S
        return max(0.0, self._act_at - time.monotonic())

    def exchange(self) -> list[list[Any]]:
        self.connect()
        return self.tether.exchange()

    def connect(self) -> None:
        """Takes the next step, if one is due."""
        if not self.tether.line and not self.tether.peer_gone:
            try:
                self._call()
            except BlockingIOError:
                pass
            except OSError as error:
                self.why_not = (
                    str(error) if isinstance(error, RetryLater) else "waiting for the server"
                )
                self._hang_up()

    def close(self) -> None:
        """Tells the other end that nothing more will come."""
        self.tether.detach()
        self._hang_up()

    def _call(self) -> None:
        now = time.monotonic()
        if self._calling is None:
            if now >= self._act_at:
                self._calling = BrokeredConnection(
                    self._socket_path, self.request, _CONNECT_WITHIN_S
                )
                self._calling.socket.setblocking(False)
                self._act_at = now + _REPLY_WITHIN_S
        elif now >= self._act_at:
            raise TimeoutError
        else:
            self._calling.await_connection()
            self.tether.attach(self._calling)
            self._calling, self._act_at, self._pause_s = None, 0.0, _PAUSES_S[0]

    def _hang_up(self) -> None:
        if self._calling:
            self._calling.close()
        self._calling, self._act_at = None, time.monotonic() + self._pause_s
        self._pause_s = min(self._pause_s * 2, _PAUSES_S[1])


def wait(
    remotes: Iterable[TaskClient],
    readers: Iterable[int],
    most_s: float = 60,
    tunnels: Tunnels | None = None,
) -> set[int]:
    """Until there is something to do. Returns the descriptors that are ready."""
    poll = select.poll()
    timeout_s = min(most_s, *(remote.watch(poll) for remote in remotes))
    if tunnels:
        tunnels.watch(poll)
    for descriptor in readers:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(timeout_s * 1000)}


def write_out(descriptor: int, data: bytes) -> None:
    """Waits for room even if whoever shares the descriptor has made it non-blocking."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def read_in(descriptor: int) -> bytes | None:
    """None if there is nothing after all, and empty at the end."""
    try:
        return os.read(descriptor, 64 * 1024)
    except BlockingIOError:
        return None
    except OSError:
        return b""
