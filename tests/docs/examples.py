"""Finds the pages of the README and the manual, and the fenced examples on them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCED_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# These lines install or test Torsion, or install other packages. CI runs commands like them.
_BUILD_COMMAND = re.compile(r"^(make|\S*pip|python3 -m venv) .*\n", re.MULTILINE)


def _page_name(path):
    """A page goes by its file name. READMEs share one, so they go by their paths."""
    return str(path.relative_to(ROOT)) if path.name == "README.md" else path.name


PAGES = {_page_name(path): path for path in PAGE_PATHS}


def _blocks(page):
    for _, language, text in _FENCED_BLOCK.findall(PAGES[page].read_text()):
        yield language, textwrap.dedent(text)


def examples(page, language="sh"):
    """Returns the text of each of the page's blocks that is marked with this language."""
    return [text for marked, text in _blocks(page) if marked == language]


def shell_examples(page, leave_out=()):
    """Returns the commands to test from each block, in the page's order.

    An `sh` block holds only commands. In a `console` block, the commands are the lines that start
    with `$ `, and the other lines are output. A `bash` block is never run: it holds an alternative
    to another step, or a command for a machine outside the cluster. Blocks that begin with a
    string in `leave_out` are skipped.
    """
    found = []
    for language, text in _blocks(page):
        if text.startswith(leave_out):
            continue
        if language == "sh":
            found.append(_BUILD_COMMAND.sub("", text))
        elif language == "console":
            found.append("".join(re.findall(r"^\$ (.*\n)", text, re.MULTILINE)))
    return found


def with_replacements(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text
