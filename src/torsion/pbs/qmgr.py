"""qmgr's grammar: `VERB OBJECT [NAMES] [ATTRIBUTE [= VALUE], ...]`."""

import re
from typing import NamedTuple

from torsion.pbs.errors import UsageError
from torsion.pbs.options import split_list

_VERBS = ("create", "delete", "list", "print", "set", "unset", "quit", "exit")
_KINDS = ("server", "queue", "node")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_][\w.]*)\s*([+-]?=)\s*(.*?)\s*", re.DOTALL)
# For the one case that quotes cannot hold: a value with both kinds.
_ESCAPE = re.compile(r"\\x(22|5c)")
_COMMAND_TEXT = re.compile(r"""(?:"[^"\n]*"|'[^'\n]*'|[^;#\n])+|#.*""")


class Assignment(NamedTuple):
    attribute: str
    operator: str  # "=", "+=" or "-=", or "" where an attribute is only named.
    value: str


class Command(NamedTuple):
    verb: str
    kind: str
    names: list[str]
    assignments: list[Assignment]


def split_commands(text: str) -> list[str]:
    """Commands end at a line end or a semicolon. `#` starts a comment."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    found = (part.strip() for part in _COMMAND_TEXT.findall(text.replace("\\\n", "")))
    return [part for part in found if part and not part.startswith("#")]


def parse_command(text: str) -> Command:
    word, rest = _next_word(text)
    verb = _expand(word, _VERBS, "Illegal operation")
    if verb in ("quit", "exit"):
        return Command("quit", "", [], [])
    word, rest = _next_word(rest)
    kind = _expand(word.lower().removesuffix("s") or word, _KINDS, "Illegal object type")
    names: list[str] = []
    starts_with_name = bool(rest) and not _ASSIGNMENT.fullmatch(split_list(rest)[0])
    if starts_with_name and kind != "server":
        word, rest = _next_word(rest)
        names = [name for name in (part.partition("@")[0] for part in word.split(",")) if name]
    elif starts_with_name and verb == "set" and _ASSIGNMENT.fullmatch(_next_word(rest)[1]):
        word, rest = _next_word(rest)
        names = [word]
    if verb in ("set", "unset") and not rest:
        raise UsageError("Syntax error - attribute required for operation")
    if verb == "delete" and rest:
        raise UsageError("Syntax error - delete takes no attributes")
    if verb in ("set", "create"):
        return Command(verb, kind, names, _parse_assignments(rest) if rest else [])
    named = [Assignment(name, "", "") for name in rest.replace(",", " ").split()]
    return Command(verb, kind, names, named)


def quote(value: str) -> str:
    """The value as `print` must write it, to be read back the same."""
    if re.fullmatch(r"[\w.:@/=+-]+", value):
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


def _parse_assignments(text: str) -> list[Assignment]:
    assignments: list[Assignment] = []
    for item in split_list(text, keep_quotes=True):
        if match := _ASSIGNMENT.fullmatch(item):
            assignments.append(Assignment(match[1], match[2], _unquote(match[3])))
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
