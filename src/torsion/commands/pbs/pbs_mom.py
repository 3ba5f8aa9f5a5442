"""pbs_mom: run the node daemon."""

from torsion.commands.common.command import Command
from torsion.commands.pbs.daemon_command import LoadedDaemon, run_in_foreground
from torsion.state_directory import StateDirectory

COMMAND = Command(
    "pbs_mom", "", "Runs the node daemon of the cluster in TORSION_HOME, in the foreground.", {}
)


def run() -> None:
    COMMAND.run(lambda words: run_in_foreground(COMMAND, _load, words))


def _load(state_dir: StateDirectory) -> LoadedDaemon:
    from torsion.node.main import serve

    return LoadedDaemon(serve, state_dir.mom_lock, state_dir.mom_logs)
