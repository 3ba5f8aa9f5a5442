"""qrerun: run jobs again from the start."""

from torsion.commands.command import Command
from torsion.commands.job_control import ELEMENTS_OPTION, change_jobs, parse_with_jobs

COMMAND = Command(
    "qrerun",
    "JOB...",
    "Kills running jobs and puts them back in their old places in line. It is for operators.",
    {
        "f": ("", "requeue at once, though a silent node may still be running the job"),
        **ELEMENTS_OPTION,
    },
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    fields = {"force": "f" in flags, "elements": flags.get("t")}
    return change_jobs(COMMAND, {"type": "rerun", "jobs": jobs, **fields})
