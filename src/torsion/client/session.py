"""A command's connection to the server. It imports little, and retries during a restart."""

from __future__ import annotations

import os
import sys
import time

from torsion.pbs import errors
from torsion.protocol import unix_socket
from torsion.protocol.framing import OLDEST_PROTOCOL, FrameError, FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.state_directory import StateDirectory, host_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Iterator, Mapping
    from typing import Any

    from torsion.protocol.request_dicts import PagedRequestDict, RequestDict

    # A dictionary. Its type depends on the request; torsion.protocol.reply_dicts has some of them.
    Reply = Any

PATIENCE_VARIABLE = "TORSION_RETRY_SECONDS"
_DEFAULT_PATIENCE_S = 30.0
# The server answers even a wait within this, so a longer silence means that it is stuck.
_MIN_REPLY_TIMEOUT_S = 10.0
# Where there is another server to ask, one that is silent for this long counts as frozen.
_FROZEN_AFTER_S = 7.0
_MENTION_WAIT_AFTER_S = 1.0
_MIN_PAUSE_S = 0.01
_MAX_PAUSE_S = 0.25


class Unreachable(errors.PbsError):
    """The server did not answer in time. If `in_doubt`, it may still have acted on the request."""

    def __init__(self, cause: str, *, in_doubt: bool = False) -> None:
        code, text = errors.UNREACHABLE
        super().__init__(code, f"{text} {host_name()} (errno=111) Connection refused", cause)
        self.in_doubt = in_doubt


