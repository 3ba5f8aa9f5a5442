"""qsig: send a signal to jobs."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import (
    ALL_HELP,
    ELEMENTS_OPTION,
    JOBS_OR_ALL,
    change_jobs,
    job_selection,
    parse_with_jobs,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.protocol.request_dicts import SignalDict

COMMAND = Command(
    "qsig",
    JOBS_OR_ALL,
    "Sends a signal to every process of running jobs, on all their nodes. An operator may also\n"
    "suspend a job, which frees its slots and stops its walltime, and resume it.\n" + ALL_HELP,
    {
        "a": ("", "do not wait for the nodes to suspend or resume; qsig never waits for a signal"),
        "s": ("SIGNAL", "a signal's name or number, or suspend, or resume (default: TERM)"),
        **ELEMENTS_OPTION,
    },
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    selection = job_selection(COMMAND, jobs, flags.get("t"))
    request: SignalDict = {"type": "signal", "signal": flags.get("s", "TERM"), **selection}
    return change_jobs(COMMAND, request, wait_for_nodes="a" not in flags)
