"""qdel: delete jobs."""

from torsion.client.submit.option_values import whole_number
from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import (
    ALL_HELP,
    ELEMENTS_OPTION,
    JOBS_OR_ALL,
    change_jobs,
    job_selection,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.protocol.request_dicts import DeleteDict

COMMAND = Command(
    "qdel",
    JOBS_OR_ALL,
    "Deletes jobs. A running job gets TERM, then KILL after the server's kill_delay.\n" + ALL_HELP,
    {
        "a": ("", "return without waiting for the jobs to end, as qdel always does"),
        "b": ("SECONDS", "how long to keep trying to reach the server"),
        "c": ("", "only prints a warning, because no finished job waits to be reported"),
        "m": ("MESSAGE", "tell the job's owner why (for operators)"),
        "p": (
            "",
            "purge: do not wait for the nodes, and drop the job from listings (for operators)",
        ),
        **ELEMENTS_OPTION,
        "W": ("SECONDS", "how long to wait between TERM and KILL"),
    },
)
_MAX_MESSAGE_LENGTH = 1024


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, operands = COMMAND.parse_flags(words)
    if "c" in flags:
        COMMAND.warn("-c has no effect; jobs leave the listing after keep_completed")
        if not operands:
            return 0
    if not operands:
        raise COMMAND.usage_error("name a job, or all")
    patience_s = whole_number("b", flags["b"]) if "b" in flags else None
    kill_delay_s = whole_number("W", flags["W"]) if "W" in flags else None
    request: DeleteDict = {
        "type": "delete",
        **job_selection(COMMAND, operands, flags.get("t")),
        "purge": "p" in flags,
        "kill_delay": kill_delay_s,
        "message": flags.get("m", "")[:_MAX_MESSAGE_LENGTH],
        "running_only": False,
    }
    return change_jobs(COMMAND, request, patience_s)
