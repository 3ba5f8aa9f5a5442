"""What `torsion history` and `torsion usage` share: their filters, and printing rows."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from torsion.client import spreadsheet
from torsion.client.api import Client
from torsion.commands.common import tables
from torsion.commands.common.tables import Column, Row
from torsion.commands.torsion.support.messages import say
from torsion.pbs.escaping import counted
from torsion.protocol.api_types import Job

EFFICIENCY_COLUMNS = (
    Column("core_hours", "CORE-H", "{:.2f}".format, numeric=True),
    Column("cpu_efficiency", "CPU", "{:.0%}".format, numeric=True),
    Column("memory_efficiency", "MEMORY", "{:.0%}".format, numeric=True),
)


def filters(arguments: Namespace) -> dict[str, Any]:
    """Returns the options that select jobs, as arguments of `Client.history` and `Client.usage`."""
    return {
        "since": arguments.since,
        "until": arguments.until,
        "users": arguments.user,
        "groups": arguments.group,
        "accounts": arguments.account,
        "queue": arguments.queue,
        "name": arguments.name,
        "nodes": arguments.node,
    }


def say_if_partial(client: Client, job: Job) -> None:
    """Points out that an array has only some of the indices, because the others had succeeded."""
    if job.elements and job.elements.skipped:
        text = f"{job.id} leaves out {counted(job.elements.skipped, 'element')} that had succeeded"
        is_rerun = client.show(job.id, use=False).rerun_of
        say(f"{text}; --with-reruns includes them" if is_rerun else f"{text} in earlier sweeps")


def print_rows(
    output_format: str, columns: Sequence[Column], csv_keys: Sequence[str], rows: Iterable[Row]
) -> None:
    """Prints the rows as a table with these columns, as JSON, or as CSV with these keys."""
    rounded_rows = map(_rounded, rows)
    if output_format == "table":
        tables.print_table(columns, rounded_rows)
    elif output_format == "json":
        tables.print_json(rounded_rows)
    else:
        spreadsheet.write_csv(sys.stdout, csv_keys, rounded_rows)


def _rounded(row: Row) -> Row:
    return {key: spreadsheet.rounded(value) for key, value in row.items()}
