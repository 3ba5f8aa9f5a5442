"""Putting references to variables into a shell's script, in a way that suits the quotes there."""

import re
from collections.abc import Iterator
from enum import Enum

from torsion.pbs.errors import UsageError

GAP = "\0"  # It marks where a reference goes. No argument can hold this character.


class _Context(Enum):
    """What a place in a script is within."""

    CODE = "code"
    PARENTHESES = "("
    ARITHMETIC = "(("
    BACKQUOTES = "`"
    DOUBLE_QUOTES = '"'
    SINGLE_QUOTES = "'"
    DOLLAR_QUOTES = "$'"
    COMMENT = "#"
    HERE_DOCUMENT = "<<"


# By context: the tokens that matter there. An escaped character is a token that has no effect.
_IN_CODE = (
    r"""\0|\\[^\0]|\$'|\(\(|['"()`\n]|(?<!\S)#|<<<"""
    r"""|<<-?[ \t]*(?P<quote>['"\\]?)(?P<end_word>[\w.-]+)['"]?"""
)
_TOKENS = {
    _Context.CODE: _IN_CODE,
    _Context.PARENTHESES: _IN_CODE,
    _Context.BACKQUOTES: _IN_CODE,
    _Context.ARITHMETIC: r"\0|\)\)",
    _Context.DOUBLE_QUOTES: r'\0|\\[^\0]|["`]|(?<=\$)\(\(?',
    _Context.HERE_DOCUMENT: r"\0|\\[^\0]|`|(?<=\$)\(\(?",
    _Context.SINGLE_QUOTES: r"\0|'",
    _Context.DOLLAR_QUOTES: r"\0|\\[^\0]|'",
    _Context.COMMENT: r"\0|(?=\n)",
}
_CLOSING_TOKENS = {
    _Context.PARENTHESES: ")",
    _Context.ARITHMETIC: "))",
    _Context.BACKQUOTES: "`",
    _Context.DOUBLE_QUOTES: '"',
    _Context.SINGLE_QUOTES: "'",
    _Context.DOLLAR_QUOTES: "'",
    _Context.COMMENT: "",
}
_BY_OPENING_TOKEN = {context.value: context for context in _CLOSING_TOKENS}


def with_references(script: str, variables: list[str]) -> str:
    """Replaces each gap with a reference to the next variable. Raises UsageError."""
    first_text, *later_texts = script.split(GAP)
    parts = [first_text]
    contexts = _contexts_of_gaps(script, _Context.CODE)
    for name, context, text in zip(variables, contexts, later_texts, strict=True):
        parts += (_reference(name, context), text)
    return "".join(parts)


def _reference(name: str, context: _Context) -> str:
    # This form gives one word both inside and outside double quotes.
    reference = f'${{{name}+"${name}"}}'
    if context is _Context.ARITHMETIC:
        return f"${{{name}}}"
    if context in (_Context.SINGLE_QUOTES, _Context.DOLLAR_QUOTES):
        return f"'{reference}{context.value}"
    return reference


def _contexts_of_gaps(script: str, outermost: _Context) -> Iterator[_Context]:
    contexts = [outermost]
    here_documents: list[re.Match[str]] = []  # Those that begin on the next line.
    position = 0
    while match := re.compile(_TOKENS[contexts[-1]]).search(script, position):
        token, position = match[0], match.end()
        if token == GAP:
            yield contexts[-1]
        elif token == _CLOSING_TOKENS.get(contexts[-1]):
            contexts.pop()
        elif token in _BY_OPENING_TOKEN:
            contexts.append(_BY_OPENING_TOKEN[token])
        elif match.lastgroup == "end_word":
            here_documents.append(match)
        while token == "\n" and here_documents:
            body, position = _here_document(script, position, here_documents.pop(0))
            yield from _contexts_of_gaps(body, _Context.HERE_DOCUMENT)


def _here_document(script: str, start: int, operator: re.Match[str]) -> tuple[str, int]:
    """Returns the text of the here-document that begins at `start`, and the position after it."""
    last_line = re.compile(rf"^\t*{re.escape(operator['end_word'])}$|\Z", re.MULTILINE)
    end = last_line.search(script, start)
    assert end is not None
    body = script[start : end.start()]
    if operator["quote"] and GAP in body:
        text = "a placeholder cannot work in a here-document whose end word is in quotes"
        raise UsageError(text, "pass the value as an argument, or read its variable")
    return body, end.end()
