"""qrls: release held jobs."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import ALL_HELP, HOLD_OPTIONS, JOBS_OR_ALL, change_holds

COMMAND = Command(
    "qrls", JOBS_OR_ALL, f"Releases the holds that qhold and qsub -h set.\n{ALL_HELP}", HOLD_OPTIONS
)


def run() -> None:
    COMMAND.run(lambda words: change_holds(COMMAND, words, release=True))
