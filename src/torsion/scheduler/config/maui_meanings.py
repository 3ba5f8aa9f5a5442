"""Values that mean something else in a file for Maui than in `torsion policy set`.

Each is dropped from the file, so that what is stored has one meaning wherever it came from.
"""

from torsion.scheduler.config.keys import DEFAULT, SettingKey, split_key, value_of
from torsion.scheduler.config.maui_parser import ParsedConfig
from torsion.scheduler.config.parameters import KINDS
from torsion.scheduler.config.value_types import NO_SLOTS, Bound, FairshareTarget

_NODE_LIMITS = ("MAXJOB", "MAXJOBPERUSER", "MAXLOAD")


def apply(reading: ParsedConfig) -> None:
    causes = {text: _why_unset(reading, text) for text in reading.settings}
    for text, cause in causes.items():
        if cause:
            del reading.settings[text]
            reading.ignored.append((reading.places[text][0], f"{text} has no effect: {cause}"))


def _why_unset(reading: ParsedConfig, text: str) -> str:
    key, settings = split_key(text), reading.settings
    value = value_of(key, settings[text].value)
    if key.attribute == "RESOURCES" and value not in (0, NO_SLOTS):
        if not any(f"SRCFG[{key.label}] {name}" in settings for name in ("TASKCOUNT", "TPN")):
            return "without TASKCOUNT or TPN, tasks fill the nodes, which are reserved whole"
        return ""
    # Written for a target, this would stop every user of a quiet cluster.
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
    if isinstance(value, Bound) and (value.soft or key.attribute.startswith("O")):
        return "to Maui a hard limit of 0 is not set; -1 is no limit"
    return ""


def _is_zero(key: SettingKey, value: object) -> bool:
    if isinstance(value, Bound):
        return not value.hard
    if isinstance(value, FairshareTarget):
        return not value.amount and value.mode not in ("%", "^")
    if key.attribute == "PRIORITY":
        return not value and key.name in KINDS and key.name not in ("CLASSCFG", "QOSCFG")
    return not value and key.name == "NODECFG" and key.attribute in _NODE_LIMITS
