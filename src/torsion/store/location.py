"""Finding out which database a state directory uses, and opening it for a command.

psycopg is optional, so the modules that need it are imported only within functions.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING

import msgspec

from torsion.state_directory import StateDirectory, host_name
from torsion.store.interface import Store, StoreDamaged, StoreError
from torsion.store.sqlite import SqliteStore

if TYPE_CHECKING:
    from torsion.store.postgres import PostgresStore


class PostgresLocation(msgspec.Struct, frozen=True):
    """The contents of the file that points a state directory to a store on PostgreSQL."""

    url: str
    # This server's id, which distinguishes it from the other servers that use the same store.
    id: str = msgspec.field(default_factory=lambda: os.urandom(6).hex())

    @classmethod
    def of(cls, state_directory: StateDirectory) -> "PostgresLocation | None":
        """Reads the file. Returns None if there is none, which means that the store is SQLite."""
        try:
            with open(state_directory.store_location, "rb") as file:
                return msgspec.json.decode(file.read(), type=cls)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, RecursionError) as error:
            raise StoreError(f"{state_directory.store_location} is damaged: {error}") from None

    def text(self) -> bytes:
        """Returns what to write to the file."""
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class StoreSummary(msgspec.Struct, frozen=True):
    """The fields of the server's record that are the same in every format of the store."""

    name: str
    shared: bool = False
    next_job_number: int = 0

    @classmethod
    def of(cls, store: Store) -> "StoreSummary | None":
        """Reads the fields from a store of any format. Returns None if the store is empty."""
        rows = chain.from_iterable(store.dump("objects"))
        records = [record for kind, _, record in rows if kind == "server"]
        try:
            return msgspec.msgpack.decode(records[0], type=cls) if records else None
        except (msgspec.DecodeError, RecursionError) as error:
            raise StoreError(f"{store.title} is damaged: {error}") from None


def require_driver() -> None:
    """Raises StoreError if psycopg is not installed."""
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise StoreError("PostgreSQL needs psycopg: pip install 'torsion[postgresql]'") from None


def other_running_servers(location: PostgresLocation) -> list[str]:
    """Returns the host names of the other servers that are using the database."""
    require_driver()
    from torsion.store.leader_lease import LeaderLease, ServerEntry

    lease = LeaderLease(location.url, ServerEntry(location.id, host_name(), []))
    with closing(lease.connection):
        return [server.host for server in lease.other_running_servers()]


@contextmanager
def opened(
    state_directory: StateDirectory, location: PostgresLocation | None, *, to_change: bool
) -> "Iterator[SqliteStore | PostgresStore]":
    """Opens a store for a command. With no `location`, it opens the state directory's SQLite file.

    A store can be opened `to_change` only while no server leads, and is then migrated. Otherwise
    it stays in its format, so that an older release can still use it.
    """
    if location is None:
        with closing(SqliteStore(state_directory.store, migrates=to_change)) as sqlite_store:
            yield sqlite_store
    else:
        with _opened_postgres(location, to_change=to_change) as postgres_store:
            yield postgres_store


@contextmanager
def _opened_postgres(location: PostgresLocation, *, to_change: bool) -> "Iterator[PostgresStore]":
    """Opens a store on PostgreSQL, and holds its lease if the store is to be changed.

    Even a damaged store can be opened `to_change`, so that `fill` can replace its contents.
    """
    require_driver()
    from torsion.store import postgres_schema
    from torsion.store.leader_lease import LeaderLease, ServerEntry
    from torsion.store.postgres import PostgresStore

    lease = LeaderLease(location.url, ServerEntry(location.id, host_name(), []))
    with closing(lease.connection):
        try:
            postgres_schema.set_up(lease.connection)
        except StoreDamaged:
            if not to_change:
                raise
            postgres_schema.replace_lost_lease(lease.connection)
        if to_change:
            lease.take_for_command()
        try:
            if to_change:
                with suppress(StoreDamaged):
                    postgres_schema.migrate(location.url, lease.epoch)
            with closing(PostgresStore(location.url, lease if to_change else None)) as store:
                yield store
        finally:
            lease.release()
