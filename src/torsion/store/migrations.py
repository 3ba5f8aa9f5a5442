"""Bringing an older store up to this format, in one transaction."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import msgpack

from torsion.store.interface import StoreError
from torsion.store.rows import Statement

_OLDEST_RELEASED = 3

Query = Callable[[str], list[Any]]


def migration(title: str, version: int, query: Query) -> Iterator[Statement]:
    """The statements for either database. Each must be run before the next is asked for."""
    if version < _OLDEST_RELEASED:
        raise StoreError(f"{title} has format {version}, which no release of Torsion wrote")
    for step in _STEPS[version - _OLDEST_RELEASED :]:
        yield from step(query)


def _from_3(query: Query) -> Iterator[Statement]:
    """Logins are not cached any more."""
    rows = query("SELECT kind, name, record FROM objects WHERE kind IN ('server', 'queue')")
    for kind, name, record in rows:
        settings = msgpack.decode(record)
        if settings["login_shell"] == "cached":
            changed = msgpack.encode(settings | {"login_shell": "always"})
            yield "UPDATE objects SET record = ? WHERE kind = ? AND name = ?", (changed, kind, name)


_STEPS = (_from_3,)
