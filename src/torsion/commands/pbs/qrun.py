"""qrun: start jobs now."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import ELEMENTS_OPTION, change_jobs, parse_with_jobs

COMMAND = Command(
    "qrun",
    "JOB...",
    "Starts waiting jobs on free slots, whatever the scheduler would do. It is for operators.",
    {
        "a": ("", "return without waiting for the nodes, as qrun always does"),
        "H": ("NODES", "on these nodes, joined by +"),
        **ELEMENTS_OPTION,
    },
)
_FAILED = 2  # As in TORQUE, whatever the cause.


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    fields = {"hosts": flags.get("H", ""), "elements": flags.get("t")}
    return _FAILED if change_jobs(COMMAND, {"type": "runnow", "jobs": jobs, **fields}) else 0
