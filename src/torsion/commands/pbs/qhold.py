"""qhold: keep jobs from starting, or checkpoint and stop them."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import ALL_HELP, HOLD_OPTIONS, JOBS_OR_ALL, change_holds

COMMAND = Command(
    "qhold",
    JOBS_OR_ALL,
    "Keeps jobs from starting until qrls releases them. A running job that was submitted with -c\n"
    "is checkpointed and stopped, and continues from its checkpoint after qrls.\n"
    f"{ALL_HELP}\nWith either word, running jobs are left alone.",
    HOLD_OPTIONS,
)


def run() -> None:
    COMMAND.run(lambda words: change_holds(COMMAND, words, release=False))
