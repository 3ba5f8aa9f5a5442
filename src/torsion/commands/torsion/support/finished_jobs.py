"""What `torsion history` and `torsion usage` share: fetching finished jobs, and printing rows."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence

from torsion.client.api import Client
from torsion.commands.common import tables
from torsion.commands.common.tables import Column, Row
from torsion.protocol.api_types import Job

EFFICIENCY_COLUMNS = (
    Column("core_hours", "CORE-H", "{:.2f}".format, numeric=True),
    Column("cpu_efficiency", "CPU", "{:.0%}".format, numeric=True),
    Column("memory_efficiency", "MEMORY", "{:.0%}".format, numeric=True),
)


def fetch(
    client: Client, arguments: Namespace, *, fold: bool, job_id: str = "", failed: bool = False
) -> Iterator[Job]:
    """Yields the finished jobs that pass the filters. The options are as for `Client.history`."""
    return client.history(
        since=arguments.since,
        until=arguments.until,
        users=arguments.user,
        groups=arguments.group,
        accounts=arguments.account,
        queue=arguments.queue,
        name=arguments.name,
        nodes=arguments.node,
        fold=fold,
        job_id=job_id,
        failed=failed,
    )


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
        tables.print_csv(csv_keys, rounded_rows)


def _rounded(row: Row) -> Row:
    return {
        key: round(value, 6) if isinstance(value, float) else value for key, value in row.items()
    }
