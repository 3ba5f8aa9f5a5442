"""Reads the times and durations that setres takes."""

import re
import time

from torsion.pbs.units import parse_duration

# [HH[:MM[:SS]]][_MO[/DD[/YY]]]
_MAUI_TIME = re.compile(
    r"(?:(\d\d?)(?::(\d\d?)(?::(\d\d?))?)?)?(?:_(\d\d?)(?:/(\d\d?)(?:/(\d\d|\d{4}))?)?)?", re.ASCII
)
# YYYY-MM-DD[THH:MM[:SS]]
_ISO_TIME = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d?):(\d\d)(?::(\d\d))?)?", re.ASCII)
_MAX_DURATION_S = 2**34
# A time of day that passed this recently means today, and not tomorrow.
_GRACE_S = 60

_Date = tuple[int, int, int]  # Year, month and day.
_Clock = tuple[int, int, int]  # Hour, minute and second.


def parse_moment(text: str, now: float, after: int | None = None) -> int:
    """Returns a time as seconds since the epoch. A bad one raises ValueError.

    A time without a date means the next such time, and a date without a year means the next such
    date. "Next" counts from `after` if that is given, and otherwise from now.
    """
    if text.upper() == "NOW":
        return int(now)
    if text.startswith("+"):
        return int(now) + parse_length(text[1:])
    reference = after or now
    if match := _ISO_TIME.fullmatch(text):
        year, month, day, hour, minute, second = map(int, match.groups("0"))
        dates = [(year, month, day)]
    elif text and (match := _MAUI_TIME.fullmatch(text)):
        hour, minute, second = map(int, match.groups("0")[:3])
        dates = _possible_dates(match[4], match[5], match[6], time.localtime(reference)[:3])
    else:
        raise ValueError(
            f"{text!r} is not a time such as 14:30_06/20, 2027-06-20T14:30 or +1:00:00"
        )
    moments = [_checked_moment(text, date, (hour, minute, second)) for date in dates]
    return next((moment for moment in moments if moment >= reference - _GRACE_S), moments[-1])


def parse_length(text: str) -> int:
    """Returns a duration in seconds. A bad one raises ValueError."""
    seconds = parse_duration(text)
    if seconds > _MAX_DURATION_S:
        raise ValueError(f"{text!r} is too long")
    return seconds


def _possible_dates(
    month_text: str | None, day_text: str | None, year_text: str | None, today: _Date
) -> list[_Date]:
    """The dates that a partly given date may mean, earliest first."""
    this_year, this_month, this_day = today
    if month_text is None:
        return [today, _normalised((this_year, this_month, this_day + 1))]
    month = int(month_text)
    day = int(day_text or 1)
    if year_text is not None:
        year = int(year_text)
        return [(year + 2000 if year < 100 else year, month, day)]
    # Today's date means today, even if the time has passed, and not a year from now.
    year = this_year if (month, day) >= (this_month, this_day) else this_year + 1
    return [(year, month, day)]


def _normalised(date: _Date) -> _Date:
    """Carries an overflowing day or month, so that 32 January becomes 1 February."""
    noon = time.mktime((*date, 12, 0, 0, 0, 0, -1))
    return time.localtime(noon)[:3]


def _checked_moment(text: str, date: _Date, clock: _Clock) -> int:
    _, minute, second = clock
    if not 1970 < date[0] < 2500 or clock > (24, 0, 0) or max(minute, second) > 59:
        raise ValueError(f"there is no such time as {text}")
    if _normalised(date) != date:
        raise ValueError(f"there is no such date as {text}")
    return int(time.mktime((*date, *clock, 0, 0, -1)))
