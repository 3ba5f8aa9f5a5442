"""Which database holds a home's cluster. psycopg is imported only where it is needed."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec

from torsion.home import Home, host_name
from torsion.store.interface import Store, StoreError
from torsion.store.sqlite import SqliteStore


class Location(msgspec.Struct, frozen=True):
    """Of a store on PostgreSQL. `id` tells this home from those of other servers."""

    url: str
    id: str = msgspec.field(default_factory=lambda: os.urandom(6).hex())

    @classmethod
    def of(cls, home: Home) -> "Location | None":
        try:
            with open(home.store_location, "rb") as file:
                return msgspec.json.decode(file.read(), type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise StoreError(f"{home.store_location} is damaged: {error}") from None

    def text(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def require_driver() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise StoreError("PostgreSQL needs psycopg: pip install 'torsion[postgresql]'") from None


@contextmanager
def opened(home: Home, location: Location | None, *, to_change: bool) -> Iterator[Store]:
    """For a tool. It can change a store only while no server leads."""
    if location is None:
        with closing(SqliteStore(home.store)) as local:
            yield local
        return
    require_driver()
    from torsion.store import postgres_schema
    from torsion.store.lease import Lease, ServerEntry
    from torsion.store.postgres import PostgresStore

    lease = Lease(location.url, ServerEntry(location.id, host_name(), []))
    with closing(lease.link):
        postgres_schema.set_up(lease.link)
        if to_change:
            lease.take_alone()
        try:
            if to_change:
                postgres_schema.migrate(lease.link)
            else:
                postgres_schema.require_migrated(lease.link)
            with closing(PostgresStore(location.url, lease if to_change else None)) as store:
                yield store
        finally:
            lease.let_go()
