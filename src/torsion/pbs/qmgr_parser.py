"""qmgr's grammar: `VERB OBJECT [NAMES] [ATTRIBUTE [= VALUE], ...]`."""

import re
from typing import NamedTuple

from torsion.pbs.directives import CLOSING_QUOTES, DASHES
from torsion.pbs.errors import UsageError
from torsion.pbs.getopt import split_list

_VERBS = ("active", "create", "delete", "list", "print", "set", "unset", "quit", "exit", "help")
_KINDS = ("server", "queue", "node")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_][\w.-]*?)\s*([+-]?=)\s*(.*?)\s*", re.DOTALL)
# For the cases that quotes cannot hold, such as a value with both kinds.
_ESCAPE = re.compile(r"\\x(22|5c)")
_COMMAND_TEXT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;#])+|#.*""")
# What a word processor makes of the quotes around a value, and of the hyphen in `-=`.
_PASTED = re.compile(
    r"""("[^"]*"|'[^']*')|(?<=[=,\s])"""
    + f"(?:{'|'.join(f'{a}([^{b}]*){b}' for a, b in CLOSING_QUOTES.items() if not a.isascii())})"
    + f"|([{DASHES}])(?=[=0-9])"
)


class QmgrAssignment(NamedTuple):
    attribute: str
    operator: str  # "=", "+=" or "-=", or "" where an attribute is only named.
    value: str


class QmgrCommand(NamedTuple):
    verb: str
    kind: str
    names: list[str]  # Each NAME, NAME@SERVER or, for all of its kind, @SERVER.
    assignments: list[QmgrAssignment]


def split_commands(text: str) -> list[tuple[int, str]]:
    """Each with its line's number. They end at a line end or `;`, and `#` starts a comment."""
    commands = []
    lines = enumerate(re.split("\r\n?|\n", text.removeprefix("\ufeff")), 1)
    for number, line in lines:
        while line.endswith("\\") and not line.lstrip().startswith("#"):
            line = line[:-1] + next(lines, (0, ""))[1]
        parts = (part.strip() for part in _COMMAND_TEXT.findall(_PASTED.sub(_as_typed, line)))
        commands += [(number, part) for part in parts if part and not part.startswith("#")]
    return commands


def _as_typed(match: re.Match[str]) -> str:
    straight, *quoted, dash = match.groups()
    if straight or dash:
        return straight or "-"
    value = next(text for text in quoted if text is not None)
    return f"'{value}'" if '"' in value else f'"{value}"'


def parse_command(text: str) -> QmgrCommand:
    if re.search("[\udc80-\udcff]", text):
        raise UsageError("Syntax error - the text is not UTF-8")
    word, rest = _next_word(text)
    verb = "help" if word == "?" else _expand(word, _VERBS, "Illegal operation")
    if verb in ("quit", "exit", "help"):
        return QmgrCommand("quit" if verb == "exit" else verb, "", [], [])
    word, rest = _next_word(rest)
    kind = _expand(word.lower().removesuffix("s") or word, _KINDS, "Illegal object type")
    names: list[str] = []
    starts_with_name = bool(rest) and not _ASSIGNMENT.fullmatch(split_list(rest)[0])
    if starts_with_name and kind != "server":
        word, rest = _next_word(re.sub(r"^(\S+,\s+)+", lambda it: "".join(it[0].split()), rest))
        if not (names := [name for name in word.split(",") if name]):
            raise UsageError(f"Syntax error - name the {kind}")
    elif starts_with_name and verb == "set" and _ASSIGNMENT.fullmatch(_next_word(rest)[1]):
        word, rest = _next_word(rest)
        names = [word]
    if verb in ("set", "unset") and not rest:
        raise UsageError("Syntax error - attribute required for operation")
    if verb in ("delete", "active") and rest and kind != "server":
        raise UsageError(f"Syntax error - {verb} takes no attributes")
    if verb in ("set", "create"):
        return QmgrCommand(verb, kind, names, _parse_assignments(rest) if rest else [])
    named = [QmgrAssignment(name, "", "") for name in rest.replace(",", " ").split()]
    return QmgrCommand(verb, kind, names, named)


def quote(value: str) -> str:
    """The value as `print` must write it, to be read back the same."""
    if re.fullmatch(r"[\w.:@/=+*-]+", value):
        return value
    if ('"' in value and "'" in value) or _ESCAPE.search(value):
        value = value.replace("\\", "\\x5c").replace('"', "\\x22")
    return f"'{value}'" if '"' in value else f'"{value}"'


def _next_word(text: str) -> tuple[str, str]:
    word, rest, *_ = [*text.split(None, 1), "", ""]
    return word, rest


def _expand(word: str, choices: tuple[str, ...], complaint: str) -> str:
    for choice in choices:
        if word and choice.startswith(word.lower()):
            return choice
    raise UsageError(f"{complaint}: {word}", f"expected one of {', '.join(choices)}")


def _parse_assignments(text: str) -> list[QmgrAssignment]:
    assignments: list[QmgrAssignment] = []
    for item in split_list(text, keep_quotes=True):
        if match := _ASSIGNMENT.fullmatch(item):
            assignments.append(QmgrAssignment(match[1], match[2], _unquote(match[3])))
        elif assignments:
            last = assignments.pop()
            assignments.append(last._replace(value=f"{last.value},{_unquote(item.strip())}"))
        else:
            cause = f"expected ATTRIBUTE = VALUE, not {item.strip()!r}"
            raise UsageError("Syntax error - cannot locate attribute", cause)
    return assignments


def _unquote(text: str) -> str:
    if not text.startswith(("'", '"')):
        return text
    if len(text) < 2 or text[-1] != text[0]:
        raise UsageError(f"Syntax error - unmatched {text[0]}")
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text[1:-1])
