"""qchkpt: checkpoint jobs, and let them keep running."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import ELEMENTS_OPTION, change_jobs, parse_with_jobs

COMMAND = Command(
    "qchkpt",
    "JOB...",
    "Checkpoints running jobs that were submitted with -c, and lets them keep running.\n"
    "It returns when each job's image is safe on disk, or says why there is no image.",
    ELEMENTS_OPTION,
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    return change_jobs(COMMAND, {"type": "checkpoint", "jobs": jobs, "elements": flags.get("t")})
