"""Reading signals by name or number, as qsig and qsub take them."""

from signal import NSIG, Signals

from torsion.pbs import errors, units
from torsion.pbs.escaping import is_number

_DEFAULT_WARNING_S = 60
_SHELL_ONLY = "B:"


def parse_signal(text: str) -> int:
    """Reads `TERM`, `sigterm` or `15`. The null signal, 0, only checks that the job is running."""
    number = _signal_number(text)
    if number is None:
        raise errors.refusal(errors.BAD_SIGNAL)
    return number


def parse_catchable(text: str) -> int:
    """Reads a signal that a program can handle. Raises ValueError."""
    number = _signal_number(text)
    if not number or number in (Signals.SIGKILL, Signals.SIGSTOP):
        raise ValueError(f"{text[:200]!r} is not a signal that a program can catch, such as USR1")
    return number


def parse_warning(text: str) -> tuple[int, int]:
    """Reads `USR1@300` or `SIGTERM@5:00` into a signal and the seconds before the walltime ends."""
    if warns_shell_only(text):
        text = text[len(_SHELL_ONLY) :]
    name, at, time = text.partition("@")
    seconds = units.parse_duration(time) if at else _DEFAULT_WARNING_S
    if not seconds:
        raise ValueError("a warning must come at least a second before the walltime")
    return parse_catchable(name), seconds


def format_warning(number: int, before_end_s: int, shell_only: bool) -> str:
    return f"{_SHELL_ONLY if shell_only else ''}{number}@{before_end_s}"


def warns_shell_only(text: str) -> bool:
    """Whether it is like `B:USR1@300`, which signals the script's shell but not its children."""
    return text.upper().startswith(_SHELL_ONLY)


def _signal_number(text: str) -> int | None:
    name = f"SIG{text.upper().removeprefix('SIG')}"
    if is_number(text) and int(text) < NSIG:
        return int(text)
    if name == "SIGNULL":
        return 0
    return Signals[name].value if name in Signals.__members__ else None
