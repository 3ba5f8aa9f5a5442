"""Logs of past jobs, plain or compressed."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import BinaryIO

from torsion.pbs.bounded_input import MEGABYTE, read_lines
from torsion.pbs.escaping import listed
from torsion.pbs.text_encoding import STREAM_ENCODING

# A private Python may lack any of these modules, so each is imported only for a file of its kind.
_MODULE_BY_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_LONGEST_LINE = 16 * MEGABYTE  # A record may name each core of thousands of nodes.
_MOST_LINES = 20_000_000
_DAY = re.compile(r"([0-9]+)(\.gz|\.bz2|\.xz)?")


def days_in(folder: str) -> tuple[list[str], list[str]]:
    """One file for each day, from subfolders too, and then the paths of the other files."""
    days: dict[str, str] = {}
    others, visited = [], set()
    for parent, subfolders, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        for name in sorted(names):
            path, match = os.path.join(parent, name), _DAY.fullmatch(name)
            day = os.path.join(parent, match[1]) if match else ""
            if not day or (day in days and os.path.getsize(days[day])):
                others.append(path)
            else:
                days[day] = path
    if not days:
        raise ValueError("it has no accounting files, which are named YYYYMMDD")
    return list(days.values()), others


def describe_others(paths: list[str]) -> str:
    return f"left out {listed(paths)}: a folder gives one file a day, named YYYYMMDD"


@contextmanager
def unpacked(raw: io.BufferedReader) -> Iterator[BinaryIO]:
    """Reading a damaged archive raises ValueError."""
    start = raw.peek(max(map(len, _MODULE_BY_MAGIC)))
    name = next((it for magic, it in _MODULE_BY_MAGIC.items() if start.startswith(magic)), None)
    if name is None:
        yield raw
        return
    try:
        module = import_module(name)
    except ImportError:
        raise ValueError(f"this Python has no {name} module; unpack the file first") from None
    damage = (
        import_module("zlib").error if name == "gzip" else getattr(module, "LZMAError", EOFError)
    )
    try:
        with module.open(raw) as stream:
            yield stream
    except (EOFError, OSError, damage) as error:
        raise ValueError(str(error)) from None


def lines_in(stream: BinaryIO, source: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, STREAM_ENCODING, "replace")
    return read_lines(text, _LONGEST_LINE, _MOST_LINES, source)


def lines_of(path: str) -> Iterator[str]:
    with open(path, "rb") as raw, unpacked(raw) as stream:
        yield from lines_in(stream, path)


def _raise(error: OSError) -> None:
    raise error
