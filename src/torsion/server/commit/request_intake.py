"""Passing requests that change something to the rules.

Each request takes effect only once. Its reply is stored with its changes, under an id that the
client chose, and a repeat of the request gets that reply. A request that may concern many jobs is
a bulk request, which is carried out one step at a time, over as many batches as it needs.
"""

from collections.abc import Callable

from msgspec import msgpack

from torsion.pbs import errors
from torsion.protocol.replies import Problem, Reply, Retry
from torsion.protocol.requests import (
    Change,
    Delete,
    JobChange,
    Resubmit,
    Submit,
    SubmitMany,
    UploadRows,
)
from torsion.rules import dispatch
from torsion.rules.events import Caller, Now, RequestReceived, StoredRecords
from torsion.rules.jobs.bulk_request import BulkProgress, BulkRequest
from torsion.rules.state import Cluster
from torsion.server.commit import rule_faults
from torsion.server.commit.latest_records import LatestRecords
from torsion.store.decoding import UNREADABLE
from torsion.store.interface import Store
from torsion.store.rows import rows_of

# These steps are taken as soon as a bulk request arrives. They finish a request for one job.
_IMMEDIATE_STEPS = 2
_MAX_BULK_REQUESTS_PER_USER = 16
_TOO_MANY = Retry("the server is still working on your other requests", reached=True, working=True)
_ANSWER_DAMAGED = Problem(
    *errors.SYSTEM,
    "this request was made before, and its stored answer is damaged; see qstat for its effect",
)


class RequestIntake:
    """Filters out repeated requests, loads the records that a request needs, and applies it."""

    def __init__(self, store: Store, cluster: Cluster, latest: LatestRecords) -> None:
        self._store = store
        self._cluster = cluster
        self._latest = latest
        # After a fault that any request in its batch may have caused, the changes are test-encoded
        # after each request, which singles out a request that cannot be stored.
        self.checks_each_request = False
        self._current: RequestReceived | BulkRequest | None = None

    def take(
        self, client: int, caller: Caller, request_id: bytes, request: Change, now: Now
    ) -> None:
        """Takes in one request. Even a stored reply is sent only after the next commit.

        That is because the batch that holds the first reply may not be committed yet.
        """
        cluster = self._cluster
        dispatch.set_time(cluster, now)
        if (earlier_reply := self._earlier_reply(caller, request_id)) is not None:
            dispatch.send_reply(cluster, client, earlier_reply)
        elif refusal := dispatch.demand_for_filter(cluster, request):
            dispatch.send_reply(cluster, client, refusal)
        elif isinstance(request, JobChange | SubmitMany):
            self._begin_bulk_request(client, caller, request_id, request)
        else:
            event = RequestReceived(client, caller, request_id, request, StoredRecords())
            self._current = event
            self._load_records(caller, request, event.stored)
            dispatch.apply(cluster, event, now)
            self._finish_step()

    def continue_bulk_requests(self, now: Now, has_time: Callable[[], bool]) -> None:
        """Works on the bulk requests, and records in the open batch how far they have got."""
        cluster = self._cluster
        dispatch.set_time(cluster, now)
        while cluster.bulk_requests and has_time():
            self._take_bulk_step(dispatch.next_bulk_request(cluster))
        dispatch.store_bulk_progress(cluster)

    def current_request(self) -> rule_faults.RequestSource | None:
        """After an exception, returns the request that raised it, if a request did."""
        match self._current:
            case RequestReceived(client=client, caller=caller):
                return rule_faults.RequestSource(caller.user, [client])
            case BulkRequest() as bulk:
                deleting = bulk.current_job if isinstance(bulk.request, Delete) else None
                return rule_faults.RequestSource(
                    bulk.caller.user, bulk.clients, bulk.is_partly_stored, deleting
                )
        return None

    def _earlier_reply(self, caller: Caller, request_id: bytes) -> Reply | None:
        encoded = self._latest.answer(caller.user, request_id)
        if encoded is None:
            return None
        try:
            reply: Reply = msgpack.decode(encoded, type=Reply)
        except UNREADABLE:
            return _ANSWER_DAMAGED
        return reply

    def _begin_bulk_request(
        self, client: int, caller: Caller, request_id: bytes, request: JobChange | SubmitMany
    ) -> None:
        cluster = self._cluster
        unfinished = cluster.bulk_requests.of(caller.user)
        for bulk in unfinished:
            if bulk.request_id == request_id:
                bulk.clients.append(client)
                return
        if len(unfinished) >= _MAX_BULK_REQUESTS_PER_USER:
            dispatch.send_reply(cluster, client, _TOO_MANY)
            return
        bulk = BulkRequest(caller, request_id, request, cluster.server.next_job_number)
        try:
            # Part of the request may have been committed before the server restarted.
            while (progress := self._latest.answer(caller.user, bulk.next_slice_id)) is not None:
                bulk.resume_after(msgpack.decode(progress, type=BulkProgress))
        except UNREADABLE:
            dispatch.send_reply(cluster, client, _ANSWER_DAMAGED)
            return
        bulk.clients.append(client)
        dispatch.begin_bulk_request(cluster, bulk)
        for _ in range(_IMMEDIATE_STEPS):
            if not self._take_bulk_step(bulk):
                break

    def _take_bulk_step(self, bulk: BulkRequest) -> bool:
        """Takes one step of a bulk request, and returns whether it has more steps."""
        self._current = bulk
        if bulk.next_part is not None:
            bulk.stored.clear()
            self._load_records(bulk.caller, bulk.next_part, bulk.stored)
        has_more = dispatch.take_step(self._cluster, bulk)
        self._finish_step()
        return has_more

    def _load_records(self, caller: Caller, request: Change, stored: StoredRecords) -> None:
        if isinstance(request, Submit | SubmitMany | UploadRows | Resubmit):
            stored.failure = self._store.shortage()
        self._latest.load_for_request(caller.user, request, stored)

    def _finish_step(self) -> None:
        if self.checks_each_request:
            rows_of(self._cluster.changes)  # This raises if the changes cannot be stored.
        self._current = None
