"""A tool's look at a store that may be damaged or of an older format: all but its jobs."""

import os
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from torsion.model.settings import Server
from torsion.state_directory import StateDirectory
from torsion.store.interface import StoreError
from torsion.store.location import PostgresLocation, opened

Record = TypeVar("Record")
# A damaged row may be missing, or hold anything.
_UNREADABLE = (KeyError, TypeError, ValueError, RecursionError, msgspec.DecodeError)


class StoreContents(NamedTuple):
    server: Server
    last_sequence: int
    objects: dict[tuple[str, str], bytes]  # By kind and name.

    @classmethod
    def of(cls, home: StateDirectory) -> "StoreContents | None":
        """None if the home has no store, or it cannot be read."""
        with suppress(StoreError, *_UNREADABLE):
            if (location := PostgresLocation.of(home)) or os.path.exists(home.store):
                with opened(home, location, to_change=False) as store:
                    rows = (row for page in store.dump("objects") for row in page)
                    objects = {(kind, name): record for kind, name, record in rows}
                    server = msgspec.msgpack.decode(objects["server", ""], type=Server)
                    return cls(server, store.last_sequence(), objects)
        return None

    @property
    def authority(self) -> bytes:
        return self.objects.get(("authority", ""), b"")

    def record(self, kind: str, name: str, record_type: type[Record]) -> Record | None:
        """None if it is missing or cannot be read."""
        with suppress(*_UNREADABLE):
            return msgspec.msgpack.decode(self.objects[kind, name], type=record_type)
        return None
