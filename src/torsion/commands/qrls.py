"""qrls: release held jobs."""

from torsion.commands.command import Command
from torsion.commands.job_control import HOLD_OPTIONS, change_holds

COMMAND = Command("qrls", "JOB...", "Releases the holds of qhold and qsub -h.", HOLD_OPTIONS)


def run() -> None:
    COMMAND.run(lambda words: change_holds(COMMAND, words, release=True))
