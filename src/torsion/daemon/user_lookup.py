"""Looking up users in threads, with a cache.

A user directory such as LDAP can hang. That then delays only the users who need a new answer, and
never the event loop.
"""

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

_REFRESH_AFTER_S = 30.0
# A user directory that is down looks as if it lacked the user, so that answer is not kept for long.
_UNKNOWN_VALID_S = 1.0
_DEFAULT_WAIT_S = 5.0
_MAX_THREADS = 64
_MAX_CACHED = 10_000


class UserInfo(NamedTuple):
    """The answer for a user whom this host knows."""

    user: str
    uid: int
    groups: tuple[str, ...]  # The primary group comes first.
    # The names and ids of the user's supplementary groups, without this host's system groups.
    site_groups: tuple[tuple[str, int], ...] = ()
    expired: str = ""  # A sentence that says when the account expired. Empty if it has not.


class UnknownUser(NamedTuple):
    """The answer for a uid that this host does not know, or could not look up in time."""

    cause: str
    temporary: bool = False


class _CacheEntry(NamedTuple):
    result: UserInfo | UnknownUser
    version: user_database.Version  # Of the user database, from before the look-up.
    stored_at: float


class _RunningLookup(NamedTuple):
    done: asyncio.Future[None]
    began_at: float


class UserLookup:
    """Finds users by uid.

    The methods differ in whether they wait, and in how old an answer they accept.
    """

    def __init__(self, host: str) -> None:
        self._host = host
        account = own_account()
        groups = _group_names(os.getegid(), os.getgroups())
        self._own_user = UserInfo(account.user, account.uid, groups)
        self._cache: dict[int, _CacheEntry] = {}
        self._running: dict[int, _RunningLookup] = {}

    def current(self, uid: int) -> UserInfo | UnknownUser | None:
        """Returns the cached answer if it is up to date. Else starts a look-up and returns None."""
        if uid == self._own_user.uid:
            return self._own_user
        if entry := self._cache.get(uid):
            age_s = time.monotonic() - entry.stored_at
            has_lapsed = isinstance(entry.result, UnknownUser) and age_s > _UNKNOWN_VALID_S
            if not has_lapsed and user_database.still_holds(entry.version, age_s):
                return entry.result
        self._start_lookup(uid)
        return None

    def latest(self, uid: int) -> UserInfo | UnknownUser | None:
        """Returns the cached answer, however old. Starts a look-up if it is out of date."""
        if current := self.current(uid):
            return current
        entry = self._cache.get(uid)
        return entry.result if entry else None

    def known(self, uid: int) -> UserInfo | None:
        """Returns a cached user whose account has not expired, or None, without waiting.

        An old answer is accepted for as long as the local user files stay the same.
        """
        if uid == self._own_user.uid:
            return self._own_user
        entry = self._cache.get(uid)
        if not entry or isinstance(entry.result, UnknownUser) or entry.result.expired:
            return None
        if time.monotonic() - entry.stored_at > _REFRESH_AFTER_S:
            self._start_lookup(uid)
        return entry.result if entry.version == user_database.version() else None

    async def find(self, uid: int) -> UserInfo | UnknownUser:
        """Looks the user up, and falls back on an old answer if the user directory is silent."""
        result = self.known(uid) or await self.find_current(uid)
        if isinstance(result, UnknownUser) and result.temporary:
            entry = self._cache.get(uid)
            if entry and isinstance(entry.result, UserInfo):
                return entry.result
        return result

    async def find_current(
        self, uid: int, wait_s: float = _DEFAULT_WAIT_S
    ) -> UserInfo | UnknownUser:
        """Waits for an up-to-date answer, but not for a look-up that is overdue already."""
        asked_at = time.monotonic()
        while (result := self.current(uid)) is None:
            lookup = self._running.get(uid)
            if lookup is None:
                return self._no_answer()
            remaining_s = min(asked_at, lookup.began_at) + wait_s - time.monotonic()
            if remaining_s <= 0:
                return self._no_answer()
            await asyncio.wait([lookup.done], timeout=remaining_s)
        return result

    def _no_answer(self) -> UnknownUser:
        cause = f"the user directory on {self._host} does not answer; this is temporary"
        return UnknownUser(cause, temporary=True)

    def _start_lookup(self, uid: int) -> None:
        if uid not in self._running and len(self._running) < _MAX_THREADS:
            loop = asyncio.get_running_loop()
            self._running[uid] = _RunningLookup(loop.create_future(), time.monotonic())
            # A thread pool would make the daemon wait for a hung look-up when it exits.
            threading.Thread(target=self._look_up_in_thread, args=(loop, uid), daemon=True).start()

    def _look_up_in_thread(self, loop: asyncio.AbstractEventLoop, uid: int) -> None:
        version = user_database.version()
        result: UserInfo | UnknownUser
        try:
            result = _read_user(uid, self._host)
        except (KeyError, OSError):
            advice = "it was removed or, if its user directory is down, this is temporary"
            result = UnknownUser(f"{self._host} knows no user with uid {uid}; {advice}")
        with suppress(RuntimeError):  # The daemon has stopped.
            loop.call_soon_threadsafe(self._finish_lookup, uid, result, version)

    def _finish_lookup(
        self, uid: int, result: UserInfo | UnknownUser, version: user_database.Version
    ) -> None:
        self._cache.pop(uid, None)
        if len(self._cache) >= _MAX_CACHED:
            oldest_uid = next(iter(self._cache))
            del self._cache[oldest_uid]
        self._cache[uid] = _CacheEntry(result, version, time.monotonic())
        self._running.pop(uid).done.set_result(None)


def _read_user(uid: int, host: str) -> UserInfo:
    entry = pwd.getpwuid(uid)
    user, primary_gid = entry.pw_name, entry.pw_gid
    gids = os.getgrouplist(user, primary_gid)
    expired = user_database.why_expired(user, uid, host)
    site_groups = _site_groups([gid for gid in gids if gid != primary_gid])
    return UserInfo(user, uid, _group_names(primary_gid, gids), site_groups, expired)


def _group_names(primary_gid: int, gids: list[int]) -> tuple[str, ...]:
    return tuple(map(group_name, dict.fromkeys((primary_gid, *gids))))


def _site_groups(gids: list[int]) -> tuple[tuple[str, int], ...]:
    """Returns the name and id of each of these groups that means the same on every host."""
    is_site_group = user_database.local_groups() if gids else {}
    groups = []
    for gid in dict.fromkeys(gids):
        with suppress(KeyError):
            name = grp.getgrgid(gid).gr_name
            # A group that is not in the local file is from a network directory, so is site-wide.
            if name.isprintable() and is_site_group.get(name, True):
                groups.append((name, gid))
    return tuple(groups)
