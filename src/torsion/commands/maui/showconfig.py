"""showconfig: the scheduler's settings."""

import re

from torsion import __version__
from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.protocol.maui_types import SettingRow

COMMAND = Command(
    "showconfig",
    "",
    "Shows every value that the scheduler goes by, and where it comes from.\n"
    "`torsion policy load` reads the output back.",
    {"v": ("", "show defaults too, as showconfig always does")},
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    common.parse_flags(COMMAND, words)
    return show(Session())


def show(session: Session) -> int:
    print(f"# Torsion version {__version__}\n")
    for row in common.survey(session, "settings", SettingRow):
        print(line_of(row))
    return 0


def line_of(row: SettingRow) -> str:
    (name, _, attribute), value = row.key.partition(" "), row.value
    if name == "#":
        name = row.key
    elif attribute:
        quote = "'" if '"' in value else '"' * bool(re.search(r"[\s']|\\$", value))
        value = f"{attribute}={quote}{value}{quote}"
    return f"{name:33} {value:24} # {row.origin}{f'; {row.remark}' * bool(row.remark)}"