class Session:
    """Sends requests to the server, and retries each for `patience_s` if the server is away."""

    def __init__(
        self,
        state_dir: StateDirectory | None = None,
        patience_s: float | None = None,
        reply_timeout_s: float | None = None,
        *,
        use_peers: bool = True,
    ) -> None:
        """With `use_peers`, the other servers are tried if the server on this host fails.

        That works only for the user who runs the server. See `torsion.client.failover`.
        """
        self._state_dir = state_dir or StateDirectory.find()
        self._peers = peers_of(self._state_dir) if use_peers else []
        self._is_using_peer = False
        self._should_try_peers = False
        self._patience_s = _configured_patience() if patience_s is None else patience_s
        self._reply_timeout_s = reply_timeout_s or max(self._patience_s, _MIN_REPLY_TIMEOUT_S)
        if self._peers:
            self._reply_timeout_s = min(self._reply_timeout_s, _FROZEN_AFTER_S)
        self._socket: _socket.socket | None = None

    def ask(self, request: RequestDict) -> Reply:
        """Sends a request and returns the server's reply. A refusal raises PbsError."""
        return self._await_reply(self._encode(request), sent=False)

    def ask_unchecked(self, request: Mapping[str, object]) -> Reply:
        """Like `ask`, for a request whose fields are only known at run time, such as qsub's."""
        return self._await_reply(self._encode(request), sent=False)

    def pages(self, request: PagedRequestDict) -> Iterator[Reply]:
        """Yields pages. The server makes the next one while the caller uses this one."""
        page = self.ask(request)
        while page["resume"] is not None:
            message = self._encode({**request, "resume": page["resume"]})
            try:
                self._send(message)
            except OSError:
                self.close()
            yield page
            page = self._await_reply(message, sent=self._socket is not None)
        yield page

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _encode(self, request: Mapping[str, object]) -> bytes:
        return frame(pack((OLDEST_PROTOCOL, os.urandom(16), request)))

    def _decode(self, payload: bytes) -> Reply:
        reply: Reply = unpack(payload)
        return reply

    def _await_reply(self, message: bytes, *, sent: bool) -> Reply:
        """Sends the message, unless it is `sent`, and repeats it until it is answered.

        Repeating is safe, because the server recognizes the request id in the message.
        """
        began = time.monotonic()
        pause_s = _MIN_PAUSE_S
        in_doubt = False
        has_told_user = False
        while True:
            try:
                if not sent:
                    self._send(message)
                in_doubt = True
                reply = self._receive()
            except (OSError, FrameError, ValueError) as error:
                # Attempts alternate between this host's server and the others.
                self._should_try_peers = bool(self._peers) and not self._is_using_peer
                cause = self._explain_failure(error, in_doubt=in_doubt)
            else:
                if reply["type"] == "problem":
                    field = reply.get("field", "")
                    raise errors.PbsError(reply["code"], reply["text"], reply["cause"], field)
                if reply["type"] != "retry":
                    return reply
                cause = reply["cause"]
                if reply.get("working"):
                    # The server is busy with a large request, so the time does not count.
                    self.close()
                    time.sleep(_MAX_PAUSE_S)
                    sent = False
                    began = time.monotonic()
                    continue
            self.close()
            sent = False
            waited_s = time.monotonic() - began
            if waited_s >= self._patience_s:
                raise Unreachable(f"gave up after {waited_s:.0f} s; {cause}", in_doubt=in_doubt)
            if waited_s > _MENTION_WAIT_AFTER_S and not has_told_user and sys.stderr.isatty():
                print(f"waiting for the server, in case it is restarting: {cause}", file=sys.stderr)
                has_told_user = True
            time.sleep(pause_s)
            pause_s = min(pause_s * 2, _MAX_PAUSE_S)

    def _send(self, message: bytes) -> None:
        if self._socket is None and self._should_try_peers:
            from torsion.client import failover

            self._socket = failover.connect(self._state_dir, self._peers, self._reply_timeout_s)
            self._is_using_peer = True
        if self._socket is None:
            self._is_using_peer = False
            self._socket = unix_socket.connect(self._state_dir.client_socket, self._reply_timeout_s)
        try:
            self._socket.sendall(message)
        except (BrokenPipeError, ConnectionResetError):
            return  # The server may have said why before it hung up.

    def _receive(self) -> Reply:
        assert self._socket is not None
        reader = FrameReader()
        while data := self._socket.recv(1 << 18):
            if payloads := reader.feed(data):
                return self._decode(payloads[0])
        raise ConnectionResetError

    def _explain_failure(self, error: Exception, *, in_doubt: bool) -> str:
        """Returns why the server was not reached, or raises PbsError if waiting cannot help."""
        state_dir = self._state_dir
        if isinstance(error, PermissionError):
            cause = f"{state_dir.path} holds another user's personal cluster, or is closed to you"
            raise errors.refusal(errors.UNAUTHORIZED, cause)
        owner = state_dir.owning_host()
        if owner is None:
            raise Unreachable(
                f"there is no cluster in {state_dir.path}; start one with `torsion up`"
            )
        if owner != host_name():
            raise Unreachable(f"the cluster in {state_dir.path} belongs to the host {owner}")
        if isinstance(error, TimeoutError):
            return "the server does not answer; see `torsion status`"
        if isinstance(error, ConnectionResetError):
            return "the connection to the server was lost; see `torsion status`"
        marker_file = state_dir.stopped_file
        cause = "the cluster was stopped by `torsion down` or qterm; start it with `torsion up`"
        if os.path.exists(state_dir.store_fault):
            marker_file = state_dir.store_fault
            cause = "pbs_server has stopped for a lost or damaged store; see `torsion doctor`"
        try:
            stopped_for_s = time.time() - os.stat(marker_file).st_mtime
        except OSError:
            return f"{state_dir.front_daemon()} is not running; start it with `torsion up`"
        if stopped_for_s > self._patience_s and not self._peers:
            raise Unreachable(cause, in_doubt=in_doubt)
        return cause


def peers_of(state_dir: StateDirectory) -> list[str]:
    """Returns the addresses of the cluster's other servers.

    A state directory that has gone back to SQLite has none, since they would use another store.
    """
    try:
        with open(state_dir.peers, "rb") as file:
            if not os.path.exists(state_dir.store_location):
                return []
            return os.fsdecode(file.read()).split()
    except OSError:
        return []


def _configured_patience() -> float:
    text = os.environ.get(PATIENCE_VARIABLE)
    if not text:
        return _DEFAULT_PATIENCE_S
    if not (text.isascii() and text.replace(".", "", 1).isdigit() and len(text) < 9):
        raise errors.UsageError(
            f"{PATIENCE_VARIABLE} is {text!r}, which is not a number of seconds"
        )
    return float(text)
