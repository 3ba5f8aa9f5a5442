"""The fenced examples of the README and the manual."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {it.name: it for it in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PROMPT = re.compile(r"([a-z][\w-]*)# +(.*)")


def examples(page, language="sh"):
    found = _FENCED.findall(PAGES[page].read_text())
    return [textwrap.dedent(text) for _, kind, text in found if kind == language]


def replaced(text, placeholders):
    for placeholder, value in placeholders.items():
        text = text.replace(placeholder, value)
    return text
