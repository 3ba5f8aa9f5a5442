"""The values of settings. Bad text raises ValueError, which says what was expected."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from math import inf
from typing import NamedTuple

from torsion.pbs import units
from torsion.pbs.host_regex import compile_host_pattern

DAY_S = 24 * 3600
NONE = "[NONE]"
NO_SLOTS = -1  # Of a task that has only other resources.
WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
NODE_FACTS = (
    *("APROCS", "CPROCS", "AMEM", "CMEM", "LOAD", "JOBCOUNT", "SPEED", "PRIORITY"),
    "RESAFFINITY",
)
_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})"
_TERM = re.compile(rf"([+-]*)(?:({_NUMBER})\*?)?([A-Z]+)(?:\*(-?{_NUMBER}))?")
_TWO_FIELDS = re.compile(r"(?:[A-Za-z]+:)?[0-9]+:[0-9]+\*?")
_QOS_RANGE = re.compile(r"([0-9]{1,2})-([0-9]{1,2})([&^]?)")
_RESERVING_FLAGS = ("USERESERVED", "ADVRES")
_UNLIMITED = ("-1", "INFINITY", "UNLIMITED")
_LONGEST_S = 2**31
_TRUTHS = {
    **dict.fromkeys(("TRUE", "ON", "YES", "1"), True),
    **dict.fromkeys(("FALSE", "OFF", "NO", "0"), False),
}
_NOTHING = ("", "NONE", "[NONE]")


class NoEffect(ValueError):
    """Maui would pass over this without a word, so a file that has it is not wrong."""


class OutOfRange(ValueError):
    def __init__(self, message: str, nearest: str) -> None:
        super().__init__(message)
        self.nearest = nearest


class AccessLimit(NamedTuple):
    """A job within it may use a reservation. If it is required, no other job may."""

    most: int
    required: bool


class Bound(NamedTuple):
    soft: float
    hard: float


class FairshareTarget(NamedTuple):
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
            nearest = f"{min(max(value, least), most):.15g}"
            raise OutOfRange(f"{text!r} is not from {least:.15g} to {most:.15g}", nearest)
        return value

    return checked


def truth(text: str) -> bool:
    if text.upper() not in _TRUTHS:
        raise ValueError(f"{text!r} is not TRUE or FALSE")
    return _TRUTHS[text.upper()]


def is_false(text: str) -> bool:
    return _TRUTHS.get(text.upper()) is False


def duration(text: str) -> int:
    return _LONGEST_S if text.upper() == "INFINITY" else units.parse_duration(text)


def has_two_fields(text: str) -> bool:
    """As `8:00` and `MON:8:00` have."""
    return bool(_TWO_FIELDS.fullmatch(text))


def or_unlimited(parse: Callable[[str], float]) -> Callable[[str], float]:
    """For limits at which 0 is none."""
    return lambda text: 0 if text.upper() in _UNLIMITED else parse(text)


def access_limit(parse: Callable[[str], int]) -> Callable[[str], AccessLimit]:
    return lambda text: AccessLimit(parse(text.strip("*")), "*" in text)


def choice(*known: str, **synonyms: str) -> Callable[[str], str]:
    def chosen(text: str) -> str:
        word = text.upper().strip("[]")
        word = synonyms.get(word, word)
        if word not in known:
            hint = suggestion(word, list(known))
            raise NoEffect(f"{text} is not one of {', '.join(known)}{hint}")
        return word

    return chosen


def names(text: str) -> tuple[str, ...]:
    """Maui prints lists as `[a][b]`, and reads them so too."""
    if text.upper() in _NOTHING:
        return ()
    return tuple(filter(None, re.split(r"[,:|\[\]\s]+", text)))


def unmarked(entry: str) -> str:
    """The name in a QLIST or PLIST, without the mark that says how its list joins the others."""
    return entry.strip("&^")


def qos_names(text: str) -> tuple[str, ...]:
    """QOSes once had numbers, so `1-3` is three of them."""
    found: list[str] = []
    for entry in names(text):
        if (span := _QOS_RANGE.fullmatch(entry)) and int(span[1]) <= int(span[2]):
            found += (f"{each}{span[3]}" for each in range(int(span[1]), int(span[2]) + 1))
        else:
            found.append(entry)
    return tuple(found)


def name(text: str) -> str:
    found = [word for word in re.split(r"[,:\s]+", text) if word.upper() not in _NOTHING]
    if len(found) > 1:
        raise OutOfRange(f"{text!r} is more than one name", found[0])
    return "".join(found)


def flags(text: str) -> tuple[str, ...]:
    return names(text.upper())


def job_flags(*known: str) -> Callable[[str], tuple[str, ...]]:
    """In `USERESERVED:chemistry`, the word after the flag is a reservation's name."""

    def parse(text: str) -> tuple[str, ...]:
        found: list[str] = []
        for word in names(text):
            if found and found[-1] in _RESERVING_FLAGS and word.upper() not in known:
                found[-1] += f":{word}"
            else:
                found.append(word.upper())
        return tuple(found)

    return parse


