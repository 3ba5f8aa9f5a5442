"""Which database holds a home's cluster. psycopg is imported only where it is needed."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import msgspec

from torsion.state_directory import StateDirectory, host_name
from torsion.store.interface import Store, StoreDamaged, StoreError
from torsion.store.sqlite import SqliteStore

if TYPE_CHECKING:
    from torsion.store.postgres import PostgresStore


class PostgresLocation(msgspec.Struct, frozen=True):
    """Of a store on PostgreSQL. `id` tells this home from those of other servers."""

    url: str
    id: str = msgspec.field(default_factory=lambda: os.urandom(6).hex())

    @classmethod
    def of(cls, home: StateDirectory) -> "PostgresLocation | None":
        try:
            with open(home.store_location, "rb") as file:
                return msgspec.json.decode(file.read(), type=cls)
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, RecursionError) as error:
            raise StoreError(f"{home.store_location} is damaged: {error}") from None

    def text(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class StoreSummary(msgspec.Struct, frozen=True):
    """What the server's record says alike in every format."""

    name: str
    shared: bool = False
    next_job_number: int = 0

    @classmethod
    def of(cls, store: Store) -> "StoreSummary | None":
        rows = (row for page in store.dump("objects") for row in page)
        records = [record for kind, _, record in rows if kind == "server"]
        try:
            return msgspec.msgpack.decode(records[0], type=cls) if records else None
        except (msgspec.DecodeError, RecursionError) as error:
            raise StoreError(f"{store.title} is damaged: {error}") from None


def require_driver() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise StoreError("PostgreSQL needs psycopg: pip install 'torsion[postgresql]'") from None


def other_running_servers(location: PostgresLocation) -> list[str]:
    """The hosts of the other servers that are using the database."""
    require_driver()
    from torsion.store.leader_lease import LeaderLease, ServerEntry

    lease = LeaderLease(location.url, ServerEntry(location.id, host_name(), []))
    with closing(lease.link):
        return [server.host for server in lease.running_others()]


@contextmanager
def opened(
    home: StateDirectory, location: PostgresLocation | None, *, to_change: bool
) -> "Iterator[SqliteStore | PostgresStore]":
    """For a tool. It can change a store only while no server leads.

    One that is only to be read stays in its format, so that an older release can still use it.
    One on PostgreSQL is opened to be changed even if it is damaged, so that `fill` can replace it.
    """
    if location is None:
        with closing(SqliteStore(home.store, migrates=to_change)) as local:
            yield local
        return
    require_driver()
    from torsion.store import postgres_schema
    from torsion.store.leader_lease import LeaderLease, ServerEntry
    from torsion.store.postgres import PostgresStore

    lease = LeaderLease(location.url, ServerEntry(location.id, host_name(), []))
    with closing(lease.link):
        try:
            postgres_schema.set_up(lease.link)
        except StoreDamaged:
            if not to_change:
                raise
            postgres_schema.replace_lost_lease(lease.link)
        if to_change:
            lease.take_alone()
        try:
            if to_change:
                with suppress(StoreDamaged):
                    postgres_schema.migrate(location.url, lease.epoch)
            with closing(PostgresStore(location.url, lease if to_change else None)) as store:
                yield store
        finally:
            lease.let_go()
