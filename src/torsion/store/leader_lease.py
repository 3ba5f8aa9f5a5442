"""The lease that decides which of the servers that share a PostgreSQL store is the leader.

The lease is one row, which expires by the database's clock unless its holder renews it. Each time
that it is taken, it gets a higher epoch. The servers also list themselves in the table `servers`.
"""

import threading
import time
from contextlib import closing, suppress
from typing import NamedTuple

from torsion.store.interface import StoreError
from torsion.store.postgres_connection import PostgresConnection

LEASE_S = 6
_RENEWAL_INTERVAL_S = 1.0
_POLL_INTERVAL_S = 0.2
# The holder stops acting as leader this long before another server could take over.
_MARGIN_S = 1.0
# A server stops renewing the lease when its main thread has been stuck for this long.
_STUCK_AFTER_S = 90.0
# A server that the database has not heard from for this long counts as stopped.
_STOPPED_AFTER_S = 5.0

_NEW_EXPIRY = f"clock_timestamp() + interval '{LEASE_S} s'"
# An epoch is at least the time in milliseconds, so that epochs keep rising even if the database
# has lost its last commits.
_TAKE = (
    f"UPDATE lease SET holder = %s, expires_at = {_NEW_EXPIRY}, epoch ="
    " greatest(epoch + 1, (extract(epoch FROM clock_timestamp()) * 1000)::int8)"
    " WHERE expires_at < clock_timestamp() OR holder = %s RETURNING epoch"
)
# A released lease has an infinite expiry, so a renewal that arrives late cannot undo the release.
_RENEW = (
    f"UPDATE lease SET expires_at = {_NEW_EXPIRY}"
    " WHERE epoch = %s AND isfinite(expires_at) RETURNING 1"
)
_RELEASE = "UPDATE lease SET expires_at = '-infinity' WHERE epoch = %s"
_SELECT_EXPIRY = "SELECT extract(epoch FROM expires_at)::float8 FROM lease"
_REGISTER_SERVER = (
    "INSERT INTO servers VALUES (%s, %s, %s, clock_timestamp()) ON CONFLICT (id) DO UPDATE"
    " SET host = excluded.host, addresses = excluded.addresses, seen_at = excluded.seen_at"
)
_SELECT_SERVERS = (
    "SELECT id, host, addresses, id = holder AND expires_at > clock_timestamp(),"
    " extract(epoch FROM clock_timestamp() - seen_at)::float8 FROM servers, lease"
    " ORDER BY host, id"
)


class ServerEntry(NamedTuple):
    """One of the servers that use the store."""

    id: str
    host: str
    addresses: list[str]
    leads: bool = False
    silent_s: float = 0.0  # The time since the database last heard from the server.


