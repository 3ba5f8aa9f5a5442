"""Deciding what happens to each request from a client.

`protocol/requests.py` sorts the requests into three unions, and each union takes its own path:

- A `Change` goes through the commit pipeline to the rules, and is answered once it is committed.
- A `Query` changes nothing, and is answered by the module that `queries/router.py` names.
- A `BrokeredRequest` needs a process on another host, and goes to `stream_broker.py`.

To add a request, define it in `protocol/requests.py`, and add it to one of those unions. Then give
it a case in `rules/dispatch.py` if it is a change, or in `queries/router.py` if it is a query. This
module needs no edit for either.
"""

import asyncio
import time

import msgspec

from torsion.daemon.user_lookup import UnknownUser, UserInfo
from torsion.pbs import errors
from torsion.protocol.framing import agreed_protocol, describe_mismatch
from torsion.protocol.replies import Problem, Reply, Retry
from torsion.protocol.requests import (
    AcceptAttach,
    AttachToJob,
    Change,
    Envelope,
    GetAttributes,
    GetClusterInfo,
    GetSchedulerStatus,
    ListJobs,
    ListResults,
    ListRows,
    Momctl,
    Query,
    ReadOutput,
    Request,
    SearchJobs,
    TransferFiles,
)
from torsion.rules.admin import api_tokens
from torsion.rules.events import Caller
from torsion.rules.jobs.bulk_request import slice_id
from torsion.server.commit.pipeline import RELOADING, Pipeline
from torsion.server.net.authentication import Authenticator, Origin
from torsion.server.net.client_connections import ClientConnection, as_problem
from torsion.server.net.fair_queue import WAITED_TOO_LONG, FairQueue
from torsion.server.net.query_runner import QueryRunner
from torsion.server.net.stream_broker import StreamBroker
from torsion.store.interface import StoreError

_NO_TOKEN = UnknownUser("the request came with no token")
# Every request except `AcceptAttach`, which is authorised by its ticket.
_UserRequest = Change | Query | AttachToJob | TransferFiles | ReadOutput | Momctl
_PagedByNumber = (
    GetSchedulerStatus | SearchJobs | GetClusterInfo | GetAttributes | ListResults | ListRows
)

_decode_request = msgspec.msgpack.Decoder(Request).decode


