"""showconfig: show the scheduler's settings."""

import re

from torsion import __version__
from torsion.client.session import Session
from torsion.commands.common.command import Command
from torsion.commands.maui import common, queries
from torsion.protocol.maui_types import SettingRow

COMMAND = Command(
    "showconfig",
    "",
    "Shows every setting that the scheduler uses, and where its value comes from.\n"
    "`torsion policy load` can read the output back.",
    {"v": ("", "has no effect, because showconfig always shows the defaults too")},
)
_NEEDS_QUOTES = re.compile(r"[\s']|\\$")


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    common.parse_without_operands(COMMAND, words)
    print_settings(Session())
    return 0


def print_settings(session: Session) -> None:
    print(f"# Torsion version {__version__}\n")
    rows = list(queries.status_rows(session, "settings", SettingRow))
    for row in rows:
        print(config_line(row))


def config_line(row: SettingRow) -> str:
    """Formats a setting as a line of a maui.cfg, with its origin as a comment."""
    # A key is a name, or a name and an attribute such as `USERCFG[ada] MAXJOB`, or a comment.
    name, _, attribute = row.key.partition(" ")
    value = row.value
    if name == "#":
        name = row.key
    elif attribute:
        value = f"{attribute}={_quoted(value)}"
    comment = f"{row.origin}; {row.remark}" if row.remark else row.origin
    return f"{name:33} {value:24} # {comment}"


def _quoted(value: str) -> str:
    if '"' in value:
        return f"'{value}'"
    return f'"{value}"' if _NEEDS_QUOTES.search(value) else value
