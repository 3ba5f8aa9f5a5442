"""The names of a job's output files."""

import re
from collections.abc import Mapping

_VARIABLE = re.compile(rb"\$(?:(\w+)|\{(\w+)\})")


def element_path(path: bytes, element: int | None) -> bytes:
    if element is None or path == b"/dev/null":
        return path
    return b"%s-%d" % (path, element)


def expand_path(path: bytes, work_dir: bytes, *variables: Mapping[bytes, bytes]) -> bytes:
    """Fills in `$NAME` and `${NAME}` from the first mapping that has it. Others stay as written.

    The part that is the working directory was not written by the user, so it is left alone.
    """
    if b"$" not in path:
        return path

    def value(match: re.Match[bytes]) -> bytes:
        name = match[1] or match[2]
        return next((known[name] for known in variables if name in known), match[0])

    fixed = work_dir if path.startswith(work_dir + b"/") else b""
    return fixed + _VARIABLE.sub(value, path[len(fixed) :])
