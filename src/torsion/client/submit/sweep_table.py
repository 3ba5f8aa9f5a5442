"""The table of a sweep, read from lines, from a spreadsheet's file, or from a grid of values.

Values stay bytes, because they are often the names of files, which need not be UTF-8.
"""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod
from typing import NamedTuple

from torsion.client.submit.api_request import as_word
from torsion.pbs import input_limits
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import counted, one_line
from torsion.pbs.text_encoding import to_utf8

LINE_COLUMN = ""  # The one column of a table of plain lines. Its placeholder is `{}`.

# If several fit, the first is taken, because a comma is the likeliest to be part of a value.
_DELIMITERS = "\t;,"


class Table(NamedTuple):
    """Named columns, and rows that are every combination of one row from each factor.

    In a row, each value is followed by a NUL. So rows can simply be joined.
    """

    columns: tuple[str, ...]
    factors: tuple[list[bytes], ...]

    @property
    def row_count(self) -> int:
        return prod(map(len, self.factors))

    def rows(self) -> Iterator[bytes]:
        """Yields the rows. The last factor changes fastest."""
        return map(b"".join, product(*self.factors))


def combine(tables: Sequence[Table]) -> Table:
    """Returns the table of all combinations, and checks that it can be a sweep."""
    columns = tuple(column for table in tables for column in table.columns)
    _check_unique(columns)
    table = Table(columns, tuple(factor for table in tables for factor in table.factors))
    if len(columns) > input_limits.SWEEP_COLUMNS:
        raise UsageError(f"a sweep has at most {input_limits.SWEEP_COLUMNS} columns")
    row_bytes = sum(sum(map(len, factor)) / len(factor) for factor in table.factors)
    if table.row_count > input_limits.SWEEP_BYTES / row_bytes:
        raise UsageError(f"the sweep's {table.row_count:,} rows come to more than 1gb")
    return table


def from_lines(content: bytes, source: str, warnings: list[str]) -> Table:
    """Makes a row of each line that is not blank. `source` names the file in errors."""
    lines = [line for line in _as_text_file(content, source).splitlines() if line.strip()]
    # Such a space is most likely a slip, but it may be part of a file's name, so it has to stay.
    if spaced := next((line for line in lines if line.endswith((b" ", b"\t"))), None):
        shown = one_line(spaced[-100:])
        warnings.append(f"a line of {source} ends in a space, which its value keeps: '{shown}'")
    return _table((LINE_COLUMN,), [line + b"\0" for line in lines], source)


def from_values(column: str, values: Iterable[object]) -> Table:
    source = f"the parameter {one_line(column)}" if column else "`each`"
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UsageError(f"{source} must be a list of values")
    return _table((_as_name(column),), [_as_row([value]) for value in values], source)


def from_dicts(records: Iterable[Mapping[str, object]]) -> Table:
    """Makes a row of each dictionary. They must all have the same keys."""
    keys: list[str] = []
    rows = []
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or not record:
            raise UsageError(f"row {number} is not a dictionary of values")
        keys = keys or list(record)
        if record.keys() != set(keys):
            raise UsageError(f"row {number} has other keys than the first row")
        rows.append(_as_row(record[key] for key in keys))
    return _table(tuple(map(_as_name, keys)), rows, "`rows`")


def from_csv(content: bytes, source: str, warnings: list[str]) -> Table:
    """Reads a file whose first row names the columns. Commas, semicolons or tabs divide them."""
    text = os.fsdecode(_as_text_file(content, source)).lstrip("\r\n")
    delimiters = _DELIMITERS
    if text.startswith("sep=") and text[5:6] in ("\r", "\n"):
        delimiters, text = text[4], text[5:]  # Excel's own way to name the delimiter.
    delimiter = max(delimiters, key=lambda each: _fitness(text, each, source))
    return _read_csv(text, delimiter, source, warnings)


def _fitness(text: str, delimiter: str, source: str) -> tuple[bool, bool, int]:
    """Rates a delimiter. It should divide the header, and give the first rows as many values."""
    widths = [len(values) for _, values in islice(_records(text, delimiter, source), 100)] or [0]
    is_even = len(set(widths)) == 1
    return widths[0] > 1, is_even, 0 if is_even else widths[0]


def _read_csv(text: str, delimiter: str, source: str, warnings: list[str]) -> Table:
    records = _records(text, delimiter, source, strict=True)
    _, header = next(records, (0, []))
    # Spreadsheets add columns without names, which no command could refer to.
    named = [position for position, name in enumerate(header) if name.strip()]
    width = len(header)
    rows = []
    short_lines = []
    for line, values in records:
        if len(values) < width:
            if len(values) <= named[-1]:
                short_lines.append(line)
            values += [""] * (width - len(values))
        elif len(values) > width and "".join(values[width:]).strip():
            text = f"{source}, line {line}: it has more values than the header's {width}"
            raise UsageError(text, "put a value that holds the delimiter in double quotes")
        rows.append(os.fsencode("\0".join([values[position] for position in named]) + "\0"))
    table = _table(tuple(_as_name(header[position]) for position in named), rows, source)
    if short_lines:
        lines = f"{counted(len(short_lines), 'row')} of {source}, from line {short_lines[0]} on,"
        warnings.append(f"{lines} had too few values; the missing ones are empty")
    return table


def _records(
    text: str, delimiter: str, source: str, *, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each after the number of its last line."""
    # A file that was written by hand may have a space after each delimiter.
    first_line = text[:10_000].partition("\n")[0]
    is_spaced = f"{delimiter} " in first_line
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        strict=strict,
    )
    try:
        for values in reader:
            if "".join(values).strip():
                yield reader.line_num, values
    except csv.Error as error:
        raise UsageError(f"{source}, line {reader.line_num}: {error}", "check its quotes") from None


def _as_text_file(content: bytes, source: str) -> bytes:
    text = to_utf8(content)
    if b"\0" in text:
        raise UsageError(f"{source} is not a text file", "save a spreadsheet as CSV first")
    return text


def _as_row(values: Iterable[object]) -> bytes:
    words = [value if isinstance(value, bytes) else os.fsencode(as_word(value)) for value in values]
    if any(b"\0" in word for word in words):
        raise UsageError("a value holds a NUL, which no argument can")
    return b"\0".join(words) + b"\0"


def _as_name(column: object) -> str:
    return one_line(as_word(column).strip())


def _table(columns: tuple[str, ...], rows: list[bytes], source: str) -> Table:
    if not rows:
        raise UsageError(f"{source} has no rows")
    longest = max(rows, key=len)
    if len(longest) > input_limits.ROW_BYTES:
        cause = "a program cannot be given so much; pass the name of a file instead"
        raise UsageError(f"row {rows.index(longest) + 1} of {source} is longer than 100kb", cause)
    return Table(columns, (rows,))


def _check_unique(columns: Sequence[str]) -> None:
    seen = set()
    for column in columns:
        if column in seen:
            raise UsageError(f"the sweep has two columns named {{{column}}}")
        seen.add(column)
