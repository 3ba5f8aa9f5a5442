"""Values that several of `torsion`'s commands take."""

import argparse
from contextlib import suppress

from torsion.pbs.units import parse_duration


def duration_s(text: str) -> int:
    with suppress(ValueError):
        if 0 < (seconds := parse_duration(text)) < 10**9:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 30m or 7d")
