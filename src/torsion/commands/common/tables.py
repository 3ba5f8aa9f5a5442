"""Rows of named values, as a table, as JSON, or as CSV that a spreadsheet will not run."""

import csv
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from msgspec import json
from rich.cells import cell_len

from torsion.pbs.escaping import one_line

# A cell that starts so is a formula. Spreadsheets also take their full-width forms.
_FORMULA_STARTS = tuple("=+-@\t\r\uff1d\uff0b\uff0d\uff20")
_PART_LINES = 2000
Row = Mapping[str, object]


class Column(NamedTuple):
    key: str
    heading: str
    show: Callable[[Any], str] = str
    numeric: bool = False


def print_table(columns: Sequence[Column], rows: Iterable[Row]) -> None:
    """A long table is printed in parts, and its columns widen when a part needs that."""
    lines = chain([[column.heading for column in columns]], (_cells(columns, row) for row in rows))
    widths = [0] * len(columns)
    while part := list(islice(lines, _PART_LINES)):
        needed = [max(map(_width, cells)) for cells in zip(*part, strict=True)]
        widths = list(map(max, widths, needed))
        for cells in part:
            placed = zip(columns, cells, widths, strict=True)
            print("  ".join(_padded(*it) for it in placed).rstrip())


def print_json(rows: Iterable[Row]) -> None:
    """One array, with a row on each line."""
    lead = "["
    for row in rows:
        sys.stdout.write(f"{lead}\n{json.encode(row).decode()}")
        lead = ","
    print("[]" if lead == "[" else "\n]")


def print_csv(keys: Sequence[str], rows: Iterable[Row]) -> None:
    # Text is always quoted, for spreadsheets that also split at semicolons.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    print(",".join(keys))
    writer.writerows([_harmless(row[key]) for key in keys] for row in rows)


def _cells(columns: Sequence[Column], row: Row) -> list[str]:
    return [
        "-" if row[column.key] in (None, "") else one_line(column.show(row[column.key]))
        for column in columns
    ]


def _width(cell: str) -> int:
    return len(cell) if cell.isascii() else cell_len(cell)


def _padded(column: Column, cell: str, width: int) -> str:
    gap = " " * (width - _width(cell))
    return gap + cell if column.numeric else cell + gap


def _harmless(value: object) -> object:
    if isinstance(value, list):
        value = "+".join(value)
    formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if formula else value
