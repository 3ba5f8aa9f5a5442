"""A cache of the few blocks of sweeps' tables whose elements are being started or listed."""

from collections import deque
from typing import NamedTuple

from torsion.model.sweep import Sweep, split_rows
from torsion.store.interface import Store, StoreDamaged

_MAX_BLOCKS = 16


class _CachedBlock(NamedTuple):
    table: bytes
    first_row: int
    rows: list[tuple[bytes, ...]]


class RowCache:
    """Reads single rows. The rows of a table never change once a job uses it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._blocks: deque[_CachedBlock] = deque(maxlen=_MAX_BLOCKS)  # The newest is first.

    def row(self, sweep: Sweep, index: int) -> tuple[bytes, ...]:
        """Returns an element's values. Raises StoreDamaged if they cannot be read."""
        for table, first_row, rows in self._blocks:
            if table == sweep.table and 0 <= index - first_row < len(rows):
                return rows[index - first_row]
        table, first_row, values = self._store.row_block(sweep.table, index)
        rows = split_rows(values, len(sweep.columns))
        if index - first_row >= len(rows):
            raise StoreDamaged("it is missing")
        self._blocks.appendleft(_CachedBlock(table, first_row, rows))
        return rows[index - first_row]

    def clear(self) -> None:
        self._blocks.clear()
