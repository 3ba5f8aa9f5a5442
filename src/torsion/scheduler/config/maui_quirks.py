"""How Maui reads odd values, so that a site's maui.cfg means here what it meant there.

Maui refuses no file. It reads what it can of a malformed value, and it treats some well-formed
values, above all 0, as not set. Those are dropped when a file is loaded, so that a stored setting
has one meaning, whether it came from a file or from `torsion policy set`.
"""

import re
from collections.abc import Iterator, Mapping

from torsion.model.scheduler_records import PolicySetting
from torsion.scheduler.config import value_types
from torsion.scheduler.config.keys import DEFAULT, SettingKey, parse_value, parser_of, split_key
from torsion.scheduler.config.parameters import COMPONENTS, KINDS, Parser
from torsion.scheduler.config.value_types import NO_SLOTS, FairshareTarget, LimitValue

_LEADING_NUMBER = re.compile(r"[+-]?[0-9.][0-9.,:]{0,40}[-+%^]?")
_COMPONENT_WEIGHTS = [f"{component}WEIGHT" for component in COMPONENTS]
_NODE_LIMITS = ("MAXJOB", "MAXJOBPERUSER", "MAXLOAD")
_LIST_SPLITTERS = {"HOSTLIST": value_types.split_patterns, "DAYS": value_types.names}


def nearest_valid_value(key: SettingKey, text: str) -> str | None:
    """Returns the valid value that Maui would take the malformed `text` for, if there is one."""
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
    return None


def _candidates(key: SettingKey, text: str, parse: Parser) -> Iterator[str]:
    yield text
    if split := _LIST_SPLITTERS.get(key.attribute):
        # The list is kept even if it is empty, or it would mean every node or every day.
        yield ",".join(item for item in split(text) if _is_valid(parse, item)) or value_types.NONE
        return
    if key.name in _COMPONENT_WEIGHTS and text.endswith("%"):
        yield "10"  # This is Maui's weight for any percentage.
    words = text.split()
    yield from words if key.name == "JOBNODEMATCHPOLICY" else words[:1]
    if number := _LEADING_NUMBER.match(text):
        for length in range(len(number[0]), 0, -1):
            yield number[0][:length]


def _is_valid(parse: Parser, text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def why_maui_ignores(text: str, settings: Mapping[str, PolicySetting]) -> str:
    """Says why Maui would treat the setting with the key `text` as not set, or returns ""."""
    key = split_key(text)
    value = parse_value(key, settings[text].value)
    if key.attribute == "RESOURCES" and value not in (0, NO_SLOTS):
        if any(f"SRCFG[{key.label}] {name}" in settings for name in ("TASKCOUNT", "TPN")):
            return ""
        return "without TASKCOUNT or TPN, tasks fill the nodes, which are reserved whole"
    # A site that meant this as a target would find every user of a quiet cluster stopped.
    if isinstance(value, FairshareTarget) and value.mode == "%" and key.label == DEFAULT:
        return "% makes it a cap, which Maui ignores on DEFAULT; for a target, leave the % out"
    if not _is_zero(key, value):
        return ""
    fallback = text.replace(f"[{key.label}]", f"[{DEFAULT}]", 1)
    if key.label != DEFAULT and fallback in settings:
        remedy = "; -1 is no limit" if key.attribute.startswith("MAX") else ""
        return f"to Maui 0 is not set, so {fallback} applies{remedy}"
    if isinstance(value, FairshareTarget):
        return "to Maui 0 is no target"
    if isinstance(value, LimitValue) and (value.soft or key.attribute.startswith("O")):
        return "to Maui a hard limit of 0 is not set; -1 is no limit"
    return ""


def _is_zero(key: SettingKey, value: object) -> bool:
    """Whether the value is a 0 that Maui cannot tell from a value that is not set."""
    if isinstance(value, LimitValue):
        return not value.hard
    if isinstance(value, FairshareTarget):
        return not value.amount and not value.is_cap
    if value:
        return False
    if key.attribute == "PRIORITY":
        return key.name in KINDS and key.name not in ("CLASSCFG", "QOSCFG")
    return key.name == "NODECFG" and key.attribute in _NODE_LIMITS
