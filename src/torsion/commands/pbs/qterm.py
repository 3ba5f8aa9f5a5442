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
    "Stops the server. Running jobs go on, and `torsion up` brings it back. It is for operators.",
    {"t": ("quick", "the only way to stop; immediate and delay draw a warning")},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, servers = COMMAND.parse(words)
    manner = dict(options).get("t", "quick")
    if manner not in ("quick", "immediate", "delay"):
        raise illegal("t", f"{manner!r} is not quick, immediate or delay")
    if manner != "quick":
        COMMAND.say(f"warning: -t {manner} has no effect: running jobs go on without the server")
    session, home = Session(), StateDirectory.find()
    names = [name.removeprefix("@") for name in servers]
    session.ask(
        {"type": "describe", "kind": "server", "names": names, "attributes": ["scheduling"]}
    )
    # Only the home's owner, on the server's host, can see the server go.
    owned = os.access(home.server_lock, os.R_OK)
    process = process_control.process_of(process_control.server_of(home)) if owned else None
    session.ask({"type": "terminate"})
    if process:
        process_control.await_exit(process)
    return 0
