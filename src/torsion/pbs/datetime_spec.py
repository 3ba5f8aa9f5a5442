"""The form of `-a`: `[[[[CC]YY]MM]DD]hhmm[.SS]`."""

# Year, month, day, hour, minute and second.
Moment = tuple[int, int, int, int, int, int]

_LEAP_YEARS_APART = 8


def parse_moment(text: str, now: Moment) -> Moment:
    """What is left out is filled in so that the moment is the next such. Raises ValueError."""
    digits, dot, seconds = text.partition(".")
    fields = digits + (seconds if dot else "00")
    well_formed = len(digits) in (4, 6, 8, 10, 12) and len(fields) == len(digits) + 2
    if not (well_formed and fields.isascii() and fields.isdigit()):
        raise ValueError(f"{text!r} is not [[[[CC]YY]MM]DD]hhmm[.SS]")
    *date, hour, minute, second = (int(fields[at : at + 2]) for at in range(0, len(fields), 2))
    if len(date) == 4:
        date[:2] = [date[0] * 100 + date[1]]
    elif len(date) == 3:
        date[0] += 1900 if date[0] >= 69 else 2000
    if hour < 24 and minute < 60 and second < 61:
        for year, month, day in _dates(date, now):
            moment = (year, month, day, hour, minute, second)
            # The present minute counts as to come, so that `date +%H%M` means now.
            if _exists(year, month, day) and (len(date) == 3 or moment[:5] >= now[:5]):
                return moment
    raise ValueError(f"{text!r} is not a date and time that exists")


def _dates(given: list[int], now: Moment) -> list[tuple[int, int, int]]:
    year, month, day = now[:3]
    months = [(year + count // 12, count % 12 + 1) for count in range(month - 1, month + 3)]
    if len(given) == 3:
        return [(given[0], given[1], given[2])]
    if len(given) == 2:
        return [(year + later, given[0], given[1]) for later in range(_LEAP_YEARS_APART + 1)]
    if given:
        return [(*pair, given[0]) for pair in months]
    return [(year, month, day), (year, month, day + 1), (*months[1], 1)]


def _exists(year: int, month: int, day: int) -> bool:
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    lengths = (31, 28 + leap, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
    return year >= 1970 and 1 <= month <= 12 and 1 <= day <= lengths[month - 1]
