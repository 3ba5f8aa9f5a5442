"""Parsers for the values of settings, each named for what it returns.

Bad text raises ValueError, which says what was expected.
"""

import re
from collections.abc import Callable
from difflib import get_close_matches
from math import inf
from typing import NamedTuple

from torsion.pbs import units
from torsion.pbs.host_regex import compile_host_pattern

DAY_S = 24 * 3600
NONE = "[NONE]"
NO_SLOTS = -1  # The slots of a reservation's task whose RESOURCES have no PROCS.
WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
# The variables that a PRIORITYF formula can use.
NODE_VARIABLES = (
    "APROCS",
    "CPROCS",
    "AMEM",
    "CMEM",
    "LOAD",
    "JOBCOUNT",
    "SPEED",
    "PRIORITY",
    "RESAFFINITY",
)
_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})"
# One term of such a formula: its signs, a factor before the variable, the variable, a factor after.
_FORMULA_TERM = re.compile(rf"([+-]*)(?:({_NUMBER})\*?)?([A-Z]+)(?:\*(-?{_NUMBER}))?")
_TWO_FIELD_TIME = re.compile(r"(?:[A-Za-z]+:)?[0-9]+:[0-9]+\*?")
_QOS_RANGE = re.compile(r"([0-9]{1,2})-([0-9]{1,2})([&^]?)")
_RESERVING_FLAGS = ("USERESERVED", "ADVRES")
_UNLIMITED = ("-1", "INFINITY", "UNLIMITED")
_INFINITE_S = 2**31
_BOOLEANS = {
    **dict.fromkeys(("TRUE", "ON", "YES", "1"), True),
    **dict.fromkeys(("FALSE", "OFF", "NO", "0"), False),
}
_EMPTY_VALUES = ("", "NONE", "[NONE]")


class NoEffect(ValueError):
    """A setting or value that Maui would silently ignore, so a file that has it is not wrong."""


class OutOfRange(ValueError):
    """A value that is well formed but not allowed. `nearest` is the closest one that is."""

    def __init__(self, message: str, nearest: str) -> None:
        super().__init__(message)
        self.nearest = nearest


class AccessLimit(NamedTuple):
    """A size up to which a job may use a reservation. If it is required, no larger job may."""

    maximum: int
    required: bool


class LimitValue(NamedTuple):
    """The amounts of a limit such as MAXJOB. They are equal if only one was given."""

    soft: float
    hard: float


class FairshareTarget(NamedTuple):
    """The value of FSTARGET."""

    amount: float
    # "" for a target, + for a floor, - for a ceiling, % for a relative cap, ^ for an absolute cap.
    mode: str

    @property
    def is_cap(self) -> bool:
        return self.mode in ("%", "^")


def suggestion(word: str, known: list[str]) -> str:
    """Returns a hint for the end of a message, if the word looks like a misspelt known one."""
    close = get_close_matches(word, known, 1, 0.75)
    if not close:
        close = [other for other in known if sorted(other) == sorted(word)]
    return f"; did you mean {close[0]}?" if close else ""


