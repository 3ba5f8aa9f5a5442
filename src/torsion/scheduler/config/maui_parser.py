"""The lines of a maui.cfg, read into settings."""

from collections.abc import Iterator

from torsion.model.scheduler_records import PolicyDefaults, PolicySetting
from torsion.scheduler.config import (
    malformed_values,
    maui_syntax,
    old_maui_forms,
    parameters,
    unsupported,
    value_types,
)
from torsion.scheduler.config.keys import DEFAULT as DEFAULT
from torsion.scheduler.config.keys import SettingKey, canonical_index, canonical_key, value_of
from torsion.scheduler.config.keys import split_key as split_key
from torsion.scheduler.config.maui_syntax import Assignment, SourceLocation
from torsion.scheduler.config.parameters import BASE_SETTING, BASES, GLOBALS, SECTIONS
from torsion.scheduler.config.value_types import NoEffect

_KNOWN_FLAGS = {
    "QFLAGS": parameters.QOS_FLAGS,
    "JOBFLAGS": parameters.JOB_FLAGS,
    "FLAGS": parameters.RESERVATION_FLAGS,
}
_HOURS_FIRST = ("FSINTERVAL", "STARTTIME", "ENDTIME", "WSTARTTIME", "WENDTIME")
_QUOTED_LENGTH = 80
_MOST_HINTS = 200


class ParsedConfig:
    def __init__(self, *, lenient: bool) -> None:
        self.lenient = lenient
        self.base: PolicyDefaults | None = None  # Only if the text names one, as showconfig's does.
        self.settings: dict[str, PolicySetting] = {}
        self.places: dict[str, list[SourceLocation]] = {}  # Where each setting comes from.
        self.ignored: list[tuple[SourceLocation, str]] = []  # Well formed, but without effect.
        self.errors: list[tuple[SourceLocation, str]] = []  # Malformed, and left out.
        self.remarks: list[tuple[SourceLocation, str]] = []
        self.recognised = 0  # Of so many `statements`, those with a name that Maui has.
        self.statements = 0

    @property
    def is_mauis(self) -> bool:
        """Whether the text is a file that was written for Maui, and so means what it did there."""
        return self.lenient and self.base is None


def read(text: str, source: str, *, lenient: bool = False) -> ParsedConfig:
    """With `lenient`, a malformed value is read as Maui would read it, with a remark."""
    reading = ParsedConfig(lenient=lenient)
    given = [
        assignment
        for place, line in maui_syntax.logical_lines(text, source)
        for assignment in _assignments(reading, place, line)
    ]
    dropped: list[tuple[Assignment, str]] = []
    parts: dict[str, list[str]] = {}
    for each in old_maui_forms.rewrite(given, dropped):
        try:
            hints = len(dropped) < _MOST_HINTS
            key = canonical_key(each.name, each.label, each.attribute, hints=hints)
            _take(reading, each, key, parts)
        except NoEffect as error:
            dropped.append((each, str(error)))
        except ValueError as error:
            outcome = " has no effect" if lenient else ""
            reading.errors.append((each.place, f"{each.title}{outcome}: {error}"))
    reading.ignored += ((each.place, f"{each.title} has no effect: {why}") for each, why in dropped)
    reading.settings = {
        key: PolicySetting(",".join(texts), str(reading.places[key][0]))
        for key, texts in parts.items()
    }
    return reading


def keys_named(text: str, present: dict[str, PolicySetting]) -> list[str]:
    """For `NAME`, `NAME[INDEX]` or `NAME[INDEX] ATTRIBUTE...`. A bare section is all of it."""
    if not (match := maui_syntax.SETTING.fullmatch(text.strip())):
        raise ValueError(f"{text[:_QUOTED_LENGTH]!r} is not a setting's name")
    name, index, rest = match.groups("")
    name = parameters.SYNONYMS.get(name.upper(), name.upper())
    if name in SECTIONS and not rest:
        section = (name, canonical_index(name, index))
        return [key for key in present if split_key(key)[:2] == section]
    if rest and name not in SECTIONS:
        raise ValueError(f"{name} has no attribute {rest[:_QUOTED_LENGTH]}")
    return [canonical_key(name, index, attribute) for attribute in rest.split() or [""]]


