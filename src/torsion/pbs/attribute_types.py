"""Parsers for the kinds of value that settings have. Bad text raises ValueError, which says why."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torsion.pbs import node_spec, output_paths, units
from torsion.pbs.escaping import is_number

Choice = TypeVar("Choice", bound=str)
_MAX_COUNT = 10**12
_MAX_TEXT_LENGTH = 1024


def flag(text: str) -> bool:
    if text.lower() in ("t", "true", "y", "yes", "on", "1"):
        return True
    if text.lower() in ("f", "false", "n", "no", "off", "0"):
        return False
    raise ValueError(f"{text!r} is not true or false")


def count(lowest: int, highest: int = _MAX_COUNT) -> Callable[[str], int]:
    """Returns a parser for whole numbers within these bounds."""

    def parse(text: str) -> int:
        if not is_number(text.removeprefix("-")) or not lowest <= int(text) <= highest:
            raise ValueError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def seconds(lowest: int, highest: int = _MAX_COUNT) -> Callable[[str], int]:
    """Returns a parser for lengths of time within these bounds."""
    check_bounds = count(lowest, highest)
    return lambda text: check_bounds(str(units.parse_duration(text)))


def name(text: str) -> str:
    if not node_spec.NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a name made of letters, digits, '.', '-' and '_'")
    return text


def one_of(choices: Iterable[Choice], *, shortened: bool = False) -> Callable[[str], Choice]:
    """Returns a parser that ignores case. With `shortened`, the start of a choice is enough."""
    known = list(choices)

    def parse(text: str) -> Choice:
        for choice in known:
            candidate = choice[: len(text)] if shortened else choice
            if text and text.lower() == candidate.lower():
                return choice
        raise ValueError(f"{text!r} is not {', '.join(known[:-1])} or {known[-1]}")

    return parse


def line(text: str) -> str | None:
    """Reads one line of free text. An empty one unsets the setting."""
    if not text.isprintable() or len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"it is not one line of at most {_MAX_TEXT_LENGTH} characters")
    return text or None


def word(text: str) -> str:
    """Reads one word, which no program would take for an option."""
    if not line(text) or " " in text or text.startswith("-"):
        raise ValueError(f"{text!r} is not one word")
    return text


def path(text: str) -> str:
    if not text.startswith("/") or not text.isprintable() or len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"{text!r} is not an absolute path")
    return text


def usecp(text: str) -> str:
    output_paths.parse_usecp(text)
    return " ".join(text.split())


def list_of(parse: Callable[[str], str]) -> Callable[[str], tuple[str, ...]]:
    """Returns a parser for a list with commas, from which it drops repeats."""
    return lambda text: tuple(dict.fromkeys(parse(part.strip()) for part in text.split(",")))
