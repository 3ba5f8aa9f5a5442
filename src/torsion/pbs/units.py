"""Sizes and lengths of time. Bad text raises ValueError, which says what was expected."""

import re
from fractions import Fraction

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([kmgtp])i?)?([bw])?")
_WHOLE_SIZE = re.compile(r"([0-9]+)([kmgtp]?)b?")
_CLOCK = re.compile(r"(?:([0-9]{1,9})-(?=.*:.*:))?([0-9]{1,12}(?::[0-9]{1,9}){0,3})(\.[0-9]*)?")
_WITH_UNITS = re.compile(r"(?=.)" + "".join(f"(?:([0-9]{{1,9}}){unit})?" for unit in "dhms"))
_PREFIXES = ("", "k", "m", "g", "t", "p")
_UNIT_SECONDS = (86400, 3600, 60, 1)
_WORD_BYTES = 8
_MAX_SIZE_BYTES = 2**62
DAYS_SHOWN_FROM_S = 48 * 3600
_HOURS_SHOWN_BELOW_DAYS = 10


def parse_size(text: str) -> int:
    """Returns the bytes in `16gb`, `1.5T`, `4GiB` or `1024`. Every prefix is a power of 1024."""
    match = _SIZE.fullmatch(text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500mb or 4gb")
    amount, prefix, unit = match.groups("")
    unit_bytes = 1024 ** _PREFIXES.index(prefix) * (_WORD_BYTES if unit == "w" else 1)
    # Fractions are exact but slow, and most sizes are whole numbers.
    size = unit_bytes * (Fraction(amount) if "." in amount else int(amount))
    if size > _MAX_SIZE_BYTES:
        raise ValueError(f"{text!r} is too large")
    return int(size)


def format_size(size: int) -> str:
    """Returns the size in the largest unit that loses nothing."""
    power = 0
    while size and size % 1024 == 0 and power < len(_PREFIXES) - 1:
        size //= 1024
        power += 1
    return f"{size}{_PREFIXES[power]}b"


def normalize_size(text: str) -> str:
    """Returns a size as TORQUE shows it: in the user's own unit, if that was a whole number."""
    size = parse_size(text)
    if whole := _WHOLE_SIZE.fullmatch(text.lower()):
        return f"{int(whole[1])}{whole[2]}b"
    return format_size(size)


def parse_duration(text: str) -> int:
    """Returns the seconds in `[[[DD:]HH:]MM:]SS`, `DD-HH:MM:SS` or `1h30m`."""
    if clock := _CLOCK.fullmatch(text):
        days, fields, fraction = clock.groups("0")
        parts = zip(reversed(fields.split(":")), reversed(_UNIT_SECONDS), strict=False)
        whole = int(days) * _UNIT_SECONDS[0] + sum(int(part) * unit for part, unit in parts)
        # A fraction is rounded up, or half a second would become 0, which means no limit.
        return whole + bool(fraction.strip(".0"))
    if with_units := _WITH_UNITS.fullmatch(text.lower()):
        parts = zip(with_units.groups("0"), _UNIT_SECONDS, strict=True)
        return sum(int(part) * unit for part, unit in parts)
    raise ValueError(f"{text!r} is not a time such as 90 or 01:30:00")


def format_duration(seconds: float) -> str:
    whole = int(seconds)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def describe_duration(seconds: float) -> str:
    """Like `format_duration`, but for a sentence: a long time is given in days."""
    if seconds < DAYS_SHOWN_FROM_S:
        return format_duration(seconds)
    days, hours = divmod(round(seconds / 3600), 24)
    if days >= _HOURS_SHOWN_BELOW_DAYS or not hours:
        return f"{days} days"
    return f"{days} days {hours} hour{'' if hours == 1 else 's'}"
