"""qorder: swap two jobs' places in the pending queue."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import change_jobs

COMMAND = Command(
    "qorder",
    "JOB JOB",
    "Swaps the order in which two waiting jobs are considered. Each job stays in its own queue.",
    {},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    _, jobs = COMMAND.parse(words)
    if len(jobs) != 2:
        raise COMMAND.usage_error("name two jobs")
    return change_jobs(COMMAND, {"type": "swap", "jobs": jobs})
