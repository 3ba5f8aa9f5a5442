"""The settings that qmgr can change: how each is read from text and shown as text."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from msgspec import structs

from torsion.model.node_maxima import MOST_GPUS, MOST_SLOTS
from torsion.model.settings import JOB_END, JOB_START, LoginShell, Node, Queue, QueueType, Server
from torsion.pbs import (
    acl,
    attribute_types,
    checkpoint_spec,
    errors,
    resource_limits,
    resources,
    units,
    unsupported_settings,
)
from torsion.pbs.attribute_types import count, flag, list_of, one_of, seconds
from torsion.rules.jobs.queue_admission import JOB_TYPES

Settings = TypeVar("Settings", Server, Queue, Node)

# Each holds values by resource, as in `resources_max.walltime`, and stands in the tables for order.
_DEFAULTS, _BOUNDS = "resources_default", ("resources_max", "resources_min")
_HOOK_SUFFIXES = ("user", "parallel", "precancel")


def _offline(text: str) -> bool:
    states = {one_of(("free", "offline", "down"))(it.strip()) for it in text.split(",")}
    if states == {"down"}:
        raise ValueError("a node says by itself whether it is down; use free, offline or dead")
    return "offline" in states


def _job_type(text: str) -> str:
    if attribute_types.name(text).partition(".")[0] in _HOOK_SUFFIXES:
        raise ValueError(f"prologue.{text} or epilogue.{text} has a meaning already")
    return text


def _resource_name(text: str) -> str:
    if not attribute_types.name(text)[0].isalpha():
        raise ValueError(f"{text!r} does not start with a letter")
    return text


def _queue_address(text: str) -> str:
    return "@".join(map(attribute_types.name, text.split("@", 1)))


_Parsers = dict[str, Callable[[str], Any]]
_RULES = list_of(acl.parse_rule)
_FOR_SERVER_OR_QUEUE: _Parsers = {
    "max_user_run": count(0),
    "max_group_run": count(0),
    "acl_logic_or": flag,
    "acl_group_sloppy": flag,
    "comment": attribute_types.line,
    "keep_completed": seconds(0),
    "kill_delay": seconds(0),
    "login_shell": one_of(LoginShell),
    "enforce_memory": flag,
    "pin_cores": flag,
    "checkpoint_defaults": checkpoint_spec.checked,
    "checkpoint_dir": attribute_types.path,
}
_FOR_SERVER_OR_NODE: _Parsers = {
    "tmpdir": attribute_types.path,
    "usecp": list_of(attribute_types.usecp),
    "prologalarm": seconds(1),
    "node_check_script": attribute_types.path,
    "node_check_interval": seconds(1),
    "node_check_at": list_of(one_of((JOB_START, JOB_END))),
    "spool_dir": attribute_types.path,
    "spool_as_final_name": flag,
    "min_free_memory": units.normalize_size,
    "min_free_disk": units.normalize_size,
    "checkpoint_script": attribute_types.path,
    "restart_script": attribute_types.path,
}
_PARSERS: dict[str, _Parsers] = {
    "server": {
        "scheduling": flag,
        "max_running": count(0),
        "max_user_queuable": count(0),
        "acl_user_enable": flag,
        "acl_users": _RULES,
        **dict.fromkeys(("acl_roots", "managers", "operators"), list_of(acl.parse_entry)),
        "default_queue": attribute_types.name,
        "query_other_jobs": flag,
        "owner_purge": flag,
        "extra_resc": list_of(_resource_name),
        **dict.fromkeys((_DEFAULTS, "resources_max"), str),
        **_FOR_SERVER_OR_QUEUE,
        "job_history_duration": seconds(0),
        "max_job_array_size": count(1),
        "max_slot_limit": count(1),
        "submit_filter": attribute_types.path,
        "job_types": list_of(_job_type),
        **dict.fromkeys(("mail_from", "mail_domain"), attribute_types.word),
        **dict.fromkeys(("mail_subject_fmt", "mail_body_fmt"), attribute_types.line),
        "sendmail_path": attribute_types.path,
        "job_start_timeout": seconds(1),
        "node_check_rate": seconds(3),
        "node_lost_timeout": seconds(1),
        "requeue_all_rerunnable": flag,
        "log_keep_days": count(0, 100_000),
        "backup_interval": seconds(0),
        "backup_keep_days": count(0, 3650),
        "backup_max_size": units.normalize_size,
        "checkpoint_timeout": seconds(1),
        "certificate_lifetime": seconds(4, 10**9),
        **_FOR_SERVER_OR_NODE,
        "next_job_number": count(0),
    },
    "queue": {
        "queue_type": one_of(QueueType, shortened=True),
        "Priority": count(-(10**9), 10**9),
        **dict.fromkeys(("max_queuable", "max_user_queuable", "max_running"), count(0)),
        "acl_host_enable": flag,
        "acl_hosts": _RULES,
        "acl_user_enable": flag,
        "acl_users": _RULES,
        "from_route_only": flag,
        **dict.fromkeys((*_BOUNDS, _DEFAULTS), str),
        "features_required": list_of(attribute_types.name),
        "disallowed_types": list_of(one_of(JOB_TYPES)),
        "acl_group_enable": flag,
        "acl_groups": _RULES,
        **_FOR_SERVER_OR_QUEUE,
        "checkpoint_min": count(0),
        "route_destinations": list_of(_queue_address),
        "enabled": flag,
        "started": flag,
    },
    "node": {
        "state": _offline,
        "np": count(1, MOST_SLOTS),
        "gpus": count(0, MOST_GPUS),
        "properties": list_of(attribute_types.name),
        "note": attribute_types.line,
        **_FOR_SERVER_OR_NODE,
    },
}
_BY_LOWER_NAME = {
    kind: {name.lower(): parse for name, parse in parsers.items()}
    for kind, parsers in _PARSERS.items()
}
_READ_ONLY = (
    *("server_state", "total_jobs", "state_count", "pbs_version", "jobs", "mtime"),
    *("resources_assigned", "net_counter"),
)


def check_known(kind: str, attribute: str) -> None:
    group, dot, _ = attribute.lower().partition(".")
    known = group in _BY_LOWER_NAME[kind] and (not dot or group in (_DEFAULTS, *_BOUNDS))
    if not (known or group in _READ_ONLY or unsupported_settings.notice(kind, attribute)):
        cause = f"{attribute[:200]} is not a {kind} setting; those are {', '.join(_PARSERS[kind])}"
        raise errors.UsageError("Syntax error - cannot locate attribute", cause)


def assigned(
    record: Settings, attribute: str, operator: str, text: str, declared: Collection[str]
) -> Settings:
    """A copy with one setting changed. An empty operator restores the default."""
    check_known(_kind(record), attribute)
    group, _, resource = attribute.partition(".")
    group = group.lower()
    if group in _READ_ONLY:
        raise errors.refusal(errors.READ_ONLY, detail=attribute)
    if group in (_DEFAULTS, *_BOUNDS):
        by_resource = _with_resource(record, group, resource, operator, text, declared)
        return structs.replace(record, **{group: by_resource})
    name = _field(group)
    if not operator:
        default = next(field.default for field in structs.fields(record) if field.name == name)
        return structs.replace(record, **{name: default})
    parse = _BY_LOWER_NAME[_kind(record)][group]
    try:
        value = _combined(name, getattr(record, name), operator, parse(text), parse)
    except ValueError as error:
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=f"for {attribute}") from None
    return structs.replace(record, **{name: value})


def shown(record: Server | Queue | Node) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The settings that have a value, as `assigned` would read them back. A list has several."""
    for attribute in _PARSERS[_kind(record)]:
        value = getattr(record, _field(attribute))
        if attribute == "state":
            yield attribute, ("offline" if value else "free",)
        elif isinstance(value, dict):
            yield from ((f"{attribute}.{resource}", (text,)) for resource, text in value.items())
        elif value is not None and value != ():
            yield attribute, value if isinstance(value, tuple) else (str(value),)


