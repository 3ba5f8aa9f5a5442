"""The keys under which settings are stored, such as `FSDEPTH` and `USERCFG[ada] MAXJOB`."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from torsion.scheduler.config import parameters, unsupported
from torsion.scheduler.config.parameters import GLOBALS, SECTIONS, Parser
from torsion.scheduler.config.value_types import NoEffect, suggestion

GLOBAL_NODE, DEFAULT = "GLOBAL", "DEFAULT"
_LONGEST_KEPT_VALUE = 100
_KINDS = "USER|GROUP|ACCOUNT|QOS|CLASS"
_KEY = re.compile(rf"(\w+)(?:\[(\S*)\])?(?: ([\w.]+)(?:\[({_KINDS})(?::(\S+))?\])?)?")
_NESTED_LIMIT = re.compile(rf"(MAX\w+)\[({_KINDS}|ACCT)(:\S+)?\]", re.IGNORECASE)


class SettingKey(NamedTuple):
    """`CLASSCFG[long] MAXJOB[USER:ada]` has all four."""

    name: str
    label: str  # The index.
    attribute: str
    member: str  # Whom a limit within a credential is for. See `member_of`.

    @property
    def entry(self) -> str:
        """Its name among its section's attributes."""
        return f"{self.attribute}:{self.member}" if self.member else self.attribute


def member_of(kind: str, name: str) -> str:
    """`[USER:ada]` is `ada`, `[USER]` is `DEFAULT`, and `[GROUP:lab]` is `GROUP:lab`."""
    return name if kind == "USER" else f"{kind}:{name}"


# Every change to a policy reads all of its settings again, several times.
@lru_cache(maxsize=2**16)
def split_key(key: str) -> SettingKey:
    match = _KEY.fullmatch(key)
    assert match, key
    name, index, attribute, kind, member = match.groups("")
    return SettingKey(name, index, attribute, kind and member_of(kind, member or DEFAULT))


def parser_of(key: SettingKey) -> Parser:
    if key.attribute:
        return SECTIONS[key.name][key.attribute]
    return parameters.BY_QOS_GROUP[key.name] if key.label else GLOBALS[key.name].parse


def value_of(key: SettingKey, text: str) -> Any:
    """Raises ValueError. The settings of thousands of users mostly repeat a few values."""
    parser = parser_of(key)
    return _parsed(parser, text) if len(text) <= _LONGEST_KEPT_VALUE else parser(text)


@lru_cache(maxsize=4096)
def _parsed(parser: Parser, text: str) -> Any:
    return parser(text)


def canonical_key(name: str, index: str, attribute: str, *, hints: bool = True) -> str:
    """With `hints`, the error for a misspelt word suggests the right one, which is slow."""
    if name in SECTIONS:
        index = canonical_index(name, index)
        section = f"{name}[{index}]" if index else name
        return f"{section} {_attribute(name, index, attribute, hints)}"
    if name == "RESERVATIONQOSLIST" or (name in parameters.BY_QOS_GROUP and index not in ("", "0")):
        return f"{name}[{index or 0}]"
    if name not in GLOBALS:
        hint = suggestion(name, [*GLOBALS, *SECTIONS]) if hints else ""
        raise NoEffect(unsupported.why_inert(name) or f"there is no such setting{hint}")
    if index not in ("", "0"):
        raise NoEffect("partitions have no settings of their own")
    return name


def canonical_index(name: str, index: str) -> str:
    if name == "SYSCFG":
        return ""
    special = index.upper() == GLOBAL_NODE and name == "NODECFG"
    return GLOBAL_NODE if special else index


def _attribute(name: str, index: str, given: str, hints: bool) -> str:
    known, attribute = SECTIONS[name], given
    if given.upper() == "FLAGS" and name in parameters.KINDS:
        attribute = "QFLAGS" if name == "QOSCFG" else "JOBFLAGS"
    elif given.upper() not in known:
        attribute = parameters.ATTRIBUTE_SYNONYMS.get(given.upper(), given)
    nested = _NESTED_LIMIT.fullmatch(attribute) if name in parameters.KINDS else None
    plain = (nested[1] if nested else attribute).upper()
    kind = nested[2].upper().replace("ACCT", "ACCOUNT") if nested else ""
    if plain not in known or (nested and (name == f"{kind}CFG" or plain not in parameters.LIMITS)):
        hint = suggestion(plain, [other for other in known if other != plain]) if hints else ""
        raise NoEffect(
            unsupported.why_attribute_inert(plain) or f"{name} has no such attribute{hint}"
        )
    if name == "NODECFG" and (plain == "GRES") != (index == GLOBAL_NODE):
        raise NoEffect("counted resources are the cluster's: NODECFG[GLOBAL] takes GRES alone")
    return f"{plain}[{kind}{nested[3] or ''}]" if nested else plain
