"""qhold: keep jobs from starting."""

from torsion.commands.command import Command
from torsion.commands.job_control import HOLD_OPTIONS, change_holds

COMMAND = Command("qhold", "JOB...", "Keeps jobs from starting until qrls.", HOLD_OPTIONS)


def run() -> None:
    COMMAND.run(lambda words: change_holds(COMMAND, words, release=False))
