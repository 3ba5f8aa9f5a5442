"""When a login's changes may be reused. Pure.

A profile can depend on the job, as in `export SCRATCH=/scratch/$PBS_JOBID`. So changes are reused
only after two real logins have agreed, and only across what differed between those two: elements
of one array vouch for that array, and jobs of one name vouch for that name.
"""

from collections.abc import Hashable
from enum import Enum

from msgspec import Struct

REUSE_FOR_S = 5.0
# One job logs in again before the changes expire, so that the others need not wait.
_REFRESH_AFTER_S = 3.0
# How long a login still counts as the first of the two.
_REMEMBER_FOR_S = 60.0
_LONGEST_WAIT_S = 2.0
_MOST_REMEMBERED = 256


class Plan(Enum):
    LOG_IN = 1
    WAIT = 2  # For the logins that are under way, which will probably do for this job too.


class Applicant(Struct, frozen=True):
    key: Hashable  # Its user, shell, queue, resources and submitted variables.
    number: int
    name: str


class _Entry(Struct):
    changes: bytes | None = None
    seen_at: float = 0.0
    agreed: bool = False
    varies: bool = False
    number: int | None = None  # None once the changes are known not to depend on it.
    name: str | None = None
    under_way: int = 0

    def covers(self, job: Applicant) -> bool:
        return self.agreed and self.number in (None, job.number) and self.name in (None, job.name)


class LoginCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def plan(self, job: Applicant, waited_s: float, now: float) -> Plan | bytes:
        """The changes to reuse, or what to do instead. LOG_IN must be followed by `finished`."""
        entry = self._entry(job)
        age_s = now - entry.seen_at
        needed = 2 if entry.changes is None else 1
        if entry.changes is not None and age_s < REUSE_FOR_S and entry.covers(job):
            if age_s < _REFRESH_AFTER_S or entry.under_way:
                return entry.changes
        elif not entry.varies and waited_s < _LONGEST_WAIT_S and entry.under_way >= needed:
            return Plan.WAIT
        entry.under_way += 1
        return Plan.LOG_IN

    def finished(self, job: Applicant) -> None:
        entry = self._entry(job)
        entry.under_way = max(0, entry.under_way - 1)

    def learn(self, job: Applicant, changes: bytes | None, now: float) -> None:
        """`changes` is None if the login failed."""
        entry = self._entry(job)
        entry.agreed = changes is not None and changes == entry.changes
        entry.varies = not entry.agreed and (changes is None or entry.changes is not None)
        entry.number = job.number if not entry.agreed or entry.number == job.number else None
        entry.name = job.name if not entry.agreed or entry.name == job.name else None
        entry.changes, entry.seen_at = changes, now

    def expire(self, now: float) -> None:
        for key, entry in list(self._entries.items()):
            if not entry.under_way and now - entry.seen_at > _REMEMBER_FOR_S:
                del self._entries[key]

    def _entry(self, job: Applicant) -> _Entry:
        entry = self._entries.get(job.key)
        if entry is None:
            if len(self._entries) >= _MOST_REMEMBERED:
                del self._entries[next(iter(self._entries))]
            entry = self._entries[job.key] = _Entry()
        return entry
