"""The lines of a maui.cfg, read into settings."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torsion.model.policy import Setting
from torsion.scheduler.config import inert, parameters
from torsion.scheduler.config.parameters import GLOBALS, SECTIONS, Parser
from torsion.scheduler.config.values import NoEffect, flags, suggestion

GLOBAL_NODE, DEFAULT = "GLOBAL", "DEFAULT"
_LINE = re.compile(r"([A-Za-z][\w.]*)\s*(?:\[\s*(\[?[^\[\]\s]*\]?)\s*\])?(?:\s*=\s*|\s+|$)(.*)")
_PAIR = re.compile(
    r"""([A-Za-z][\w.]*(?:\[[^\]\s]*\])?)\s*\+?=\s*"""
    r"""(?:"([^"]*)"|'([^']*)'|((?:[^\s,"']|,\s*)+))\s*"""
)
_KEY = re.compile(r"(\w+)(?:\[(\S*)\])?(?: (\w+)(?:\[USER(?::(\S+))?\])?)?")
_PER_USER = re.compile(r"(MAX\w+)\[USER(:\S+)?\]", re.IGNORECASE)
# As editors and word processors leave them.
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)
_KNOWN_FLAGS = {
    "QFLAGS": parameters.QOS_FLAGS,
    "JOBFLAGS": parameters.JOB_FLAGS,
    "FLAGS": parameters.RESERVATION_FLAGS,
}


class Key(NamedTuple):
    """`CLASSCFG[long] MAXJOB[USER:ada]` is all four. `user` is DEFAULT for a plain `[USER]`."""

    name: str
    label: str  # The index.
    attribute: str
    user: str


class Reading:
    """Remarks and errors are by line number."""

    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self.lines: dict[str, list[int]] = {}  # Where each setting comes from.
        self.ignored: list[tuple[int, str]] = []
        self.remarks: list[tuple[int, str]] = []
        self.errors: list[tuple[int, str]] = []
        self.recognised = 0


def split_key(key: str) -> Key:
    match = _KEY.fullmatch(key)
    assert match, key
    name, index, attribute, user = match.groups("")
    return Key(name, index, attribute, user or DEFAULT * (" " in key and key.endswith("[USER]")))


def parser_of(key: Key) -> Parser:
    if key.attribute:
        return SECTIONS[key.name][key.attribute]
    return parameters.BY_QOS_GROUP[key.name] if key.label else GLOBALS[key.name].parse


def read(text: str, source: str) -> Reading:
    reading, lines = Reading(), list(_lines(text))
    titles = _reservation_titles(line for _, line in lines)
    for number, line in lines:
        if not (match := _LINE.fullmatch(line)) or not "".join(line.split()).isprintable():
            reading.errors.append((number, f"{line[:80]!r} is not NAME VALUE or NAME[INDEX] VALUE"))
            continue
        name, index, rest = match.groups("")
        name = parameters.SYNONYMS.get(name.upper(), name.upper())
        reading.recognised += bool(_is_known(name) or inert.why_inert(name))
        if name == "SRNAME":
            continue
        try:
            pairs = list(_pairs(name, index, rest))
        except ValueError as error:
            reading.errors.append((number, f"{name}: {error}"))
            continue
        if attribute := parameters.OLD_RESERVATION_SETTINGS.get(name):
            name, index = "SRCFG", titles.get(index or "0", index or "0")
            pairs = [(attribute, ",".join(pairs[0][1].split()))]
        for attribute, value in pairs:
            title = " ".join(filter(None, (name + f"[{index}]" * bool(index), attribute)))
            try:
                key = canonical_key(name, index, attribute)
                _take(reading, number, key, Setting(value, f"{source}, line {number}"))
            except NoEffect as error:
                reading.ignored.append((number, f"{title} has no effect: {error}"))
            except ValueError as error:
                reading.errors.append((number, f"{title}: {error}"))
    return reading


def keys_named(text: str, present: dict[str, Setting]) -> list[str]:
    """For `NAME`, `NAME[INDEX]` or `NAME[INDEX] ATTRIBUTE...`. A bare section is all of it."""
    if not (match := _LINE.fullmatch(text.strip())):
        raise ValueError(f"{text[:80]!r} is not a setting's name")
    name, index, rest = match.groups("")
    name = parameters.SYNONYMS.get(name.upper(), name.upper())
    if name in SECTIONS and not rest:
        return [key for key in present if split_key(key)[:2] == (name, _index(name, index))]
    if rest and name not in SECTIONS:
        raise ValueError(f"{name} has no attribute {rest[:80]}")
    return [canonical_key(name, index, attribute) for attribute in rest.split() or [""]]


