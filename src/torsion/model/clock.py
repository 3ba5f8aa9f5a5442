"""Jumps of the wall clock, and how far they are believed by whatever deletes or ends things.

A clock that is set years ahead by mistake must not make every record look old enough to delete.
"""

from collections.abc import Iterable
from typing import NamedTuple

# A record that has a date of expiry outlasts a wrong clock for this long.
_MAX_DOUBT_S = 30 * 24 * 3600


class ClockJump(NamedTuple):
    """The wall clock moved ahead of the host's uptime, because it was set or the host was off."""

    size_s: float
    lasted_s: float  # The host's uptime since the jump.


def doubted_s(jumps: Iterable[ClockJump], age_s: float = _MAX_DOUBT_S) -> float:
    """Returns how much of the clock's reading to ignore when testing for an age of `age_s`.

    A jump is believed once it has lasted for as long as its own size, or for `age_s`. In the second
    case, whatever dates from before the jump has really reached that age.
    """
    return sum(jump.size_s for jump in jumps if jump.lasted_s < min(jump.size_s, age_s))


# Usage is added up by periods of this length. All time zones differ by a multiple of it.
PERIOD_S = 900


def period_of(at: float) -> int:
    """Returns the start of the period that contains this time."""
    return int(at // PERIOD_S) * PERIOD_S
