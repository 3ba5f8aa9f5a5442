"""Deciding what to do about an exception in the server's rules, so that it cannot recur for ever.

An exception may leave memory half changed, so the server always loads its state again. What else
happens depends on what the rules were working on:

- A request is refused, and its user's other changes must wait for a moment.
- A job is set aside at its second fault, and its runs are given up at its third.
- A host whose messages keep failing is refused for a while.
- If scheduling keeps failing, it is turned off.
- If anything else keeps failing, the server stops.
"""

import traceback
from collections import Counter, deque
from types import FrameType
from typing import NamedTuple, assert_never

from torsion.model.damage import Damage
from torsion.model.job import Job
from torsion.model.run import Run
from torsion.rules.load_state import FAULTS_TO_END
from torsion.rules.tables.runs import LiveRun, RunPart

# A source keeps failing if it has this many faults within this time.
_REPEATED_FAULTS = 3
_REPEAT_WINDOW_S = 600.0
# A user who repeats a failing request gets at most a tenth of the server's time for the reloads.
_PAUSE_PER_RELOAD_TIME = 10
_SUSPECT_REQUESTS_FOR_S = 10.0
# If the rules fail on more running jobs than this, the jobs are not the cause.
_MAX_JOBS_ENDED = 3


class RequestSource(NamedTuple):
    """The rules were working on a user's request."""

    user: str
    clients: list[int]
    is_partly_done: bool = False
    deleting: int | None = None  # The number of the job that the request was deleting just then.


class HostSource(NamedTuple):
    """The rules were working on a message from a host."""

    name: str


class SchedulerSource:
    """The rules were scheduling or routing jobs."""


# None stands for the server's own work, such as checking timeouts.
FaultSource = RequestSource | HostSource | SchedulerSource | None


class RuleFaults:
    """The faults since the server started, and what follows from them. All times are uptimes."""

    def __init__(self) -> None:
        self.stops_scheduling = False  # It is true until turning scheduling off is committed.
        self.stops_pruning = False  # Pruning has hit a damaged page.
        self.stops_server = False
        self._faults_by_job: Counter[int] = Counter()
        self._unhandled_jobs: set[int] = set()
        self._ended_job_count = 0
        self._suspects_requests_until = 0.0
        self._users_paused_until: dict[str, float] = {}
        self._hosts_refused_until: dict[str, float] = {}
        self._recent_fault_times: dict[str, deque[float]] = {}

    def note(
        self, error: Exception, source: FaultSource, now: float, *, has_requests: bool
    ) -> Damage:
        """Decides what to blame for a fault, and returns a record of it for `torsion doctor`.

        `has_requests` says that the lost batch held requests, any of which may be the cause.
        """
        number = job_at_fault(error)
        may_be_a_request = has_requests and not isinstance(source, HostSource)
        if isinstance(source, RequestSource):
            # Only a job's deletion counts against the job. Otherwise users could harm others' jobs.
            if number is not None and number == source.deleting:
                self._blame_job(number)
        elif may_be_a_request and not self.suspects_requests(now):
            self._suspects_requests_until = now + _SUSPECT_REQUESTS_FOR_S
        elif number is not None and self._may_blame_job(number):
            self._blame_job(number)
        else:
            self._blame_source(source, now)
        cause = traceback.format_exception_only(error)[-1].strip()[:200]
        return Damage("fault", _describe(source), cause)

    def unhandled_job_faults(self) -> dict[int, int]:
        """Returns the fault count of each job that has been blamed since the last commit."""
        return {number: self._faults_by_job[number] for number in self._unhandled_jobs}

    def note_commit(self) -> None:
        self._unhandled_jobs.clear()
        self.stops_scheduling = False

    def suspects_requests(self, now: float) -> bool:
        """Whether a recent fault may have been caused by a request that is not yet identified."""
        return now < self._suspects_requests_until

    def pause_user(self, user: str, now: float, reload_s: float) -> None:
        self._users_paused_until[user] = now + _PAUSE_PER_RELOAD_TIME * reload_s

    def is_user_paused(self, user: str, now: float) -> bool:
        return now < self._users_paused_until.get(user, 0)

    def is_host_refused(self, host: str, now: float) -> bool:
        return now < self._hosts_refused_until.get(host, 0)

    def _may_blame_job(self, number: int) -> bool:
        fault_count = self._faults_by_job[number] + 1
        if fault_count == FAULTS_TO_END:
            return self._ended_job_count < _MAX_JOBS_ENDED
        return fault_count < FAULTS_TO_END

    def _blame_job(self, number: int) -> None:
        self._faults_by_job[number] += 1
        if self._faults_by_job[number] == FAULTS_TO_END:
            self._ended_job_count += 1
        self._unhandled_jobs.add(number)

    def _blame_source(self, source: FaultSource, now: float) -> None:
        """Counts a fault against its source, and stops that source if it keeps failing."""
        key = _describe(source)
        times = self._recent_fault_times.setdefault(key, deque(maxlen=_REPEATED_FAULTS))
        times.append(now)
        if len(times) < _REPEATED_FAULTS or now - times[0] >= _REPEAT_WINDOW_S:
            return
        if isinstance(source, HostSource):
            self._hosts_refused_until[source.name] = now + _REPEAT_WINDOW_S
        elif isinstance(source, SchedulerSource):
            self.stops_scheduling = True
        else:
            self.stops_server = True


def job_at_fault(error: Exception) -> int | None:
    """Returns the number of the job that the innermost rule was handling when it raised.

    The job is found among the local variables in the traceback. So no rule has to say what it is
    working on, and new rules are covered too.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if (number := _first_job_in(frame)) is not None:
            return number
    return None


def _first_job_in(frame: FrameType) -> int | None:
    for value in frame.f_locals.values():
        if isinstance(value, RunPart):
            value = value.live
        if isinstance(value, LiveRun):
            value = value.record
        if isinstance(value, Job | Run):
            return value.number
    return None


def _describe(source: FaultSource) -> str:
    match source:
        case RequestSource():
            return f"in a request of {source.user}"
        case HostSource():
            return f"in a message from {source.name}"
        case SchedulerSource():
            return "while scheduling"
        case None:
            return "in its own work"
        case _:
            assert_never(source)
