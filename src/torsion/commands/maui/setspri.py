"""setspri: put jobs at the front of the line."""

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.pbs.escaping import is_number

COMMAND = Command(
    "setspri",
    "PRIORITY JOB...",
    "Puts jobs ahead of all whose priority is worked out. PRIORITY, from 1 to 1000, orders such\n"
    "jobs among themselves, and 0 undoes it. It is for operators.",
    {},
    {"r": "give the user, account or QOS a PRIORITY with `torsion policy set`"},
)
_HIGHEST = 1000


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    priority, *jobs = COMMAND.parse(words)[1] or [""]
    if not jobs or not is_number(priority) or int(priority) > _HIGHEST:
        raise COMMAND.usage_error(f"give a priority from 0 to {_HIGHEST}, and then a job")
    request = {"type": "prioritise", "jobs": jobs, "priority": int(priority)}
    return common.change_jobs(COMMAND, request, "job system priority adjusted")
