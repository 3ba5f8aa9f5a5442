"""changeparam: change one of the scheduler's settings."""

from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.torsion import policy

COMMAND = Command(
    "changeparam",
    "NAME VALUE...",
    "Changes one of the scheduler's settings, as `torsion policy set` does.\n"
    "Write the setting as one line of a maui.cfg. The change outlasts restarts.",
    {},
    options_first=True,
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    _, operands = COMMAND.parse(words)
    line = policy.as_config_line(operands)
    if len(line.split()) < 2:
        raise COMMAND.usage_error("give a name and a value")
    policy.configure(Session(), COMMAND.name, {"type": "configure", "verb": "set", "text": line})
    return 0