class LeaderLease:
    """One process's claim on the lease. While it holds the lease, a thread keeps renewing it.

    Only one process at a time may use a server's id. A process that finds its own id in the lease
    therefore takes the lease without waiting for it to expire.
    """

    def __init__(self, url: str, own_entry: ServerEntry) -> None:
        """A command passes an entry without addresses, which is not listed among the servers."""
        self._url = url
        self._own_entry = own_entry
        self._is_server = bool(own_entry.addresses)
        self.connection = self._new_connection()
        self.epoch = 0
        self.servers: list[ServerEntry] = []  # As the database last listed them.
        self._valid_until = 0.0
        self._last_checked_at = (
            0.0  # When `holds` was last called, which shows the caller's health.
        )
        self._released = threading.Event()
        self._lock = threading.Lock()  # This ensures that no renewal counts after `release`.

    def holds(self) -> bool:
        """Returns whether this process certainly holds the lease at this moment."""
        self._last_checked_at = _boot_clock()
        return self._last_checked_at < self._valid_until

    def try_to_take(self) -> bool:
        """Takes the lease if it is free, and returns whether it did."""
        self._refresh_servers(self.connection)
        sent_at = _boot_clock()
        rows = self.connection.rows(_TAKE, (self._own_entry.id, self._own_entry.id))
        if not rows:
            return False
        self.epoch = rows[0][0]
        self._valid_until = sent_at + LEASE_S - _MARGIN_S
        self._refresh_servers(self.connection)
        self._last_checked_at = sent_at
        self._released = threading.Event()
        threading.Thread(
            target=self._keep_renewing, args=(self.epoch, self._released), name="lease", daemon=True
        ).start()
        return True

    def take_for_command(self) -> None:
        """Takes the lease for a command, or raises StoreError if any server is using the store.

        A server that has just stopped still looks alive, so this waits for a new sign of life.
        """
        began_at = _boot_clock()
        first_expiry = self._read_expiry()
        while True:
            waited_s = _boot_clock() - began_at
            others = self._recently_seen_others()
            if not others and self.try_to_take():
                return
            running = [server for server in others if server.silent_s < waited_s]
            # A later expiry means that some process has renewed the lease meanwhile.
            if running or self._read_expiry() > first_expiry or waited_s > 2 * LEASE_S:
                suspects = running or others
                where = f" on {suspects[0].host}" if suspects else ""
                raise StoreError(
                    f"a pbs_server{where} is using {self.connection.title}; stop it first"
                )
            time.sleep(_POLL_INTERVAL_S)

    def other_running_servers(self) -> list[ServerEntry]:
        """Returns the other servers that were seen lately, if any of them is still running.

        A server that has just stopped still looks alive, so this waits for a new sign of life.
        """
        began_at = _boot_clock()
        while True:
            waited_s = _boot_clock() - began_at
            others = self._recently_seen_others()
            if not others or any(server.silent_s < waited_s for server in others):
                return others
            time.sleep(_POLL_INTERVAL_S)

    def release(self) -> None:
        """Releases the lease. If the database cannot be reached, the lease is left to expire."""
        with self._lock:
            self._released.set()
            was_held = self.holds()
            self._valid_until = 0.0
        if was_held and not self.connection.outage:
            with suppress(StoreError):
                self.connection.rows(_RELEASE, (self.epoch,))

    def _read_expiry(self) -> float:
        expires_at: float = self.connection.rows(_SELECT_EXPIRY)[0][0]
        return expires_at

    def _recently_seen_others(self) -> list[ServerEntry]:
        self._refresh_servers(self.connection)
        return [
            server
            for server in self.servers
            if server.id != self._own_entry.id and server.silent_s < _STOPPED_AFTER_S
        ]

    def _refresh_servers(self, connection: PostgresConnection) -> None:
        """Tells the database that this server is alive, and reads the list of servers."""
        if self._is_server:
            own = self._own_entry
            connection.rows(_REGISTER_SERVER, (own.id, own.host, own.addresses))
        self.servers = [ServerEntry(*row) for row in connection.rows(_SELECT_SERVERS)]

    def _new_connection(self) -> PostgresConnection:
        # A renewal that takes longer than this is of no use.
        return PostgresConnection(self._url, max_silence_s=LEASE_S - _MARGIN_S)

    def _keep_renewing(self, epoch: int, released: threading.Event) -> None:
        """Renews the lease until it is released or lost. This runs in its own thread."""
        with closing(self._new_connection()) as connection:
            while not released.wait(_RENEWAL_INTERVAL_S):
                sent_at = _boot_clock()
                # Only a server has a loop that calls `holds` regularly. A command does not.
                is_stuck = self._is_server and sent_at - self._last_checked_at > _STUCK_AFTER_S
                if is_stuck or sent_at > self._valid_until:
                    return
                with suppress(StoreError):
                    was_renewed = connection.rows(_RENEW, (epoch,))
                    with self._lock:
                        if released.is_set():
                            return
                        self._valid_until = sent_at + LEASE_S - _MARGIN_S if was_renewed else 0.0
                    self._refresh_servers(connection)


def _boot_clock() -> float:
    """Returns the time on a clock that keeps running while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
