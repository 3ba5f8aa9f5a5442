"""`torsion usage`: add up the core-hours and the efficiency of finished jobs."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass

from torsion.client.api import Client
from torsion.commands.common.tables import Column
from torsion.commands.torsion.support import finished_jobs
from torsion.pbs.units import format_duration
from torsion.protocol.api_types import Job

_FIGURE_COLUMNS = (
    Column("jobs", "JOBS", numeric=True),
    Column("failed", "FAILED", numeric=True),
    *finished_jobs.EFFICIENCY_COLUMNS,
    Column("gpu_hours", "GPU-H", "{:.2f}".format, numeric=True),
    Column("mean_wait_s", "MEAN WAIT", format_duration, numeric=True),
)


@dataclass
class _Sums:
    """The sums over the jobs of one user, group, account or queue."""

    jobs: int = 0
    failed: int = 0
    started: int = 0
    waited_s: float = 0
    slot_s: float = 0
    cpu_s: float = 0
    gpu_s: float = 0
    # Each byte counts for as long as its job ran, and only if that job asked for memory.
    used_byte_s: float = 0
    requested_byte_s: float = 0

    def add(self, job: Job) -> None:
        count = job.elements.total if job.elements else 1
        self.jobs += count
        if not job.succeeded:
            self.failed += count
        if job.started_at:
            self.started += 1
            self.waited_s += max(0, job.started_at - job.submitted_at)
        walltime_s = job.walltime_s + job.retried_walltime_s
        self.slot_s += job.slots * walltime_s
        self.cpu_s += job.cpu_s + job.retried_cpu_s
        self.gpu_s += job.gpus * walltime_s
        if job.memory_limit_bytes and job.peak_memory_bytes:
            self.used_byte_s += job.peak_memory_bytes * job.walltime_s
            self.requested_byte_s += job.memory_limit_bytes * job.walltime_s

    def figures(self) -> dict[str, object]:
        return {
            "jobs": self.jobs,
            "failed": self.failed,
            "core_hours": self.slot_s / 3600,
            "cpu_efficiency": _ratio(self.cpu_s, self.slot_s),
            "memory_efficiency": _ratio(self.used_byte_s, self.requested_byte_s),
            "gpu_hours": self.gpu_s / 3600,
            "mean_wait_s": _ratio(self.waited_s, self.started),
        }


def main(arguments: Namespace) -> int:
    group_by = arguments.by
    sums_by_name: dict[str, _Sums] = defaultdict(_Sums)
    total = _Sums()
    for job in finished_jobs.fetch(Client(), arguments, fold=True):
        sums_by_name[getattr(job, group_by)].add(job)
        total.add(job)
    names = sorted(sums_by_name, key=lambda name: (-sums_by_name[name].slot_s, name))
    rows = [{group_by: name, **sums_by_name[name].figures()} for name in names]
    if arguments.format == "table" and len(rows) > 1:
        rows.append({group_by: "total", **total.figures()})
    columns = (Column(group_by, group_by.upper()), *_FIGURE_COLUMNS)
    finished_jobs.print_rows(arguments.format, columns, [column.key for column in columns], rows)
    return 0


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
