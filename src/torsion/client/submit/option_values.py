"""Reading the option values that a command can check by itself. `flag` is for the error."""

import os
import time

from torsion.pbs.errors import illegal
from torsion.pbs.escaping import is_number

_YES = ("true", "t", "yes", "y", "1")
_NO = ("false", "f", "no", "n", "0")
_USUAL_MASKS = (0o022, 0o026, 0o027, 0o033, 0o037, 0o066, 0o067, 0o077)


def yes_or_no(flag: str, text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise illegal(flag, f"{text!r} is not y, n, true or false")
    return text.lower() in _YES


def whole_number(flag: str, text: str) -> int:
    if not is_number(text):
        raise illegal(flag, f"{text!r} is not a whole number")
    return int(text)


def priority(text: str) -> int:
    digits = text[1:] if text.startswith(("+", "-")) else text
    if not is_number(digits) or not -1024 <= int(text) <= 1023:
        raise illegal("p", f"{text!r} is not a whole number from -1024 to 1023")
    return int(text)


def letters(flag: str, text: str, allowed: str) -> str:
    """Returns the letters without repeats. `n`, for none, must stand alone."""
    found = "".join(dict.fromkeys(text.replace(",", "")))
    if not found or found.strip(allowed) or ("n" in found and found != "n"):
        raise illegal(flag, f"{text!r} is not n, or any of {', '.join(allowed.strip('n'))}")
    return found


def moment(flag: str, text: str) -> int:
    """Returns seconds since the epoch for a date and time in this host's time zone."""
    from torsion.pbs.datetime_spec import parse_moment

    try:
        date_and_time = parse_moment(text, time.localtime()[:6])
        return max(0, int(time.mktime((*date_and_time, 0, 0, -1))))
    except ValueError as error:
        raise illegal(flag, str(error)) from None


def umask(text: str) -> int:
    """Reads a mask in octal or decimal.

    Without a leading 0, TORQUE reads it as decimal, but most users mean octal. Where it could be
    either, the reading that gives a usual mask wins.
    """
    readings = []
    if is_number(text) and not text.strip("01234567"):
        readings.append(int(text, 8))
    if is_number(text) and not text.startswith("0"):
        readings.append(int(text))
    if len(set(readings)) > 1:
        readings = [mask for mask in readings if mask in _USUAL_MASKS]
        if not readings:
            raise illegal("W umask", f"{text!r} could be octal or decimal; write it such as 022")
    if not readings or readings[0] > 0o777:
        raise illegal("W umask", f"{text!r} is not a mask such as 022")
    return readings[0]


def as_typed(text: str) -> str:
    """Returns an argument decoded as UTF-8, if it is valid UTF-8, whatever the locale is."""
    try:
        return os.fsencode(text).decode()
    except UnicodeError:
        return text


def plain_text(flag: str, text: str) -> str:
    """Reads a name, which must be UTF-8. Paths and variables are passed on as bytes instead."""
    text = as_typed(text)
    if any("\udc80" <= char <= "\udcff" for char in text):
        raise illegal(flag, f"'{text}' is not UTF-8; save or type it as UTF-8")
    if text.startswith("<") and text.endswith(">") and text[1:-1].replace("_", "").isalnum():
        raise illegal(flag, f"{text!r} looks like a template that is not filled in")
    return text
