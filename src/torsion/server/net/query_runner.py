"""Running queries for clients, including those that take several steps or wait for news."""

import logging
import time
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

from torsion.pbs import errors
from torsion.protocol.replies import Lines, Problem, Reply, Retry, WaitResult
from torsion.protocol.requests import FollowEvents, Query
from torsion.rules.events import Caller
from torsion.server.accounting import Accounting
from torsion.server.commit.pipeline import Pipeline
from torsion.server.net.client_connections import MAX_SILENCE_S, ClientConnection, as_problem
from torsion.server.net.fair_queue import WAITED_TOO_LONG, FairQueue
from torsion.server.queries.router import AnswerNotReady, JoinDirections, QueryRouter, QuerySteps
from torsion.server.queries.wait import WaitKey
from torsion.store.interface import StoreAway

log = logging.getLogger(__name__)


class _Wait(NamedTuple):
    key: WaitKey
    caller: Caller
    request: Query


class QueryRunner:
    """Gets each query's answer from the router, and sends it to the client."""

    def __init__(
        self, pipeline: Pipeline, router: QueryRouter, accounting: Accounting, fair_queue: FairQueue
    ) -> None:
        self._pipeline = pipeline
        self._router = router
        self._accounting = accounting
        self._fair_queue = fair_queue
        self._waits: dict[ClientConnection, _Wait] = {}
        self._clients_by_key: dict[WaitKey, set[ClientConnection]] = {}
        self.join_directions: JoinDirections = ([], b"")  # A personal cluster has none.

    def run(
        self,
        client: ClientConnection,
        caller: Caller,
        request: Query,
        steps: QuerySteps | None = None,
    ) -> None:
        """Runs a query. With `steps`, it takes the next step of a query that has already begun."""
        self.stop_waiting(client)
        if not client.is_admitted:
            return
        reply: Reply
        try:
            if caller.token and caller.token not in self._pipeline.engine.cluster.api_tokens:
                raise errors.refusal(errors.BAD_TOKEN, "it has just been revoked")
            answer = steps or self._router.answer(caller, request, self.join_directions)
            if isinstance(answer, AnswerNotReady):
                self._waits[client] = _Wait(answer.key, caller, request)
                self._clients_by_key.setdefault(answer.key, set()).add(client)
                return
            if isinstance(answer, Generator):
                next(answer)  # After the last step, this raises StopIteration with the reply.
                next_step = partial(self.run, client, caller, request, answer)
                # A query that has begun is finished, however long it waits for its turns.
                self._fair_queue.add(caller.uid, next_step, on_timeout=next_step)
                return
            reply = answer
        except StopIteration as finished:
            reply = finished.value
        except errors.PbsError as error:
            reply = as_problem(error)
        except StoreAway as error:
            reply = Retry(str(error))
        except Exception as error:
            log.exception("a query failed")
            reply = Problem(*errors.SYSTEM, str(error))
        # A user who has seen that a job is complete expects to find its accounting record.
        self._accounting.catch_up()
        client.reply(reply)

    def wake(self, keys: set[WaitKey]) -> None:
        """Runs again the queries that wait for news of any of these."""
        for key in self._clients_by_key.keys() & keys:
            for client in list(self._clients_by_key[key]):
                _, caller, request = self._waits[client]
                if client.user_has_many_connections:
                    self.stop_waiting(client)
                    run_again = partial(self.run, client, caller, request)
                    refuse = partial(client.reply, WAITED_TOO_LONG)
                    self._fair_queue.add(caller.uid, run_again, refuse)
                else:
                    self.run(client, caller, request)

    def end_long_waits(self) -> None:
        """Tells the clients that have waited long that there is no news, so they ask again."""
        now = time.monotonic()
        for client, wait in list(self._waits.items()):
            if now - client.last_request_at <= MAX_SILENCE_S:
                continue
            self.stop_waiting(client)
            if isinstance(wait.request, FollowEvents):
                client.reply(Lines([], wait.request.after))
            else:
                client.reply(WaitResult(False))

    def stop_waiting(self, client: ClientConnection) -> None:
        if wait := self._waits.pop(client, None):
            clients = self._clients_by_key[wait.key]
            clients.discard(client)
            if not clients:
                del self._clients_by_key[wait.key]
