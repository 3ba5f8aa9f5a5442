"""qrerun: run jobs again from the start."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import (
    ALL_MEANS,
    ELEMENTS_OPTION,
    JOBS_OR_ALL,
    change_jobs,
    parse_with_jobs,
    selection,
)

COMMAND = Command(
    "qrerun",
    JOBS_OR_ALL,
    "Kills running jobs and puts them back in their old places in line. It is for operators.\n"
    + ALL_MEANS,
    {
        "f": ("", "requeue at once, though a silent node may still be running the job"),
        **ELEMENTS_OPTION,
    },
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    chosen = selection(COMMAND, jobs, flags.get("t"))
    return change_jobs(COMMAND, {"type": "rerun", "force": "f" in flags, **chosen})
