"""The values of settings. Bad text raises ValueError, which says what was expected."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import NamedTuple

from torsion.pbs import units
from torsion.pbs.host_patterns import compile_host_pattern

DAY_S = 24 * 3600
WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
NODE_FACTS = (
    *("APROCS", "CPROCS", "AMEM", "CMEM", "LOAD", "JOBCOUNT", "SPEED", "PRIORITY"),
    "RESAFFINITY",
)
_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})"
_TERM = re.compile(rf"([+-]?)(?:({_NUMBER})\*)?([A-Z]+)(?:\*(-?{_NUMBER}))?")
_TRUTHS = {
    **dict.fromkeys(("TRUE", "ON", "YES", "1"), True),
    **dict.fromkeys(("FALSE", "OFF", "NO", "0"), False),
}
_NOTHING = ("", "NONE", "[NONE]")


class NoEffect(ValueError):
    """Maui would pass over this without a word, so a file that has it is not wrong."""


class Bound(NamedTuple):
    soft: float
    hard: float


class Target(NamedTuple):
    """`mode` is + or - for a floor or ceiling, and % or ^ for a relative or absolute cap."""

    amount: float
    mode: str


def suggestion(word: str, known: list[str]) -> str:
    close = get_close_matches(word, known, 1, 0.75) or [
        it for it in known if sorted(it) == sorted(word)
    ]
    return f"; did you mean {close[0]}?" if close else ""


def number(text: str) -> float:
    if not re.fullmatch(f"[+-]?{_NUMBER}", text):
        raise ValueError(f"{text!r} is not a number such as 10 or 0.5")
    return float(text)


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def within(parse: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if not least <= (value := parse(text)) <= most:
            raise ValueError(f"{text!r} is not from {least:.15g} to {most:.15g}")
        return value

    return checked


def truth(text: str) -> bool:
    if text.upper() not in _TRUTHS:
        raise ValueError(f"{text!r} is not TRUE or FALSE")
    return _TRUTHS[text.upper()]


def choice(*known: str) -> Callable[[str], str]:
    def chosen(text: str) -> str:
        word = text.upper().strip("[]")
        if word not in known:
            hint = suggestion(word, list(known))
            raise NoEffect(f"{text} is not one of {', '.join(known)}{hint}")
        return word

    return chosen


def names(text: str) -> tuple[str, ...]:
    return () if text.upper() in _NOTHING else tuple(filter(None, re.split(r"[,:\s]+", text)))


def name(text: str) -> str:
    if len(found := names(text)) > 1:
        raise ValueError(f"{text!r} is more than one name")
    return "".join(found)


def flags(text: str) -> tuple[str, ...]:
    return names(text.upper())


def patterns(text: str) -> tuple[str, ...]:
    if text.upper() in _NOTHING:
        return ()
    found = tuple(filter(None, re.split(r"(?:,(?![0-9]*\})|\s)+", text)))
    for pattern in found:
        compile_host_pattern(pattern)
    return found


def bound(parse: Callable[[str], float]) -> Callable[[str], Bound]:
    def soft_and_hard(text: str) -> Bound:
        soft, comma, hard = text.partition(",")
        limit = Bound(parse(soft), parse(hard if comma else soft))
        if min(limit) < 0:
            raise ValueError(f"{text!r} is below 0")
        if limit.soft > limit.hard > 0:
            raise ValueError(f"the soft limit {soft} is above the hard limit {hard}")
        return limit

    return soft_and_hard


def megabytes(text: str) -> float:
    return count(text) if text.isdigit() else units.parse_size(text) / 2**20


def target(text: str) -> Target:
    mode = text[-1] if text.endswith(tuple("+-%^")) else ""
    most = 1e15 if mode == "^" else 100
    return Target(within(number, 0, most)(text.removesuffix(mode)), mode)


def days(text: str) -> tuple[int, ...]:
    """Monday is 0."""
    found = set[int]()
    for word in flags(text.replace("[", "").replace("]", "")):
        if word == "ALL":
            return tuple(range(len(WEEKDAYS)))
        ends = [part[:3] for part in word.split("-", 1)]
        if not set(ends) <= set(WEEKDAYS):
            raise ValueError(f"{word!r} is not ALL or a day such as MON")
        first, last = WEEKDAYS.index(ends[0]), WEEKDAYS.index(ends[-1])
        found.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    if not found:
        raise ValueError("no day is named")
    return tuple(sorted(found))


def time_in_period(text: str) -> int:
    """`[DD:]HH:MM:SS` or `DAY:HH:MM:SS`. A week starts on Sunday."""
    day, _, rest = text.partition(":")
    if day[:3].upper() in WEEKDAYS:
        return (WEEKDAYS.index(day[:3].upper()) + 1) % 7 * DAY_S + units.parse_duration(rest)
    if text.count(":") == 1:
        raise ValueError(f"{text!r} would be minutes and seconds; write HH:MM:SS")
    return units.parse_duration(text)


def slots_per_task(text: str) -> int:
    """0 for the whole node."""
    parts = dict(it.upper().replace("=", ":").partition(":")[::2] for it in re.split("[,;+]", text))
    if others := parts.keys() - {"PROCS"}:
        raise NoEffect(f"only PROCS can be reserved, not {min(others)}; it takes whole nodes")
    return 0 if parts["PROCS"] == "-1" else int(within(count, 1, 1e6)(parts["PROCS"]))


def formula(text: str) -> tuple[tuple[str, float], ...]:
    terms, rest = [], "".join(text.upper().split())
    while rest:
        if not (match := _TERM.match(rest)):
            raise ValueError(f"{text!r} is not a sum such as 'APROCS - 2 * LOAD'")
        sign, before, fact, after = match.groups()
        if fact not in NODE_FACTS:
            raise NoEffect(f"{fact} is not one of {', '.join(NODE_FACTS)}")
        terms.append((fact, float(f"{sign}{before or 1}") * float(after or 1)))
        rest = rest[match.end() :]
    return tuple(terms)
