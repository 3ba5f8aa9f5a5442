"""qterm: stop the server."""

import os

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.torsion.service import process_control
from torsion.pbs.errors import illegal
from torsion.state_directory import StateDirectory

COMMAND = Command(
    "qterm",
    "[SERVER]",
    "Stops the server. Running jobs continue, and `torsion up` starts the server again.\n"
    "It is for operators.",
    {"t": ("quick", "the only way to stop; immediate and delay are accepted with a warning")},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, servers = COMMAND.parse_flags(words)
    shutdown_type = flags.get("t", "quick")
    if shutdown_type not in ("quick", "immediate", "delay"):
        raise illegal("t", f"{shutdown_type!r} is not quick, immediate or delay")
    if shutdown_type != "quick":
        COMMAND.warn(f"-t {shutdown_type} has no effect: running jobs go on without the server")
    session = Session()
    state_dir = StateDirectory.find()
    # This request only checks the names: the server refuses one that is not its own.
    names = [name.removeprefix("@") for name in servers]
    session.ask(
        {"type": "describe", "kind": "server", "names": names, "attributes": ["scheduling"]}
    )
    # Only the state directory's owner, on the server's host, can wait for the process to exit.
    process = None
    if os.access(state_dir.server_lock, os.R_OK):
        process = process_control.process_of(process_control.server_of(state_dir))
    session.ask({"type": "terminate"})
    if process:
        process_control.wait_for_exit(process)
    return 0
