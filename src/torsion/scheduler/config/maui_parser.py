"""Reads the lines of a maui.cfg into settings, with a message for each line that is odd."""

from collections.abc import Iterator

from torsion.model.scheduler_records import PolicyDefaults, PolicySetting
from torsion.scheduler.config import (
    maui_quirks,
    maui_syntax,
    old_maui_forms,
    parameters,
    unsupported,
    value_types,
)
from torsion.scheduler.config.keys import (
    SettingKey,
    canonical_index,
    canonical_key,
    parse_value,
    split_key,
)
from torsion.scheduler.config.maui_syntax import Assignment, SourceLocation
from torsion.scheduler.config.parameters import BASE_SETTING, BASES, GLOBALS, SECTIONS
from torsion.scheduler.config.value_types import NONE, NoEffect

_KNOWN_FLAGS = {
    "QFLAGS": parameters.QOS_FLAGS,
    "JOBFLAGS": parameters.JOB_FLAGS,
    "FLAGS": parameters.RESERVATION_FLAGS,
}
# For these, a time with two fields is taken as hours and minutes, as Maui did.
_HOURS_FIRST = ("FSINTERVAL", "STARTTIME", "ENDTIME", "WSTARTTIME", "WENDTIME")
_MAX_QUOTED_LENGTH = 80
_MAX_HINTS = 200

Message = tuple[SourceLocation, str]


class ParsedConfig:
    """The settings in a text, and what there is to say about its lines."""

    def __init__(self, *, lenient: bool) -> None:
        self.lenient = lenient
        self.base: PolicyDefaults | None = None  # Set if the text names one, as showconfig's does.
        self.settings: dict[str, PolicySetting] = {}
        self.locations: dict[str, list[SourceLocation]] = {}  # The lines that make each setting.
        self.errors: list[Message] = []  # These lines are malformed, and are left out.
        self.ignored: list[Message] = []  # These are well formed, but have no effect.
        self.remarks: list[Message] = []  # These have an effect, but perhaps not the expected one.
        self.statement_count = 0
        self.recognised = 0  # How many statements have a name that Maui knows.

    @property
    def is_written_for_maui(self) -> bool:
        """Whether the text is a site's maui.cfg, and so must mean what it meant to Maui."""
        return self.lenient and self.base is None

    def drop_what_maui_ignores(self) -> None:
        causes = {key: maui_quirks.why_maui_ignores(key, self.settings) for key in self.settings}
        for key, cause in causes.items():
            if cause:
                del self.settings[key]
                self.ignored.append((self.locations[key][0], f"{key} has no effect: {cause}"))


def read(text: str, source: str, *, lenient: bool = False) -> ParsedConfig:
    """Parses a text. With `lenient`, a malformed value is read as Maui would, with a remark."""
    parsed = ParsedConfig(lenient=lenient)
    assignments: list[Assignment] = []
    for location, line in maui_syntax.logical_lines(text, source):
        assignments += _parse_line(parsed, location, line)
    dropped: list[tuple[Assignment, str]] = []
    values: dict[str, list[str]] = {}  # By key. A list setting has one value for each of its lines.
    for assignment in old_maui_forms.modernise(assignments, dropped):
        try:
            hints = len(dropped) < _MAX_HINTS
            key = canonical_key(
                assignment.name, assignment.label, assignment.attribute, hints=hints
            )
            value = _valid_value(parsed, assignment, split_key(key))
            _remark_on_value(parsed, assignment, key, value)
            _store_value(parsed, values, assignment.location, key, value)
        except NoEffect as error:
            dropped.append((assignment, str(error)))
        except ValueError as error:
            outcome = " has no effect" if lenient else ""
            parsed.errors.append((assignment.location, f"{assignment.title}{outcome}: {error}"))
    for assignment, cause in dropped:
        parsed.ignored.append((assignment.location, f"{assignment.title} has no effect: {cause}"))
    parsed.settings = {
        key: PolicySetting(",".join(texts), str(parsed.locations[key][0]))
        for key, texts in values.items()
    }
    return parsed


def keys_named(text: str, present: dict[str, PolicySetting]) -> list[str]:
    """Returns the keys that `NAME`, `NAME[INDEX]` or `NAME[INDEX] ATTRIBUTE...` stands for.

    A section without attributes stands for all of its keys that are `present`.
    """
    match = maui_syntax.SETTING.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text[:_MAX_QUOTED_LENGTH]!r} is not a setting's name")
    name, index, rest = match.groups("")
    name = _canonical_name(name)
    if name in SECTIONS and not rest:
        section = (name, canonical_index(name, index))
        return [key for key in present if split_key(key)[:2] == section]
    if rest and name not in SECTIONS:
        raise ValueError(f"{name} has no attribute {rest[:_MAX_QUOTED_LENGTH]}")
    return [canonical_key(name, index, attribute) for attribute in rest.split() or [""]]


def _canonical_name(name: str) -> str:
    return parameters.SYNONYMS.get(name.upper(), name.upper())


