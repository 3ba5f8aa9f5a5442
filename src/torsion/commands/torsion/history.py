"""`torsion history`: list finished jobs, with their efficiency."""

from argparse import Namespace
from datetime import datetime

from torsion.commands.common.tables import Column, Row
from torsion.commands.torsion.support import finished_jobs
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Job


def _format_date(iso_time: str) -> str:
    """Drops the time zone."""
    return iso_time[:19].replace("T", " ")


def _format_nodes(nodes: list[str]) -> str:
    """Shows the node that ran the script, and how many other nodes there were."""
    if len(nodes) > 1:
        return f"{nodes[0]}+{len(nodes) - 1}"
    return nodes[0] if nodes else "-"


_COLUMNS = (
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
)
# The attributes of a Job that JSON and CSV show.
_KEYS = (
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
)


def main(arguments: Namespace) -> int:
    jobs = finished_jobs.fetch(arguments, fold=not arguments.elements)
    if arguments.failed:
        jobs = (job for job in jobs if not job.succeeded)
    rows = (_row(job, arguments.format) for job in jobs)
    finished_jobs.print_rows(arguments.format, _COLUMNS, _KEYS, rows)
    return 0


def _row(job: Job, output_format: str) -> Row:
    row = {key: getattr(job, key) for key in _KEYS}
    if job.elements:  # The row stands for many deleted elements of an array.
        if output_format == "json":
            row["elements"] = job.elements.total
        else:
            row["id"] = f"{job.id}({job.elements.total})"
    for key in ("submitted_at", "started_at", "ended_at"):
        if row[key]:
            row[key] = datetime.fromtimestamp(row[key]).astimezone().isoformat(timespec="seconds")
    return row
