"""Finding the placeholders in a sweep's command: `{}`, `{column}`, and `{#}` for the index.

A value takes the place of its placeholder within one argument. The exception is the script of
`sh -c`, where the shell would run a value as code. That script gets a reference to the value's
variable instead.
"""

import os
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from torsion.client.submit import shell_script
from torsion.model.sweep import INDEX_PART, Argument, variable_names
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import listed, one_line

_INDEX_NAME = "#"
_MAX_NAMES_SHOWN = 30
# Braces around anything else, as in `{1..3}`, `[0-9]{4}`, `{print $1}` or JSON, are plain text.
_LOOKS_LIKE_A_NAME = r"[^\W\d](?:[\w .-]*\w)?"
_OF_GNU_PARALLEL = (".", "/", "//", "/.", "%")
_WITH_FORMAT = r"(.*):[<>^+0-9.]*[0-9][dfgs]?"  # As Python has it, in `{seed:03d}`.
_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "zsh"))
_SHELL_OPTIONS_WITH_VALUES = ("--rcfile", "--init-file")

# Text, or the position of a column.
_Part = str | int


def parse_command(words: Sequence[str], columns: tuple[str, ...]) -> tuple[Argument, ...]:
    """Splits each argument into its parts. Raises UsageError for an unknown column."""
    scripts = set(_shell_script_positions(words))
    command = []
    for position, word in enumerate(words):
        parts = list(_split(word, columns, in_shell=position in scripts))
        # A script that is nothing but a placeholder is meant to be run: the rows are commands.
        if position in scripts and len(parts) > 1:
            parts = [_as_script(parts, columns)]
        command.append(
            tuple(os.fsencode(part) if isinstance(part, str) else part for part in parts)
        )
    return tuple(command)


def uses_values(command: tuple[Argument, ...]) -> bool:
    """Whether the command has a placeholder, or mentions an element's variables."""
    return any(
        isinstance(part, int) or b"TORSION_VALUE" in part or b"PBS_ARRAY" in part
        for argument in command
        for part in argument
    )


def _split(word: str, columns: tuple[str, ...], *, in_shell: bool) -> Iterator[_Part]:
    """Yields the parts of a word. `{{name}}` stands for the text `{name}`."""
    names = "|".join((*map(re.escape, columns), "[^{}]*"))
    start = 0
    for match in re.finditer(rf"\{{(\{{(?:{names})\}})\}}|\{{({names})\}}", word):
        escaped, name = match.groups()
        if not _is_meant_as_placeholder(escaped[1:-1] if escaped else name, columns):
            continue
        # `${HOME}` belongs to some shell. In a script, so does `${name}` if a column has that name.
        follows_dollar = word[: match.start()].endswith("$")
        if follows_dollar and (in_shell or name not in columns):
            continue
        if match.start() > start:
            yield word[start : match.start()]
        yield escaped or _position_of(name, columns)
        start = match.end()
    if start < len(word):
        yield word[start:]


def _is_meant_as_placeholder(name: str, columns: tuple[str, ...]) -> bool:
    """Whether the text between two braces is a placeholder, or a mistaken attempt at one."""
    if name in ("", _INDEX_NAME, *columns, *_OF_GNU_PARALLEL):
        return True
    with_format = re.fullmatch(_WITH_FORMAT, name)
    return bool(
        re.fullmatch(_LOOKS_LIKE_A_NAME, name)
        or (with_format and with_format[1] in (_INDEX_NAME, *columns))
        # A typing error in a name with unusual characters. `{$name}` is code, as in awk.
        or ("$" not in name and get_close_matches(name, _unusual(columns), cutoff=0.75))
    )


def _unusual(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if not re.fullmatch(_LOOKS_LIKE_A_NAME, column)]


def _position_of(name: str, columns: tuple[str, ...]) -> int:
    if name in columns:
        return columns.index(name)
    if name == _INDEX_NAME:
        return INDEX_PART
    known = listed([f"{{{column}}}" for column in columns], _MAX_NAMES_SHOWN)
    shown = one_line(name)
    cause = f"the sweep has {known}; for the text {{{shown}}} itself, write {{{{{shown}}}}}"
    raise UsageError(f"there is no column {{{shown}}}", cause)


def _shell_script_positions(words: Sequence[str]) -> Iterator[int]:
    """Yields the position of each word that a shell is given with -c, as in `env bash -ec WORD`."""
    for shell_position, shell in enumerate(words):
        if os.path.basename(shell) not in _SHELLS:
            continue
        has_flag = False
        later_words = enumerate(words[shell_position + 1 :], shell_position + 1)
        for position, word in later_words:
            if not word.startswith(("-", "+")):
                if has_flag:
                    yield position
                break
            is_long = word.startswith("--")
            has_flag = has_flag or (not is_long and "c" in word)
            if word in _SHELL_OPTIONS_WITH_VALUES or (not is_long and word.endswith(("o", "O"))):
                next(later_words, None)


def _as_script(parts: list[_Part], columns: tuple[str, ...]) -> str:
    """Returns a shell's script, with each placeholder replaced by a reference to its variable."""
    names = dict(enumerate(map(bytes.decode, variable_names(columns))))
    names[INDEX_PART] = "PBS_ARRAYID"
    script = "".join(part if isinstance(part, str) else shell_script.GAP for part in parts)
    variables = [names[part] for part in parts if isinstance(part, int)]
    return shell_script.with_references(script, variables)