def _parse_line(parsed: ParsedConfig, location: SourceLocation, line: str) -> Iterator[Assignment]:
    def report_malformed(text: str, expected: str) -> None:
        outcome = ", so it has no effect" if parsed.lenient else ""
        quoted = repr(text[:_MAX_QUOTED_LENGTH])
        parsed.errors.append((location, f"{quoted} is not {expected}{outcome}"))

    parsed.statement_count += 1
    match = maui_syntax.SETTING.fullmatch(line)
    if not match or not "".join(line.split()).isprintable():
        report_malformed(line, "NAME VALUE or NAME[INDEX] VALUE")
        return
    name, index, rest = match.groups("")
    name = _canonical_name(name)
    if _is_known(name):
        parsed.recognised += 1
    if name == BASE_SETTING and rest.upper() in BASES:
        parsed.base = BASES[rest.upper()]
    elif name == BASE_SETTING:
        report_malformed(line, f"{name} with {' or '.join(BASES)}")
    elif name not in SECTIONS:
        yield Assignment(location, name, index, "", rest.strip("\"'"))
    elif not index and name != "SYSCFG":
        report_malformed(line, f"{name}[NAME] ATTRIBUTE=VALUE")
    elif not rest and name == "QOSCFG" and parsed.lenient:
        yield Assignment(location, name, index, "QFLAGS", NONE)  # The line makes the QOS exist.
    elif not rest:
        report_malformed(line, "followed by ATTRIBUTE=VALUE")
    else:
        pairs, stray_words = maui_syntax.split_attributes(rest)
        if stray_words:
            report_malformed(" ".join(stray_words), "ATTRIBUTE=VALUE")
        for attribute, value in pairs:
            yield Assignment(location, name, index, attribute, value)


def _is_known(name: str) -> bool:
    if name == BASE_SETTING or name in GLOBALS or name in SECTIONS:
        return True
    if name in parameters.BY_QOS_GROUP or old_maui_forms.is_old(name):
        return True
    return bool(unsupported.about_setting(name))


def _valid_value(parsed: ParsedConfig, assignment: Assignment, key: SettingKey) -> str:
    """Returns the text to store for the assignment, or raises ValueError."""
    value = assignment.value
    if not value and key.attribute == "PLIST":
        return NONE  # `SYSCFG PLIST=` is how a site closes its partitions.
    if not value:
        raise NoEffect("it has no value")
    if value.endswith("\\"):
        raise ValueError("a backslash at its end would join the next line to it")
    if parsed.is_written_for_maui:
        value = _resolve_two_field_time(parsed, assignment, key)
    try:
        parse_value(key, value)
    except ValueError as error:
        nearest = maui_quirks.nearest_valid_value(key, value) if parsed.lenient else None
        if not nearest:
            raise
        remark = f"{assignment.title} is read as {nearest}: {error}"
        parsed.remarks.append((assignment.location, remark))
        return nearest
    return value


def _resolve_two_field_time(parsed: ParsedConfig, assignment: Assignment, key: SettingKey) -> str:
    """Returns the value to use, with a remark if it is an ambiguous time such as `2:30`.

    Maui's manual says that this is minutes and seconds, but Maui read hours and minutes.
    """
    value = assignment.value
    name = key.attribute or key.name
    if name not in parameters.TIME_SETTINGS or not value_types.has_two_fields(value):
        return value
    if name in _HOURS_FIRST:
        value += ":00"
        remark = f"is read as {value}, as in Maui"
    else:
        remark = f"is read as 00:{value}, as Maui's manual says; Maui itself read hours and minutes"
    parsed.remarks.append((assignment.location, f"{assignment.title} {remark}"))
    return value


def _remark_on_value(parsed: ParsedConfig, assignment: Assignment, text: str, value: str) -> None:
    """Points out the parts of a valid value that have no effect, or another one than in Maui."""
    key = split_key(text)
    location = assignment.location
    if known_flags := _KNOWN_FLAGS.get(key.attribute):
        for flag in parse_value(key, value):
            if flag.partition(":")[0] not in known_flags:
                cause = unsupported.about_flag(flag) or "there is no such flag"
                parsed.ignored.append((location, f"{text}={flag} has no effect: {cause}"))
    elif key.attribute == "PRIORITYF":
        known = ", ".join(value_types.NODE_VARIABLES)
        for name in value_types.unknown_node_variables(value):
            remark = f"{text} leaves out {name}, which is not one of {known}"
            parsed.remarks.append((location, remark))
    elif key.attribute == "RESOURCES":
        for name in value_types.other_resources(value):
            remark = f"{text} leaves out {name}: only PROCS can be reserved"
            parsed.remarks.append((location, remark))
    nearest = parameters.NEAREST_SUPPORTED.get(value.upper())
    if nearest and key.attribute in parameters.CHOICE_ATTRIBUTES:
        parsed.remarks.append((location, f"{text} {value} acts as {nearest}"))
    is_renamed_flags = assignment.attribute.upper() == "FLAGS" and key.attribute != "FLAGS"
    if is_renamed_flags and parsed.is_written_for_maui:
        remark = f"{assignment.title} acts as {key.attribute}; Maui ignored it"
        parsed.remarks.append((location, remark))


def _store_value(
    parsed: ParsedConfig,
    values: dict[str, list[str]],
    location: SourceLocation,
    key: str,
    value: str,
) -> None:
    """Adds the value to what earlier lines have set for the key, or replaces that."""
    attribute = split_key(key).attribute
    earlier = values.get(key, [NONE])
    if earlier != [NONE]:
        first_location = parsed.locations[key][0]
        if attribute in parameters.ACCUMULATING:
            if parsed.is_written_for_maui and attribute in parameters.REPLACED_IN_MAUI:
                first = first_location.relative_to(location)
                parsed.remarks.append((location, f"{key} adds to {first}; Maui kept only the last"))
            if value != NONE:
                earlier.append(value)
                parsed.locations[key].append(location)
            return
        if earlier != [value]:
            cause = f"{location.relative_to(first_location)} sets it again"
            parsed.ignored.append((first_location, f"{key} has no effect: {cause}"))
    values[key] = [value]
    parsed.locations[key] = [location]
