"""qmove: move jobs to another queue."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import change_jobs

COMMAND = Command(
    "qmove", "QUEUE JOB...", "Moves waiting jobs to a queue that would accept them.", {}
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    _, operands = COMMAND.parse(words)
    if len(operands) < 2:
        raise COMMAND.usage_error("name a queue and a job")
    return change_jobs(COMMAND, {"type": "move", "destination": operands[0], "jobs": operands[1:]})