def canonical_key(name: str, index: str, attribute: str) -> str:
    if name in SECTIONS:
        index = _index(name, index)
        return f"{name}{f'[{index}]' * bool(index)} {_attribute(name, index, attribute)}"
    if name == "RESERVATIONQOSLIST" or (name in parameters.BY_QOS_GROUP and index not in ("", "0")):
        return f"{name}[{index or 0}]"
    if name not in GLOBALS:
        hint = suggestion(name, [*GLOBALS, *SECTIONS])
        raise NoEffect(inert.why_inert(name) or f"there is no such setting{hint}")
    if index not in ("", "0"):
        raise NoEffect("there are no partitions")
    return name


def _is_known(name: str) -> bool:
    return name in GLOBALS or name in SECTIONS or name in parameters.BY_QOS_GROUP


def _lines(text: str) -> Iterator[tuple[int, str]]:
    begun, first = "", 0
    for number, line in enumerate([*re.split(r"\r*\n|\r", text.translate(_TYPOGRAPHY)), ""], 1):
        line, first = begun + line.partition("#")[0].strip(), first if begun else number
        begun = line[:-1] + " " if line.endswith("\\") else ""
        if line.strip() and not begun:
            yield first, line.strip()


def _reservation_titles(lines: Iterable[str]) -> dict[str, str]:
    """What `SRNAME[INDEX] NAME` calls each index."""
    found = (match.groups("") for match in map(_LINE.fullmatch, lines) if match)
    return {
        index or "0": "_".join(re.findall(r"[\w.-]+", rest)) or index or "0"
        for name, index, rest in found
        if name.upper() == "SRNAME"
    }


def _pairs(name: str, index: str, rest: str) -> Iterator[tuple[str, str]]:
    if name not in SECTIONS:
        yield "", rest.strip("\"'")
        return
    if not index and name != "SYSCFG":
        raise ValueError(f"say whose, as in {name}[NAME]")
    if not rest:
        raise ValueError("it sets nothing; add ATTRIBUTE=VALUE")
    while rest:
        if not (match := _PAIR.match(rest)):
            raise ValueError(f"{rest[:80]!r} is not ATTRIBUTE=VALUE")
        attribute, double, single, bare = match.groups("")
        yield attribute, double or single or "".join(bare.split())
        rest = rest[match.end() :]


def _index(name: str, index: str) -> str:
    if name == "SYSCFG":
        return ""
    special = index.upper() == GLOBAL_NODE and name == "NODECFG"
    return GLOBAL_NODE if special else index


def _attribute(name: str, index: str, given: str) -> str:
    known, attribute = SECTIONS[name], given.upper()
    if attribute not in known:
        attribute = parameters.ATTRIBUTE_SYNONYMS.get(attribute, given)
    per_user = _PER_USER.fullmatch(attribute) if name in parameters.KINDS else None
    plain = (per_user[1] if per_user else attribute).upper()
    if plain not in known or (per_user and name == "USERCFG"):
        hint = suggestion(plain, [it for it in known if it != plain])
        raise NoEffect(inert.why_attribute_inert(plain) or f"{name} has no such attribute{hint}")
    if name == "NODECFG" and (plain == "GRES") != (index == GLOBAL_NODE):
        raise NoEffect("counted resources are the cluster's: NODECFG[GLOBAL] takes GRES alone")
    return f"{plain}[USER{per_user[2] or ''}]" if per_user else plain


def _take(reading: Reading, number: int, text: str, setting: Setting) -> None:
    key, value = split_key(text), setting.value
    if not value:
        raise NoEffect("it has no value")
    if value.endswith("\\"):
        raise ValueError("a backslash at its end would join the next line to it")
    parser_of(key)(value)
    for flag in flags(value) if key.attribute in _KNOWN_FLAGS else ():
        if flag not in (known := _KNOWN_FLAGS[key.attribute]):
            cause = inert.why_attribute_inert(flag) if "PREEMPT" in flag else ""
            cause = cause or f"it is not one of {', '.join(known)}"
            reading.ignored.append((number, f"{text}={flag} has no effect: {cause}"))
    if key.attribute in ("", "ACCESS", "PREEMPTPOLICY") and (
        nearest := parameters.NEAREST.get(value.upper())
    ):
        reading.remarks.append((number, f"{text} {value} acts as {nearest}"))
    earlier, lines = reading.settings.get(text), reading.lines.get(text, [])
    if earlier and key.attribute in parameters.ACCUMULATING:
        setting = Setting(f"{earlier.value},{value}", earlier.origin)
    elif earlier:
        reading.ignored.append((lines[0], f"{text} has no effect: line {number} sets it again"))
        lines = []
    reading.settings[text], reading.lines[text] = setting, [*lines, number]
