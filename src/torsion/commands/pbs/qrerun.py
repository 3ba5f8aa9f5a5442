"""qrerun: run jobs again from the start."""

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
    from torsion.protocol.request_dicts import RerunDict

COMMAND = Command(
    "qrerun",
    JOBS_OR_ALL,
    "Kills running jobs and requeues each one in its old position. It is for operators.\n"
    + ALL_HELP,
    {
        "f": ("", "requeue at once, even though a silent node may still be running the job"),
        **ELEMENTS_OPTION,
    },
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    selection = job_selection(COMMAND, jobs, flags.get("t"))
    request: RerunDict = {"type": "rerun", "force": "f" in flags, **selection}
    return change_jobs(COMMAND, request)
