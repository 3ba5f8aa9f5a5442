"""qorder: swap two jobs' places in line."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import change_jobs

COMMAND = Command(
    "qorder",
    "JOB JOB",
    "Swaps the places in line of two waiting jobs. Each stays in its queue.",
    {},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    _, jobs = COMMAND.parse(words)
    if len(jobs) != 2:
        raise COMMAND.usage_error("name two jobs")
    return change_jobs(COMMAND, {"type": "swap", "jobs": jobs})
