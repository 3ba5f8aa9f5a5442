"""What `torsion history` and `torsion usage` share: fetching finished jobs, and printing rows."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence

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


def fetch(
    client: Client,
    arguments: Namespace,
    *,
    fold: bool,
    job_id: str = "",
    failed: bool = False,
    with_reruns: bool = False,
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
        with_reruns=with_reruns,
    )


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
        tables.print_csv(csv_keys, rounded_rows)


def _rounded(row: Row) -> Row:
    return {
        key: round(value, 6) if isinstance(value, float) else value for key, value in row.items()
    }
