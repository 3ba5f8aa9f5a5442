"""How `torsion`'s subcommands print warnings and paragraphs."""

import shutil
import textwrap
import time

from torsion.commands.common import command

_MIN_COLUMNS = 40
_MAX_COLUMNS = 120


def say(text: object) -> None:
    """Prints one line on standard error, after `torsion: `."""
    command.say("torsion", text)


def warn(text: object) -> None:
    say(f"warning: {text}")


def paragraph(text: str, first_indent: str = "", later_indent: str = "") -> str:
    """Wraps the text for a terminal. Elsewhere it stays one line, which programs can search."""
    columns = shutil.get_terminal_size((0, 0)).columns
    if not columns:
        return first_indent + text
    return textwrap.fill(
        text,
        max(_MIN_COLUMNS, min(columns, _MAX_COLUMNS)),
        initial_indent=first_indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def print_paragraph(text: str) -> None:
    print(paragraph(text), flush=True)


def format_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
