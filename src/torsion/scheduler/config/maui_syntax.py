"""The syntax of a maui.cfg: comments, continued lines, included files and ATTRIBUTE=VALUE."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# The client appends each included file to the text, after a line of INCLUDED and its name.
INCLUDE = re.compile(r"^[ \t]*#INCLUDE[ \t]+(\S+)", re.MULTILINE)
INCLUDED = "#INCLUDED "
SETTING = re.compile(
    r"([A-Za-z][\w.]*+)(?:\s*+\[\s*+(\[?[^\[\]\s]*+\]?)\s*+\]|(?=[\s=]|$))\s*+=?\s*(.*)"
)
_ATTRIBUTE = r"[A-Za-z][\w.]*+(?:\[[^\]\s]*+\])?"
# A value may go on after a space, but not into the next attribute.
_GAP = rf"(?:\s++(?!{_ATTRIBUTE}\+?=))?"
_PAIR = re.compile(
    rf"""({_ATTRIBUTE})\s*+([-+<>=]?=){_GAP}"""
    rf"""(?:"([^"]*)"|'([^']*)'|((?:[^\s,"']|,{_GAP})*))\s*"""
)
_WORD = re.compile(r"(\S+)\s*")
# As editors and word processors leave them.
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)


class SourceLocation(NamedTuple):
    """Places sort in the order in which they are read."""

    file_number: int
    source: str
    line: int

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}"

    def seen_from(self, other: "SourceLocation") -> str:
        return f"line {self.line}" if self.source == other.source else str(self)


class Assignment(NamedTuple):
    """`USERCFG[ada] MAXJOB=4` has all of these, and `FSDEPTH 7` only a name and a value."""

    place: SourceLocation
    name: str
    label: str  # The index.
    attribute: str
    value: str

    @property
    def title(self) -> str:
        indexed = f"{self.name}[{self.label}]" if self.label else self.name
        return f"{indexed} {self.attribute}".rstrip()


def logical_lines(text: str, source: str) -> Iterator[tuple[SourceLocation, str]]:
    """Yields each line that says something, without its comment and with its continuations."""
    parts: list[str] = []
    start = place = SourceLocation(0, source, 0)
    for line in _physical_lines(text):
        place = place._replace(line=place.line + 1)
        if line.startswith(INCLUDED):
            place = SourceLocation(place.file_number + 1, line.removeprefix(INCLUDED), 0)
        if not parts:
            start = place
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


def attributes_in(text: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the (attribute, value) pairs, and the words that are not such a pair."""
    pairs, strays, position = [], [], 0
    while word := _WORD.match(text, position):
        if not (pair := _PAIR.match(text, position)):
            strays.append(word[1])
            position = word.end()
            continue
        attribute, operator, double, single, bare = pair.groups("")
        if operator in ("-=", ">="):
            strays.append(pair[0].strip())
        else:
            pairs.append((attribute, double or single or "".join(bare.split()).rstrip(",")))
        position = pair.end()
    return pairs, strays


def _physical_lines(text: str) -> list[str]:
    """The empty last one ends a line that is continued at the end of the file."""
    return [*re.split(r"\r{0,2}\n|\r", text.translate(_TYPOGRAPHY)), ""]
