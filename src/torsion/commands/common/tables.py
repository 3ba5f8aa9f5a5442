"""Prints rows of named values as a table or as JSON."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from msgspec import json
from rich.cells import cell_len

from torsion.pbs.escaping import one_line

_BATCH_LINES = 2000

Row = Mapping[str, object]


class Column(NamedTuple):
    """One column of a table."""

    key: str  # The name of the column's value in a row.
    heading: str
    format_value: Callable[[Any], str] = str
    numeric: bool = False  # Numbers are aligned to the right.


def print_table(columns: Sequence[Column], rows: Iterable[Row]) -> None:
    """Prints an aligned table.

    A long table is printed in batches, to bound memory. Its columns widen when a batch needs that.
    """
    headings = [column.heading for column in columns]
    lines = chain([headings], (_cells(columns, row) for row in rows))
    widths = [0] * len(columns)
    while batch := list(islice(lines, _BATCH_LINES)):
        batch_widths = [max(map(_display_width, cells)) for cells in zip(*batch, strict=True)]
        widths = list(map(max, widths, batch_widths))
        for cells in batch:
            print("  ".join(map(_padded, columns, cells, widths)).rstrip())


def print_json(rows: Iterable[Row]) -> None:
    """Prints one JSON array, with a row on each line."""
    before_row = "["
    for row in rows:
        sys.stdout.write(f"{before_row}\n{json.encode(row).decode()}")
        before_row = ","
    print("[]" if before_row == "[" else "\n]")


def _cells(columns: Sequence[Column], row: Row) -> list[str]:
    return [
        "-" if row[column.key] in (None, "") else one_line(column.format_value(row[column.key]))
        for column in columns
    ]


def _display_width(cell: str) -> int:
    return len(cell) if cell.isascii() else cell_len(cell)


def _padded(column: Column, cell: str, width: int) -> str:
    gap = " " * (width - _display_width(cell))
    return gap + cell if column.numeric else cell + gap
