"""The record of a request that may touch many jobs, and of how far the server has got with it.

Such a request is carried out in steps, over as many commits as it takes. It consists of numbered
items, such as one for each job id. Each commit also stores a slice, which lists the items that were
done since the commit before. So if the server crashes and the client asks again, the request goes
on where it stopped, and its reply covers everything that was done. `bulk_steps` has the steps.
"""

from collections import OrderedDict, deque
from collections.abc import Generator, Iterator

from msgspec import Struct

from torsion.model.job import Dependency, Job
from torsion.model.ranges import Ranges
from torsion.protocol.replies import Done, Reply, SubmitResults
from torsion.protocol.requests import Change, JobChange, SubmitMany
from torsion.rules import permissions
from torsion.rules.events import Caller, StoredRecords

# A generator that takes one step each time it is resumed, and finally returns the reply. Before
# each step, it yields the portion of the request whose records that step needs from the store.
Steps = Generator[Change | None, None, Reply]


class BulkProgress(Struct, array_like=True):
    """One slice: what a commit stores about a request that is not finished."""

    first_later_job: int
    fingerprint: bytes
    results: dict[int, Done | SubmitResults | None]


class BulkRequest:
    """An unfinished request that changes or submits many jobs."""

    def __init__(
        self, caller: Caller, request_id: bytes, request: JobChange | SubmitMany, next_job: int
    ) -> None:
        self.caller = caller
        self.request_id = request_id
        self.request = request
        self.clients: list[int] = []  # The clients that are waiting for the reply.
        self.first_later_job = next_job  # `all` leaves out the jobs that came after the request.
        self.fingerprint = request.fingerprint if isinstance(request, SubmitMany) else b""
        # The result of each item that is done. None means that there is nothing to report.
        self.results: dict[int, Done | SubmitResults | None] = {}
        self.steps: Steps | None = None
        self.next_part: Change | None = None  # What `steps` last yielded.
        self.stored = StoredRecords()  # The records that were read for the current step.
        self.current_job: int | None = None  # The number of the job that was changed last.
        # The dependencies that were decided meanwhile, for jobs that the request may yet change.
        self.postponed: dict[Dependency, bool] = {}
        self.postponed_ends: list[tuple[Job, Ranges]] = []  # The same, for `aftercorr`.
        self._unstored_results: dict[int, Done | SubmitResults | None] = {}
        self._slice_count = 0

    @property
    def is_partly_stored(self) -> bool:
        return self._slice_count > 0

    @property
    def next_slice_id(self) -> bytes:
        return slice_id(self.request_id, self._slice_count)

    def note_done(self, item: int, result: Done | SubmitResults | None) -> None:
        self.results[item] = result
        self._unstored_results[item] = result

    def take_slice(self) -> tuple[bytes, BulkProgress] | None:
        """Returns an id and the slice to store under it, or None if there is nothing new."""
        if self.is_partly_stored and not self._unstored_results:
            return None
        stored_as = self.next_slice_id
        progress = BulkProgress(self.first_later_job, self.fingerprint, self._unstored_results)
        self._unstored_results = {}
        self._slice_count += 1
        return stored_as, progress

    def resume_after(self, stored: BulkProgress) -> None:
        """Takes in a slice that was stored during an earlier attempt at the request."""
        self.first_later_job = stored.first_later_job
        self.fingerprint = stored.fingerprint
        self.results |= stored.results
        self._slice_count += 1


def slice_id(request_id: bytes, index: int) -> bytes:
    return b"%b/slice %d" % (request_id, index)


class BulkRequests:
    """The unfinished bulk requests. Users take turns, and so do each user's requests."""

    def __init__(self) -> None:
        self._by_user: OrderedDict[str, deque[BulkRequest]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_user)

    def __iter__(self) -> Iterator[BulkRequest]:
        for requests in self._by_user.values():
            yield from requests

    def of(self, user: str) -> deque[BulkRequest]:
        return self._by_user.get(user) or deque()

    def that_may_change(self, job: Job) -> BulkRequest | None:
        """Returns an unfinished request that may yet change the job.

        News of the job's dependencies must wait for that request. `qdel A B` must not start B, or
        end it, merely because the request got to A first.
        """
        for bulk in self:
            if not isinstance(bulk.request, SubmitMany) and permissions.may_change(
                bulk.caller, job
            ):
                return bulk
        return None

    def add(self, request: BulkRequest) -> None:
        self._by_user.setdefault(request.caller.user, deque()).append(request)

    def remove(self, request: BulkRequest) -> None:
        requests = self._by_user[request.caller.user]
        requests.remove(request)
        if not requests:
            del self._by_user[request.caller.user]

    def next_in_turn(self) -> BulkRequest:
        """Returns the request whose turn it is, and moves that request and its user to the back."""
        user, requests = next(iter(self._by_user.items()))
        self._by_user.move_to_end(user)
        requests.rotate(-1)
        return requests[-1]