def number(text: str) -> float:
    if not re.fullmatch(f"[+-]?{_NUMBER}", text):
        raise ValueError(f"{text!r} is not a number such as 10 or 0.5")
    return float(text)


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def within(parse: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    """Returns a parser that also checks the range."""

    def parse_in_range(text: str) -> float:
        value = parse(text)
        if not low <= value <= high:
            nearest = f"{min(max(value, low), high):.15g}"
            raise OutOfRange(f"{text!r} is not from {low:.15g} to {high:.15g}", nearest)
        return value

    return parse_in_range


def boolean(text: str) -> bool:
    if text.upper() not in _BOOLEANS:
        raise ValueError(f"{text!r} is not TRUE or FALSE")
    return _BOOLEANS[text.upper()]


def is_false(text: str) -> bool:
    return _BOOLEANS.get(text.upper()) is False


def duration(text: str) -> int:
    return _INFINITE_S if text.upper() == "INFINITY" else units.parse_duration(text)


def has_two_fields(text: str) -> bool:
    """Whether the text is a time such as `8:00` or `MON:8:00`."""
    return bool(_TWO_FIELD_TIME.fullmatch(text))


def or_unlimited(parse: Callable[[str], float]) -> Callable[[str], float]:
    """Returns a parser that also reads -1, INFINITY and UNLIMITED, as 0, which means no limit."""
    return lambda text: 0 if text.upper() in _UNLIMITED else parse(text)


def access_limit(parse: Callable[[str], int]) -> Callable[[str], AccessLimit]:
    """Returns a parser for an amount that a * marks as required."""
    return lambda text: AccessLimit(parse(text.strip("*")), "*" in text)


def choice(*known: str, **synonyms: str) -> Callable[[str], str]:
    """Returns a parser for one of the known words."""

    def parse(text: str) -> str:
        word = text.upper().strip("[]")
        word = synonyms.get(word, word)
        if word not in known:
            hint = suggestion(word, list(known))
            raise NoEffect(f"{text} is not one of {', '.join(known)}{hint}")
        return word

    return parse


def names(text: str) -> tuple[str, ...]:
    """Splits a list of names. Maui prints lists as `[a][b]`, and reads that form too."""
    if text.upper() in _EMPTY_VALUES:
        return ()
    return tuple(filter(None, re.split(r"[,:|\[\]\s]+", text)))


def without_mark(entry: str) -> str:
    """Returns a name in a QLIST or PLIST, without the mark that says how the lists combine."""
    return entry.strip("&^")


def qos_names(text: str) -> tuple[str, ...]:
    """Splits a list of QOSes. They once had numbers, so `1-3` stands for three of them."""
    found: list[str] = []
    for entry in names(text):
        match = _QOS_RANGE.fullmatch(entry)
        if match and int(match[1]) <= int(match[2]):
            first, last, mark = match.groups()
            found += (f"{qos}{mark}" for qos in range(int(first), int(last) + 1))
        else:
            found.append(entry)
    return tuple(found)


def name(text: str) -> str:
    found = [word for word in re.split(r"[,:\s]+", text) if word.upper() not in _EMPTY_VALUES]
    if len(found) > 1:
        raise OutOfRange(f"{text!r} is more than one name", found[0])
    return "".join(found)


def flags(text: str) -> tuple[str, ...]:
    return names(text.upper())


def job_flags(*known: str) -> Callable[[str], tuple[str, ...]]:
    """Returns a parser for a list of flags.

    In `USERESERVED:chemistry`, the word after the flag is a reservation's name, and stays with it.
    """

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
    """Splits at spaces and commas, except for the comma in a repeat count such as `{1,3}`."""
    return tuple(filter(None, re.split(r"(?:,(?![0-9]*\})|\s)+", text)))


def patterns(text: str) -> tuple[str, ...]:
    if text.upper() in _EMPTY_VALUES:
        return ()
    found = split_patterns(text)
    for pattern in found:
        compile_host_pattern(pattern)  # This raises ValueError for a bad one.
    return found


def soft_and_hard(parse: Callable[[str], float]) -> Callable[[str], LimitValue]:
    """Returns a parser for `SOFT,HARD`, or for one amount that is both."""

    def parse_amount(text: str) -> float:
        return inf if text.upper() in _UNLIMITED else parse(text)

    def parse_limit(text: str) -> LimitValue:
        soft, comma, hard = text.partition(",")
        limit = LimitValue(parse_amount(soft), parse_amount(hard if comma else soft))
        if min(limit) < 0:
            raise ValueError(f"{text!r} is below 0")
        if limit.soft > limit.hard > 0:
            raise OutOfRange(f"the soft limit {soft} is above the hard limit {hard}", hard)
        return limit

    return parse_limit


def megabytes(text: str) -> float:
    return count(text) if text.isdigit() else units.parse_size(text) / 2**20


def fairshare_target(text: str) -> FairshareTarget:
    mode = text[-1] if text.endswith(tuple("+-%^")) else ""
    return FairshareTarget(within(number, 0, 1e15)(text.removesuffix(mode)), mode)


def days(text: str) -> tuple[int, ...]:
    """Reads days and ranges of days, such as `MON-FRI`, as numbers. Monday is 0."""
    if text.upper() == NONE:
        return ()
    found = set[int]()
    for word in flags(text):
        if word == "ALL":
            return tuple(range(len(WEEKDAYS)))
        ends = [part[:3] for part in word.split("-", 1)]
        if not set(ends) <= set(WEEKDAYS):
            raise ValueError(f"{word!r} is not ALL or a day such as MON")
        first = WEEKDAYS.index(ends[0])
        last = WEEKDAYS.index(ends[-1])
        found.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    if not found:
        raise ValueError("no day is named")
    return tuple(sorted(found))


def time_in_period(text: str) -> int:
    """Reads `[DD:]HH:MM:SS` or `DAY:HH:MM:SS` as seconds. A week starts on Sunday."""
    day, _, rest = text.partition(":")
    if day[:3].upper() in WEEKDAYS:
        days_since_sunday = (WEEKDAYS.index(day[:3].upper()) + 1) % 7
        return days_since_sunday * DAY_S + units.parse_duration(rest)
    if text.count(":") == 1:
        raise ValueError(f"{text!r} would be minutes and seconds; write HH:MM:SS")
    return units.parse_duration(text)


def slots_per_task(text: str) -> int:
    """Reads the PROCS in RESOURCES. It returns 0 for the whole node, and NO_SLOTS for no PROCS."""
    amount = _resources(text).get("PROCS", "0")
    if amount in ("-1", "ALL", "[ALL]"):
        return 0
    return count(amount) or NO_SLOTS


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


def node_formula(text: str) -> tuple[tuple[str, float], ...]:
    """Reads PRIORITYF as variables with their weights, and leaves out unknown variables."""
    return tuple(term for term in _formula_terms(text) if term[0] in NODE_VARIABLES)


def unknown_node_variables(text: str) -> list[str]:
    return [variable for variable, _ in _formula_terms(text) if variable not in NODE_VARIABLES]


def _formula_terms(text: str) -> list[tuple[str, float]]:
    terms = []
    squeezed = "".join(text.upper().split())
    position = 0
    while position < len(squeezed):
        match = _FORMULA_TERM.match(squeezed, position)
        if not match:
            raise ValueError(f"{text!r} is not a sum such as 'APROCS - 2 * LOAD'")
        signs, before, variable, after = match.groups()
        sign = (-1) ** signs.count("-")
        terms.append((variable, sign * float(before or 1) * float(after or 1)))
        position = match.end()
    return terms
