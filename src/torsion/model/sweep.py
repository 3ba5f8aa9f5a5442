"""A sweep: an array that runs one command for each row of a table.

Element 1 gets the first row. The table is stored in blocks, apart from the job, so the server holds
only the few blocks whose elements are starting. A rerun shares the table of its original.
"""

import re
from itertools import chain, count
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

# An argument's parts. Each is text, or the position of the column whose value goes there.
Argument = tuple[bytes | int, ...]
INDEX_PART = -1  # This part stands for the element's index.

NO_JOB = -1  # The `number` of the claim that an upload has, until a job takes its place.
FOR_EVER = 1e18

_VARIABLE = b"TORSION_VALUE"


class Sweep(Struct, frozen=True):
    """The part of a job's spec that only a sweep has."""

    table: Annotated[bytes, Meta(max_length=32)]  # The key of its table in the store.
    columns: tuple[str, ...]  # A table of plain lines has one column, whose name is empty.
    row_count: int
    command: tuple[Argument, ...]

    def command_for(self, index: int, row: tuple[bytes, ...]) -> list[bytes]:
        """Returns an element's program and arguments."""
        values = (*row, b"%d" % index)  # This puts the index at the position `INDEX_PART`.
        return [
            b"".join([values[part] if isinstance(part, int) else part for part in argument])
            for argument in self.command
        ]


class RowBlock(NamedTuple):
    """Some consecutive rows of a table."""

    table: bytes
    first_row: int
    values: bytes  # Each value is followed by a NUL, which no argument of a program can hold.


class TableClaim(NamedTuple):
    """A reason to keep a table. A table is deleted once all its claims have expired."""

    table: bytes
    number: int  # The job that uses the table, or `NO_JOB`.
    needed_until: float
    # It is the same for all of a user's sweeps that have the same command and directory.
    fingerprint: bytes = b""


def variable_names(columns: tuple[str, ...]) -> list[bytes]:
    """Returns the name of each column's variable. Columns whose names look alike get numbers."""
    names: dict[bytes, None] = {}
    for column in columns:
        stem = _VARIABLE + b"_" + re.sub(rb"\W", b"_", column.encode()) if column else _VARIABLE
        candidates = chain([stem], (b"%s_%d" % (stem, number) for number in count(2)))
        names[next(name for name in candidates if name not in names)] = None
    return list(names)


def split_rows(values: bytes, column_count: int) -> list[tuple[bytes, ...]]:
    """Returns the rows of a block."""
    each_value = iter(values.split(b"\0")[:-1])
    return list(zip(*[each_value] * column_count, strict=False))
