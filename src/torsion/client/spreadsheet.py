"""Writing rows as CSV in which a spreadsheet finds no formula to run."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

# A spreadsheet runs a cell that starts with one of these, or its full-width form, as a formula.
_FORMULA_STARTS = tuple("=+-@\t\r\uff1d\uff0b\uff0d\uff20")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")  # This is no formula.
_DECIMALS = 6
# The columns of a usage report, after those that it is grouped by.
USAGE_FIGURES = (
    "jobs",
    "failed",
    "core_hours",
    "cpu_efficiency",
    "memory_efficiency",
    "gpu_hours",
    "mean_wait_s",
    "succeeded",
    "deleted",
    "capacity_core_hours",
    "utilisation",
)


def write_csv(file: TextIO, keys: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    # Text is always quoted, because some spreadsheets also split at semicolons.
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    # Some headings are the columns of a user's sweep.
    if all(key.isidentifier() for key in keys):
        print(",".join(keys), file=file)
    else:
        writer.writerow(map(_cell, keys))
    writer.writerows([_cell(row[key]) for key in keys] for row in rows)


def rounded(value: object) -> object:
    return round(value, _DECIMALS) if isinstance(value, float) else value


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = "+".join(value)
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return value if _SIGNED_NUMBER.fullmatch(value) else f"'{value}"
    return rounded(value)
