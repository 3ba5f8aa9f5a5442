"""The syntax of a maui.cfg: comments, continued lines, included files and ATTRIBUTE=VALUE."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# The server reads no files. The client appends each included file to the text, after a line that
# has INCLUDED and the file's name.
INCLUDE = re.compile(r"^[ \t]*#INCLUDE[ \t]+(\S+)", re.MULTILINE)
INCLUDED = "#INCLUDED "
# A line: its name, its index, and the rest.
SETTING = re.compile(
    r"([A-Za-z][\w.]*+)(?:\s*+\[\s*+(\[?[^\[\]\s]*+\]?)\s*+\]|(?=[\s=]|$))\s*+=?\s*(.*)"
)
_ATTRIBUTE = r"[A-Za-z][\w.]*+(?:\[[^\]\s]*+\])?"
# A value may go on after a space, but not into the next attribute.
_GAP = rf"(?:\s++(?!{_ATTRIBUTE}\+?=))?"
# An attribute, an operator, and a value in double quotes, in single quotes or without quotes.
_PAIR = re.compile(
    rf"""({_ATTRIBUTE})\s*+([-+<>=]?=){_GAP}"""
    rf"""(?:"([^"]*)"|'([^']*)'|((?:[^\s,"']|,{_GAP})*))\s*"""
)
_WORD = re.compile(r"(\S+)\s*")
# Typographic quotes, dashes and invisible characters, which editors and word processors leave.
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)


class SourceLocation(NamedTuple):
    """A line of a file. Locations sort in the order in which they are read."""

    file_number: int
    source: str
    line: int

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}"

    def relative_to(self, other: "SourceLocation") -> str:
        """Returns the text for this location, without the file if `other` is in the same one."""
        return f"line {self.line}" if self.source == other.source else str(self)


class Assignment(NamedTuple):
    """One value as it was written.

    `USERCFG[ada] MAXJOB=4` has all the fields, and `FSDEPTH 7` has no label and no attribute.
    """

    location: SourceLocation
    name: str
    label: str  # What Maui calls the index.
    attribute: str
    value: str

    @property
    def title(self) -> str:
        """The setting's name, for messages."""
        indexed = f"{self.name}[{self.label}]" if self.label else self.name
        return f"{indexed} {self.attribute}".rstrip()


def logical_lines(text: str, source: str) -> Iterator[tuple[SourceLocation, str]]:
    """Yields each line that is not empty, without its comment and with its continuations."""
    parts: list[str] = []
    start = location = SourceLocation(0, source, 0)
    for line in _physical_lines(text):
        location = location._replace(line=location.line + 1)
        if line.startswith(INCLUDED):
            location = SourceLocation(location.file_number + 1, line.removeprefix(INCLUDED), 0)
        if not parts:
            start = location
        content = line.partition("#")[0].strip()
        parts.append(content.removesuffix("\\"))
        if not content.endswith("\\"):
            if whole := " ".join(parts).strip():
                yield start, whole
            parts.clear()


def missing_includes(text: str) -> list[str]:
    """Returns the files that `#INCLUDE` names and that the client did not append."""
    lines = _physical_lines(text)
    appended = {line.removeprefix(INCLUDED) for line in lines if line.startswith(INCLUDED)}
    named = (found[1] for line in lines if (found := INCLUDE.match(line)))
    return [name for name in dict.fromkeys(named) if name not in appended]


def split_attributes(text: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the (attribute, value) pairs, and the words that are not such a pair."""
    pairs = []
    stray_words = []
    position = 0
    while word := _WORD.match(text, position):
        pair = _PAIR.match(text, position)
        if not pair:
            stray_words.append(word[1])
            position = word.end()
            continue
        attribute, operator, double_quoted, single_quoted, bare = pair.groups("")
        if operator in ("-=", ">="):
            stray_words.append(pair[0].strip())
        else:
            value = double_quoted or single_quoted or "".join(bare.split()).rstrip(",")
            pairs.append((attribute, value))
        position = pair.end()
    return pairs, stray_words


def _physical_lines(text: str) -> list[str]:
    """Splits the text, and adds an empty line to end any line that the last one continues."""
    return [*re.split(r"\r{0,2}\n|\r", text.translate(_TYPOGRAPHY)), ""]
