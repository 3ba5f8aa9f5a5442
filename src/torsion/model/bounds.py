"""Bounds on the numbers that come from outside the server. They are far beyond any true value.

A number that cannot be added up, stored or shown as a date must be refused where it comes in,
because once it is in the store it would break every listing. Decoding a field of one of these types
checks its bounds, and refuses NaN.
"""

from typing import Annotated

from msgspec import Meta

MAX_SECONDS = 250 * 10**9  # Counted from the epoch, this is still before the year 10000.
MAX_AMOUNT = 2**50

Seconds = Annotated[float, Meta(ge=-MAX_SECONDS, le=MAX_SECONDS)]
WholeSeconds = Annotated[int, Meta(ge=0, le=MAX_SECONDS)]
Amount = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
