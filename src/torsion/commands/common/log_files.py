"""Finds and reads logs of past jobs, whether they are plain or compressed."""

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

# A self-built Python may lack any of these modules, so each is imported only when a file needs it.
_MODULE_BY_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_MAX_LINE_LENGTH = 16 * MEGABYTE  # A record may name each core of thousands of nodes.
_MAX_LINES = 20_000_000
_DAILY_FILE_NAME = re.compile(r"([0-9]+)(\.gz|\.bz2|\.xz)?")


def find_daily_files(directory: str) -> tuple[list[str], list[str]]:
    """Returns the path of one accounting file for each day, and the paths of all the other files.

    Subdirectories are searched too. Of a day's plain and compressed files, the first that is not
    empty is used.
    """
    path_by_day: dict[str, str] = {}
    other_paths = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, onerror=_raise, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            subdirectories.clear()
            continue
        visited.add(real_parent)
        subdirectories.sort()
        for name in sorted(names):
            path = os.path.join(parent, name)
            match = _DAILY_FILE_NAME.fullmatch(name)
            day = os.path.join(parent, match[1]) if match else ""
            if not day or (day in path_by_day and os.path.getsize(path_by_day[day])):
                other_paths.append(path)
            else:
                path_by_day[day] = path
    if not path_by_day:
        raise ValueError("it has no accounting files, which are named YYYYMMDD")
    return list(path_by_day.values()), other_paths


def skipped_files_warning(paths: list[str]) -> str:
    return (
        f"left out {listed(paths)}: only one file a day, named YYYYMMDD, is read from a directory"
    )


@contextmanager
def decompressed(file: io.BufferedReader) -> Iterator[BinaryIO]:
    """Gives the file's content, decompressed if need be. A damaged archive raises ValueError."""
    module_name = _decompressor_name(file)
    if module_name is None:
        yield file
        return
    try:
        module = import_module(module_name)
    except ImportError:
        cause = f"this Python has no {module_name} module; unpack the file first"
        raise ValueError(cause) from None
    if module_name == "gzip":
        format_error = import_module("zlib").error
    else:
        format_error = getattr(module, "LZMAError", EOFError)
    try:
        with module.open(file) as stream:
            yield stream
    except (EOFError, OSError, format_error) as error:
        raise ValueError(str(error)) from None


def stream_lines(stream: BinaryIO, source: str) -> Iterator[str]:
    """Reads a log's lines. `source` names the log in the error for one that is too large."""
    text = io.TextIOWrapper(stream, STREAM_ENCODING, "replace")
    return read_lines(text, _MAX_LINE_LENGTH, _MAX_LINES, source)


def file_lines(path: str) -> Iterator[str]:
    with open(path, "rb") as file, decompressed(file) as stream:
        yield from stream_lines(stream, path)


def _decompressor_name(file: io.BufferedReader) -> str | None:
    start = file.peek(max(map(len, _MODULE_BY_MAGIC)))
    for magic, module_name in _MODULE_BY_MAGIC.items():
        if start.startswith(magic):
            return module_name
    return None


def _raise(error: OSError) -> None:
    raise error
