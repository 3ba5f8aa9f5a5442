"""qdel: delete jobs."""

from torsion.client.submit.option_values import whole_number
from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import (
    ALL_MEANS,
    ELEMENTS_OPTION,
    JOBS_OR_ALL,
    change_jobs,
    selection,
)

COMMAND = Command(
    "qdel",
    JOBS_OR_ALL,
    "Deletes jobs. A running job gets TERM, then KILL after the server's kill_delay.\n" + ALL_MEANS,
    {
        "a": ("", "return without waiting for the jobs to die, as qdel always does"),
        "b": ("SECONDS", "how long to go on trying to reach the server"),
        "c": ("", "draws a warning: no finished job waits to be reported"),
        "m": ("MESSAGE", "tell the owner why (operators)"),
        "p": ("", "purge: wait for no node, and drop the job from listings (operators)"),
        **ELEMENTS_OPTION,
        "W": ("SECONDS", "the time from TERM to KILL"),
    },
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    flags = dict(options)
    if "c" in flags:
        COMMAND.say("warning: -c has no effect; jobs leave the listing after keep_completed")
        if not operands:
            return 0
    if not operands:
        raise COMMAND.usage_error("name a job, or all")
    numbers = {letter: whole_number(letter, flags[letter]) for letter in flags.keys() & set("bW")}
    request: dict[str, object] = {
        "type": "delete",
        **selection(COMMAND, operands, flags.get("t")),
        "purge": "p" in flags,
        "kill_delay": numbers.get("W"),
        "message": flags.get("m", "")[:1024],
    }
    return change_jobs(COMMAND, request, numbers.get("b"))
