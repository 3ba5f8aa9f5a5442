"""pbs_server: the server daemon."""

import gc

from torsion.commands.common.command import Command
from torsion.state_directory import StateDirectory

COMMAND = Command(
    "pbs_server", "", "Runs the server of the cluster in TORSION_HOME, in the foreground.", {}
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    if COMMAND.parse(words)[1]:
        raise COMMAND.usage_error("it takes no arguments")
    gc.disable()  # Until it runs. Imports leave no garbage, and looking for it slows them.
    from torsion.daemon.daemonize import run_daemon
    from torsion.daemon.gc_pauses import PauseLimiter
    from torsion.server.main import serve

    gc.callbacks.append(PauseLimiter())
    home = StateDirectory.find()
    return run_daemon(COMMAND.name, home, home.server_lock, home.server_logs, serve)
