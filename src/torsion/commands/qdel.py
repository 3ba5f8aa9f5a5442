"""qdel: delete jobs."""

from torsion.commands.command import Command
from torsion.commands.job_control import ELEMENTS_OPTION, change_jobs

COMMAND = Command(
    "qdel",
    "JOB... | all",
    "Deletes jobs. A running job gets TERM, then KILL after the server's kill_delay.",
    ELEMENTS_OPTION,
    unsupported="abcmpW",
)
_EVERYTHING = ("all", "ALL")


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    if not operands:
        raise COMMAND.usage_error("name a job, or all")
    elements = dict(options).get("t")
    everything = any(word in _EVERYTHING for word in operands)
    if everything and elements is not None:
        raise COMMAND.usage_error("-t needs the id of an array, not all")
    jobs = [] if everything else operands
    fields = {"jobs": jobs, "elements": elements, "everything": everything}
    return change_jobs(COMMAND, {"type": "delete", **fields})
