"""Finding the placeholders in a sweep's command: `{}`, `{column}`, and `{#}` for the index.

A value takes the place of its placeholder within one argument. The exception is the script of
`sh -c`, where the shell would run a value as code. That script gets a reference to the value's
variable instead.
"""

import os
import re
from collections.abc import Iterator, Sequence

from torsion.model.sweep import INDEX_PART, Argument, variable_names
from torsion.pbs.errors import UsageError
from torsion.pbs.escaping import listed, one_line

_INDEX_NAME = "#"
_MAX_NAMES_SHOWN = 30
# Braces around anything else, as in `{1..3}`, `[0-9]{4}`, `{print $1}` or JSON, are plain text.
_LOOKS_LIKE_A_NAME = r"[^\W\d](?:[\w .-]*\w)?"
_SHELLS = frozenset(("sh", "ash", "bash", "dash", "ksh", "zsh"))
_SHELL_OPTIONS_WITH_VALUES = ("--rcfile", "--init-file")
_QUOTE_OR_ESCAPE = re.compile(r"""\\.|['"]|(?<!\S)#[^\n]*""", re.DOTALL)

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
            parts = ["".join(_with_variables(parts, columns))]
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
    names = "|".join((*map(re.escape, columns), _INDEX_NAME, _LOOKS_LIKE_A_NAME, ""))
    start = 0
    for match in re.finditer(rf"\{{(\{{(?:{names})\}})\}}|\{{({names})\}}", word):
        escaped, name = match.groups()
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


def _with_variables(parts: list[_Part], columns: tuple[str, ...]) -> Iterator[str]:
    """Yields a shell's script, with each placeholder replaced by a reference to its variable."""
    names = [name.decode() for name in variable_names(columns)] + ["PBS_ARRAYID"]
    open_quote = ""
    for part in parts:
        if isinstance(part, str):
            open_quote = _quote_after(part, open_quote)
            yield part
            continue
        # This form gives one word both inside and outside double quotes.
        reference = f'${{{names[part]}+"${names[part]}"}}'
        yield f"'{reference}'" if open_quote == "'" else reference


def _quote_after(text: str, open_quote: str) -> str:
    """Returns the quote that is open after some text of a script, or an empty string if none is."""
    position = 0
    while position < len(text):
        if open_quote == "'":
            position = text.find("'", position) + 1
            if not position:
                break
            open_quote = ""
        elif match := _QUOTE_OR_ESCAPE.search(text, position):
            is_quoted_hash = open_quote and match[0].startswith("#")
            position = match.start() + 1 if is_quoted_hash else match.end()
            if match[0] == open_quote:
                open_quote = ""
            elif not open_quote and match[0] in ("'", '"'):
                open_quote = match[0]
        else:
            break
    return open_quote
