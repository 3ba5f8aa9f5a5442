"""What checks and converts the values of `torsion`'s options: argparse's types and actions."""

import csv
import re
import time
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from torsion.model.node_maxima import MAX_SLOTS
from torsion.pbs.escaping import is_number
from torsion.pbs.units import parse_duration, parse_size
from torsion.protocol.addresses import format_address, parse_address

_MAX_SIMULATED_NODES = 100_000


def duration_s(text: str) -> int:
    with suppress(ValueError):
        seconds = parse_duration(text)
        if 0 < seconds < 10**9:
            return seconds
    raise ArgumentTypeError(f"{text!r} is not a time such as 90, 30m or 7d")


def count_from(lowest: int) -> Callable[[str], int]:
    """Returns the type of an option that takes a whole number."""

    def count(text: str) -> int:
        if not is_number(text) or int(text) < lowest:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        return int(text)

    return count


def size_with_unit(text: str) -> str:
    """Refuses a bare number, which means bytes to TORQUE and megabytes to Slurm."""
    try:
        parse_size(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    if text[-1].isdigit() and text != "0":
        raise ArgumentTypeError(f"{text!r} needs a unit, as in {text}mb")
    return text


def parameter(text: str) -> tuple[str, list[str]]:
    """Reads `NAME=A,B,C`. As in CSV, a value that has commas goes in double quotes."""
    name, _, values = text.partition("=")
    with suppress(csv.Error):
        if name.strip() and values:
            return name, next(csv.reader([values], skipinitialspace=True, strict=True))
    raise ArgumentTypeError(f"{text!r} is not NAME=A,B,C")


class Once(Action):
    """Stores a value, and refuses a second one, which would otherwise replace the first."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise ArgumentError(self, "it can be given only once; --param makes combinations")
        setattr(namespace, self.dest, value)


class ForQsub(Action):
    """Keeps a flag together with its value, for the code that reads qsub's options."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None
    ) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), flag, value])


def past_moment(text: str) -> float:
    """Turns a date, or a time ago, into seconds since the epoch. `all` is 0, for no limit."""
    if text == "all":
        return 0
    with suppress(ValueError, OverflowError):
        return max(1.0, datetime.fromisoformat(text).timestamp())
    with suppress(ArgumentTypeError):
        return time.time() - duration_s(text)
    raise ArgumentTypeError(f"{text!r} is not a time such as 2027-01-31, '2027-01-31 14:00' or 7d")


def comma_separated(text: str) -> list[str]:
    return text.split(",")


def address(text: str) -> str:
    try:
        return format_address(*parse_address(text))
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def port(text: str) -> int:
    if not is_number(text) or int(text) > 65535:
        raise ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def slot_count(text: str) -> int:
    if not is_number(text) or not 1 <= int(text) <= MAX_SLOTS:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_SLOTS}")
    return int(text)


def token_uses(text: str) -> int | None:
    """Returns None for `unlimited`."""
    if text == "unlimited":
        return None
    if not is_number(text) or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a number above 0, or unlimited")
    return int(text)


def token_lifetime_s(text: str) -> int | None:
    """Returns None for `never`."""
    if text == "never":
        return None
    with suppress(ValueError):
        seconds = parse_duration(text)
        if 0 < seconds < 10**10:
            return seconds
    raise ArgumentTypeError(f"{text!r} is not a time such as 30m or 7d, or never")


def processor_count(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,6}", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 9999999")
    return int(text)


def nodes_and_slots(text: str) -> tuple[int, int]:
    """Reads `100:ppn=32`, `100x32` or `100` as a number of nodes, and the slots of each."""
    if match := re.fullmatch("([1-9][0-9]{0,5})(?:(?::ppn=|x)([1-9][0-9]{0,5}))?", text):
        nodes = int(match[1])
        slots = int(match[2] or 1)
        if nodes <= _MAX_SIMULATED_NODES and slots <= MAX_SLOTS:
            return nodes, slots
    raise ArgumentTypeError(f"{text!r} is not a size such as 100:ppn=32")
