"""Saying when something will happen, in a reason or a finding."""

from torsion.model.bounds import MAX_SECONDS
from torsion.pbs.units import DAYS_SHOWN_FROM_S, describe_duration
from torsion.rules.state import Cluster

_DAY_S = 24 * 3600
_DAYS_IN_400_YEARS = 146_097


def time_until(cluster: Cluster, at: float, *, always_dated: bool = False) -> str:
    """Returns a phrase such as `00:05:00`, or `3 days 2 hours (2031-05-04 18:00 UTC+02:00)`."""
    left_s = max(0, at - cluster.now.wall)
    left = describe_duration(left_s)
    if at > MAX_SECONDS or not (always_dated or left_s >= DAYS_SHOWN_FROM_S):
        return left
    return f"{left} ({format_moment(at, cluster.scheduler.settings.zone(at))})"


def format_moment(at: float, utc_offset_s: int) -> str:
    """Returns a date and time with its zone, because the reader may be in another one."""
    days, second_of_day = divmod(int(at) + utc_offset_s, _DAY_S)
    year, month, day = _date(days)
    zone = "UTC"
    if utc_offset_s:
        zone += ("+" if utc_offset_s > 0 else "-") + _hours_and_minutes(abs(utc_offset_s))
    return f"{year}-{month:02}-{day:02} {_hours_and_minutes(second_of_day)} {zone}"


def _hours_and_minutes(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}"


def _date(days: int) -> tuple[int, int, int]:
    """Converts days since 1970 to a date. The rules may not import `datetime`, which has a clock.

    It counts from 1 March of the year 0, so that a leap day is the last day of its year.
    """
    cycles, day = divmod(days + 719_468, _DAYS_IN_400_YEARS)
    year = (day - day // 1460 + day // 36_524 - day // (_DAYS_IN_400_YEARS - 1)) // 365
    day -= 365 * year + year // 4 - year // 100
    # From March on, every five months have 153 days.
    month = (5 * day + 2) // 153
    day -= (153 * month + 2) // 5
    next_year, month = divmod(month + 2, 12)
    return 400 * cycles + year + next_year, month + 1, day + 1
