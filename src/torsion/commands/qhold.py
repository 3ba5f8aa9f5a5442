"""qhold: keep jobs from starting, or checkpoint and stop them."""

from torsion.commands.command import Command
from torsion.commands.job_control import HOLD_OPTIONS, change_holds

COMMAND = Command(
    "qhold",
    "JOB...",
    "Keeps jobs from starting until qrls. A running job that was submitted with -c is\n"
    "checkpointed and stopped, and qrls has it go on from there.",
    HOLD_OPTIONS,
)


def run() -> None:
    COMMAND.run(lambda words: change_holds(COMMAND, words, release=False))
