"""Sending a large value once on a connection, and only its number after that.

The sender decides what the receiver keeps, and says so in the message that brings a new value. So
the two stay in step, and both start empty with each connection. Standard library only.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import count
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class _Entry(NamedTuple):
    number: int
    version: object
    size_bytes: int


class SentValues(Generic[Key]):
    """The sender's record of what the receiver holds. The least recently used goes first."""

    def __init__(self, most_values: int, most_bytes: int) -> None:
        self._most_values = most_values
        self._most_bytes = most_bytes
        self._entries: dict[Key, _Entry] = {}
        self._numbers = count()

    def find(self, key: Key, version: object) -> int | None:
        """The value's number, if the receiver holds this version of it."""
        entry = self._entries.get(key)
        if entry is None or not (entry.version is version or entry.version == version):
            return None
        self._entries[key] = self._entries.pop(key)
        return entry.number

    def add(
        self, key: Key, version: object, size_bytes: int, is_needed: Callable[[Key], bool]
    ) -> tuple[int, list[int]]:
        """Returns the new value's number, and the numbers of those that the receiver must drop."""
        entries = self._entries
        unneeded = [old for old in entries if old == key or not is_needed(old)]
        dropped = [entries.pop(old).number for old in unneeded]
        room_bytes = self._most_bytes - sum(entry.size_bytes for entry in entries.values())
        while entries and (len(entries) >= self._most_values or room_bytes < size_bytes):
            oldest = entries.pop(next(iter(entries)))
            room_bytes += oldest.size_bytes
            dropped.append(oldest.number)
        entries[key] = _Entry(number := next(self._numbers), version, size_bytes)
        return number, dropped


class ReceivedValues(Generic[Value]):
    def __init__(self) -> None:
        self._values: dict[int, Value] = {}

    def __len__(self) -> int:
        return len(self._values)

    def take(self, number: int, value: Value | None, dropped: Iterable[int]) -> Value:
        """Follows one message, and returns the value that it brings or names."""
        for old in dropped:
            self._values.pop(old, None)
        if value is not None:
            self._values[number] = value
        return self._values[number]
