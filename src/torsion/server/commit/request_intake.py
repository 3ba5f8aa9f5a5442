"""Taking changing requests into the rules: each once only, and large ones a step at a time."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import msgpack

from torsion.pbs import errors
from torsion.protocol.replies import Problem, Reply, Retry
from torsion.protocol.requests import Change, Delete, JobChange, Submit, SubmitMany
from torsion.rules import dispatch
from torsion.rules.events import Caller, FinishedJobs, Now, RequestReceived
from torsion.rules.jobs.bulk_request import BulkProgress, BulkRequest
from torsion.rules.state import Cluster
from torsion.server.commit import rule_faults
from torsion.server.commit.latest_records import LatestRecords
from torsion.store.decoding import UNREADABLE
from torsion.store.interface import Store
from torsion.store.rows import rows_of

# Enough for a request that names one job.
_STEPS_AT_ONCE = 2
_MOST_BULK_REQUESTS_PER_USER = 16
_TOO_MANY = Retry("the server is still working on your other requests", reached=True, working=True)
_ANSWER_LOST = Problem(
    *errors.SYSTEM,
    "this request was made before, and its stored answer is damaged; see qstat for its effect",
)


class RequestIntake:
    def __init__(self, store: Store, cluster: Cluster, latest: LatestRecords) -> None:
        self._store, self._cluster, self._latest = store, cluster, latest
        # After a fault that any request in its batch may have caused, each is checked by itself.
        self.checks_each = False
        self._in_hand: RequestReceived | BulkRequest | None = None

    def ask(
        self, client: int, caller: Caller, request_id: bytes, request: Change, now: Now
    ) -> None:
        dispatch.set_time(self._cluster, now)
        if (earlier := self._earlier_reply(caller, request_id)) is not None:
            self._reply(client, earlier)
        elif refusal := dispatch.demand_for_filter(self._cluster, request):
            self._reply(client, refusal)
        elif isinstance(request, JobChange | SubmitMany):
            self._begin(client, caller, request_id, request)
        else:
            self._in_hand = event = RequestReceived(
                client, caller, request_id, request, FinishedJobs()
            )
            self._recall(request, event.recalled)
            dispatch.apply(self._cluster, event, now)
            self._finish_step()

    def work(self, now: Now, has_time: Callable[[], bool]) -> None:
        """Gets on with the large requests, and notes in the batch how far they have got."""
        cluster = self._cluster
        dispatch.set_time(cluster, now)
        while cluster.bulk_requests and has_time():
            self._step(dispatch.next_bulk_request(cluster))
        dispatch.store_bulk_progress(cluster)

    def request_in_hand(self) -> rule_faults.RequestSource | None:
        """The one that raised, if any did."""
        match self._in_hand:
            case RequestReceived(client=client, caller=caller):
                return rule_faults.RequestSource(caller.user, [client])
            case BulkRequest() as bulk:
                deleting = bulk.job_in_hand if isinstance(bulk.request, Delete) else None
                return rule_faults.RequestSource(
                    bulk.caller.user, bulk.clients, bulk.is_partly_stored, deleting
                )
        return None

    def _earlier_reply(self, caller: Caller, request_id: bytes) -> Reply | None:
        if (stored := self._latest.answer(caller.user, request_id)) is None:
            return None
        with suppress(*UNREADABLE):
            reply: Reply = msgpack.decode(stored, type=Reply)
            return reply
        return _ANSWER_LOST

    def _reply(self, client: int, reply: Reply) -> None:
        """It waits for the commit like any other, for the first answer may not be committed yet."""
        dispatch.send_reply(self._cluster, client, reply)

    def _begin(
        self, client: int, caller: Caller, request_id: bytes, request: JobChange | SubmitMany
    ) -> None:
        unfinished = self._cluster.bulk_requests.of(caller.user)
        for bulk in unfinished:
            if bulk.request_id == request_id:
                bulk.clients.append(client)
                return
        if len(unfinished) >= _MOST_BULK_REQUESTS_PER_USER:
            self._reply(client, _TOO_MANY)
            return
        bulk = BulkRequest(caller, request_id, request, self._cluster.server.next_job_number)
        try:
            while (stored := self._latest.answer(caller.user, bulk.next_slice_id)) is not None:
                bulk.resume_after(msgpack.decode(stored, type=BulkProgress))
        except UNREADABLE:
            self._reply(client, _ANSWER_LOST)
            return
        bulk.clients.append(client)
        dispatch.begin_bulk_request(self._cluster, bulk)
        for _ in range(_STEPS_AT_ONCE):
            if not self._step(bulk):
                break

    def _step(self, bulk: BulkRequest) -> bool:
        """Returns whether the request has more steps."""
        self._in_hand = bulk
        if bulk.next_part is not None:
            bulk.recalled.clear()
            self._recall(bulk.next_part, bulk.recalled)
        has_more = dispatch.take_step(self._cluster, bulk)
        self._finish_step()
        return has_more

    def _recall(self, request: Change, recalled: FinishedJobs) -> None:
        if isinstance(request, Submit | SubmitMany):
            recalled.failure = self._store.shortage()
        self._latest.recall(request, recalled)

    def _finish_step(self) -> None:
        if self.checks_each:
            rows_of(self._cluster.changes)  # It raises if they cannot be stored.
        self._in_hand = None
