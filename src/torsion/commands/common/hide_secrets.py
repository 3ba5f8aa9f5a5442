"""Tokens and passwords among a command's words, which every user could read with `ps`."""

import os
import sys

from torsion.pbs.bounded_input import read_line
from torsion.pbs.errors import UsageError

_LONGEST_LINE = 1 << 16
# In /proc/PID/stat, the place of `arg_start` among the fields that follow the process's name.
_ARGUMENTS_START = 45


def hide(secrets: list[str]) -> None:
    """Overwrites these words where the kernel reads them for `ps`. `sys.argv` is a copy."""
    try:
        with open("/proc/self/stat", "rb") as file:
            start = int(file.read().rpartition(b")")[2].split()[_ARGUMENTS_START])
        with open("/proc/self/cmdline", "rb") as file:
            words = file.read().split(b"\0")
        shown = [b"x" * len(word) if os.fsdecode(word) in secrets else word for word in words]
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), b"\0".join(shown), start)
    except (OSError, IndexError) as error:
        print(f"warning: `ps` shows this command's secret: {error}", file=sys.stderr)


def given(word: str, what: str) -> str:
    """The word itself or, for `-`, the next line of standard input. A terminal does not echo it."""
    if word != "-":
        return word
    if sys.stdin.isatty():
        from getpass import getpass

        try:
            line = getpass(f"Enter {what}: ")
        except EOFError:
            line = ""
    else:
        line = read_line(sys.stdin.buffer, _LONGEST_LINE, "standard input").decode(errors="replace")
    if not line.strip():
        raise UsageError(f"- stands for {what} on standard input, and none came")
    return line.strip()
