"""The user's own terminal, for the commands that connect it to a terminal in a job."""

import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

CTRL_C = b"\x03"
_STDIN = 0


def terminal_size() -> tuple[int, int]:
    """Returns the rows and columns of the first standard stream that is a terminal."""
    for descriptor in range(3):
        with suppress(termios.error):
            return termios.tcgetwinsize(descriptor)
    return 24, 80


@contextmanager
def raw_terminal() -> Iterator[None]:
    """Within the block every key goes to the job, even Ctrl-C."""
    if not sys.stdin.isatty():
        yield
        return
    modes = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, modes)
