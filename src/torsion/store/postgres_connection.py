"""A connection to PostgreSQL's writable primary, which reconnects when that breaks or moves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import psycopg

from torsion.pbs.escaping import one_line
from torsion.store.interface import StoreAway, StoreDamaged, StoreError
from torsion.store.postgres_hosts import ENCRYPTION_ADVICE, Address, addresses_of, title_of
from torsion.store.postgres_watch import WatchedConnection, never_give_up

# The limit on a statement of a restore or a migration, whose duration grows with the store.
BULK_SILENCE_S = 600.0
_SESSION_SETTINGS = (
    "SET search_path = torsion; SET client_encoding = 'UTF8'; SET jit = off;"
    # A server that freezes must not keep the lease's row locked.
    " SET idle_in_transaction_session_timeout = {idle_ms}; SET lock_timeout = 4000;"
    " SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)

# SQLSTATE codes. The first two characters of a code are its class.
_READ_ONLY = "25006"
_LOCK_TIMEOUT = "55P03"
# These classes cover a broken connection, a database that is starting or stopping, and a standby.
_TEMPORARY_CLASSES = ("08", "25", "40", "55", "57")
# The database's disk or memory is full, or its disk is failing.
_RESOURCE_CLASSES = ("53", "58")
# Corrupt data, a corrupt index, a table that is gone, and a table whose file is gone.
_DAMAGE_CODES = ("XX001", "XX002", "42P01", "58P01")


class StoreRefused(StoreError):
    """The database answers, but refuses to work until its admin has fixed something."""


@dataclass
class _Primary:
    """What a process knows about the primary of one URL.

    All the process's connections share this, so that none goes on reading from a former primary.
    """

    address: Address | None = None  # Where the primary was last found.
    outage: str = ""


@cache
def _primary_of(url: str) -> _Primary:
    return _Primary()


class PostgresConnection:
    """A connection that finds the primary when it is first used, and raises only StoreError.

    Only one thread at a time may use it.
    """

    def __init__(
        self,
        url: str,
        idle_timeout_s: float = 3,
        max_silence_s: float = 20,
        why_give_up: Callable[[], str] = never_give_up,
    ) -> None:
        """The database rolls back a transaction that is idle for `idle_timeout_s`, unless it is 0.

        The connection gives up on a frozen database within three seconds. It gives up on a
        statement that is still running after `max_silence_s`, or when `why_give_up` returns a
        reason.
        """
        self.title = title_of(url)
        self._url = url
        self._primary = _primary_of(url)
        self._idle_timeout_s = idle_timeout_s
        self._max_silence_s = max_silence_s
        self._why_give_up = why_give_up
        self._connection: WatchedConnection | None = None
        self._address: Address | None = None
        self._in_transaction = False
        self._may_retry = False  # Whether the last statement may be sent again if it fails.

    @property
    def outage(self) -> str:
        """Why the primary cannot be reached, or an empty string.

        An outage lasts from when any connection finds it until any connection gets an answer.
        """
        return self._primary.outage

    def rows(self, query: str, parameters: Sequence[object] | None = None) -> list[Any]:
        """Runs a statement, and returns its rows.

        Outside a transaction, the statement is sent again over a new connection if the old
        connection turns out to be broken or to have become read-only.
        """
        try:
            with self.cursor() as cursor:
                cursor.execute(query, parameters, binary=parameters is not None)
                return cursor.fetchall() if cursor.rownumber is not None else []
        except StoreAway:
            if not self._may_retry or self._connection is not None:
                raise
        return self.rows(query, parameters)

    @contextmanager
    def transaction(self, mode: str = "") -> Iterator[None]:
        """Runs a block in one transaction. `mode` is the SQL that follows BEGIN."""
        self.rows(f"BEGIN {mode}")
        self._in_transaction = True
        try:
            yield
            self.rows("COMMIT")
        except BaseException:
            # Closing rolls the transaction back. ROLLBACK would wait for ever behind a COPY that
            # is only half read.
            self.close()
            raise
        finally:
            self._in_transaction = False

    @contextmanager
    def cursor(self) -> Iterator[psycopg.Cursor[Any]]:
        """Gives a block a cursor on the primary, and converts psycopg's errors to StoreError."""
        if self._address != self._primary.address and not self._in_transaction:
            self.close()  # Another connection has found that the primary has moved.
        self._may_retry = self._connection is not None and not self._in_transaction
        connection = self._ensure_connected()
        try:
            yield connection.cursor()
        except psycopg.Error as error:
            raise self._handle_failure(connection, error) from error
        self._primary.outage = ""

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _handle_failure(self, connection: WatchedConnection, error: psycopg.Error) -> StoreError:
        """Drops the connection if it is of no more use, and returns the error to raise."""
        code = error.sqlstate or ""
        cause = connection.give_up_reason or _first_line(error)
        if code == _LOCK_TIMEOUT and not self._in_transaction:
            cause = connection.why_rows_stay_locked() or cause
        message = f"cannot use {self.title}: {cause}"
        if connection.give_up_reason:
            self._may_retry = False  # The caller has waited long enough.
            self._primary.outage = message
        if connection.closed or code == _READ_ONLY:
            self.close()
            return StoreAway(message)
        if code in _DAMAGE_CODES:
            return StoreDamaged(f"{self.title} is damaged: {cause}")
        if code.startswith(_TEMPORARY_CLASSES):
            return StoreAway(message)
        if code.startswith(_RESOURCE_CLASSES):
            return StoreRefused(message)
        return StoreError(message)

    def _ensure_connected(self) -> WatchedConnection:
        if self._connection is None:
            if self._in_transaction:
                raise StoreAway(f"the connection to {self.title} was lost")
            self._connection, self._address = self._find_primary()
            self._primary.address = self._address
        return self._connection

    def _find_primary(self) -> tuple[WatchedConnection, Address]:
        """Connects to the first address that has a writable database."""
        cause_by_address: dict[str, str] = {}
        try:
            for address in self._addresses():
                try:
                    return self._open(address), address
                except psycopg.Error as error:
                    cause = _first_line(error)
                    if address.forces_encryption and "SSL" in cause:
                        cause = f"{cause}; {ENCRYPTION_ADVICE}"
                    cause_by_address[address.name] = cause
        except psycopg.Error as error:  # The hosts' names could not be resolved.
            summary = _first_line(error)
        else:
            summary = _summarise_failures(cause_by_address)
        self._primary.outage = one_line(f"cannot use {self.title}: {summary}")
        raise StoreAway(self._primary.outage)

    def _addresses(self) -> Iterator[Address]:
        """Yields the addresses to try.

        The last primary comes first, so that a dead host or name server delays only one search.
        """
        last_primary = self._primary.address
        if last_primary:
            yield last_primary
        for address in addresses_of(self._url):
            if address != last_primary:
                yield address

    def _open(self, address: Address) -> WatchedConnection:
        connection = WatchedConnection.connect_to(address)
        try:
            read_only = connection.execute("SHOW transaction_read_only").fetchall()[0][0]
            if read_only in ("on", b"on"):
                raise psycopg.OperationalError("it is read-only, and Torsion needs the primary")
            connection.execute(_SESSION_SETTINGS.format(idle_ms=int(self._idle_timeout_s * 1000)))
        except psycopg.Error:
            connection.close()
            raise
        connection.max_silence_s = self._max_silence_s
        connection.why_give_up = self._why_give_up
        return connection


def _summarise_failures(cause_by_address: dict[str, str]) -> str:
    """Returns each address with its cause, or only the cause if all the addresses share it."""
    causes = set(cause_by_address.values())
    if len(causes) == 1:
        return causes.pop()
    return "; ".join(f"{name}: {cause}" for name, cause in sorted(cause_by_address.items()))


def _first_line(error: psycopg.Error) -> str:
    return one_line(str(error).strip().partition("\n")[0])
