"""changeparam: change one of the scheduler's settings."""

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.torsion import policy

COMMAND = Command(
    "changeparam",
    "NAME VALUE...",
    "Sets what one line of a maui.cfg would, as `torsion policy set` does. It is kept.",
    {},
    options_first=True,
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    line = policy.as_line(COMMAND.parse(words)[1])
    if len(line.split()) < 2:
        raise COMMAND.usage_error("give a name and a value")
    return policy.change(Session(), COMMAND.name, "set", line)
