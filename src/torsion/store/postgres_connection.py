"""One connection to PostgreSQL's writable primary, made again whenever it has broken or moved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import psycopg

from torsion.pbs.escaping import one_line
from torsion.store.interface import StoreAway, StoreDamaged, StoreError
from torsion.store.postgres_hosts import PLAIN_REFUSED, Address, addresses_of, title_of
from torsion.store.postgres_watch import WatchedConnection

# For a restore or a migration, whose statements take as long as the store is large.
BULK_SILENCE_S = 600.0
_SETTINGS = (
    "SET search_path = torsion; SET client_encoding = 'UTF8'; SET jit = off;"
    # A server that freezes must not keep the lease's row locked.
    " SET idle_in_transaction_session_timeout = {idle_ms}; SET lock_timeout = 4000;"
    " SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)
_READ_ONLY, _LOCK_TIMEOUT = "25006", "55P03"
# SQLSTATE classes: the connection, the server's coming and going, and a standby of its own.
_PASSING = ("08", "25", "40", "55", "57")
# Its disk or its memory is full, or its disk fails.
_STRAINED = ("53", "58")
# Corrupt data, a corrupt index, a table that is gone, and a table whose file is gone.
_DAMAGED = ("XX001", "XX002", "42P01", "58P01")


class StoreRefused(StoreError):
    """It is there and refuses, until its admin has mended something."""


@dataclass
class _Primary:
    """What all of a process's links to one URL share, so that none reads from a former primary."""

    address: Address | None = None  # Where it was last found.
    outage: str = ""


@cache
def _primary_of(url: str) -> _Primary:
    return _Primary()


class PostgresConnection:
    """For one thread at a time."""

    def __init__(
        self,
        url: str,
        idle_s: float = 3,
        longest_silence_s: float = 20,
        why_give_up: Callable[[], str] = str,
    ) -> None:
        """A transaction that is idle for `idle_s` is rolled back; 0 is never.

        A frozen database is given up in three seconds. A statement that is still at work is given
        up after `longest_silence_s`, or when `why_give_up` returns a cause.
        """
        self.title = title_of(url)
        self._url, self._primary = url, _primary_of(url)
        self._idle_s = idle_s
        self._longest_silence_s, self._why_give_up = longest_silence_s, why_give_up
        self._connection: WatchedConnection | None = None
        self._address: Address | None = None
        self._in_transaction = self._may_repeat = False

    @property
    def outage(self) -> str:
        """Why the primary is away, from when any link finds that until any link gets an answer."""
        return self._primary.outage

    def rows(self, query: str, parameters: Sequence[object] | None = None) -> list[Any]:
        """A lone statement is sent again if an old connection is broken or has turned read-only."""
        try:
            with self.cursor() as cursor:
                cursor.execute(query, parameters, binary=parameters is not None)
                return cursor.fetchall() if cursor.rownumber is not None else []
        except StoreAway:
            if not self._may_repeat or self._connection is not None:
                raise
        return self.rows(query, parameters)

    @contextmanager
    def transaction(self, mode: str = "") -> Iterator[None]:
        self.rows(f"BEGIN {mode}")
        self._in_transaction = True
        try:
            yield
            self.rows("COMMIT")
        except BaseException:
            # Which rolls it back. ROLLBACK would wait for ever behind a COPY that is half read.
            self.close()
            raise
        finally:
            self._in_transaction = False

    @contextmanager
    def cursor(self) -> Iterator[psycopg.Cursor[Any]]:
        if self._address != self._primary.address and not self._in_transaction:
            self.close()
        self._may_repeat = self._connection is not None and not self._in_transaction
        connection = self._connected()
        try:
            yield connection.cursor()
        except psycopg.Error as error:
            raise self._failure(connection, error) from error
        self._primary.outage = ""

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _failure(self, connection: WatchedConnection, error: psycopg.Error) -> StoreError:
        state = error.sqlstate or ""
        cause = connection.given_up or _first_line(error)
        if state == _LOCK_TIMEOUT and not self._in_transaction:
            cause = connection.why_rows_stay_locked() or cause
        message = f"cannot use {self.title}: {cause}"
        if connection.given_up:
            # The caller has waited long enough.
            self._may_repeat = False
            self._primary.outage = message
        if connection.closed or state == _READ_ONLY:
            self.close()
            return StoreAway(message)
        if state in _DAMAGED:
            return StoreDamaged(f"{self.title} is damaged: {cause}")
        if state.startswith(_PASSING):
            return StoreAway(message)
        return StoreRefused(message) if state.startswith(_STRAINED) else StoreError(message)

    def _connected(self) -> WatchedConnection:
        if self._connection is None:
            if self._in_transaction:
                raise StoreAway(f"the connection to {self.title} was lost")
            self._connection, self._address = self._find_primary()
            self._primary.address = self._address
        return self._connection

    def _find_primary(self) -> tuple[WatchedConnection, Address]:
        causes: dict[str, str] = {}
        try:
            for address in self._addresses():
                try:
                    return self._open(address), address
                except psycopg.Error as error:
                    causes[address.name] = cause = _first_line(error)
                    if address.forces_encryption and "SSL" in cause:
                        causes[address.name] = f"{cause}; {PLAIN_REFUSED}"
        except psycopg.Error as error:
            causes = {"": _first_line(error)}
        if len(set(causes.values())) == 1:
            summary = causes.popitem()[1]
        else:
            summary = "; ".join(f"{name}: {causes[name]}" for name in sorted(causes))
        self._primary.outage = one_line(f"cannot use {self.title}: {summary}")
        raise StoreAway(self._primary.outage)

    def _addresses(self) -> Iterator[Address]:
        """The last primary comes first, so a dead host or name server delays only one search."""
        if last := self._primary.address:
            yield last
        yield from (address for address in addresses_of(self._url) if address != last)

    def _open(self, address: Address) -> WatchedConnection:
        connection = WatchedConnection.to(address)
        try:
            if connection.execute("SHOW transaction_read_only").fetchall()[0][0] in ("on", b"on"):
                raise psycopg.OperationalError("it is read-only, and Torsion needs the primary")
            connection.execute(_SETTINGS.format(idle_ms=int(self._idle_s * 1000)))
        except psycopg.Error:
            connection.close()
            raise
        connection.longest_silence_s = self._longest_silence_s
        connection.why_give_up = self._why_give_up
        return connection


def _first_line(error: psycopg.Error) -> str:
    return one_line(str(error).strip().partition("\n")[0])
