"""showstart: show when a job should start."""

import time

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.maui.formatting import (
    bare_reason,
    date,
    duration,
    remaining_s,
    time_until,
    walltime,
)
from torsion.commands.pbs.job_changes import parse_with_jobs
from torsion.pbs.escaping import counted
from torsion.protocol.maui_types import JobDiagnosis, JobStatus

COMMAND = Command(
    "showstart",
    "JOB...",
    "Shows when a job should start, if every job uses its whole walltime and none overtakes it.",
    {},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    _, jobs = parse_with_jobs(COMMAND, words)
    return common.for_each_job(COMMAND, jobs, _show_estimate)


def _show_estimate(job: JobStatus, diagnosis: JobDiagnosis) -> int:
    now = time.time()
    if job.started_at and job.state != "Suspended":
        start = job.started_at
    elif diagnosis.start:
        start = max(now, diagnosis.start)
    else:
        reason = bare_reason(diagnosis) or "name one of its elements"
        cause = f"cannot determine start time for job {job.name}: {reason}"
        return common.report_failure(COMMAND, cause)
    end = _expected_end(job, max(now, start))
    end_date = f" on {date(end)}" if end else ""
    print(f"job {job.name} requires {counted(job.slots, 'proc')} for {walltime(job)}")
    print(f"Earliest start in      {duration(start - now):>11} on {date(start)}")
    print(f"Earliest completion in {time_until(end, now):>11}{end_date}")
    print("Best Partition: DEFAULT")
    if diagnosis.rough:
        print("NOTE:  the job is far back in the queue, so this is estimated from the backlog")
    print()
    return 0


def _expected_end(job: JobStatus, running_from: float) -> float | None:
    """When the job ended or will run out of walltime. None if it has no walltime."""
    if job.ended_at:
        return job.ended_at
    left_s = remaining_s(job)
    return None if left_s is None else running_from + left_s
