"""The values of options that a command can check by itself."""

import os
import time

from torsion.pbs.errors import illegal
from torsion.pbs.escaping import is_number

_ANSWERS = {"true": True, "t": True, "yes": True, "y": True, "1": True}
_ANSWERS |= {"false": False, "f": False, "no": False, "n": False, "0": False}
_USUAL_MASKS = (0o022, 0o026, 0o027, 0o033, 0o037, 0o066, 0o067, 0o077)


def yes_or_no(flag: str, text: str) -> bool:
    if text.lower() not in _ANSWERS:
        raise illegal(flag, f"{text!r} is not y, n, true or false")
    return _ANSWERS[text.lower()]


def whole_number(flag: str, text: str) -> int:
    if not is_number(text):
        raise illegal(flag, f"{text!r} is not a whole number")
    return int(text)


def priority(text: str) -> int:
    if not is_number(text[text[:1] in "+-" :]) or not -1024 <= int(text) <= 1023:
        raise illegal("p", f"{text!r} is not a whole number from -1024 to 1023")
    return int(text)


def letters(flag: str, text: str, allowed: str) -> str:
    """Each once. `n`, for none, stands alone."""
    found = "".join(dict.fromkeys(text.replace(",", "")))
    if not found or found.strip(allowed) or ("n" in found and found != "n"):
        raise illegal(flag, f"{text!r} is not n, or any of {', '.join(allowed.strip('n'))}")
    return found


def moment(flag: str, text: str) -> int:
    """In this host's time zone."""
    from torsion.pbs.datetime_spec import parse_moment

    try:
        return max(0, int(time.mktime((*parse_moment(text, time.localtime()[:6]), 0, 0, -1))))
    except ValueError as error:
        raise illegal(flag, str(error)) from None


def umask(text: str) -> int:
    """Without a leading 0, TORQUE reads it as decimal, but most users mean octal.

    So where it could be either, it is the one that makes a usual mask.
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
    """A word as UTF-8 spells it, if it is that, whatever the locale made of its bytes."""
    try:
        return os.fsencode(text).decode()
    except UnicodeError:
        return text


def plain_text(flag: str, text: str) -> str:
    """For names, which unlike paths and variables are not passed on as bytes."""
    text = as_typed(text)
    if any("\udc80" <= each <= "\udcff" for each in text):
        raise illegal(flag, f"'{text}' is not UTF-8; save or type it as UTF-8")
    if text.startswith("<") and text.endswith(">") and text[1:-1].replace("_", "").isalnum():
        raise illegal(flag, f"{text!r} looks like a template that is not filled in")
    return text
