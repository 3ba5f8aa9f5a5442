"""A request that may touch many jobs, and how far the server has got with it.

It is carried out in steps, over as many commits as it takes. Each of those commits also stores
which of the request's items are done. So if the server crashes and the client asks again, the
request goes on where it stopped, and its reply covers all that was done.
"""

from collections import OrderedDict, deque
from collections.abc import Generator, Iterator

from msgspec import Struct

from torsion.model.job import Dependency
from torsion.protocol.replies import Done, Reply, SubmitResults
from torsion.protocol.requests import Change, JobChange, SubmitMany
from torsion.rules.events import Caller, FinishedJobs

# Before each step it yields the part of the request whose records that step needs from the store.
Steps = Generator[Change | None, None, Reply]


class BulkProgress(Struct, array_like=True):
    """What one commit stores about a request that is not finished."""

    first_later_job: int
    fingerprint: bytes
    results: dict[int, Done | SubmitResults | None]


class BulkRequest:
    def __init__(
        self, caller: Caller, request_id: bytes, request: JobChange | SubmitMany, next_job: int
    ) -> None:
        self.caller, self.request_id, self.request = caller, request_id, request
        self.clients: list[int] = []
        self.first_later_job = next_job  # `all` leaves out the jobs that came after the request.
        self.fingerprint = request.fingerprint if isinstance(request, SubmitMany) else b""
        # By item. None for one that is done, and of which there is nothing to say.
        self.results: dict[int, Done | SubmitResults | None] = {}
        self.steps: Steps | None = None
        self.next_part: Change | None = None
        self.recalled = FinishedJobs()  # For the step that is being taken.
        self.job_in_hand: int | None = None
        # Dependencies that were decided meanwhile, for jobs that the request may yet change.
        self.postponed: dict[Dependency, bool] = {}
        self._unstored: dict[int, Done | SubmitResults | None] = {}
        self._slices = 0

    @property
    def is_partly_stored(self) -> bool:
        return self._slices > 0

    @property
    def next_slice_id(self) -> bytes:
        return slice_id(self.request_id, self._slices)

    def note_done(self, item: int, result: Done | SubmitResults | None) -> None:
        self.results[item] = self._unstored[item] = result

    def take_slice(self) -> tuple[bytes, BulkProgress] | None:
        """What has been done since the last commit, and the id to store that under."""
        if not self._unstored and self._slices:
            return None
        stored_as, results = self.next_slice_id, self._unstored
        self._unstored, self._slices = {}, self._slices + 1
        return stored_as, BulkProgress(self.first_later_job, self.fingerprint, results)

    def resume_after(self, stored: BulkProgress) -> None:
        self.first_later_job, self.fingerprint = stored.first_later_job, stored.fingerprint
        self.results |= stored.results
        self._slices += 1


def slice_id(request_id: bytes, index: int) -> bytes:
    return b"%b/slice %d" % (request_id, index)


class BulkRequests:
    """Those that are unfinished. Users take turns, and so do each user's requests."""

    def __init__(self) -> None:
        self._by_user: OrderedDict[str, deque[BulkRequest]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_user)

    def __iter__(self) -> Iterator[BulkRequest]:
        for requests in self._by_user.values():
            yield from requests

    def of(self, user: str) -> deque[BulkRequest]:
        return self._by_user.get(user) or deque()

    def add(self, request: BulkRequest) -> None:
        self._by_user.setdefault(request.caller.user, deque()).append(request)

    def remove(self, request: BulkRequest) -> None:
        requests = self._by_user[request.caller.user]
        requests.remove(request)
        if not requests:
            del self._by_user[request.caller.user]

    def next_in_turn(self) -> BulkRequest:
        user, requests = next(iter(self._by_user.items()))
        self._by_user.move_to_end(user)
        requests.rotate(-1)
        return requests[-1]
