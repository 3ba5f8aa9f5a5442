"""Deciding what an exception in the server's rules costs, so that it cannot happen for ever.

Memory may be half changed after one, so the server always reads its state again. What else is done
depends on what the rules were working on:

- A request is refused, and its user's other changes wait for a moment.
- A job is set aside at its second fault, and its runs are given up at its third.
- A host whose messages keep failing is turned away for a while.
- If scheduling keeps failing, it is turned off. If anything else does, the server stops.
"""

import traceback
from collections import Counter, deque
from types import FrameType
from typing import NamedTuple

from torsion.model.damage import Damage
from torsion.model.job import Job
from torsion.model.run import Run
from torsion.rules.load_state import FAULTS_TO_END
from torsion.rules.tables.runs import LiveRun, RunPart

_REPEATS, _WITHIN_S = 3, 600.0
# A user who repeats a failing request gets at most a tenth of the server's time for its reloads.
_PAUSE_PER_RELOAD = 10
_SUSPECT_REQUESTS_FOR_S = 10.0
# If the rules fail on more running jobs than this, the jobs are not the cause.
_MOST_ENDED = 3


class RequestSource(NamedTuple):
    user: str
    clients: list[int]
    is_partly_done: bool = False
    deleting: int | None = None  # The number of the job that it was deleting just then.


class HostSource(NamedTuple):
    name: str


class SchedulerSource:
    pass


# What the rules are working on. None is the passing of time, or the server's own work.
Activity = RequestSource | HostSource | SchedulerSource | None


class RuleFaults:
    """The faults since the server started. Times are on its uptime."""

    def __init__(self) -> None:
        self.stops_scheduling = False
        self.stops_pruning = False  # It has met a damaged page.
        self.is_hopeless = False
        self._by_job: Counter[int] = Counter()
        self._unhandled_jobs: set[int] = set()
        self._jobs_ended = 0
        self._suspects_requests_until = 0.0
        self._users_paused_until: dict[str, float] = {}
        self._hosts_refused_until: dict[str, float] = {}
        self._recent: dict[str, deque[float]] = {}

    def note(
        self, error: Exception, activity: Activity, now: float, *, has_requests: bool
    ) -> Damage:
        """`has_requests`: the batch that is lost had requests, and any may be the cause."""
        number = job_at_fault(error)
        if isinstance(activity, RequestSource):
            # Nothing but its deletion may cost a job anything, or users could harm others' jobs.
            if number is not None and number == activity.deleting:
                self._blame_job(number)
        elif (
            has_requests
            and not isinstance(activity, HostSource)
            and not self.suspects_requests(now)
        ):
            self._suspects_requests_until = now + _SUSPECT_REQUESTS_FOR_S
        elif number is not None and self._may_blame(number):
            self._blame_job(number)
        elif self._keeps_failing(activity, now):
            if isinstance(activity, HostSource):
                self._hosts_refused_until[activity.name] = now + _WITHIN_S
            elif isinstance(activity, SchedulerSource):
                self.stops_scheduling = True
            else:
                self.is_hopeless = True
        cause = traceback.format_exception_only(error)[-1].strip()[:200]
        return Damage("fault", _where(activity), cause)

    def to_act_on(self) -> dict[int, int]:
        """By job, its number of faults, if what follows from those is not committed yet."""
        return {number: self._by_job[number] for number in self._unhandled_jobs}

    def note_commit(self) -> None:
        self._unhandled_jobs.clear()
        self.stops_scheduling = False

    def suspects_requests(self, now: float) -> bool:
        return now < self._suspects_requests_until

    def pause_user(self, user: str, now: float, reload_s: float) -> None:
        self._users_paused_until[user] = now + _PAUSE_PER_RELOAD * reload_s

    def is_paused(self, user: str, now: float) -> bool:
        return now < self._users_paused_until.get(user, 0)

    def is_refused(self, host: str, now: float) -> bool:
        return now < self._hosts_refused_until.get(host, 0)

    def _may_blame(self, number: int) -> bool:
        count = self._by_job[number] + 1
        return count < FAULTS_TO_END or (count == FAULTS_TO_END and self._jobs_ended < _MOST_ENDED)

    def _blame_job(self, number: int) -> None:
        self._by_job[number] += 1
        self._jobs_ended += self._by_job[number] == FAULTS_TO_END
        self._unhandled_jobs.add(number)

    def _keeps_failing(self, activity: Activity, now: float) -> bool:
        times = self._recent.setdefault(_where(activity), deque(maxlen=_REPEATS))
        times.append(now)
        return len(times) == _REPEATS and now - times[0] < _WITHIN_S


def job_at_fault(error: Exception) -> int | None:
    """The job that the innermost rule was handling, going by its variables.

    This way no rule has to say what it is working on, and new rules are covered too.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    numbers = (number for frame in reversed(frames) for number in _jobs_in(frame))
    return next(numbers, None)


def _jobs_in(frame: FrameType) -> list[int]:
    numbers = []
    for value in frame.f_locals.values():
        if isinstance(value, RunPart):
            value = value.live
        if isinstance(value, LiveRun):
            value = value.record
        if isinstance(value, Job | Run):
            numbers.append(value.number)
    return numbers


def _where(activity: Activity) -> str:
    match activity:
        case RequestSource():
            return f"in a request of {activity.user}"
        case HostSource():
            return f"in a message from {activity.name}"
        case SchedulerSource():
            return "while scheduling"
        case None:
            return "in its own work"
