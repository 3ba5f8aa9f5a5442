"""qterm: stop the server."""

import os

from torsion.client.thin import Session
from torsion.commands import daemons
from torsion.commands.command import Command
from torsion.home import Home
from torsion.pbs.errors import illegal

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
    session, home = Session(), Home.find()
    names = [name.removeprefix("@") for name in servers]
    session.ask(
        {"type": "describe", "kind": "server", "names": names, "attributes": ["scheduling"]}
    )
    # Only the home's owner, on the server's host, can see the server go.
    owned = os.access(home.server_lock, os.R_OK)
    process = daemons.process_of(daemons.server_of(home)) if owned else None
    session.ask({"type": "terminate"})
    if process:
        daemons.await_exit(process)
    return 0
