"""qrun: start jobs now."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import ELEMENTS_OPTION, change_jobs, parse_with_jobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.protocol.request_dicts import RunNowDict

COMMAND = Command(
    "qrun",
    "JOB...",
    "Starts waiting jobs on free slots, whatever the scheduler would do. It is for operators.",
    {
        "a": ("", "return without waiting for the nodes, as qrun always does"),
        "H": ("NODES", "start the jobs on these nodes, joined by +"),
        **ELEMENTS_OPTION,
    },
)
_EXIT_FAILED = 2  # TORQUE's qrun exits with this code whatever the cause.


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    request: RunNowDict = {
        "type": "runnow",
        "jobs": jobs,
        "hosts": flags.get("H", ""),
        "elements": flags.get("t"),
    }
    return _EXIT_FAILED if change_jobs(COMMAND, request) else 0
