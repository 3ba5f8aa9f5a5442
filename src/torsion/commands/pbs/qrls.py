"""qrls: release held jobs."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import ALL_MEANS, HOLD_OPTIONS, JOBS_OR_ALL, change_holds

COMMAND = Command(
    "qrls", JOBS_OR_ALL, f"Releases the holds of qhold and qsub -h.\n{ALL_MEANS}", HOLD_OPTIONS
)


def run() -> None:
    COMMAND.run(lambda words: change_holds(COMMAND, words, release=True))
