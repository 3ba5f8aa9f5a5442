"""showstart: when a job should start."""

import time

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.maui.common import date, duration
from torsion.commands.pbs.job_changes import parse_with_jobs
from torsion.pbs.escaping import counted
from torsion.protocol.maui_types import JobStatus

COMMAND = Command(
    "showstart",
    "JOB...",
    "Shows when a job should start, if all jobs run for their walltimes and none overtakes it.",
    {},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    return common.for_each_job(COMMAND, parse_with_jobs(COMMAND, words)[1], _show)


def _show(job: JobStatus) -> int:
    assert job.diagnosis is not None
    facts, now = job.diagnosis, time.time()
    started_at = None if job.state == "Suspended" else job.started_at
    start = started_at or (facts.start and max(now, facts.start))
    if not start:
        reason = facts.reason.removeprefix("Not Running: ") or "name one of its elements"
        return common.fail(COMMAND, f"cannot determine start time for job {job.name}: {reason}")
    left_s = common.remaining_s(job)
    end = job.ended_at or (None if left_s is None else max(now, start) + left_s)
    print(f"job {job.name} requires {counted(job.slots, 'proc')} for {common.walltime(job)}")
    print(f"Earliest start in      {duration(start - now):>11} on {date(start)}")
    print(
        f"Earliest completion in {duration(end and end - now):>11}"
        + (f" on {date(end)}" if end else "")
    )
    print("Best Partition: DEFAULT")
    print("NOTE:  it is far back in line, so this is worked out from the backlog\n" * facts.rough)
    return 0
