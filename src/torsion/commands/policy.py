"""torsion policy: the scheduler's settings."""

import codecs
import os

from torsion.client.option_values import as_typed
from torsion.client.thin import Session
from torsion.commands.command import say
from torsion.pbs.errors import PbsError

WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LARGEST_BYTES = 2**20


def read_file(path: str) -> tuple[str, str]:
    """Its text, and what to call it."""
    with open(0 if path == "-" else path, "rb") as file:
        data, source = file.read(_LARGEST_BYTES + 1), source_of(path)
    if len(data) > _LARGEST_BYTES:
        raise PbsError(1, f"{source} is larger than 1 MB, which is too much for a file of settings")
    return decoded(data), source


def source_of(path: str) -> str:
    return "standard input" if path == "-" else as_typed(os.path.abspath(path))


def decoded(data: bytes) -> str:
    return data.decode("utf-16" if data.startswith(WIDE_MARKS) else "utf-8", "replace")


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
