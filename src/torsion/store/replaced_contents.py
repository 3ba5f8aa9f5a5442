"""The scripts and variables that jobs stop using when their records are replaced."""

from collections.abc import Callable
from typing import Any

from torsion.model.changes import Changes
from torsion.store.rows import used_by

_NUMBERS_PER_QUERY = 500


class Replacements:
    def __init__(self, rows: Callable[..., list[Any]]) -> None:
        self._rows = rows
        # No stored job has a higher number, so new jobs cost no query. None until it is known.
        self._highest: int | None = None

    def released_by(self, changes: Changes) -> list[tuple[bytes]]:
        """Their digests, each to be deleted with the batch unless another job uses it."""
        if not changes.specs:
            return []
        if self._highest is None:
            self._highest = self._rows("SELECT coalesce(max(number), -1) FROM specs")[0][0]
        older = [number for number in changes.specs if number <= self._highest]
        self._highest = max(self._highest, *changes.specs)
        digests: set[bytes] = set()
        for start in range(0, len(older), _NUMBERS_PER_QUERY):
            numbers = older[start : start + _NUMBERS_PER_QUERY]
            among = ",".join("?" * len(numbers))
            query = f"SELECT script, variables FROM specs WHERE number IN ({among})"
            digests.update(*self._rows(query, *numbers))
        return [(digest,) for digest in sorted(digests - used_by(changes))]
