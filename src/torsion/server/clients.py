"""Connections from commands."""

import asyncio
import logging
import time
from itertools import count

import msgspec

from torsion.cluster.events import Caller
from torsion.pbs import errors
from torsion.server import describing, listing
from torsion.server.accounting import Accounting
from torsion.server.pipeline import Pipeline
from torsion.store.interface import StoreError
from torsion.wire.connection import Connection
from torsion.wire.framing import PROTOCOL_VERSION
from torsion.wire.requests import (
    Change,
    Describe,
    Envelope,
    ListJobs,
    Problem,
    Reply,
    Request,
    Retry,
    Wait,
    Waited,
)

log = logging.getLogger(__name__)
_IDLE_LIMIT_S = 60.0
_WAIT_REPLY_S = 5.0
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_request = msgspec.msgpack.Decoder(Request).decode


class Client(Connection):
    def __init__(self, clients: "Clients", number: int) -> None:
        super().__init__()
        self.number = number
        self.active_at = time.monotonic()
        self.unanswered = False
        self._clients = clients

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.admit(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._clients.forget(self)

    def received(self, payload: bytes) -> None:
        # One request at a time bounds what a client that never reads can make us hold.
        if self.unanswered or self.has_unsent():
            self.garbled("a request came before the last one's reply was taken")
            return
        self.unanswered, self.active_at = True, time.monotonic()
        self._clients.handle(self, _decode_envelope(payload))

    def garbled(self, cause: str) -> None:
        self.reply(Problem(*errors.BAD_REQUEST, cause))
        self.flush()
        super().garbled(cause)

    def reply(self, reply: Reply) -> None:
        self.unanswered = False
        self.send(reply)


class Clients:
    def __init__(
        self, pipeline: Pipeline, accounting: Accounting, owner: Caller, most: int
    ) -> None:
        self._pipeline = pipeline
        self._accounting = accounting
        self._owner = owner
        self._most = most
        self._numbers = count()
        self._connected: dict[int, Client] = {}
        self._waiting: dict[Client, tuple[listing.Awaited, Wait]] = {}

    def connection(self) -> Client:
        return Client(self, next(self._numbers))

    def admit(self, client: Client) -> None:
        if client.peer()[1] != self._owner.uid:
            cause = f"this is {self._owner.user}'s personal cluster"
            client.reply(Problem(*errors.UNAUTHORIZED, cause))
            client.close()
        elif len(self._connected) >= self._most:
            client.reply(Retry("the server has too many connections"))
            client.close()
        else:
            self._connected[client.number] = client

    def forget(self, client: Client) -> None:
        self._connected.pop(client.number, None)
        self._waiting.pop(client, None)

    def answer(self, number: int, reply: Reply) -> None:
        if client := self._connected.get(number):
            client.reply(reply)

    def finished(self, news: set[listing.Awaited]) -> None:
        for client, (awaited, request) in list(self._waiting.items()):
            if awaited in news:
                self._query(client, request)

    def tick(self) -> None:
        now = time.monotonic()
        for client in list(self._waiting):
            if now - client.active_at > _WAIT_REPLY_S:
                del self._waiting[client]
                client.reply(Waited(False))
        for client in list(self._connected.values()):
            if not client.unanswered and now - client.active_at > _IDLE_LIMIT_S:
                client.abort()

    def drop_all(self) -> None:
        """They ask again, and learn from the store what became of their requests."""
        for client in list(self._connected.values()):
            client.close()
            self.forget(client)

    def handle(self, client: Client, envelope: Envelope) -> None:
        if envelope.version != PROTOCOL_VERSION:
            cause = f"the server speaks protocol {PROTOCOL_VERSION}, not {envelope.version}"
            client.reply(Problem(*errors.BAD_REQUEST, cause))
            return
        request = _decode_request(envelope.request)
        if isinstance(request, Change):
            self._change(client, envelope.request_id, request)
        else:
            self._query(client, request)

    def _change(self, client: Client, request_id: bytes, request: Change) -> None:
        pipeline = self._pipeline
        if pipeline.refusing:
            client.reply(self._while_refusing(request_id))
        elif pipeline.spoiled:
            client.reply(Retry("the server is reloading its state"))
        elif not pipeline.feed(
            lambda engine, now: engine.ask(client.number, self._owner, request_id, request, now)
        ):
            client.reply(Problem(*errors.SYSTEM, "nothing was changed; see the server's log"))

    def _while_refusing(self, request_id: bytes) -> Reply:
        """An id that an earlier commit gave out must still reach the client that retries for it."""
        try:
            stored = self._pipeline.store.answer(self._owner.user, request_id)
        except StoreError:
            stored = b""
        if stored is None:
            return Problem(*errors.SYSTEM, self._pipeline.refusing)
        return Retry(self._pipeline.refusing)

    def _query(self, client: Client, request: ListJobs | Describe | Wait) -> None:
        engine = self._pipeline.engine
        self._waiting.pop(client, None)
        reply: Reply
        try:
            if isinstance(request, ListJobs):
                reply = listing.list_jobs(engine, request, time.time())
            elif isinstance(request, Describe):
                reply = describing.describe(engine, request, time.time())
            else:
                awaited, reply = listing.check_wait(engine, request.job)
                if not reply.complete:
                    self._waiting[client] = (awaited, request)
                    return
        except errors.PbsError as error:
            reply = Problem(error.code, error.text, error.cause)
        except Exception as error:
            log.exception("a query failed")
            reply = Problem(*errors.SYSTEM, str(error))
        # Whoever has seen that a job is complete expects to find its record.
        self._accounting.catch_up()
        client.reply(reply)
