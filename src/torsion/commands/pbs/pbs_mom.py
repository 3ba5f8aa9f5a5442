"""pbs_mom: the node daemon."""

import gc

from torsion.commands.common.command import Command
from torsion.state_directory import StateDirectory

COMMAND = Command(
    "pbs_mom", "", "Runs the node daemon of the cluster in TORSION_HOME, in the foreground.", {}
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    if COMMAND.parse(words)[1]:
        raise COMMAND.usage_error("it takes no arguments")
    gc.disable()  # Until it runs. Imports leave no garbage, and looking for it slows them.
    from torsion.daemon.daemonize import run_daemon
    from torsion.node.main import serve

    home = StateDirectory.find()
    return run_daemon(COMMAND.name, home, home.mom_lock, home.mom_logs, serve)
