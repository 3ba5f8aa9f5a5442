"""Signals' names, as qsig and qsub take them."""

from signal import NSIG, Signals

from torsion.pbs import errors, units
from torsion.pbs.escaping import is_number

_WARN_BEFORE_S = 60
_SHELL_ONLY = "B:"


def parse_signal(text: str) -> int:
    """`TERM`, `sigterm` or `15`. The null signal, 0, only checks that the job is running."""
    if (number := _number(text)) is None:
        raise errors.refusal(errors.BAD_SIGNAL)
    return number


def parse_catchable(text: str) -> int:
    number = _number(text)
    if not number or number in (Signals.SIGKILL, Signals.SIGSTOP):
        raise ValueError(f"{text[:200]!r} is not a signal that a program can catch, such as USR1")
    return number


def parse_warning(text: str) -> tuple[int, int]:
    """`USR1@300` or `SIGTERM@5:00`: the signal, and how many seconds before the walltime."""
    if warns_shell_only(text):
        text = text[len(_SHELL_ONLY) :]
    name, at, time = text.partition("@")
    seconds = units.parse_duration(time) if at else _WARN_BEFORE_S
    if not seconds:
        raise ValueError("a warning must come at least a second before the walltime")
    return parse_catchable(name), seconds


def format_warning(number: int, before_end_s: int, shell_only: bool) -> str:
    return f"{_SHELL_ONLY if shell_only else ''}{number}@{before_end_s}"


def warns_shell_only(text: str) -> bool:
    """`B:USR1@300` signals the script's shell, and none of its children."""
    return text.upper().startswith(_SHELL_ONLY)


def _number(text: str) -> int | None:
    name = f"SIG{text.upper().removeprefix('SIG')}"
    if is_number(text) and int(text) < NSIG:
        return int(text)
    if name == "SIGNULL":
        return 0
    return Signals[name].value if name in Signals.__members__ else None
