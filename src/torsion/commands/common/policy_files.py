"""Reads a maui.cfg together with the files that it includes."""

import os
from contextlib import suppress

from torsion.client.submit.option_values import as_typed
from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.errors import PbsError
from torsion.pbs.text_encoding import to_utf8
from torsion.scheduler.config.maui_syntax import INCLUDE, INCLUDED

_MAX_POLICY_BYTES = MEGABYTE


def read_file(path: str) -> tuple[str, str]:
    """Returns the text of a maui.cfg with its included files, and the file's name for messages."""
    return append_includes(_read_text(path), path), source_name(path)


def append_includes(text: str, path: str) -> str:
    """Appends each file that `#INCLUDE` names, as Maui does.

    A file that cannot be read is left out, and the server warns of it.
    """
    directory = "" if path == "-" else os.path.dirname(path)
    names = list(dict.fromkeys(INCLUDE.findall(text)))
    for name in names:  # The list grows during the loop, as included files include others.
        included_path = os.path.join(directory, name)
        with suppress(OSError):
            if os.path.isfile(included_path):
                included_text = _read_text(included_path)
                text += f"\n\n{INCLUDED}{name}\n{included_text}"
                for nested_name in INCLUDE.findall(included_text):
                    if nested_name not in names:
                        names.append(nested_name)
        if len(text) > _MAX_POLICY_BYTES:
            raise PbsError(1, f"with {name}, {source_name(path)} is larger than 1 MB")
    return text


def source_name(path: str) -> str:
    """What messages call the file."""
    return "standard input" if path == "-" else as_typed(os.path.abspath(path))


def _read_text(path: str) -> str:
    with open(0 if path == "-" else path, "rb") as file:
        content = read_all(file, _MAX_POLICY_BYTES, source_name(path))
    return to_utf8(content).decode(errors="replace")
