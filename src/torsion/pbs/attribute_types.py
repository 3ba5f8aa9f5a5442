"""The kinds of value that settings have. Bad text raises ValueError, which says why."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torsion.pbs import node_spec, output_paths, units
from torsion.pbs.escaping import is_number

Choice = TypeVar("Choice", bound=str)
_LARGEST = 10**12
_LONGEST_TEXT = 1024


def flag(text: str) -> bool:
    if text.lower() in ("t", "true", "y", "yes", "on", "1"):
        return True
    if text.lower() in ("f", "false", "n", "no", "off", "0"):
        return False
    raise ValueError(f"{text!r} is not true or false")


def count(lowest: int, highest: int = _LARGEST) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not is_number(text.removeprefix("-")) or not lowest <= int(text) <= highest:
            raise ValueError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def seconds(lowest: int, highest: int = _LARGEST) -> Callable[[str], int]:
    return lambda text: count(lowest, highest)(str(units.parse_duration(text)))


def name(text: str) -> str:
    if not node_spec.NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a name made of letters, digits, '.', '-' and '_'")
    return text


def one_of(choices: Iterable[Choice], *, shortened: bool = False) -> Callable[[str], Choice]:
    *others, last = known = list(choices)

    def parse(text: str) -> Choice:
        for choice in known:
            if text and text.lower() == choice.lower()[: len(text) if shortened else None]:
                return choice
        raise ValueError(f"{text!r} is not {', '.join(others)} or {last}")

    return parse


def line(text: str) -> str | None:
    if not text.isprintable() or len(text) > _LONGEST_TEXT:
        raise ValueError(f"it is not one line of at most {_LONGEST_TEXT} characters")
    return text or None


def word(text: str) -> str:
    if not line(text) or " " in text or text.startswith("-"):
        raise ValueError(f"{text!r} is not one word")
    return text


def path(text: str) -> str:
    if not text.startswith("/") or not text.isprintable() or len(text) > _LONGEST_TEXT:
        raise ValueError(f"{text!r} is not an absolute path")
    return text


def usecp(text: str) -> str:
    output_paths.parse_usecp(text)
    return " ".join(text.split())


def list_of(parse: Callable[[str], str]) -> Callable[[str], tuple[str, ...]]:
    return lambda text: tuple(dict.fromkeys(parse(part.strip()) for part in text.split(",")))
