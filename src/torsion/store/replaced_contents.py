"""Finding the scripts and variables that jobs stop using when their specs are replaced."""

from collections.abc import Callable
from typing import Any

from torsion.model.changes import Changes
from torsion.store.rows import content_digests
from torsion.store.schema import placeholders

_NUMBERS_PER_QUERY = 500


class ReplacedContents:
    """Compares each batch's specs with the stored specs that they replace."""

    def __init__(self, run_query: Callable[..., list[Any]]) -> None:
        self._run_query = run_query
        # No stored job has a higher number than this, so a new job needs no query. It is None
        # until it has been read.
        self._max_number: int | None = None

    def released_by(self, changes: Changes) -> list[tuple[bytes]]:
        """Returns a row with the digest of each content that the batch's jobs stop using.

        The commit must delete each of those contents, unless another job uses it.
        """
        if not changes.specs:
            return []
        if self._max_number is None:
            self._max_number = self._run_query("SELECT coalesce(max(number), -1) FROM specs")[0][0]
        old_numbers = [number for number in changes.specs if number <= self._max_number]
        self._max_number = max(self._max_number, *changes.specs)
        old_digests: set[bytes] = set()
        for start in range(0, len(old_numbers), _NUMBERS_PER_QUERY):
            numbers = old_numbers[start : start + _NUMBERS_PER_QUERY]
            query = (
                "SELECT script, variables FROM specs"
                f" WHERE number IN ({placeholders(len(numbers))})"
            )
            old_digests.update(*self._run_query(query, *numbers))
        return [(digest,) for digest in sorted(old_digests - content_digests(changes))]
