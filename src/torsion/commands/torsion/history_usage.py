"""`torsion history` and `torsion usage`."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from torsion.client.api import Client
from torsion.commands.common import tables
from torsion.commands.common.tables import Column, Row
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Job


def _first_node(nodes: list[str]) -> str:
    """The one that ran the script, and how many others there were."""
    if len(nodes) > 1:
        return f"{nodes[0]}+{len(nodes) - 1}"
    return nodes[0] if nodes else "-"


_EFFICIENCIES = (
    Column("core_hours", "CORE-H", "{:.2f}".format, numeric=True),
    Column("cpu_efficiency", "CPU", "{:.0%}".format, numeric=True),
    Column("memory_efficiency", "MEMORY", "{:.0%}".format, numeric=True),
)
_HISTORY = (
    *(Column(key, key.upper()) for key in ("id", "name", "user", "queue")),
    Column("ended_at", "ENDED", lambda text: text[:19].replace("T", " ")),
    Column("exit_status", "EXIT", numeric=True),
    Column("slots", "SLOTS", numeric=True),
    Column("walltime_s", "WALLTIME", format_duration, numeric=True),
    *_EFFICIENCIES,
    Column("nodes", "NODE", _first_node),
)
_HISTORY_KEYS = (
    *("id", "name", "user", "group", "account", "queue", "submitted_at", "started_at", "ended_at"),
    *("exit_status", "slots", "gpus", "walltime_s", "cpu_s", "peak_memory_bytes"),
    *("memory_limit_bytes", "core_hours", "cpu_efficiency", "memory_efficiency", "reason"),
    "nodes",
)
_USAGE = (
    Column("jobs", "JOBS", numeric=True),
    Column("failed", "FAILED", numeric=True),
    *_EFFICIENCIES,
    Column("gpu_hours", "GPU-H", "{:.2f}".format, numeric=True),
    Column("mean_wait_s", "MEAN WAIT", format_duration, numeric=True),
)


@dataclass
class _Sum:
    jobs: int = 0
    failed: int = 0
    started: int = 0
    waited_s: float = 0
    slot_s: float = 0
    cpu_s: float = 0
    gpu_s: float = 0
    # Each byte counts for as long as its job ran, and only if that job asked for memory.
    used_byte_s: float = 0
    asked_byte_s: float = 0

    def add(self, job: Job) -> None:
        count = job.elements.total if job.elements else 1
        self.jobs += count
        if not job.succeeded:
            self.failed += count
        if job.started_at:
            self.started += 1
            self.waited_s += max(0, job.started_at - job.submitted_at)
        self.slot_s += job.slots * job.walltime_s
        self.cpu_s += job.cpu_s
        self.gpu_s += job.gpus * job.walltime_s
        if job.memory_limit_bytes and job.peak_memory_bytes:
            self.used_byte_s += job.peak_memory_bytes * job.walltime_s
            self.asked_byte_s += job.memory_limit_bytes * job.walltime_s

    def row(self) -> dict[str, object]:
        return {
            "jobs": self.jobs,
            "failed": self.failed,
            "core_hours": self.slot_s / 3600,
            "cpu_efficiency": self.cpu_s / self.slot_s if self.slot_s else None,
            "memory_efficiency": self.used_byte_s / self.asked_byte_s
            if self.asked_byte_s
            else None,
            "gpu_hours": self.gpu_s / 3600,
            "mean_wait_s": self.waited_s / self.started if self.started else None,
        }


def history(arguments: Namespace) -> int:
    jobs = _finished(arguments, fold=not arguments.elements)
    rows = (
        _history_row(job, arguments.format)
        for job in jobs
        if not (arguments.failed and job.succeeded)
    )
    _print(arguments.format, _HISTORY, _HISTORY_KEYS, rows)
    return 0


def usage(arguments: Namespace) -> int:
    sums, total, by = defaultdict[str, _Sum](_Sum), _Sum(), arguments.by
    for job in _finished(arguments, fold=True):
        sums[getattr(job, by)].add(job)
        total.add(job)
    ranked = sorted(sums.items(), key=lambda it: (-it[1].slot_s, it[0]))
    ranked += [("total", total)] * (arguments.format == "table" and len(sums) > 1)
    columns = (Column(by, by.upper()), *_USAGE)
    rows = ({by: name, **it.row()} for name, it in ranked)
    _print(arguments.format, columns, [it.key for it in columns], rows)
    return 0


def _finished(it: Namespace, *, fold: bool) -> Iterator[Job]:
    whose = {"users": it.user, "groups": it.group, "accounts": it.account, "nodes": it.node}
    return Client().history(
        since=it.since, until=it.until, queue=it.queue, name=it.name, fold=fold, **whose
    )


def _history_row(job: Job, form: str) -> Row:
    row = {key: getattr(job, key) for key in _HISTORY_KEYS}
    if job.elements and form == "json":
        row["elements"] = job.elements.total
    elif job.elements:
        row["id"] = f"{job.id}({job.elements.total})"
    for key in ("submitted_at", "started_at", "ended_at"):
        if row[key]:
            row[key] = datetime.fromtimestamp(row[key]).astimezone().isoformat(timespec="seconds")
    return row


def _print(form: str, columns: Sequence[Column], keys: Sequence[str], rows: Iterable[Row]) -> None:
    rounded = (
        {key: round(it, 6) if isinstance(it, float) else it for key, it in row.items()}
        for row in rows
    )
    if form == "table":
        tables.print_table(columns, rounded)
    elif form == "json":
        tables.print_json(rounded)
    else:
        tables.print_csv(keys, rounded)
