"""qmgr's grammar: `VERB OBJECT [NAMES] [ATTRIBUTE [= VALUE], ...]`."""

import re
from typing import NamedTuple

from torsion.pbs.directives import CLOSING_QUOTES, DASHES
from torsion.pbs.errors import UsageError
from torsion.pbs.getopt import split_list

_VERBS = ("active", "create", "delete", "list", "print", "set", "unset", "quit", "exit", "help")
_KINDS = ("server", "queue", "node")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_][\w.-]*?)\s*([+-]?=)\s*(.*?)\s*", re.DOTALL)
# Escapes for `"` and `\`, which a value needs if it has both kinds of quote.
_ESCAPE = re.compile(r"\\x(22|5c)")
_COMMAND_OR_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;#])+|#.*""")
_NAMES_WITH_SPACES = re.compile(r"^(\S+,\s+)+")
_IN_CURLY_QUOTES = "|".join(
    f"{opener}([^{closer}]*){closer}"
    for opener, closer in CLOSING_QUOTES.items()
    if not opener.isascii()
)
# What a word processor makes of the quotes around a value, and of the hyphen in `-=` or `-1`.
# Text in straight quotes is matched first, so that it stays as it is.
_TYPOGRAPHY = re.compile(
    rf"""("[^"]*"|'[^']*')|(?<=[=,\s])(?:{_IN_CURLY_QUOTES})|([{DASHES}])(?=[=0-9])"""
)


class QmgrAssignment(NamedTuple):
    """One attribute of a command, with its value if it has one."""

    attribute: str
    operator: str  # "=", "+=" or "-=", or "" where an attribute is only named.
    value: str


class QmgrCommand(NamedTuple):
    """One parsed command, whose verb and kind of object are spelled out in full."""

    verb: str
    kind: str
    names: list[str]  # Each is NAME, NAME@SERVER or, for all objects of the kind, @SERVER.
    assignments: list[QmgrAssignment]


def split_commands(text: str) -> list[tuple[int, str]]:
    """Returns each command with the number of its line.

    A command ends at a line end or a `;`, and `#` starts a comment.
    """
    commands = []
    # The text of `qmgr -c "$(cat FILE)"` is not read as a file, and may have a byte-order mark.
    lines = enumerate(re.split("\r\n?|\n", text.removeprefix("\ufeff")), 1)
    for number, line in lines:
        while line.endswith("\\") and not line.lstrip().startswith("#"):
            _, next_line = next(lines, (0, ""))
            line = line[:-1] + next_line
        line = _TYPOGRAPHY.sub(_without_typography, line)
        for part in map(str.strip, _COMMAND_OR_COMMENT.findall(line)):
            if part and not part.startswith("#"):
                commands.append((number, part))
    return commands


def parse_command(text: str) -> QmgrCommand:
    """Raises UsageError."""
    if re.search("[\udc80-\udcff]", text):
        raise UsageError("Syntax error - the text is not UTF-8")
    word, rest = _split_first_word(text)
    verb = "help" if word == "?" else _expand(word, _VERBS, "Illegal operation")
    if verb in ("quit", "exit", "help"):
        return QmgrCommand("quit" if verb == "exit" else verb, "", [], [])
    word, rest = _split_first_word(rest)
    kind = _expand(word.lower().removesuffix("s") or word, _KINDS, "Illegal object type")
    names, rest = _split_names(verb, kind, rest)
    if verb in ("set", "unset") and not rest:
        raise UsageError("Syntax error - attribute required for operation")
    if verb in ("delete", "active") and rest and kind != "server":
        raise UsageError(f"Syntax error - {verb} takes no attributes")
    if verb in ("set", "create"):
        return QmgrCommand(verb, kind, names, _parse_assignments(rest) if rest else [])
    attributes = [QmgrAssignment(name, "", "") for name in rest.replace(",", " ").split()]
    return QmgrCommand(verb, kind, names, attributes)


def quote(value: str) -> str:
    """Returns the value as `print` must write it, so that it is read back the same."""
    if re.fullmatch(r"[\w.:@/=+*-]+", value):
        return value
    if ('"' in value and "'" in value) or _ESCAPE.search(value):
        value = value.replace("\\", "\\x5c").replace('"', "\\x22")
    return _in_quotes(value)


def _in_quotes(value: str) -> str:
    return f"'{value}'" if '"' in value else f'"{value}"'


def _without_typography(match: re.Match[str]) -> str:
    in_straight_quotes, *in_curly_quotes, dash = match.groups()
    if in_straight_quotes:
        return in_straight_quotes
    if dash:
        return "-"
    return _in_quotes(next(text for text in in_curly_quotes if text is not None))


def _split_first_word(text: str) -> tuple[str, str]:
    parts = text.split(None, 1)
    word = parts[0] if parts else ""
    rest = parts[1] if len(parts) > 1 else ""
    return word, rest


def _split_names(verb: str, kind: str, text: str) -> tuple[list[str], str]:
    """Returns the names of the objects at the start of the text, if any, and the rest."""
    if not text or _ASSIGNMENT.fullmatch(split_list(text)[0]):
        return [], text
    if kind == "server":
        # The server's name is optional, so a word counts as one only before an assignment.
        name, rest = _split_first_word(text)
        return ([name], rest) if verb == "set" and _ASSIGNMENT.fullmatch(rest) else ([], text)
    text = _NAMES_WITH_SPACES.sub(lambda match: "".join(match[0].split()), text)
    word, rest = _split_first_word(text)
    names = [name for name in word.split(",") if name]
    if not names:
        raise UsageError(f"Syntax error - name the {kind}")
    return names, rest


def _expand(word: str, choices: tuple[str, ...], error_text: str) -> str:
    """Returns the first choice that the word abbreviates."""
    for choice in choices:
        if word and choice.startswith(word.lower()):
            return choice
    raise UsageError(f"{error_text}: {word}", f"expected one of {', '.join(choices)}")


def _parse_assignments(text: str) -> list[QmgrAssignment]:
    """An item that is no assignment continues the value before it, as in `acl_users = a,b`."""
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
