"""qhold: keep jobs from starting, or checkpoint and stop them."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import ALL_MEANS, HOLD_OPTIONS, JOBS_OR_ALL, change_holds

COMMAND = Command(
    "qhold",
    JOBS_OR_ALL,
    "Keeps jobs from starting until qrls. A running job that was submitted with -c is\n"
    "checkpointed and stopped, and qrls has it go on from there.\n"
    f"{ALL_MEANS}\nBoth leave running jobs alone.",
    HOLD_OPTIONS,
)


def run() -> None:
    COMMAND.run(lambda words: change_holds(COMMAND, words, release=False))
