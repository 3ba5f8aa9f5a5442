"""Looking users up, off the event loop. A directory that hangs holds up only whom it concerns."""

import asyncio
import grp
import os
import pwd
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from torsion import user_database
from torsion.daemon.own_user import group_name, own_account

_FRESH_FOR_S = 30.0
# A directory that is down looks like one that lacks the user, so that answer is soon asked anew.
_ABSENT_FOR_S = 1.0
_WAIT_S = 5.0
_MOST_AT_ONCE = 64
_MOST_REMEMBERED = 10_000


class UserInfo(NamedTuple):
    user: str
    uid: int
    groups: tuple[str, ...]  # Their own first.
    # The names and ids of their other groups, but for those of this host's system.
    site_groups: tuple[tuple[str, int], ...] = ()
    expired: str = ""  # Says so, if their account has.


class UnknownUser(NamedTuple):
    cause: str
    temporary: bool = False


class _Answer(NamedTuple):
    found: UserInfo | UnknownUser
    asked_in: user_database.Version
    at: float


class UserLookup:
    def __init__(self, host: str) -> None:
        self._host = host
        own = own_account()
        self._own = UserInfo(own.user, own.uid, _group_names(os.getegid(), os.getgroups()))
        self._answers: dict[int, _Answer] = {}
        # Each with the time at which it began.
        self._lookups: dict[int, tuple[asyncio.Future[None], float]] = {}

    def current(self, uid: int) -> UserInfo | UnknownUser | None:
        """What is true just now, without waiting. If that is not known, a look-up begins."""
        if uid == self._own.uid:
            return self._own
        if answer := self._answers.get(uid):
            age_s = time.monotonic() - answer.at
            lapsed = isinstance(answer.found, UnknownUser) and age_s > _ABSENT_FOR_S
            if not lapsed and user_database.still_holds(answer.asked_in, age_s):
                return answer.found
        self._look_up(uid)
        return None

    def latest(self, uid: int) -> UserInfo | UnknownUser | None:
        """The last answer, however old. A new one is fetched meanwhile."""
        answer = self._answers.get(uid)
        return self.current(uid) or (answer and answer.found)

    def known(self, uid: int) -> UserInfo | None:
        """Without waiting. While the local files stay the same, an old answer serves."""
        if uid == self._own.uid:
            return self._own
        answer = self._answers.get(uid)
        if not answer or isinstance(answer.found, UnknownUser) or answer.found.expired:
            return None
        if time.monotonic() - answer.at > _FRESH_FOR_S:
            self._look_up(uid)
        return answer.found if answer.asked_in == user_database.version() else None

    async def find(self, uid: int) -> UserInfo | UnknownUser:
        """An old answer serves if the directory gives no new one."""
        found = self.known(uid) or await self.find_current(uid)
        if (
            isinstance(found, UnknownUser)
            and found.temporary
            and (answer := self._answers.get(uid))
        ):
            return answer.found if isinstance(answer.found, UserInfo) else found
        return found

    async def find_current(self, uid: int, wait_s: float = _WAIT_S) -> UserInfo | UnknownUser:
        """It does not wait again for a look-up that is overdue already."""
        asked_at = time.monotonic()
        while (found := self.current(uid)) is None:
            lookup, began_at = self._lookups.get(uid, (None, 0.0))
            left_s = min(asked_at, began_at) + wait_s - time.monotonic()
            if not lookup or left_s <= 0:
                cause = f"the user directory on {self._host} does not answer; this is temporary"
                return UnknownUser(cause, temporary=True)
            await asyncio.wait([lookup], timeout=left_s)
        return found

    def _look_up(self, uid: int) -> None:
        if uid not in self._lookups and len(self._lookups) < _MOST_AT_ONCE:
            loop = asyncio.get_running_loop()
            self._lookups[uid] = (loop.create_future(), time.monotonic())
            # Not an executor's thread, which the daemon would wait for when it exits.
            threading.Thread(target=self._fetch, args=(loop, uid), daemon=True).start()

    def _fetch(self, loop: asyncio.AbstractEventLoop, uid: int) -> None:
        asked_in = user_database.version()
        advice = "it was removed or, if its user directory is down, this is temporary"
        found: UserInfo | UnknownUser = UnknownUser(
            f"{self._host} knows no user with uid {uid}; {advice}"
        )
        with suppress(KeyError, OSError):
            entry = pwd.getpwuid(uid)
            user, own_gid = entry.pw_name, entry.pw_gid
            gids = os.getgrouplist(user, own_gid)
            expired = user_database.why_expired(user, uid, self._host)
            site_groups = _site_groups([gid for gid in gids if gid != own_gid])
            found = UserInfo(user, uid, _group_names(own_gid, gids), site_groups, expired)
        with suppress(RuntimeError):  # The daemon has stopped.
            loop.call_soon_threadsafe(self._remember, uid, found, asked_in)

    def _remember(
        self, uid: int, found: UserInfo | UnknownUser, asked_in: user_database.Version
    ) -> None:
        self._answers.pop(uid, None)
        if len(self._answers) >= _MOST_REMEMBERED:
            del self._answers[next(iter(self._answers))]
        self._answers[uid] = _Answer(found, asked_in, time.monotonic())
        self._lookups.pop(uid)[0].set_result(None)


def _group_names(own: int, others: list[int]) -> tuple[str, ...]:
    return tuple(map(group_name, dict.fromkeys((own, *others))))


def _site_groups(gids: list[int]) -> tuple[tuple[str, int], ...]:
    """Any group from a network directory is the whole site's."""
    local = user_database.local_groups() if gids else {}
    found = []
    for gid in dict.fromkeys(gids):
        with suppress(KeyError):
            name = grp.getgrgid(gid).gr_name
            if name.isprintable() and local.get(name, True):
                found.append((name, gid))
    return tuple(found)
