"""Base classes for tables that anyone may read like a dict, but that only their methods change."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from types import MappingProxyType
from typing import Any, Generic, TypeVar

Key = TypeVar("Key")
InnerKey = TypeVar("InnerKey")
Row = TypeVar("Row")

_NO_ROWS: Mapping[Any, Any] = MappingProxyType({})


class Table(Generic[Key, Row]):
    """A read-only view of a dict. A subclass adds the operations that change the dict."""

    def __init__(self) -> None:
        self._rows: dict[Key, Row] = {}
        # The dict's own method saves a call on the path that every job takes.
        self.get = self._rows.get

    def __getitem__(self, key: Key) -> Row:
        return self._rows[key]

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[Key]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def keys(self) -> KeysView[Key]:
        return self._rows.keys()

    def values(self) -> ValuesView[Row]:
        return self._rows.values()

    def items(self) -> ItemsView[Key, Row]:
        return self._rows.items()


class GroupedTable(Table[Key, Mapping[InnerKey, Row]]):
    """A table with two levels of keys, such as job and element. No group is ever empty."""

    def of(self, key: Key) -> Mapping[InnerKey, Row]:
        """Returns the rows of one group, which are none if there is no such group."""
        return self._rows.get(key, _NO_ROWS)

    def _put(self, key: Key, inner_key: InnerKey, row: Row) -> None:
        group: Any = self._rows.setdefault(key, {})
        group[inner_key] = row

    def _discard(self, key: Key, inner_key: InnerKey) -> None:
        group: Any = self._rows.get(key)
        if group is not None:
            group.pop(inner_key, None)
            if not group:
                del self._rows[key]