def _assignments(reading: ParsedConfig, place: SourceLocation, line: str) -> Iterator[Assignment]:
    def malformed(text: str, expected: str) -> None:
        outcome = ", so it has no effect" if reading.lenient else ""
        reading.errors.append((place, f"{text[:_QUOTED_LENGTH]!r} is not {expected}{outcome}"))

    reading.statements += 1
    if (
        not (match := maui_syntax.SETTING.fullmatch(line))
        or not "".join(line.split()).isprintable()
    ):
        malformed(line, "NAME VALUE or NAME[INDEX] VALUE")
        return
    name, index, rest = match.groups("")
    name = parameters.SYNONYMS.get(name.upper(), name.upper())
    reading.recognised += _is_known(name)
    if name == BASE_SETTING and rest.upper() in BASES:
        reading.base = BASES[rest.upper()]
    elif name == BASE_SETTING:
        malformed(line, f"{name} with {' or '.join(BASES)}")
    elif name not in SECTIONS:
        yield Assignment(place, name, index, "", rest.strip("\"'"))
    elif not index and name != "SYSCFG":
        malformed(line, f"{name}[NAME] ATTRIBUTE=VALUE")
    elif not rest and name == "QOSCFG" and reading.lenient:
        yield Assignment(place, name, index, "QFLAGS", value_types.NONE)  # It makes the QOS exist.
    elif not rest:
        malformed(line, "followed by ATTRIBUTE=VALUE")
    else:
        pairs, strays = maui_syntax.attributes_in(rest)
        if strays:
            malformed(" ".join(strays), "ATTRIBUTE=VALUE")
        yield from (Assignment(place, name, index, *pair) for pair in pairs)


def _is_known(name: str) -> bool:
    tables = (GLOBALS, SECTIONS, parameters.BY_QOS_GROUP, (BASE_SETTING,))
    is_live = any(name in table for table in tables) or old_maui_forms.is_old(name)
    return is_live or bool(unsupported.why_inert(name))


def _take(reading: ParsedConfig, given: Assignment, text: str, parts: dict[str, list[str]]) -> None:
    """Files the value in `parts` under the key `text`. A list has a part for each of its lines."""
    key, place = split_key(text), given.place
    value = _valid_value(reading, given, key)
    for cause in _parts_without_effect(key, value):
        # A reservation's other resources, or a formula's other terms, leave the rest in force.
        told = reading.ignored if key.attribute in _KNOWN_FLAGS else reading.remarks
        told.append((place, f"{text}{cause}"))
    if key.attribute in parameters.CHOICES and (nearest := parameters.NEAREST.get(value.upper())):
        reading.remarks.append((place, f"{text} {value} acts as {nearest}"))
    if reading.is_mauis and given.attribute.upper() == "FLAGS" and key.attribute != "FLAGS":
        reading.remarks.append((place, f"{given.title} acts as {key.attribute}; Maui ignored it"))
    if (
        text in parts
        and key.attribute in parameters.ACCUMULATING
        and parts[text] != [value_types.NONE]
    ):
        if reading.is_mauis and key.attribute in parameters.REPLACED_IN_MAUI:
            first = reading.places[text][0].seen_from(place)
            reading.remarks.append((place, f"{text} adds to {first}; Maui kept only the last"))
        if value != value_types.NONE:
            parts[text].append(value)
            reading.places[text].append(place)
        return
    if parts.get(text, [value]) not in ([value], [value_types.NONE]):
        earlier = reading.places[text][0]
        cause = f"{place.seen_from(earlier)} sets it again"
        reading.ignored.append((earlier, f"{text} has no effect: {cause}"))
    parts[text], reading.places[text] = [value], [place]


def _valid_value(reading: ParsedConfig, given: Assignment, key: SettingKey) -> str:
    value = given.value
    if not value and key.attribute == "PLIST":
        return value_types.NONE  # `SYSCFG PLIST=` is how a site closes its partitions.
    if not value:
        raise NoEffect("it has no value")
    if value.endswith("\\"):
        raise ValueError("a backslash at its end would join the next line to it")
    if reading.is_mauis:
        value = _with_three_fields(reading, given, key)
    try:
        value_of(key, value)
    except ValueError as error:
        if not (reading.lenient and (nearest := malformed_values.nearest_reading(key, value))):
            raise
        reading.remarks.append((given.place, f"{given.title} is read as {nearest}: {error}"))
        return nearest
    return value


def _with_three_fields(reading: ParsedConfig, given: Assignment, key: SettingKey) -> str:
    """Maui's manual says that `2:30` is minutes and seconds, but Maui read hours and minutes."""
    value, name = given.value, key.attribute or key.name
    if name not in parameters.TIMES or not value_types.has_two_fields(value):
        return value
    if name in _HOURS_FIRST:
        reading.remarks.append((given.place, f"{given.title} is read as {value}:00, as in Maui"))
        return f"{value}:00"
    remark = f"is read as 00:{value}, as Maui's manual says; Maui itself read hours and minutes"
    reading.remarks.append((given.place, f"{given.title} {remark}"))
    return value


def _parts_without_effect(key: SettingKey, value: str) -> Iterator[str]:
    """Each is to follow the setting's name."""
    if known := _KNOWN_FLAGS.get(key.attribute):
        for flag in value_of(key, value):
            if flag.partition(":")[0] not in known:
                cause = unsupported.why_flag_inert(flag) or "there is no such flag"
                yield f"={flag} has no effect: {cause}"
    elif key.attribute == "PRIORITYF":
        for fact in value_types.unknown_facts(value):
            yield f" leaves out {fact}, which is not one of {', '.join(value_types.NODE_FACTS)}"
    elif key.attribute == "RESOURCES":
        for name in value_types.other_resources(value):
            yield f" leaves out {name}: only PROCS can be reserved"
