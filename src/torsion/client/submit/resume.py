"""Working out which rows of a sweep have succeeded before, for `--resume`.

Rows are compared by their values, so they may have moved within the table. A row that the table has
several times is told apart by which of those it is. If a row has run more than once, its latest
result counts. If the command uses an element's index, a row that has moved counts as a new one.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, starmap
from operator import itemgetter
from typing import Any

from torsion.client.api_session import Ask, pages
from torsion.model.sweep import split_rows

# Each is a first index, and the index after the last.
Spans = list[tuple[int, int]]


def find_sweeps(ask: Ask, arguments: list[bytes], start_dir: bytes) -> list[str]:
    """Returns the ids of the caller's sweeps with this command and directory, oldest first."""
    found = pages(ask, {"type": "findsweeps", "arguments": arguments, "start_dir": start_dir})
    return [job_id for page in found for job_id in page["lines"]]


def sweeps_like(ask: Ask, job_id: str) -> list[str]:
    """Returns the same as `find_sweeps`, for the command and directory of a stored sweep."""
    found = pages(ask, {"type": "findsweeps", "like": job_id})
    return [found_id for page in found for found_id in page["lines"]]


def rows_to_skip(
    ask: Ask,
    earlier_ids: Sequence[str],
    command: Sequence[str],
    columns: Sequence[str],
    rows: Iterable[bytes],
    warnings: list[str],
) -> Spans:
    """Returns the indices of those rows that have succeeded in the earlier sweeps."""
    uses_index = any("{#}" in word or "PBS_ARRAY" in word for word in command)
    succeeded: set[bytes] = set()
    for job_id in earlier_ids:
        if _apply_results(ask, job_id, columns, _RowIdentifier(uses_index), succeeded):
            text = f"{job_id} has not ended yet; the rows that it has yet to finish are not skipped"
            warnings.append(text)
    spans: Spans = []
    if not succeeded:
        return spans
    identify = _RowIdentifier(uses_index)
    for index, row in enumerate(rows, 1):
        if identify(row) in succeeded:
            start = spans.pop()[0] if spans and spans[-1][1] == index else index
            spans.append((start, index + 1))
    return spans


def stored_rows(ask: Ask, job_id: str, columns: Sequence[str]) -> Iterator[bytes]:
    """Yields the rows of a stored sweep. Raises ValueError if that has other columns."""
    for page in pages(ask, {"type": "listrows", "job": job_id}):
        if sorted(page["columns"]) != sorted(columns):
            raise ValueError(f"{job_id} has other columns")
        yield from _rows_in(page, columns)


def count_rows(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


class _RowIdentifier:
    """Gives each row of one table a key, which differs from that of every earlier row."""

    def __init__(self, uses_index: bool) -> None:
        self._uses_index = uses_index
        self._index = 0
        self._times_seen: dict[bytes, int] = {}

    def __call__(self, row: bytes) -> bytes:
        if self._uses_index:
            self._index += 1
            return b"%s%d" % (row, self._index)
        times = self._times_seen.get(row, 0)
        self._times_seen[row] = times + 1
        return b"%s%d" % (row, times) if times else row


def _apply_results(
    ask: Ask, job_id: str, columns: Sequence[str], identify: _RowIdentifier, succeeded: set[bytes]
) -> bool:
    """Updates `succeeded` from one earlier sweep. Returns whether that sweep is still going on."""
    is_unfinished = False
    for page in pages(ask, {"type": "listrows", "job": job_id}):
        if sorted(page["columns"]) != sorted(columns):
            return False  # Its elements had other variables.
        keys = dict(enumerate(map(identify, _rows_in(page, columns)), page["first_row"]))
        succeeded.update(map(keys.__getitem__, _indices(page["succeeded"])))
        succeeded.difference_update(map(keys.__getitem__, _indices(page["failed"])))
        is_unfinished = page["is_unfinished"]
    return is_unfinished


def _rows_in(page: dict[str, Any], columns: Sequence[str]) -> Iterator[bytes]:
    """Yields a page's rows, with their values in the order of these columns."""
    rows: Iterable[tuple[bytes, ...]] = split_rows(page["values"], len(columns))
    if list(columns) != page["columns"]:
        rows = map(itemgetter(*map(page["columns"].index, columns)), rows)
    return (b"\0".join(row) + b"\0" for row in rows)


def _indices(spans: Spans) -> Iterator[int]:
    return chain.from_iterable(starmap(range, spans))