def split_patterns(text: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"(?:,(?![0-9]*\})|\s)+", text)))


def patterns(text: str) -> tuple[str, ...]:
    if text.upper() in _NOTHING:
        return ()
    found = split_patterns(text)
    for pattern in found:
        compile_host_pattern(pattern)
    return found


def bound(parse: Callable[[str], float]) -> Callable[[str], Bound]:
    def soft_and_hard(text: str) -> Bound:
        soft, comma, hard = text.partition(",")
        amounts = (soft, hard if comma else soft)
        limit = Bound(*(inf if each.upper() in _UNLIMITED else parse(each) for each in amounts))
        if min(limit) < 0:
            raise ValueError(f"{text!r} is below 0")
        if limit.soft > limit.hard > 0:
            raise OutOfRange(f"the soft limit {soft} is above the hard limit {hard}", hard)
        return limit

    return soft_and_hard


def megabytes(text: str) -> float:
    return count(text) if text.isdigit() else units.parse_size(text) / 2**20


def target(text: str) -> FairshareTarget:
    mode = text[-1] if text.endswith(tuple("+-%^")) else ""
    return FairshareTarget(within(number, 0, 1e15)(text.removesuffix(mode)), mode)


def days(text: str) -> tuple[int, ...]:
    """Monday is 0."""
    if text.upper() == NONE:
        return ()
    found = set[int]()
    for word in flags(text):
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
    """0 for the whole node, and NO_SLOTS if the text has no PROCS."""
    amount = _resources(text).get("PROCS", "0")
    return 0 if amount in ("-1", "ALL", "[ALL]") else count(amount) or NO_SLOTS


def other_resources(text: str) -> list[str]:
    return [resource for resource in _resources(text) if resource != "PROCS"]


def _resources(text: str) -> dict[str, str]:
    found = {}
    for item in filter(None, re.split("[,;+]", text.upper())):
        resource, _, amount = item.replace("=", ":").partition(":")
        if not amount:
            raise ValueError(f"{text!r} is not a list such as PROCS:2")
        found["PROCS" if resource == "PROC" else resource] = amount
    return found


def formula(text: str) -> tuple[tuple[str, float], ...]:
    return tuple(term for term in _terms(text) if term[0] in NODE_FACTS)


def unknown_facts(text: str) -> list[str]:
    return [fact for fact, _ in _terms(text) if fact not in NODE_FACTS]


def _terms(text: str) -> list[tuple[str, float]]:
    terms, squeezed, position = [], "".join(text.upper().split()), 0
    while position < len(squeezed):
        if not (match := _TERM.match(squeezed, position)):
            raise ValueError(f"{text!r} is not a sum such as 'APROCS - 2 * LOAD'")
        signs, before, fact, after = match.groups()
        terms.append((fact, (-1) ** signs.count("-") * float(before or 1) * float(after or 1)))
        position = match.end()
    return terms
