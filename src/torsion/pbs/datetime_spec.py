"""The date and time of `-a`: `[[[[CC]YY]MM]DD]hhmm[.SS]`."""

# Year, month, day, hour, minute and second.
Moment = tuple[int, int, int, int, int, int]

_MAX_YEARS_BETWEEN_LEAP_YEARS = 8


def parse_moment(text: str, now: Moment) -> Moment:
    """Returns the next moment that fits the text. Raises ValueError."""
    digits, dot, seconds = text.partition(".")
    fields = digits + (seconds if dot else "00")
    well_formed = len(digits) in (4, 6, 8, 10, 12) and len(fields) == len(digits) + 2
    if not (well_formed and fields.isascii() and fields.isdigit()):
        raise ValueError(f"{text!r} is not [[[[CC]YY]MM]DD]hhmm[.SS]")
    numbers = [int(fields[start : start + 2]) for start in range(0, len(fields), 2)]
    *date, hour, minute, second = numbers
    if len(date) == 4:
        century = date.pop(0)
        date[0] += 100 * century
    elif len(date) == 3:
        date[0] += 1900 if date[0] >= 69 else 2000
    has_year = len(date) == 3
    if hour < 24 and minute < 60 and second < 61:
        for year, month, day in _candidate_dates(date, now):
            moment = (year, month, day, hour, minute, second)
            # The present minute counts as still to come, so that `date +%H%M` means now.
            if _date_exists(year, month, day) and (has_year or moment[:5] >= now[:5]):
                return moment
    raise ValueError(f"{text!r} is not a date and time that exists")


def _candidate_dates(given: list[int], now: Moment) -> list[tuple[int, int, int]]:
    """Returns dates that end in the given fields, earliest first. Some may not exist."""
    year, month, day = now[:3]
    if len(given) == 3:
        return [(given[0], given[1], given[2])]
    if len(given) == 2:
        years = range(year, year + _MAX_YEARS_BETWEEN_LEAP_YEARS + 1)
        return [(later_year, given[0], given[1]) for later_year in years]
    # This month and the next three, each with its year.
    months = [(year + count // 12, count % 12 + 1) for count in range(month - 1, month + 3)]
    if given:
        return [(*year_and_month, given[0]) for year_and_month in months]
    return [(year, month, day), (year, month, day + 1), (*months[1], 1)]


def _date_exists(year: int, month: int, day: int) -> bool:
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    lengths = (31, 29 if is_leap_year else 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
    return year >= 1970 and 1 <= month <= 12 and 1 <= day <= lengths[month - 1]
