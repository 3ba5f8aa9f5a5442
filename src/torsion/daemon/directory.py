"""Looking users up, off the event loop. A directory that hangs holds up only whom it concerns."""

import asyncio
import os
import pwd
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from torsion.daemon.account import group_name, own_account

_FRESH_FOR_S = 30.0
_WAIT_S = 5.0
_MOST_AT_ONCE = 64
_MOST_REMEMBERED = 10_000


class Person(NamedTuple):
    user: str
    uid: int
    groups: tuple[str, ...]  # Their own first.


class Unknown(NamedTuple):
    cause: str
    temporary: bool = False


class Directory:
    def __init__(self, host: str) -> None:
        self._host = host
        own = own_account()
        self._own = Person(own.user, own.uid, _group_names(os.getegid(), os.getgroups()))
        self._known: dict[int, tuple[Person, float]] = {}
        self._lookups: dict[int, asyncio.Future[Person | None]] = {}

    def known(self, uid: int) -> Person | None:
        """Without waiting. An old answer serves while a new one is fetched."""
        if uid == self._own.uid:
            return self._own
        person, found_at = self._known.get(uid, (None, 0.0))
        if person and time.monotonic() - found_at > _FRESH_FOR_S:
            self._look_up(uid)
        return person

    async def find(self, uid: int) -> Person | Unknown:
        if person := self.known(uid):
            return person
        lookup = self._look_up(uid)
        if not lookup or not (await asyncio.wait([lookup], timeout=_WAIT_S))[0]:
            cause = f"the user directory on {self._host} does not answer; this is temporary"
            return Unknown(cause, temporary=True)
        advice = "if its user directory is down, this is temporary"
        return lookup.result() or Unknown(f"{self._host} knows no user with uid {uid}; {advice}")

    def _look_up(self, uid: int) -> asyncio.Future[Person | None] | None:
        if uid not in self._lookups and len(self._lookups) < _MOST_AT_ONCE:
            loop = asyncio.get_running_loop()
            self._lookups[uid] = loop.create_future()
            # Not an executor's thread, which the daemon would wait for when it exits.
            threading.Thread(target=self._fetch, args=(loop, uid), daemon=True).start()
        return self._lookups.get(uid)

    def _fetch(self, loop: asyncio.AbstractEventLoop, uid: int) -> None:
        person = None
        with suppress(KeyError, OSError):
            entry = pwd.getpwuid(uid)
            others = os.getgrouplist(entry.pw_name, entry.pw_gid)
            person = Person(entry.pw_name, uid, _group_names(entry.pw_gid, others))
        with suppress(RuntimeError):  # The daemon has stopped.
            loop.call_soon_threadsafe(self._remember, uid, person)

    def _remember(self, uid: int, person: Person | None) -> None:
        self._known.pop(uid, None)
        if person:
            if len(self._known) >= _MOST_REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[uid] = (person, time.monotonic())
        self._lookups.pop(uid).set_result(person)


def _group_names(own: int, others: list[int]) -> tuple[str, ...]:
    return tuple(map(group_name, dict.fromkeys((own, *others))))
