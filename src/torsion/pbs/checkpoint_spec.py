"""The value of `-c` and of the setting `checkpoint_defaults`. Bad text raises ValueError."""

import re
from collections.abc import Callable
from typing import Any

from torsion.model.job_request import CheckpointOptions
from torsion.model.resource_request import Mechanism
from torsion.pbs import attribute_types, signals, units

UNSPECIFIED = "u"
_NONE = ("n", "none")
_MAX_IMAGES = 100
_MINUTES = re.compile(r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}")
_KNOWN = "none, enabled, shutdown, periodic, interval=, depth=, dir=, signal= or mechanism="
# The field that each word sets. The single letters are those of older PBS and of PBS Pro.
_SWITCHES = {
    "enabled": "enabled",
    "shutdown": "at_shutdown",
    "s": "at_shutdown",
    "periodic": "periodic",
    "c": "periodic",
    "w": "periodic",
}
_SYNONYMS = {"c": "interval", "w": "interval"}


def _parse_interval_s(text: str) -> float:
    if _MINUTES.fullmatch(text):
        seconds = 60 * float(text)
    elif re.search("[:dhms]", text):
        seconds = units.parse_duration(text)
    else:
        raise ValueError(f"{text!r} is not a number of minutes")
    if not seconds:
        raise ValueError("it must be more than 0")
    return seconds


# For each `NAME=VALUE`: the field that it sets, and how its value is read.
_VALUES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "interval": ("interval_s", _parse_interval_s),
    "depth": ("depth", attribute_types.count(1, _MAX_IMAGES)),
    "dir": ("directory", attribute_types.path),
    "signal": ("signal", signals.parse_catchable),
    "mechanism": ("mechanism", attribute_types.one_of((Mechanism.CRIU, Mechanism.SCRIPTS))),
}


def parse_options(text: str) -> CheckpointOptions:
    """Reads `none`, `u`, or a list such as `periodic,depth=2,dir=/images`."""
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise ValueError(f"it is empty; give {_KNOWN}")
    if len(items) == 1 and items[0].lower() == UNSPECIFIED:
        return CheckpointOptions(enabled=None, spelling=text)
    if len(items) == 1 and items[0].lower() in _NONE:
        return CheckpointOptions(enabled=False, spelling=text)
    fields = dict(map(_parse_item, items))
    if "signal" in fields and "mechanism" in fields:
        raise ValueError("signal= is a mechanism of its own, so it does not go with mechanism=")
    return CheckpointOptions(**fields, spelling=text)


def checked(text: str) -> str:
    """Returns the text, once it is known to be valid and fit to store."""
    parse_options(text)
    attribute_types.line(text)
    return text


def format_options(options: CheckpointOptions) -> str:
    """Returns the text that a job's record keeps. Raises ValueError if an option is invalid."""
    if options.spelling:
        return options.spelling
    if not options.enabled:
        return UNSPECIFIED if options.enabled is None else "none"
    if "," in options.directory:
        raise ValueError("the directory's name has a comma")
    items = ["enabled"]
    if options.periodic:
        items.append("periodic")
    if options.at_shutdown:
        items.append("shutdown")
    if options.interval_s:
        minutes = f"{options.interval_s / 60:.9f}".rstrip("0").rstrip(".")
        items.append(f"interval={minutes}")
    for name, (field, _) in _VALUES.items():
        if name != "interval" and getattr(options, field):
            items.append(f"{name}={getattr(options, field)}")
    return checked(",".join(items))


def _parse_item(item: str) -> tuple[str, Any]:
    """Returns a field of `CheckpointOptions` and its value."""
    name, equals, value = (part.strip() for part in item.partition("="))
    name = name.lower()
    if not equals and name in _NONE:
        raise ValueError("none goes with no other option")
    if not equals and name in _SWITCHES:
        return _SWITCHES[name], True
    name = _SYNONYMS.get(name, name)
    if not equals or name not in _VALUES:
        raise ValueError(f"{item[:200]!r} is not {_KNOWN}")
    field, parse = _VALUES[name]
    try:
        return field, parse(value)
    except ValueError as error:
        raise ValueError(f"in {name}=, {error}") from None
