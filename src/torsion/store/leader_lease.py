"""Which server leads: a row that runs out by the database's clock unless it is renewed."""

import threading
import time
from contextlib import closing, suppress
from typing import NamedTuple

from torsion.store.interface import StoreError
from torsion.store.postgres_connection import PostgresConnection

LEASE_S = 6
_RENEW_EVERY_S = 1.0
# The holder stops acting this long before another could take over.
_MARGIN_S = 1.0
# A server whose main thread has been stuck for this long lets go.
_STUCK_AFTER_S = 90.0
_GONE_AFTER_S = 5.0
_UNTIL = f"clock_timestamp() + interval '{LEASE_S} s'"
# An epoch is at least the time, so that it rises even if the database has lost its last commits.
_TAKE = (
    f"UPDATE lease SET holder = %s, expires_at = {_UNTIL}, epoch ="
    " greatest(epoch + 1, (extract(epoch FROM clock_timestamp()) * 1000)::int8)"
    " WHERE expires_at < clock_timestamp() OR holder = %s RETURNING epoch"
)
# One that arrives after the release must not undo it.
_RENEW = (
    f"UPDATE lease SET expires_at = {_UNTIL} WHERE epoch = %s AND isfinite(expires_at) RETURNING 1"
)
_RELEASE = "UPDATE lease SET expires_at = '-infinity' WHERE epoch = %s"
_ENTER = (
    "INSERT INTO servers VALUES (%s, %s, %s, clock_timestamp()) ON CONFLICT (id) DO UPDATE"
    " SET host = excluded.host, addresses = excluded.addresses, seen_at = excluded.seen_at"
)
_SERVERS = (
    "SELECT id, host, addresses, id = holder AND expires_at > clock_timestamp(),"
    " extract(epoch FROM clock_timestamp() - seen_at)::float8 FROM servers, lease"
    " ORDER BY host, id"
)


class ServerEntry(NamedTuple):
    id: str
    host: str
    addresses: list[str]
    leads: bool = False
    silent_s: float = 0.0


class LeaderLease:
    """Only one process at a time may use an id, so one that finds its own id there takes over."""

    def __init__(self, url: str, own: ServerEntry) -> None:
        """One that has no addresses is not listed among the servers."""
        self._url, self._own = url, own
        self.link = self._new_link()
        self.epoch = 0
        self.servers: list[ServerEntry] = []
        self._good_until = self._asked_at = 0.0
        self._letting_go = threading.Event()
        self._lock = threading.Lock()  # So that no renewal counts after `let_go`.

    def holds(self) -> bool:
        self._asked_at = _clock()
        return self._asked_at < self._good_until

    def try_to_take(self) -> bool:
        self.look_around()
        began = _clock()
        if not (taken := self.link.rows(_TAKE, (self._own.id, self._own.id))):
            return False
        self.epoch, self._good_until = taken[0][0], began + LEASE_S - _MARGIN_S
        self.look_around()
        self._asked_at = began
        self._letting_go = threading.Event()
        arguments = (self.epoch, self._letting_go)
        threading.Thread(target=self._renew, args=arguments, name="lease", daemon=True).start()
        return True

    def take_alone(self) -> None:
        """For a tool. It waits to see whether servers that were there just now still are."""
        began, look = _clock(), "SELECT extract(epoch FROM expires_at)::float8 FROM lease"
        expiry = self.link.rows(look)[0][0]
        while True:
            waited_s = _clock() - began
            others = self._recent_others()
            if not others and self.try_to_take():
                return
            alive = [it for it in others if it.silent_s < waited_s]
            if alive or self.link.rows(look)[0][0] > expiry or waited_s > 2 * LEASE_S:
                where = f" on {(alive or others)[0].host}" if others else ""
                raise StoreError(f"a pbs_server{where} is using {self.link.title}; stop it first")
            time.sleep(_RENEW_EVERY_S / 5)

    def running_others(self) -> list[ServerEntry]:
        """One that has just stopped still looks alive, so this waits for a new sign of life."""
        began = _clock()
        while True:
            waited_s = _clock() - began
            others = self._recent_others()
            if not others or any(server.silent_s < waited_s for server in others):
                return others
            time.sleep(_RENEW_EVERY_S / 5)

    def _recent_others(self) -> list[ServerEntry]:
        self.look_around()
        return [
            server
            for server in self.servers
            if server.id != self._own.id and server.silent_s < _GONE_AFTER_S
        ]

    def let_go(self) -> None:
        """It does not wait for a database that is away. The lease then runs out by itself."""
        with self._lock:
            self._letting_go.set()
            held, self._good_until = self.holds(), 0.0
        if held and not self.link.outage:
            with suppress(StoreError):
                self.link.rows(_RELEASE, (self.epoch,))

    def look_around(self) -> None:
        self._look_around(self.link)

    def _look_around(self, link: PostgresConnection) -> None:
        if self._own.addresses:
            link.rows(_ENTER, self._own[:3])
        self.servers = [ServerEntry(*it) for it in link.rows(_SERVERS)]

    def _new_link(self) -> PostgresConnection:
        """A renewal that takes longer than this is of no use."""
        return PostgresConnection(self._url, longest_silence_s=LEASE_S - _MARGIN_S)

    def _renew(self, epoch: int, letting_go: threading.Event) -> None:
        with closing(self._new_link()) as link:
            while not letting_go.wait(_RENEW_EVERY_S):
                began = _clock()
                # A tool has no loop that would keep asking.
                stuck = self._own.addresses and began - self._asked_at > _STUCK_AFTER_S
                if stuck or began > self._good_until:
                    return
                with suppress(StoreError):
                    renewed = link.rows(_RENEW, (epoch,))
                    with self._lock:
                        if letting_go.is_set():
                            return
                        self._good_until = began + LEASE_S - _MARGIN_S if renewed else 0.0
                    self._look_around(link)


def _clock() -> float:
    """It counts a suspension of the machine too."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
