"""The settings that qmgr can change: how each is read from text and shown as text."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import structs

from torsion.model.settings import MOST_GPUS, MOST_SLOTS, LoginShell, Node, Queue, Server
from torsion.pbs import access, chunks, errors, resources, streams, units
from torsion.pbs.text import is_number

Settings = TypeVar("Settings", Server, Queue, Node)
_LARGEST = 10**12
_RESOURCES_DEFAULT = "resources_default"


def _flag(text: str) -> bool:
    if text.lower() in ("t", "true", "y", "yes", "on", "1"):
        return True
    if text.lower() in ("f", "false", "n", "no", "off", "0"):
        return False
    raise ValueError(f"{text!r} is not true or false")


def _count(lowest: int, highest: int = _LARGEST) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not is_number(text) or not lowest <= int(text) <= highest:
            raise ValueError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def _seconds(lowest: int) -> Callable[[str], int]:
    return lambda text: _count(lowest)(str(units.parse_duration(text)))


def parse_name(text: str) -> str:
    if not chunks.NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a name made of letters, digits, '.', '-' and '_'")
    return text


def _login_shell(text: str) -> LoginShell:
    if text.lower() not in tuple(LoginShell):
        raise ValueError(f"{text!r} is not always, cached or never")
    return LoginShell(text.lower())


def _queue_type(text: str) -> str:
    if not text or not "execution".startswith(text.lower()):
        raise ValueError("this version has only execution queues")
    return "Execution"


def _offline(text: str) -> bool:
    if text.lower() not in ("free", "offline"):
        raise ValueError(f"{text!r} is not free, offline or dead")
    return text.lower() == "offline"


def _note(text: str) -> str | None:
    if not text.isprintable() or len(text) > 1024:
        raise ValueError("a note is one line of at most 1024 characters")
    return text or None


def _path(text: str) -> str:
    if not text.startswith("/") or not text.isprintable() or len(text) > 1024:
        raise ValueError(f"{text!r} is not an absolute path")
    return text


def _usecp(text: str) -> str:
    streams.parse_usecp(text)
    return " ".join(text.split())


def _list_of(parse: Callable[[str], str]) -> Callable[[str], tuple[str, ...]]:
    return lambda text: tuple(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


_Parsers = dict[str, Callable[[str], Any]]
_FOR_SERVER_OR_QUEUE: _Parsers = {
    "kill_delay": _seconds(0),
    "login_shell": _login_shell,
    "enforce_memory": _flag,
    "pin_cores": _flag,
}
_FOR_SERVER_OR_NODE: _Parsers = {
    "tmpdir": _path,
    "usecp": _list_of(_usecp),
    "prologalarm": _seconds(1),
    "node_check_script": _path,
    "node_check_interval": _seconds(1),
    "min_free_memory": units.normalize_size,
    "min_free_disk": units.normalize_size,
}
_PARSERS: dict[str, _Parsers] = {
    "server": {
        "scheduling": _flag,
        "default_queue": parse_name,
        "keep_completed": _seconds(0),
        **_FOR_SERVER_OR_QUEUE,
        "max_job_array_size": _count(1),
        "max_slot_limit": _count(1),
        "job_start_timeout": _seconds(1),
        "node_check_rate": _seconds(3),
        "node_lost_timeout": _seconds(1),
        "requeue_all_rerunnable": _flag,
        **dict.fromkeys(("managers", "operators", "acl_roots"), _list_of(access.parse_entry)),
        "certificate_lifetime": lambda text: _count(4, 10**9)(str(units.parse_duration(text))),
        **_FOR_SERVER_OR_NODE,
        "next_job_number": _count(0),
    },
    "queue": {
        "queue_type": _queue_type,
        **_FOR_SERVER_OR_QUEUE,
        "enabled": _flag,
        "started": _flag,
    },
    "node": {
        "state": _offline,
        "np": _count(1, MOST_SLOTS),
        "gpus": _count(0, MOST_GPUS),
        "properties": _list_of(parse_name),
        "note": _note,
        **_FOR_SERVER_OR_NODE,
    },
}
_FIELD_NAMES = {"state": "offline"}
_READ_ONLY = {"server_state", "total_jobs", "state_count", "pbs_version", "ntype", "status", "jobs"}


def check_known(kind: str, attribute: str) -> None:
    settings = [*_PARSERS[kind], *([] if kind == "node" else [_RESOURCES_DEFAULT])]
    name = _RESOURCES_DEFAULT if attribute.startswith(f"{_RESOURCES_DEFAULT}.") else attribute
    if name not in settings and name not in _READ_ONLY:
        cause = f"{attribute} is not a {kind} setting; those are {', '.join(settings)}"
        raise errors.UsageError("Syntax error - cannot locate attribute", cause)


def assigned(record: Settings, attribute: str, operator: str, text: str) -> Settings:
    """A copy with one setting changed. An empty operator restores the default."""
    attribute = attribute.lower()
    group, _, resource = attribute.partition(".")
    if group == _RESOURCES_DEFAULT and not isinstance(record, Node):
        defaults = _with_resource(record.resources_default, resource, operator, text)
        return structs.replace(record, resources_default=defaults)
    check_known(_kind(record), attribute)
    if attribute in _READ_ONLY:
        raise errors.refusal(errors.READ_ONLY, detail=attribute)
    name = _FIELD_NAMES.get(attribute, attribute)
    if not operator:
        default = next(field.default for field in structs.fields(record) if field.name == name)
        return structs.replace(record, **{name: default})
    parse = _PARSERS[_kind(record)][attribute]
    try:
        value = _combined(getattr(record, name), operator, parse(text), parse)
    except ValueError as error:
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=f"for {attribute}") from None
    return structs.replace(record, **{name: value})


def shown(record: Server | Queue | Node) -> Iterator[tuple[str, str]]:
    """The settings that have a value, as `assigned` would read them back."""
    for attribute in _PARSERS[_kind(record)]:
        value = getattr(record, _FIELD_NAMES.get(attribute, attribute))
        if attribute == "state":
            yield attribute, "offline" if value else "free"
        elif value is not None and value != ():
            yield attribute, ",".join(value) if isinstance(value, tuple) else str(value)
    if not isinstance(record, Node):
        for resource, text in record.resources_default.items():
            yield f"{_RESOURCES_DEFAULT}.{resource}", text


def _kind(record: Server | Queue | Node) -> str:
    return type(record).__name__.lower()


def _combined(old: Any, operator: str, given: Any, parse: Callable[[str], Any]) -> Any:
    if operator == "=":
        return given
    if operator not in ("+=", "-="):
        raise ValueError(f"{operator!r} is not =, += or -=")
    adding = operator == "+="
    if isinstance(given, tuple):
        kept = tuple(item for item in old if item not in given)
        return kept + given if adding else kept
    if type(given) is int and old is not None:
        return parse(str(old + given if adding else old - given))
    raise ValueError(f"{operator} does not apply here; use =")


def _with_resource(old: dict[str, str], name: str, operator: str, text: str) -> dict[str, str]:
    if not operator:
        return {key: value for key, value in old.items() if name and key != name}
    if operator != "=":
        cause = f"{operator} does not apply here; use ="
        raise errors.refusal(errors.BAD_VALUE, cause, detail=f"for {_RESOURCES_DEFAULT}.{name}")
    return old | {name: resources.normalize(name, text, _RESOURCES_DEFAULT)}
