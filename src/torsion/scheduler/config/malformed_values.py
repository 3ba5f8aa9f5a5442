"""What is made of a malformed value in a maui.cfg. Maui reads what it can, and refuses no file."""

import re
from collections.abc import Iterator

from torsion.scheduler.config import value_types
from torsion.scheduler.config.keys import SettingKey, parser_of
from torsion.scheduler.config.parameters import COMPONENTS, Parser

_LEADING_NUMBER = re.compile(r"[+-]?[0-9.][0-9.,:]{0,40}[-+%^]?")
_COMPONENT_WEIGHTS = [f"{component}WEIGHT" for component in COMPONENTS]


def nearest_reading(key: SettingKey, text: str) -> str:
    """Returns the valid value that Maui would take `text` for, or "" if there is none."""
    parse = parser_of(key)
    for candidate in _candidates(key, text, parse):
        try:
            parse(candidate)
        except value_types.OutOfRange as error:
            if _is_valid(parse, error.nearest):
                return error.nearest
        except ValueError:
            continue
        else:
            return candidate
    return ""


def _candidates(key: SettingKey, text: str, parse: Parser) -> Iterator[str]:
    yield text
    if key.attribute in ("HOSTLIST", "DAYS"):
        # Without the list, the reservation or queue would have every node or every day.
        items = (
            value_types.split_patterns(text)
            if key.attribute == "HOSTLIST"
            else value_types.names(text)
        )
        yield ",".join(item for item in items if _is_valid(parse, item)) or value_types.NONE
        return
    if key.name in _COMPONENT_WEIGHTS and text.endswith("%"):
        yield "10"  # Maui's weight for any percentage.
    words = text.split()
    yield from words if key.name == "JOBNODEMATCHPOLICY" else words[:1]
    if number := _LEADING_NUMBER.match(text):
        yield from (number[0][:length] for length in range(len(number[0]), 0, -1))


def _is_valid(parse: Parser, text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True
