"""How far the wall clock may be believed by whatever deletes or ends things."""

from collections.abc import Iterable
from typing import NamedTuple

# A record with a date of expiry outlasts a wrong clock for this long.
LONGEST_DOUBT_S = 30 * 24 * 3600


class ClockJump(NamedTuple):
    """The wall clock moved ahead of the host's uptime: it was set, or the host was off."""

    size_s: float
    lasted_s: float  # The host's uptime since.


def doubted_s(jumps: Iterable[ClockJump], age_s: float = LONGEST_DOUBT_S) -> float:
    """How much of the clock's reading must not count toward this age.

    Whatever is from before a jump has really reached the age once the jump has lasted that long.
    """
    return sum(jump.size_s for jump in jumps if jump.lasted_s < min(jump.size_s, age_s))
