"""A cache with which a large value is sent once on a connection, and after that only its number.

The sender decides what the receiver keeps, and names the values to drop in the message that brings
a new value. Both sides start empty on each connection, so they always agree. This module uses only
the standard library.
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
    """The sender's record of the values that the receiver holds.

    When the cache is full, the least recently used value is dropped first.
    """

    def __init__(self, max_values: int, max_bytes: int) -> None:
        self._max_values = max_values
        self._max_bytes = max_bytes
        self._entries: dict[Key, _Entry] = {}  # The least recently used entry is first.
        self._numbers = count()

    def find(self, key: Key, version: object) -> int | None:
        """Returns the value's number if the receiver holds this version of it, or else None."""
        entry = self._entries.get(key)
        if entry is None or not (entry.version is version or entry.version == version):
            return None
        self._entries[key] = self._entries.pop(key)  # This moves the entry to the end.
        return entry.number

    def add(
        self, key: Key, version: object, size_bytes: int, is_needed: Callable[[Key], bool]
    ) -> tuple[int, list[int]]:
        """Records a value that is about to be sent.

        Returns the value's number, and the numbers of the values that the receiver must drop.
        """
        entries = self._entries
        obsolete_keys = [old_key for old_key in entries if old_key == key or not is_needed(old_key)]
        dropped = [entries.pop(old_key).number for old_key in obsolete_keys]
        free_bytes = self._max_bytes - sum(entry.size_bytes for entry in entries.values())
        while entries and (len(entries) >= self._max_values or free_bytes < size_bytes):
            oldest = entries.pop(next(iter(entries)))
            free_bytes += oldest.size_bytes
            dropped.append(oldest.number)
        number = next(self._numbers)
        entries[key] = _Entry(number, version, size_bytes)
        return number, dropped


class ReceivedValues(Generic[Value]):
    """The receiver's copies of the values that it has been sent, by number."""

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}

    def __len__(self) -> int:
        return len(self._values)

    def take(self, number: int, value: Value | None, dropped: Iterable[int]) -> Value:
        """Updates the cache from one message, and returns the value that it brings or refers to."""
        for old_number in dropped:
            self._values.pop(old_number, None)
        if value is not None:
            self._values[number] = value
        return self._values[number]
