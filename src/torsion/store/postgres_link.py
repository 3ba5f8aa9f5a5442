"""One connection to PostgreSQL, made again whenever it has broken. A silent host breaks it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from torsion.pbs.text import one_line
from torsion.store.interface import StoreAway, StoreError

# A URL may override these.
_DEFAULTS = {
    "application_name": "torsion",
    "connect_timeout": "2",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "tcp_user_timeout": "4000",
}
_SETTINGS = (
    "SET search_path = torsion; SET client_encoding = 'UTF8'; SET jit = off;"
    # A server that freezes must not keep the lease's row locked.
    " SET idle_in_transaction_session_timeout = {idle_ms}; SET lock_timeout = 4000;"
    " SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)
# SQLSTATE classes: the connection, the server's coming and going, and a standby of its own.
_PASSING = ("08", "25", "40", "55", "57")
# Its disk or its memory is full, or its disk fails.
_STRAINED = ("53", "58")


class StoreStrained(StoreError):
    """It is there and refuses, until its admin has mended something."""


def title_of(url: str) -> str:
    parts = _parsed(url)
    port = f":{parts['port']}" if parts.get("port") else ""
    return one_line(f"postgresql://{parts.get('host', '')}{port}/{parts.get('dbname', '')}")


class Link:
    """For one thread at a time."""

    def __init__(self, url: str, idle_s: float = 3) -> None:
        """A transaction that is idle for `idle_s` is rolled back; 0 is never."""
        self.title = title_of(url)
        self._parameters: dict[str, Any] = _DEFAULTS | _parsed(url)
        self._idle_s = idle_s
        self._connection: psycopg.Connection[Any] | None = None
        self._in_transaction = False

    def rows(self, query: str, parameters: Sequence[object] | None = None) -> list[Any]:
        """A lone statement is sent again if an old connection turns out to be broken."""
        may_repeat = self._connection is not None and not self._in_transaction
        try:
            with self.cursor() as cursor:
                cursor.execute(query, parameters, binary=parameters is not None)
                return cursor.fetchall() if cursor.rownumber is not None else []
        except StoreAway:
            if not may_repeat or self._connection is not None:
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
        try:
            yield self._connected().cursor()
        except psycopg.Error as error:
            broken = self._connection is None or self._connection.closed
            if broken:
                self.close()
            state = error.sqlstate or ""
            kind = StoreStrained if state.startswith(_STRAINED) else StoreError
            if broken or state.startswith(_PASSING):
                kind = StoreAway
            cause = str(error).strip().partition("\n")[0]
            raise kind(f"cannot use {self.title}: {one_line(cause)}") from error

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connected(self) -> psycopg.Connection[Any]:
        if self._connection is None:
            if self._in_transaction:
                raise StoreAway(f"the connection to {self.title} was lost")
            self._connection = psycopg.connect(autocommit=True, **self._parameters)
            self._connection.execute(_SETTINGS.format(idle_ms=int(self._idle_s * 1000)))
        return self._connection


def _parsed(url: str) -> dict[str, Any]:
    try:
        if url.startswith(("postgresql://", "postgres://")):
            return conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        pass  # Its words could repeat the password.
    raise StoreError("the store's URL is not such as postgresql://USER:PASSWORD@HOST/DATABASE")
