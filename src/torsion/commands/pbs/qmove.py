"""qmove: move jobs to another queue."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import change_jobs_through_filter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.protocol.request_dicts import MoveDict

COMMAND = Command(
    "qmove",
    "QUEUE JOB...",
    "Moves waiting jobs to another queue, if that queue would accept them.",
    {},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    _, operands = COMMAND.parse(words)
    if len(operands) < 2:
        raise COMMAND.usage_error("name a queue and a job")
    queue, *jobs = operands
    request: MoveDict = {"type": "move", "destination": queue, "jobs": jobs}
    return change_jobs_through_filter(COMMAND, request)
