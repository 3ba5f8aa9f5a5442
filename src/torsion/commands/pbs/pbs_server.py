"""pbs_server: run the server daemon."""

import gc

from torsion.commands.common.command import Command
from torsion.commands.pbs.daemon_command import LoadedDaemon, run_in_foreground
from torsion.state_directory import StateDirectory

COMMAND = Command(
    "pbs_server", "", "Runs the server of the cluster in TORSION_HOME, in the foreground.", {}
)


def run() -> None:
    COMMAND.run(lambda words: run_in_foreground(COMMAND, _load, words))


def _load(state_dir: StateDirectory) -> LoadedDaemon:
    from torsion.daemon.gc_pauses import PauseLimiter
    from torsion.server.main import serve

    gc.callbacks.append(PauseLimiter())
    return LoadedDaemon(serve, state_dir.server_lock, state_dir.server_logs)
