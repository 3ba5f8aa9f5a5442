"""setspri: put jobs at the front of the pending queue."""

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.pbs.escaping import is_number

COMMAND = Command(
    "setspri",
    "PRIORITY JOB...",
    "Puts jobs ahead of all the jobs whose priority the scheduler computes. A PRIORITY from 1 to\n"
    "1000 orders such jobs among themselves, and 0 undoes the command. It is for operators.",
    {},
    {"r": "give the user, account or QOS a PRIORITY with `torsion policy set`"},
)
_MAX_PRIORITY = 1000


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    _, operands = COMMAND.parse(words)
    if len(operands) < 2 or not is_number(operands[0]) or int(operands[0]) > _MAX_PRIORITY:
        raise COMMAND.usage_error(f"give a priority from 0 to {_MAX_PRIORITY}, and then a job")
    priority, *jobs = operands
    return common.change_jobs(
        COMMAND,
        {"type": "prioritise", "jobs": jobs, "priority": int(priority)},
        "job system priority adjusted",
    )
