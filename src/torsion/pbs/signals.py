"""Signals' names, as qsig takes them."""

from signal import NSIG, Signals

from torsion.pbs import errors
from torsion.pbs.text import is_number


def parse_signal(text: str) -> int:
    """`TERM`, `sigterm` or `15`. The null signal, 0, only checks that the job is running."""
    name = f"SIG{text.upper().removeprefix('SIG')}"
    if is_number(text) and int(text) < NSIG:
        return int(text)
    if name == "SIGNULL":
        return 0
    if name in Signals.__members__:
        return Signals[name].value
    if text.lower() in ("suspend", "resume"):
        raise errors.refusal(errors.BAD_SIGNAL, f"this version cannot {text.lower()} a job")
    raise errors.refusal(errors.BAD_SIGNAL)