def _kind(record: Server | Queue | Node) -> str:
    return type(record).__name__.lower()


def _field(attribute: str) -> str:
    return "offline" if attribute == "state" else attribute.lower()


def _combined(name: str, old: Any, operator: str, given: Any, parse: Callable[[str], Any]) -> Any:
    if operator == "=":
        return given
    if operator not in ("+=", "-="):
        raise ValueError(f"{operator!r} is not =, += or -=")
    adding = operator == "+="
    if isinstance(given, tuple):
        kept = tuple(item for item in old if item not in given)
        return kept + given if adding else kept
    if name == "offline":
        return adding if given else old
    if name == "note" and adding:
        return parse(f"{old or ''}{given or ''}")
    if type(given) is int and old is not None:
        return parse(str(old + given if adding else old - given))
    raise ValueError(f"{operator} does not apply here; use =")


def _with_resource(
    record: Settings, group: str, name: str, operator: str, text: str, declared: Collection[str]
) -> dict[str, str]:
    old: dict[str, str] = getattr(record, group)
    name = resources.canonical(name, declared)
    if not operator:
        return {key: value for key, value in old.items() if name and key != name}
    if operator != "=":
        cause = f"{operator} does not apply here; use ="
        raise errors.refusal(errors.BAD_VALUE, cause, detail=f"for {group}.{name}")
    if group == _DEFAULTS:
        return old | {name: resources.normalize(name, text, group, declared)}
    return old | {name: resource_limits.normalize(name, text, group)}
