"""Compiling Maui's host patterns: POSIX regular expressions, whose brackets Python misreads."""

import re

_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": r"\x21-\x7e",
    "lower": "a-z",
    "print": r"\x20-\x7e",
    "punct": r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
# A bracket expression. An escaped character is matched too, so that `\[` opens none.
_BRACKETS = re.compile(r"\\.|\[(\^?\]?(?:\[:[a-z]+:\]|\\.|[^\]])*+\]?)", re.DOTALL)
# In brackets: a named class, an escape, or a character that is special there only to Python.
_SPECIAL = re.compile(r"\[:([a-z]+):\]|\\.|([\[&|~]|(?<=-)-)", re.DOTALL)


def compile_host_pattern(pattern: str) -> re.Pattern[str]:
    """Raises ValueError."""
    try:
        return re.compile(_BRACKETS.sub(_translate_brackets, pattern))
    except (re.error, OverflowError, RecursionError) as error:
        cause = error.msg if isinstance(error, re.error) else error
        raise ValueError(f"{pattern!r} is not a regular expression: {cause}") from None


def _translate_brackets(match: re.Match[str]) -> str:
    return match[0] if match[1] is None else "[" + _SPECIAL.sub(_translate_member, match[1])


def _translate_member(match: re.Match[str]) -> str:
    name, literal = match.groups()
    if name is None:
        return f"\\{literal}" if literal else match[0]
    if name not in _CLASSES:
        raise re.error(f"there is no class {match[0]}")
    return _CLASSES[name]
