"""Prints rows of named values as a table, as JSON or as CSV."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from msgspec import json
from rich.cells import cell_len

from torsion.pbs.escaping import one_line

# A spreadsheet runs a cell that starts with one of these, or its full-width form, as a formula.
_FORMULA_STARTS = tuple("=+-@\t\r\uff1d\uff0b\uff0d\uff20")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")  # This is no formula.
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


def print_csv(keys: Sequence[str], rows: Iterable[Row]) -> None:
    """Prints CSV in which a spreadsheet finds no formula to run."""
    # Text is always quoted, because some spreadsheets also split at semicolons.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    # Some headings are the columns of a user's sweep.
    if all(key.isidentifier() for key in keys):
        print(",".join(keys))
    else:
        writer.writerow(map(_csv_value, keys))
    writer.writerows([_csv_value(row[key]) for key in keys] for row in rows)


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


def _csv_value(value: object) -> object:
    if isinstance(value, list):
        value = "+".join(value)
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return value if _SIGNED_NUMBER.fullmatch(value) else f"'{value}"
    return value
