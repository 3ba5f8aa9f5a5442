"""qsig: send a signal to jobs."""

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
    "qsig",
    JOBS_OR_ALL,
    "Sends a signal to every process of running jobs, on all their nodes. An operator may also\n"
    "suspend a job, which frees its slots and stops its walltime, and resume it.\n" + ALL_MEANS,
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
    fields = {"signal": flags.get("s", "TERM"), **selection(COMMAND, jobs, flags.get("t"))}
    return change_jobs(COMMAND, {"type": "signal", **fields}, waits="a" not in flags)
