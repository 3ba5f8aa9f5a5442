"""Keeps tokens and passwords off the command line, which every user can read with `ps`."""

import os
import sys

from torsion.pbs.bounded_input import read_line
from torsion.pbs.errors import UsageError

_MAX_LINE_BYTES = 1 << 16
# In /proc/PID/stat, the position of `arg_start` among the fields that follow the process's name.
_ARG_START_FIELD = 45


def hide_from_ps(secrets: list[str]) -> None:
    """Overwrites these words in the memory that the kernel shows as the command line.

    `sys.argv` is a copy, so it keeps them.
    """
    try:
        with open("/proc/self/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        address = int(fields[_ARG_START_FIELD])
        with open("/proc/self/cmdline", "rb") as file:
            words = file.read().split(b"\0")
        masked = [b"x" * len(word) if os.fsdecode(word) in secrets else word for word in words]
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), b"\0".join(masked), address)
    except (OSError, IndexError) as error:
        print(f"warning: `ps` shows this command's secret: {error}", file=sys.stderr)


def read_secret(word: str, description: str) -> str:
    """Returns the word or, if the word is `-`, the next line of standard input.

    A terminal does not echo that line.
    """
    if word != "-":
        return word
    if sys.stdin.isatty():
        from getpass import getpass

        try:
            line = getpass(f"Enter {description}: ")
        except EOFError:
            line = ""
    else:
        data = read_line(sys.stdin.buffer, _MAX_LINE_BYTES, "standard input")
        line = data.decode(errors="replace")
    if not line.strip():
        raise UsageError(f"- stands for {description} on standard input, and none came")
    return line.strip()
