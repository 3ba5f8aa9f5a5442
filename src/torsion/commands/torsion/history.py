"""`torsion history`: list finished jobs, with their efficiency."""

from argparse import Namespace
from datetime import datetime
from itertools import chain

from torsion.client.api import Client
from torsion.commands.common.tables import Column, Row
from torsion.commands.torsion.argument_types import past_moment
from torsion.commands.torsion.support import finished_jobs
from torsion.commands.torsion.support.finished_jobs import say_if_partial
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import describe_row
from torsion.pbs.ids import index_in, split_range
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Job, JobDetails


def _format_date(iso_time: str) -> str:
    """Drops the time zone."""
    return iso_time[:19].replace("T", " ")


def _format_nodes(nodes: list[str]) -> str:
    """Shows the node that ran the script, and how many other nodes there were."""
    if len(nodes) > 1:
        return f"{nodes[0]}+{len(nodes) - 1}"
    return nodes[0] if nodes else "-"


_COLUMNS: tuple[Column, ...] = (
    Column("id", "ID"),
    Column("name", "NAME"),
    Column("user", "USER"),
    Column("queue", "QUEUE"),
    Column("ended_at", "ENDED", _format_date),
    Column("exit_status", "EXIT", numeric=True),
    Column("slots", "SLOTS", numeric=True),
    Column("walltime_s", "WALLTIME", format_duration, numeric=True),
    *finished_jobs.EFFICIENCY_COLUMNS,
    Column("nodes", "NODE", _format_nodes),
    Column("outcome", "OUTCOME"),
)
# The attributes of a Job that JSON and CSV show.
_KEYS: tuple[str, ...] = (
    "id",
    "name",
    "user",
    "group",
    "account",
    "queue",
    "submitted_at",
    "started_at",
    "ended_at",
    "exit_status",
    "slots",
    "gpus",
    "walltime_s",
    "cpu_s",
    "peak_memory_bytes",
    "memory_limit_bytes",
    "core_hours",
    "cpu_efficiency",
    "memory_efficiency",
    "reason",
    "nodes",
    "retries",
    "outcome",
)


def main(arguments: Namespace) -> int:
    client = Client()
    job_ids = [client.resolve(job) for job in arguments.jobs]
    if arguments.since is None:
        arguments.since = past_moment("all" if job_ids else "7d")
    if arguments.with_reruns and not job_ids:
        raise UsageError("--with-reruns needs a job")
    named_jobs = [client.show(split_range(job_id)[0], use=False) for job_id in job_ids]
    if not (arguments.with_reruns or arguments.failed or arguments.deleted):
        for details in named_jobs:
            say_if_partial(client, details.job)
    headings = _sweep_headings(named_jobs)
    # An export of a sweep must have every row.
    fold = not (
        arguments.elements or arguments.with_reruns or (headings and arguments.format != "table")
    )
    jobs = chain.from_iterable(
        client.history(
            **finished_jobs.filters(arguments),
            fold=fold,
            job_id=job_id,
            failed=arguments.failed,
            deleted=arguments.deleted,
            with_reruns=arguments.with_reruns,
        )
        for job_id in job_ids or [""]
    )
    rows = (_row(job, arguments.format, headings) for job in jobs)
    columns, keys = _COLUMNS, _KEYS
    if headings:
        columns += (Column("row", "ROW", describe_row),)
        keys = ("index", *headings.values(), *keys)
    finished_jobs.print_rows(arguments.format, columns, keys, rows)
    return 0


def _sweep_headings(named_jobs: list[JobDetails]) -> dict[str, str]:
    """Returns the heading in CSV for each column of those jobs that are sweeps."""
    headings: dict[str, str] = {}
    for details in named_jobs:
        for column in details.columns or ():
            heading = column or "value"
            while column not in headings and heading in ("index", *_KEYS, *headings.values()):
                heading = f"row_{heading}"
            headings.setdefault(column, heading)
    return headings


def _row(job: Job, output_format: str, sweep_headings: dict[str, str]) -> Row:
    row = {key: getattr(job, key) for key in _KEYS}
    if sweep_headings:
        row["index"] = index_in(job.id)
    if sweep_headings and output_format == "csv":
        values = job.row or {}
        row |= {heading: values.get(column) for column, heading in sweep_headings.items()}
    elif sweep_headings or job.row:
        row["row"] = job.row
    if job.elements:  # The row stands for many deleted elements of an array.
        if output_format == "json":
            row["elements"] = job.elements.total
        else:
            row["id"] = f"{job.id}({job.elements.total})"
    for key in ("submitted_at", "started_at", "ended_at"):
        if row[key]:
            row[key] = datetime.fromtimestamp(row[key]).astimezone().isoformat(timespec="seconds")
    return row
