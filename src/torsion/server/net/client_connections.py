"""Connections from clients such as qsub, which are on this host or are relayed by another.

This module admits connections, reads their requests, and sends the replies. What happens to a
request is decided in `request_dispatch.py`.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from itertools import count

import msgspec

from torsion.model.settings import ApiToken
from torsion.pbs import errors
from torsion.protocol.connection import Connection
from torsion.protocol.replies import Problem, Reply, Retry
from torsion.protocol.requests import Envelope
from torsion.server.commit.pipeline import RELOADING, Pipeline
from torsion.server.net.authentication import Authenticator, Origin

# A client that waits gets some reply after this time, so that it knows the server is not stuck.
MAX_SILENCE_S = 5.0
_IDLE_TIMEOUT_S = 60.0
# A user who has more connections than this is served through the fair queue.
_MANY_CONNECTIONS = 16
_STILL_WORKING = Retry("the server is still working on it", reached=True, working=True)
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode


class ClientConnection(Connection):
    """One client's connection, which carries one request at a time."""

    def __init__(self, clients: "ClientConnections", number: int, origin: Origin | None) -> None:
        """`origin` is given for a relayed client. For a local one, the kernel is asked."""
        super().__init__()
        self.number = number  # The rules address their replies to this number.
        self.last_request_at = time.monotonic()
        self.is_admitted = False  # It is true from admission until the connection is closed.
        self.awaits_reply = False
        self.token: ApiToken | None = None  # The token of the last request.
        self.peer_is_command = origin is None
        self._relayed_origin = origin
        self._clients = clients

    @property
    def user_has_many_connections(self) -> bool:
        return self._clients.count_by_uid[self.origin.uid] > _MANY_CONNECTIONS

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.origin = self._relayed_origin or Origin(uid=self.peer()[1])
        self._clients.admit(self)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._clients.remove(self)

    def received(self, payload: bytes) -> None:
        if not payload:
            # The relaying host says that the client has hung up.
            self.close()
        elif self.awaits_reply or self.has_unsent():
            # One request at a time limits the memory that a client can take up by never reading.
            self.garbled("a request came before the last one's reply was taken")
        else:
            self.awaits_reply = True
            self.last_request_at = time.monotonic()
            self._clients.on_request(self, _decode_envelope(payload))

    def garbled(self, cause: str) -> None:
        self.reply(Problem(*errors.BAD_REQUEST, cause))
        self.flush()
        super().garbled(cause)

    def reply(self, reply: Reply) -> None:
        self.awaits_reply = False
        self.send(reply)


def as_problem(error: errors.PbsError) -> Problem:
    """Returns the reply that reports an error to a client."""
    return Problem(error.code, error.text, error.cause)


class ClientConnections:
    """All the clients' connections. It limits their number, and passes replies back to them."""

    def __init__(
        self,
        pipeline: Pipeline,
        authenticator: Authenticator,
        max_connections: int,
        *,
        on_request: Callable[[ClientConnection, Envelope], None],
        on_close: Callable[[ClientConnection], None],
    ) -> None:
        self._pipeline = pipeline
        self._authenticator = authenticator
        self._max_connections = max_connections
        self.on_request = on_request
        self._on_close = on_close
        self._numbers = count()
        self._connected: dict[int, ClientConnection] = {}
        self.count_by_uid: Counter[int] = Counter()
        self._reply_callbacks: dict[int, Callable[[Reply], None]] = {}

    @property
    def count(self) -> int:
        return len(self._connected)

    def new_connection(self, origin: Origin | None = None) -> ClientConnection:
        return ClientConnection(self, next(self._numbers), origin)

    def admit(self, client: ClientConnection) -> None:
        """Adds a new connection, or refuses and closes it."""
        uid = client.origin.uid
        max_per_user = self._max_connections
        if self._pipeline.engine.cluster.server.shared:
            max_per_user //= 2
        if refusal := self._authenticator.refusal_for(client.origin):
            client.reply(refusal)
            client.close()
        elif self.count >= self._max_connections or self.count_by_uid[uid] >= max_per_user:
            client.reply(Retry("the server has too many connections"))
            client.close()
        else:
            self._connected[client.number] = client
            self.count_by_uid[uid] += 1
            client.is_admitted = True

    def remove(self, client: ClientConnection) -> None:
        if self._connected.pop(client.number, None):
            client.is_admitted = False
            uid = client.origin.uid
            self.count_by_uid[uid] -= 1
            if not self.count_by_uid[uid]:
                del self.count_by_uid[uid]
        self._on_close(client)

    def expect_reply(self, callback: Callable[[Reply], None]) -> int:
        """Returns a client number whose reply goes to `callback`, as for a host that joins."""
        number = next(self._numbers)
        self._reply_callbacks[number] = callback
        return number

    def send_reply(self, number: int, reply: Reply) -> None:
        """Sends a reply from the rules to the client with this number, if it still waits."""
        if client := self._connected.get(number):
            if client.awaits_reply:
                client.reply(reply)
        elif callback := self._reply_callbacks.pop(number, None):
            callback(reply)

    def tick(self) -> None:
        now = time.monotonic()
        self._report_bulk_progress(now)
        for client in list(self._connected.values()):
            if self._should_close(client, now):
                client.abort()

    def disconnect_all(self) -> None:
        """Closes every connection. The clients retry, and learn what became of their requests."""
        for client in list(self._connected.values()):
            client.close()
            self.remove(client)
        while self._reply_callbacks:
            _, callback = self._reply_callbacks.popitem()
            callback(RELOADING)

    def _should_close(self, client: ClientConnection, now: float) -> bool:
        """Whether a connection has been idle for too long, or has lost its right to be served."""
        if client.partner:
            # The connection is one end of a stream.
            if client.token and self._authenticator.has_lapsed(client.token):
                return True
        elif not client.awaits_reply and now - client.last_request_at > _IDLE_TIMEOUT_S:
            return True
        return self._authenticator.refusal_for(client.origin) is not None

    def _report_bulk_progress(self, now: float) -> None:
        """Tells the clients of long bulk requests to ask again, before they give up."""
        for bulk in self._pipeline.engine.cluster.bulk_requests:
            still_waiting = []
            for number in bulk.clients:
                client = self._connected.get(number)
                if client is None:
                    continue
                if now - client.last_request_at > MAX_SILENCE_S:
                    client.reply(_STILL_WORKING)
                else:
                    still_waiting.append(number)
            bulk.clients = still_waiting
