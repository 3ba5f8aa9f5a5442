"""Connections from commands, on this host or relayed by another."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Generator
from functools import partial
from itertools import count

import msgspec

from torsion.daemon.user_lookup import UnknownUser, UserInfo, UserLookup
from torsion.model.settings import ApiToken
from torsion.pbs import errors
from torsion.protocol.framing import agreed_protocol, describe_mismatch
from torsion.protocol.replies import Lines, Problem, Reply, Retry, WaitResult
from torsion.protocol.requests import (
    AcceptAttach,
    AttachToJob,
    Change,
    Envelope,
    FollowEvents,
    GetAttributes,
    GetClusterInfo,
    GetSchedulerStatus,
    ListJobs,
    Momctl,
    Query,
    ReadOutput,
    Request,
    SearchJobs,
    TransferFiles,
    WaitForJob,
    WaitForRunChange,
)
from torsion.rules.admin import api_tokens
from torsion.rules.events import Caller
from torsion.rules.jobs.bulk_request import slice_id
from torsion.server.accounting import Accounting
from torsion.server.commit.pipeline import RELOADING, Pipeline
from torsion.server.net.authentication import Authenticator, Origin
from torsion.server.net.fair_queue import FairQueue
from torsion.server.net.stream_broker import StreamBroker, WaitingConnection
from torsion.server.queries import list_jobs
from torsion.server.queries.cluster_summary import ClusterInfo
from torsion.server.queries.router import HISTORY, AnswerNotReady, QueryRouter, QuerySteps
from torsion.server.utilisation_history import UtilisationHistory
from torsion.store.interface import StoreAway, StoreError

log = logging.getLogger(__name__)

_IDLE_LIMIT_S = 60.0
_WAIT_REPLY_S = 5.0
_FEW_CONNECTIONS = 16
_TOO_MANY = Retry("the server has too many of your requests to answer", reached=True)
_STILL_WORKING = Retry("the server is still working on it", reached=True, working=True)
_NOBODY = UnknownUser("the request came with no token")
_OfAUser = Change | Query | AttachToJob | TransferFiles | ReadOutput | Momctl
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_request = msgspec.msgpack.Decoder(Request).decode


class ClientConnection(WaitingConnection):
    def __init__(self, clients: "ClientConnections", number: int, origin: Origin | None) -> None:
        super().__init__()
        self.number = number
        self.active_at = time.monotonic()
        self.unanswered = False
        self.token: ApiToken | None = None  # That of its last request.
        self.faces_command = origin is None
        self._relayed = origin
        self._clients = clients

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.origin = self._relayed or Origin(self.peer()[1])
        self._clients.admit(self)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._clients.forget(self)

    def received(self, payload: bytes) -> None:
        if not payload:
            self.close()  # The relay says that the command has hung up.
        # One request at a time bounds what a client that never reads can make us hold.
        elif self.unanswered or self.has_unsent():
            self.garbled("a request came before the last one's reply was taken")
        else:
            self.unanswered, self.active_at = True, time.monotonic()
            self._clients.handle(self, _decode_envelope(payload))

    def garbled(self, cause: str) -> None:
        self.reply(Problem(*errors.BAD_REQUEST, cause))
        self.flush()
        super().garbled(cause)

    def reply(self, reply: Reply) -> None:
        self.unanswered = False
        self.send(reply)


class ClientConnections:
    def __init__(
        self,
        pipeline: Pipeline,
        directory: UserLookup,
        accounting: Accounting,
        switchboard: StreamBroker,
        trend: UtilisationHistory,
        most: int,
        terminate: Callable[[], None],
    ) -> None:
        self._pipeline = pipeline
        self._accounting = accounting
        self._switchboard = switchboard
        self._callers = Authenticator(pipeline, directory)
        inquiries = ClusterInfo(pipeline, trend, lambda: (len(self._connected), most))
        self._queries = QueryRouter(pipeline, inquiries, terminate)
        self._most = most
        self._numbers = count()
        self._connected: dict[int, ClientConnection] = {}
        self._per_user: Counter[int] = Counter()
        self._waiting: dict[
            ClientConnection,
            tuple[list_jobs.Awaited, Caller, WaitForJob | WaitForRunChange | FollowEvents],
        ] = {}
        self._waiters: dict[list_jobs.Awaited, set[ClientConnection]] = {}
        self._turns = FairQueue()
        self._lookups: set[asyncio.Task[None]] = set()
        # For requests that come without a Client.
        self._others: dict[int, Callable[[Reply], None]] = {}
        # What a token tells a host: the server's addresses, and its CA's fingerprint.
        self.directions: tuple[list[str], bytes] = ([], b"")

    def connection(self, origin: Origin | None = None) -> ClientConnection:
        return ClientConnection(self, next(self._numbers), origin)

    def expect_answer(self, take: Callable[[Reply], None]) -> int:
        self._others[number := next(self._numbers)] = take
        return number

    def admit(self, client: ClientConnection) -> None:
        shared = self._pipeline.engine.cluster.server.shared
        users_share = self._most // 2 if shared else self._most
        if problem := self._callers.why_refused(client.origin):
            client.reply(problem)
            client.close()
        elif len(self._connected) >= self._most or self._per_user[client.origin.uid] >= users_share:
            client.reply(Retry("the server has too many connections"))
            client.close()
        else:
            self._connected[client.number] = client
            self._per_user[client.origin.uid] += 1

    def forget(self, client: ClientConnection) -> None:
        if self._connected.pop(client.number, None):
            self._per_user[client.origin.uid] -= 1
            if not self._per_user[client.origin.uid]:
                del self._per_user[client.origin.uid]
        self._stop_waiting(client)

    def answer(self, number: int, reply: Reply) -> None:
        if client := self._connected.get(number):
            if client.unanswered:
                client.reply(reply)
        elif take := self._others.pop(number, None):
            take(reply)

    def finished(self, news: set[list_jobs.Awaited], *, history_grew: bool = False) -> None:
        for awaited in self._waiters.keys() & (news | {HISTORY} if history_grew else news):
            for client in list(self._waiters[awaited]):
                _, caller, request = self._waiting[client]
                if self._per_user[client.origin.uid] > _FEW_CONNECTIONS:
                    self._stop_waiting(client)
                    ask_again = partial(self._query, client, caller, request)
                    self._turns.add(caller.uid, ask_again, partial(client.reply, _TOO_MANY))
                else:
                    self._query(client, caller, request)

    async def serve_turns(self) -> None:
        await self._turns.serve(self._pipeline.lull)

    def tick(self) -> None:
        now = time.monotonic()
        for client in list(self._waiting):
            if now - client.active_at > _WAIT_REPLY_S:
                request = self._waiting[client][2]
                self._stop_waiting(client)
                client.reply(
                    Lines([], request.after)
                    if isinstance(request, FollowEvents)
                    else WaitResult(False)
                )
        self._reassure(now)
        for client in list(self._connected.values()):
            busy = client.unanswered or client.partner
            idle = not busy and now - client.active_at > _IDLE_LIMIT_S
            lapsed = client.partner and client.token and self._callers.has_lapsed(client.token)
            if idle or lapsed or self._callers.why_refused(client.origin):
                client.abort()

    def drop_all(self) -> None:
        """They ask again, and learn from the store what became of their requests."""
        for client in list(self._connected.values()):
            client.close()
            self.forget(client)
        while self._others:
            self._others.popitem()[1](RELOADING)

    def handle(self, client: ClientConnection, envelope: Envelope) -> None:
        if not self._pipeline.store.leads():
            client.reply(Retry("this server no longer leads"))
            return
        if not agreed_protocol(envelope.version, envelope.version):
            cause = describe_mismatch(envelope.version, envelope.version)
            client.reply(Problem(*errors.BAD_REQUEST, cause))
            return
        request, origin = _decode_request(envelope.request), client.origin
        if isinstance(request, AcceptAttach):
            self._switchboard.pick_up(client, origin, request)
            return
        if envelope.token == b"":
            self._dispatch(client, origin, _NOBODY, envelope.request_id, request)
            return
        if envelope.token:
            try:
                token = api_tokens.check(self._pipeline.engine.cluster, envelope.token, time.time())
            except errors.PbsError as error:
                client.reply(Problem(error.code, error.text, error.cause))
                return
            origin = Origin.of_token(token)
        client.token = origin.token
        if person := self._callers.known(origin):
            self._dispatch(client, origin, person, envelope.request_id, request)
        else:
            task = asyncio.create_task(self._look_up(client, origin, envelope.request_id, request))
            self._lookups.add(task)
            task.add_done_callback(self._lookups.discard)

    async def _look_up(
        self, client: ClientConnection, origin: Origin, request_id: bytes, request: _OfAUser
    ) -> None:
        person = await self._callers.find(origin)
        if client.number in self._connected:
            self._dispatch(client, origin, person, request_id, request)

    def _dispatch(
        self,
        client: ClientConnection,
        origin: Origin,
        person: UserInfo | UnknownUser,
        request_id: bytes,
        request: _OfAUser,
    ) -> None:
        def act() -> None:
            if client.number in self._connected:
                self._act(client, origin, person, request_id, request)

        floods = self._per_user[client.origin.uid] > _FEW_CONNECTIONS
        # A job's own tasks and files do not wait.
        if _is_bulky(request) or (floods and isinstance(request, Change | Query)):
            self._turns.add(origin.uid, act, partial(client.reply, _TOO_MANY))
        else:
            act()

    def _act(
        self,
        client: ClientConnection,
        origin: Origin,
        person: UserInfo | UnknownUser,
        request_id: bytes,
        request: _OfAUser,
    ) -> None:
        caller = self._callers.caller(origin, person)
        if problem := self._callers.why_refused(client.origin):
            client.reply(problem)
        elif origin.token and (refusal := _refusal_of_token(person, request)):
            client.reply(refusal)
        elif isinstance(request, Query):
            self._query(client, caller, request)
        elif isinstance(person, UnknownUser):
            # A running job outwaits a directory that is down.
            waits = person.temporary or isinstance(request, TransferFiles)
            retry = Retry(person.cause, reached=True)
            if not person.temporary and person is not _NOBODY:
                self._callers.note_stranger(origin, person)
            client.reply(retry if waits else Problem(*errors.BAD_USER, person.cause))
        elif person.expired and not isinstance(request, AttachToJob | TransferFiles):
            # A job that is running already may still start its tasks and deliver its files.
            client.reply(Problem(*errors.BAD_USER, person.expired))
        elif isinstance(request, Change):
            self._change(client, caller, request_id, request)
        else:
            self._switchboard.place(client, caller, request)

    def _change(
        self, client: ClientConnection, caller: Caller, request_id: bytes, request: Change
    ) -> None:
        pipeline = self._pipeline
        if pipeline.refusing:
            client.reply(self._while_refusing(caller, request_id))
        elif pipeline.spoiled or pipeline.faults.is_paused(caller.user, pipeline.now().uptime):
            client.reply(RELOADING)
        else:
            # If it meets a fault, the pipeline answers it once the state is read again.
            pipeline.feed(
                lambda engine, now: engine.ask(client.number, caller, request_id, request, now)
            )
            if pipeline.refusing:
                client.reply(Retry(pipeline.refusing))

    def _reassure(self, now: float) -> None:
        """Has the clients of long requests ask again, before they take the server to be stuck."""
        for bulk in self._pipeline.engine.cluster.bulk_requests:
            clients = [self._connected[each] for each in bulk.clients if each in self._connected]
            bulk.clients = []
            for client in clients:
                if now - client.active_at > _WAIT_REPLY_S:
                    client.reply(_STILL_WORKING)
                else:
                    bulk.clients.append(client.number)

    def _wait(
        self,
        client: ClientConnection,
        awaited: list_jobs.Awaited,
        caller: Caller,
        request: WaitForJob | WaitForRunChange | FollowEvents,
    ) -> None:
        self._waiting[client] = (awaited, caller, request)
        self._waiters.setdefault(awaited, set()).add(client)

    def _stop_waiting(self, client: ClientConnection) -> None:
        if waiting := self._waiting.pop(client, None):
            self._waiters[waiting[0]].discard(client)
            if not self._waiters[waiting[0]]:
                del self._waiters[waiting[0]]

    def _while_refusing(self, caller: Caller, request_id: bytes) -> Reply:
        """An id that an earlier commit gave out must still reach the client that retries for it."""
        if self._pipeline.store_is_away:
            return Retry(self._pipeline.refusing)
        try:
            answer = partial(self._pipeline.store.answer, caller.user)
            stored = answer(request_id) or answer(slice_id(request_id, 0))
        except StoreError:
            stored = b""
        if stored is None:
            return Problem(*errors.SYSTEM, self._pipeline.refusing)
        return Retry(self._pipeline.refusing)

    def _query(
        self,
        client: ClientConnection,
        caller: Caller,
        request: Query,
        steps: QuerySteps | None = None,
    ) -> None:
        """With `steps`, it goes on with a query that it began earlier."""
        engine = self._pipeline.engine
        self._stop_waiting(client)
        if client.number not in self._connected:
            return
        reply: Reply
        try:
            if caller.token and caller.token not in engine.cluster.api_tokens:
                raise errors.refusal(errors.BAD_TOKEN, "it has just been revoked")
            found = steps or self._queries.answer(caller, request, self.directions)
            if isinstance(found, AnswerNotReady):
                self._wait(client, found.awaited, caller, found.request)
                return
            if isinstance(found, Generator):
                next(found)
                next_step = partial(self._query, client, caller, request, found)
                self._turns.add(caller.uid, next_step, next_step)
                return
            reply = found
        except StopIteration as finished:
            reply = finished.value
        except errors.PbsError as error:
            reply = Problem(error.code, error.text, error.cause)
        except StoreAway as error:
            reply = Retry(str(error))
        except Exception as error:
            log.exception("a query failed")
            reply = Problem(*errors.SYSTEM, str(error))
        # Whoever has seen that a job is complete expects to find its record.
        self._accounting.catch_up()
        client.reply(reply)


def _refusal_of_token(person: UserInfo | UnknownUser, request: _OfAUser) -> Reply | None:
    if isinstance(person, UnknownUser):
        if person.temporary:
            return Retry(person.cause, reached=True)
        return Problem(*errors.BAD_TOKEN, person.cause)
    if person.expired:
        return Problem(*errors.BAD_TOKEN, person.expired)
    if isinstance(request, AttachToJob | TransferFiles):
        # These would run code on a node without that node's check of the account.
        return Problem(*errors.UNAUTHORIZED, "a token cannot start tasks or terminals in a job")
    return None


def _is_bulky(request: object) -> bool:
    if isinstance(request, GetSchedulerStatus | SearchJobs | GetClusterInfo | GetAttributes):
        return bool(request.resume)
    return isinstance(request, ListJobs) and request.resume != (0, 0)