class RequestDispatcher:
    """Identifies the sender of a request, checks that they may be served, and passes it on."""

    def __init__(
        self,
        pipeline: Pipeline,
        authenticator: Authenticator,
        queries: QueryRunner,
        broker: StreamBroker,
        fair_queue: FairQueue,
    ) -> None:
        self._pipeline = pipeline
        self._authenticator = authenticator
        self._queries = queries
        self._broker = broker
        self._fair_queue = fair_queue
        self._lookups: set[asyncio.Task[None]] = set()  # This keeps the tasks alive.

    def handle(self, client: ClientConnection, envelope: Envelope) -> None:
        """Decodes a request that has just arrived, and finds out which user sent it."""
        if not self._pipeline.store.leads():
            client.reply(Retry("this server no longer leads"))
            return
        if not agreed_protocol(envelope.version, envelope.version):
            cause = describe_mismatch(envelope.version, envelope.version)
            client.reply(Problem(*errors.BAD_REQUEST, cause))
            return
        request = _decode_request(envelope.request)
        request_id = envelope.request_id
        origin = client.origin
        if isinstance(request, AcceptAttach):
            self._broker.accept(client, request)
            return
        if envelope.token == b"":
            # The web process sends an empty token for a visitor, who must not get its rights.
            self._dispatch_or_queue(client, origin, _NO_TOKEN, request_id, request)
            return
        if envelope.token:
            try:
                token = api_tokens.check(self._pipeline.engine.cluster, envelope.token, time.time())
            except errors.PbsError as error:
                client.reply(as_problem(error))
                return
            origin = Origin.from_token(token)
        client.token = origin.token
        if user_info := self._authenticator.cached_user(origin):
            self._dispatch_or_queue(client, origin, user_info, request_id, request)
        else:
            task = asyncio.create_task(self._look_up_user(client, origin, request_id, request))
            self._lookups.add(task)
            task.add_done_callback(self._lookups.discard)

    async def _look_up_user(
        self, client: ClientConnection, origin: Origin, request_id: bytes, request: _UserRequest
    ) -> None:
        user_info = await self._authenticator.look_up_user(origin)
        if client.is_admitted:
            self._dispatch_or_queue(client, origin, user_info, request_id, request)

    def _dispatch_or_queue(
        self,
        client: ClientConnection,
        origin: Origin,
        user_info: UserInfo | UnknownUser,
        request_id: bytes,
        request: _UserRequest,
    ) -> None:
        def dispatch() -> None:
            if client.is_admitted:
                self._dispatch(client, origin, user_info, request_id, request)

        # Brokered requests are never queued, because a running job's tasks and files need them.
        is_from_heavy_user = client.user_has_many_connections and isinstance(
            request, Change | Query
        )
        if is_from_heavy_user or _is_later_page(request):
            self._fair_queue.add(origin.uid, dispatch, lambda: client.reply(WAITED_TOO_LONG))
        else:
            dispatch()

    def _dispatch(
        self,
        client: ClientConnection,
        origin: Origin,
        user_info: UserInfo | UnknownUser,
        request_id: bytes,
        request: _UserRequest,
    ) -> None:
        caller = self._authenticator.caller(origin, user_info)
        if problem := self._authenticator.refusal_for(client.origin):
            client.reply(problem)
        elif origin.token and (refusal := _refusal_for_token(user_info, request)):
            client.reply(refusal)
        elif isinstance(request, Query):
            # Queries are open even to unknown users and to expired accounts.
            self._queries.run(client, caller, request)
        elif isinstance(user_info, UnknownUser):
            self._refuse_unknown_user(client, origin, user_info, request)
        elif user_info.expired and not isinstance(request, AttachToJob | TransferFiles):
            # The exception lets a job that is already running start tasks and deliver its files.
            client.reply(Problem(*errors.BAD_USER, user_info.expired))
        elif isinstance(request, Change):
            self._pass_to_rules(client, caller, request_id, request)
        else:
            self._broker.handle(client, caller, request)

    def _refuse_unknown_user(
        self, client: ClientConnection, origin: Origin, unknown: UnknownUser, request: _UserRequest
    ) -> None:
        if not unknown.temporary and unknown is not _NO_TOKEN:
            self._authenticator.note_unknown_user(origin, unknown)
        # A job's file transfer always retries, so that it outlasts an outage of the user database.
        if unknown.temporary or isinstance(request, TransferFiles):
            client.reply(Retry(unknown.cause, reached=True))
        else:
            client.reply(Problem(*errors.BAD_USER, unknown.cause))

    def _pass_to_rules(
        self, client: ClientConnection, caller: Caller, request_id: bytes, request: Change
    ) -> None:
        """Adds a change to the open batch. Its reply is sent once that batch is committed."""
        pipeline = self._pipeline
        if pipeline.refusal_reason:
            client.reply(self._reply_while_unwritable(caller, request_id))
        elif pipeline.is_stopped_or_reloading or self._is_paused(caller):
            client.reply(RELOADING)
        else:
            # If the rules raise, the pipeline replies once it has loaded the state again.
            pipeline.run_step(
                lambda engine, now: engine.take_request(
                    client.number, caller, request_id, request, now
                )
            )
            if pipeline.refusal_reason:
                client.reply(Retry(pipeline.refusal_reason))

    def _is_paused(self, caller: Caller) -> bool:
        return self._pipeline.faults.is_user_paused(caller.user, self._pipeline.now().uptime)

    def _reply_while_unwritable(self, caller: Caller, request_id: bytes) -> Reply:
        """Refuses a change for good only if it is certain that no part of it was committed.

        Otherwise the client must keep retrying, because it may have a job id to learn.
        """
        store = self._pipeline.store
        reason = self._pipeline.refusal_reason
        if self._pipeline.store_is_unavailable:
            return Retry(reason)
        try:
            stored = store.answer(caller.user, request_id)
            if not stored:
                stored = store.answer(caller.user, slice_id(request_id, 0))
        except StoreError:
            return Retry(reason)
        return Problem(*errors.SYSTEM, reason) if stored is None else Retry(reason)


def _refusal_for_token(user_info: UserInfo | UnknownUser, request: _UserRequest) -> Reply | None:
    """Returns why a request that came with a valid API token is refused, or else None."""
    if isinstance(user_info, UnknownUser):
        if user_info.temporary:
            return Retry(user_info.cause, reached=True)
        return Problem(*errors.BAD_TOKEN, user_info.cause)
    if user_info.expired:
        return Problem(*errors.BAD_TOKEN, user_info.expired)
    if isinstance(request, AttachToJob | TransferFiles):
        # These would run code on a node without that node's check of the account.
        return Problem(*errors.UNAUTHORIZED, "a token cannot start tasks or terminals in a job")
    return None


def _is_later_page(request: _UserRequest) -> bool:
    """Whether the request continues a long listing, which should not delay other requests."""
    if isinstance(request, _PagedByNumber):
        return bool(request.resume)
    return isinstance(request, ListJobs) and request.resume != (0, 0)
