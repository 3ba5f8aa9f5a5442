"""The options of `-c`. Bad text raises ValueError, which says why."""

import re
from collections.abc import Callable
from typing import Any

from torsion.model.resource_request import Checkpointing, Mechanism
from torsion.pbs import attribute_types, signals, units

_NONE, UNSAID = ("n", "none"), "u"
_DEFAULT_INTERVAL_S = 3600
_MOST_IMAGES = 100
_MINUTES = re.compile(r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}")
# The letters are those of PBS before TORQUE, and of PBS Pro.
_FLAGS = {"enabled": "enabled", "shutdown": "shutdown", "periodic": "periodic"}
_FLAGS |= {"s": "shutdown", "c": "periodic", "w": "periodic"}
_SYNONYMS = dict.fromkeys("cw", "interval")
_KNOWN = "none, enabled, shutdown, periodic, interval=, depth=, dir=, signal= or mechanism="


def _interval_s(text: str) -> float:
    if not (_MINUTES.fullmatch(text) or re.search("[:dhms]", text)):
        raise ValueError(f"{text!r} is not a number of minutes")
    seconds = 60 * float(text) if _MINUTES.fullmatch(text) else units.parse_duration(text)
    if not seconds:
        raise ValueError("it must be more than 0")
    return seconds


_VALUES: dict[str, Callable[[str], Any]] = {
    "interval": _interval_s,
    "depth": attribute_types.count(1, _MOST_IMAGES),
    "dir": attribute_types.path,
    "signal": signals.parse_catchable,
    "mechanism": attribute_types.one_of((Mechanism.CRIU, Mechanism.SCRIPTS)),
}


def parse_options(text: str) -> dict[str, Any] | None:
    """None for `none`, and nothing for `u`."""
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items:
        raise ValueError(f"it is empty; give {_KNOWN}")
    if len(items) == 1 and items[0].lower() in (*_NONE, UNSAID):
        return {} if items[0].lower() == UNSAID else None
    options: dict[str, Any] = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        name = name.lower()
        if not equals and name in _NONE:
            raise ValueError("none goes with no other option")
        if not equals and name in _FLAGS:
            options[_FLAGS[name]] = True
        elif equals and (name := _SYNONYMS.get(name, name)) in _VALUES:
            try:
                options[name] = _VALUES[name](value)
            except ValueError as error:
                raise ValueError(f"in {name}=, {error}") from None
        else:
            raise ValueError(f"{item[:200]!r} is not {_KNOWN}")
    if "signal" in options and "mechanism" in options:
        raise ValueError("signal= is a mechanism of its own, so it does not go with mechanism=")
    return options


def checked(text: str) -> str:
    parse_options(text)
    return attribute_types.line(text) or ""


def is_asked(text: str) -> bool:
    return bool(parse_options(text))


def settled(text: str, defaults: str | None, folder: str, least_s: int) -> Checkpointing | None:
    """A job's own options, over its queue's."""
    own, inherited = parse_options(text), parse_options(defaults or UNSAID) or {}
    if own is None or not (own or inherited):
        return None
    if "mechanism" in own:
        inherited.pop("signal", None)
    options = inherited | own
    interval_s = options.get("interval", 0)
    if not interval_s and "periodic" in options:
        interval_s = least_s or _DEFAULT_INTERVAL_S
    return Checkpointing(
        Mechanism.SIGNAL if "signal" in options else options.get("mechanism"),
        options.get("signal", 0),
        interval_s and max(interval_s, least_s),
        options.get("depth", 1),
        "shutdown" in options,
        options.get("dir", folder).encode(),
    )
