"""torsion policy: the scheduler's settings."""

import os
from contextlib import suppress

from torsion.client.session import Session
from torsion.client.submit.option_values import as_typed
from torsion.commands.common.command import say
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.errors import PbsError
from torsion.pbs.text_encoding import to_utf8
from torsion.scheduler.config.maui_syntax import INCLUDE, INCLUDED

_LARGEST_BYTES = MEGABYTE


def read_file(path: str) -> tuple[str, str]:
    """Its text with that of the files that it includes, and what to call it."""
    return with_includes(_text_of(path), path), source_of(path)


def with_includes(text: str, path: str) -> str:
    """Appends each file that `#INCLUDE` names, as Maui does. The server names those left out."""
    folder = "" if path == "-" else os.path.dirname(path)
    names = list(dict.fromkeys(INCLUDE.findall(text)))
    for name in names:  # The list grows while it is read.
        included = os.path.join(folder, name)
        with suppress(OSError):
            if os.path.isfile(included):
                more = _text_of(included)
                text += f"\n\n{INCLUDED}{name}\n{more}"
                names += (each for each in INCLUDE.findall(more) if each not in names)
        if len(text) > _LARGEST_BYTES:
            raise PbsError(1, f"with {name}, {source_of(path)} is larger than 1 MB")
    return text


def _text_of(path: str) -> str:
    with open(0 if path == "-" else path, "rb") as file:
        content = read_all(file, _LARGEST_BYTES, source_of(path))
    return to_utf8(content).decode(errors="replace")


def source_of(path: str) -> str:
    return "standard input" if path == "-" else as_typed(os.path.abspath(path))


def as_line(words: list[str]) -> str:
    """With the quotes back that the shell took from `PRIORITYF='APROCS - LOAD'`."""
    quoted: list[str] = []
    for word in map(as_typed, words):
        attribute, equals, value = word.partition("=")
        spaced = quoted and equals and " " in value and not set(value) & set("=\"'")
        quoted.append(f'{attribute}="{value}"' if spaced else word)
    return " ".join(quoted)


def change(session: Session, speaker: str, verb: str, text: str, **fields: object) -> int:
    reply = session.ask({"type": "configure", "verb": verb, "text": text, **fields})
    for warning in reply["warnings"]:
        say(speaker, f"warning: {warning}")
    print("\n".join(reply["results"]))
    return 0
