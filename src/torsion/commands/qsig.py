"""qsig: send a signal to jobs."""

from torsion.commands.command import Command
from torsion.commands.job_control import ELEMENTS_OPTION, change_jobs, parse_with_jobs

COMMAND = Command(
    "qsig",
    "JOB...",
    "Sends a signal to every process of running jobs, on all their nodes.",
    {
        "a": ("", "return without waiting for the nodes, as qsig always does"),
        "s": ("SIGNAL", "its name or number; the default is TERM"),
        **ELEMENTS_OPTION,
    },
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    fields = {"signal": flags.get("s", "TERM"), "elements": flags.get("t")}
    return change_jobs(COMMAND, {"type": "signal", "jobs": jobs, **fields})
