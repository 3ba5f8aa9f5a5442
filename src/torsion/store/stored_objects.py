"""Reading a store's `objects` table for a command, even if the store is damaged or is older."""

import os
from contextlib import suppress
from itertools import chain
from typing import NamedTuple, TypeVar

import msgspec

from torsion.model.settings import Server
from torsion.state_directory import StateDirectory
from torsion.store.interface import StoreError
from torsion.store.location import PostgresLocation, opened

Record = TypeVar("Record")
# In a damaged store, a row may be missing or may hold anything.
_UNREADABLE = (KeyError, TypeError, ValueError, RecursionError, msgspec.DecodeError)


class StoreContents(NamedTuple):
    """Everything in a store except its jobs, with most records still encoded."""

    server: Server
    last_sequence: int  # The history's last sequence number.
    objects: dict[tuple[str, str], bytes]  # By kind and name.

    @classmethod
    def of(cls, state_directory: StateDirectory) -> "StoreContents | None":
        """Reads the state directory's store. Returns None if it has no store that can be read."""
        with suppress(StoreError, *_UNREADABLE):
            location = PostgresLocation.of(state_directory)
            if location is None and not os.path.exists(state_directory.store):
                return None
            with opened(state_directory, location, to_change=False) as store:
                rows = chain.from_iterable(store.dump("objects"))
                objects = {(kind, name): record for kind, name, record in rows}
                server = msgspec.msgpack.decode(objects["server", ""], type=Server)
                return cls(server, store.last_sequence(), objects)
        return None

    @property
    def authority(self) -> bytes:
        """The key and certificate of the cluster's CA, or empty if the store has none."""
        return self.objects.get(("authority", ""), b"")

    def record(self, kind: str, name: str, record_type: type[Record]) -> Record | None:
        """Decodes one record. Returns None if the record is missing or cannot be read."""
        with suppress(*_UNREADABLE):
            return msgspec.msgpack.decode(self.objects[kind, name], type=record_type)
        return None
