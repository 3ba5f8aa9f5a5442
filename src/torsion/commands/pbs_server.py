"""pbs_server: the server daemon."""

from torsion.commands.command import Command
from torsion.daemon.process import run_daemon
from torsion.home import Home
from torsion.server.main import serve

COMMAND = Command(
    "pbs_server", "", "Runs the server of the cluster in TORSION_HOME, in the foreground.", {}
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    if COMMAND.parse(words)[1]:
        raise COMMAND.usage_error("it takes no arguments")
    home = Home.find()
    return run_daemon(COMMAND.name, home, home.server_lock, home.server_logs, serve)
