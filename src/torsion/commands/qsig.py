"""qsig: send a signal to jobs."""

from torsion.commands.command import Command
from torsion.commands.job_control import ELEMENTS_OPTION, change_jobs, parse_with_jobs

COMMAND = Command(
    "qsig",
    "JOB...",
    "Sends a signal to every process of running jobs, on all their nodes. An operator may also\n"
    "suspend a job, which frees its slots and stops its walltime, and resume it.",
    {
        "a": ("", "do not wait for the nodes to suspend or resume; signals never wait"),
        "s": ("SIGNAL", "its name or number, suspend or resume; the default is TERM"),
        **ELEMENTS_OPTION,
    },
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    fields = {"signal": flags.get("s", "TERM"), "elements": flags.get("t")}
    return change_jobs(COMMAND, {"type": "signal", "jobs": jobs, **fields}, waits="a" not in flags)
