"""The keys under which settings are stored, such as `FSDEPTH` and `USERCFG[ada] MAXJOB`."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from torsion.scheduler.config import parameters, unsupported
from torsion.scheduler.config.parameters import GLOBALS, KINDS, SECTIONS, Parser
from torsion.scheduler.config.value_types import NoEffect, suggestion

DEFAULT = "DEFAULT"
GLOBAL_NODE = "GLOBAL"  # NODECFG[GLOBAL] has the cluster's generic resources.
_MAX_CACHED_LENGTH = 100
_KINDS = "USER|GROUP|ACCOUNT|QOS|CLASS"
_KEY = re.compile(rf"(\w+)(?:\[(\S*)\])?(?: ([\w.]+)(?:\[({_KINDS})(?::(\S+))?\])?)?")
_MEMBER_LIMIT = re.compile(rf"(MAX\w+)\[({_KINDS}|ACCT)(:\S+)?\]", re.IGNORECASE)


class SettingKey(NamedTuple):
    """The parts of a key. `CLASSCFG[long] MAXJOB[USER:ada]` has all four."""

    name: str
    label: str  # What Maui calls the index. A tuple cannot have a field of that name.
    attribute: str
    member: str  # Whom a limit within a credential is for. See `member_name`.

    @property
    def entry(self) -> str:
        """The setting's name among the attributes of its section."""
        return f"{self.attribute}:{self.member}" if self.member else self.attribute


def member_name(kind: str, name: str) -> str:
    """Returns `ada` for `[USER:ada]`, `DEFAULT` for `[USER]`, and `GROUP:lab` for `[GROUP:lab]`."""
    return name if kind == "USER" else f"{kind}:{name}"


# Every change to a policy reads all of its settings again, several times.
@lru_cache(maxsize=2**16)
def split_key(key: str) -> SettingKey:
    match = _KEY.fullmatch(key)
    assert match, key
    name, index, attribute, kind, member = match.groups("")
    return SettingKey(name, index, attribute, member_name(kind, member or DEFAULT) if kind else "")


def parser_of(key: SettingKey) -> Parser:
    if key.attribute:
        return SECTIONS[key.name][key.attribute]
    return parameters.BY_QOS_GROUP[key.name] if key.label else GLOBALS[key.name].parse


def parse_value(key: SettingKey, text: str) -> Any:
    """Returns the setting's value, or raises ValueError."""
    parser = parser_of(key)
    return _parse_cached(parser, text) if len(text) <= _MAX_CACHED_LENGTH else parser(text)


# The settings of thousands of users mostly repeat a few values.
@lru_cache(maxsize=4096)
def _parse_cached(parser: Parser, text: str) -> Any:
    return parser(text)


def canonical_key(name: str, index: str, attribute: str, *, hints: bool = True) -> str:
    """Returns the key for a setting as it was written, or raises NoEffect if there is none.

    With `hints`, the error for a misspelt word suggests the right one, which is slow.
    """
    if name in SECTIONS:
        index = canonical_index(name, index)
        section = f"{name}[{index}]" if index else name
        return f"{section} {_canonical_attribute(name, index, attribute, hints)}"
    has_index = index not in ("", "0")
    if name == "RESERVATIONQOSLIST" or (name in parameters.BY_QOS_GROUP and has_index):
        return f"{name}[{index or 0}]"
    if name not in GLOBALS:
        hint = suggestion(name, [*GLOBALS, *SECTIONS]) if hints else ""
        raise NoEffect(unsupported.about_setting(name) or f"there is no such setting{hint}")
    if has_index:
        raise NoEffect("partitions have no settings of their own")
    return name


def canonical_index(section: str, index: str) -> str:
    if section == "SYSCFG":
        return ""
    if section == "NODECFG" and index.upper() == GLOBAL_NODE:
        return GLOBAL_NODE
    return index


def _canonical_attribute(section: str, index: str, written: str, hints: bool) -> str:
    known = SECTIONS[section]
    is_credential = section in KINDS
    text = written
    if written.upper() == "FLAGS" and is_credential:
        text = "QFLAGS" if section == "QOSCFG" else "JOBFLAGS"
    elif written.upper() not in known:
        text = parameters.ATTRIBUTE_SYNONYMS.get(written.upper(), written)

    match = _MEMBER_LIMIT.fullmatch(text) if is_credential else None
    if match:
        attribute = match[1].upper()
        kind = match[2].upper().replace("ACCT", "ACCOUNT")
        member = f"[{kind}{match[3] or ''}]"
        is_valid = attribute in parameters.LIMITS and section != f"{kind}CFG"
    else:
        attribute = text.upper()
        member = ""
        is_valid = attribute in known
    if not is_valid:
        others = [other for other in known if other != attribute]
        hint = suggestion(attribute, others) if hints else ""
        cause = unsupported.about_attribute(attribute) or f"{section} has no such attribute{hint}"
        raise NoEffect(cause)
    if section == "NODECFG" and (attribute == "GRES") != (index == GLOBAL_NODE):
        raise NoEffect("generic resources are the cluster's: NODECFG[GLOBAL] takes GRES alone")
    return attribute + member
