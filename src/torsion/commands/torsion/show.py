"""`torsion show`: show what a job asked for and used, and suggest a better request."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator

from msgspec import json
from msgspec.structs import asdict

from torsion.client.api import Client
from torsion.client.task_client import write_out
from torsion.commands.common.tables import Column, Row, print_table
from torsion.commands.torsion.support.messages import format_time
from torsion.pbs.escaping import counted, describe_row, listed, one_line
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Job, JobDetails, Spread, Use

_MAX_IDS_SHOWN = 10


def main(arguments: Namespace) -> int:
    client = Client()
    if arguments.script:
        write_out(sys.stdout.fileno(), client.script(arguments.job))
        return 0
    details = client.show(arguments.job)
    if arguments.json:
        print(json.encode(details).decode())
        return 0
    facts = [(label, text) for label, text in _facts(details) if text]
    width = max(len(label) for label, _ in facts) + 1
    for label, text in facts:
        print(f"{label + ':':{width}}  {one_line(text)}")
    if len(details.attempts) > 1:
        print()
        _print_attempts(details)
    if details.use:
        print()
        _print_use(details.job, details.use)
    if details.suggestion:
        print(f"\nA better request: -l {details.suggestion}")
    return 0


def _facts(details: JobDetails) -> Iterator[tuple[str, str]]:
    job = details.job
    resources = [f"{name}={text}" for name, text in details.resources.items() if name != "nodect"]
    yield "Job", f"{job.id} ({job.name})"
    yield "State", _state(job)
    yield "Comment", job.reason
    yield "Owner", f"{job.user}, for the account {job.account}" if job.account else job.user
    yield "Command" if details.is_command else "Arguments", shlex.join(details.arguments)
    yield "Columns", " ".join(f"{{{column}}}" for column in details.columns or ())
    yield "Row", describe_row(job.row, max_length=10_000) if job.row else ""
    yield "Indices", details.indices
    yield "Directory", details.directory
    yield "Queue", job.queue
    yield "Resources", ",".join(resources)
    yield "Depends on", details.dependencies
    yield "Submitted", format_time(job.submitted_at)
    yield (
        "Started",
        f"{format_time(job.started_at)} on {listed(job.nodes)}" if job.started_at else "",
    )
    yield "Ended", format_time(job.ended_at) if job.ended_at else ""
    is_file_for_each = job.elements and details.columns is None and not details.is_command
    suffix = "-INDEX" if is_file_for_each else ""
    yield "Output", job.output_path + suffix
    yield "Error", "" if details.joins_streams else job.error_path + suffix
    yield "Rerun of", details.rerun_of or ""
    yield "Rerun as", listed(details.reruns, _MAX_IDS_SHOWN)
    yield "Aborted behind it", listed(details.aborted_dependants, _MAX_IDS_SHOWN)


def _state(job: Job) -> str:
    if elements := job.elements:
        counts = {
            "yet to run": elements.waiting,
            "running": elements.running,
            "succeeded": elements.succeeded,
            "failed": elements.failed,
            "deleted": elements.deleted,
            "skipped, having succeeded before": elements.skipped,
        }
        breakdown = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        return f"{job.state} ({breakdown})"
    state = f"{job.state} ({job.outcome})" if job.outcome else job.state
    return state if job.exit_status is None else f"{state}, with exit status {job.exit_status}"


def _print_attempts(details: JobDetails) -> None:
    columns = (
        Column("number", "ATTEMPT", numeric=True),
        Column("started_at", "STARTED", format_time),
        Column("node", "NODE"),
        Column("walltime_s", "WALLTIME", _format_seconds, numeric=True),
        Column("memory", "MEMORY", _format_bytes, numeric=True),
        Column("exit_status", "EXIT", numeric=True),
        Column("reason", "COMMENT"),
    )
    rows = [
        {**asdict(attempt), "number": number, "memory": attempt.peak_memory_bytes or None}
        for number, attempt in enumerate(details.attempts, 1)
    ]
    print_table(columns, rows)


def _print_use(job: Job, use: Use) -> None:
    figures = ("lowest", "median", "highest") if job.elements else ("highest",)
    title = f"USE OF {counted(use.runs, 'element').upper()}" if job.elements else "USE"
    columns = [
        Column("resource", title),
        *(Column(name, name.upper() if job.elements else "USED", numeric=True) for name in figures),
        Column("requested", "REQUESTED", numeric=True),
        Column(
            "share", "HIGHEST SHARE" if job.elements else "SHARE", "{:.0%}".format, numeric=True
        ),
    ]
    rows = [
        _use_row("CPU cores", use.cores, job.slots, lambda cores: f"{round(cores, 2):g}"),
        _use_row("Memory", use.memory_bytes, job.memory_limit_bytes, _format_bytes),
        _use_row("Walltime", use.walltime_s, job.walltime_limit_s, _format_seconds),
    ]
    print_table(columns, [row for row in rows if row["highest"] or row["requested"]])


def _use_row(
    resource: str,
    spread: Spread | None,
    requested: int | None,
    format_value: Callable[[float], str],
) -> Row:
    row: dict[str, object] = dict.fromkeys(("lowest", "median", "highest", "requested", "share"))
    row["resource"] = resource
    if spread:
        row |= {name: format_value(value) for name, value in asdict(spread).items()}
    if requested:
        row["requested"] = format_value(requested)
    if spread and requested:
        row["share"] = spread.highest / requested
    return row


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 60 else format_duration(seconds)


def _format_bytes(size_bytes: float) -> str:
    megabytes = size_bytes / 2**20
    return f"{megabytes:.0f}mb" if megabytes < 10_240 else f"{megabytes / 1024:.1f}gb"
