"""The table of the settings that qmgr can change, with how each is parsed and shown.

To add a setting, give its record in `model.settings` a field, and give `_PARSERS` an entry with the
same name.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from msgspec import structs

from torsion.model.node_maxima import MAX_GPUS, MAX_SLOTS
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

# These settings have a value for each resource, as in `resources_max.walltime`. Their entries in
# `_PARSERS` only give them their place in listings.
_BY_RESOURCE = ("resources_default", "resources_max", "resources_min")
# A job type selects the hook `prologue.TYPE`, and these suffixes of hooks are taken.
_HOOK_SUFFIXES = ("user", "parallel", "precancel")


def _parse_offline(text: str) -> bool:
    """Returns whether a node's list of states makes it offline."""
    parse_state = one_of(("free", "offline", "down"))
    states = {parse_state(word.strip()) for word in text.split(",")}
    if states == {"down"}:
        raise ValueError("a node says by itself whether it is down; use free, offline or dead")
    return "offline" in states


def _parse_job_type(text: str) -> str:
    if attribute_types.name(text).partition(".")[0] in _HOOK_SUFFIXES:
        raise ValueError(f"prologue.{text} or epilogue.{text} has a meaning already")
    return text


def _parse_resource_name(text: str) -> str:
    if not attribute_types.name(text)[0].isalpha():
        raise ValueError(f"{text!r} does not start with a letter")
    return text


def _parse_queue_address(text: str) -> str:
    return "@".join(map(attribute_types.name, text.split("@", 1)))


_Parsers = dict[str, Callable[[str], Any]]
_ACL = list_of(acl.parse_rule)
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
# By the kind of record, and in the order in which qmgr lists the settings.
_PARSERS: dict[str, _Parsers] = {
    "server": {
        "scheduling": flag,
        "max_running": count(0),
        "max_user_queuable": count(0),
        "acl_user_enable": flag,
        "acl_users": _ACL,
        "acl_roots": list_of(acl.parse_entry),
        "managers": list_of(acl.parse_entry),
        "operators": list_of(acl.parse_entry),
        "default_queue": attribute_types.name,
        "query_other_jobs": flag,
        "owner_purge": flag,
        "extra_resc": list_of(_parse_resource_name),
        "resources_default": str,
        "resources_max": str,
        **_FOR_SERVER_OR_QUEUE,
        "job_history_duration": seconds(0),
        "max_job_array_size": count(1),
        "max_slot_limit": count(1),
        "submit_filter": attribute_types.path,
        "job_types": list_of(_parse_job_type),
        "mail_from": attribute_types.word,
        "mail_domain": attribute_types.word,
        "mail_subject_fmt": attribute_types.line,
        "mail_body_fmt": attribute_types.line,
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
        "max_queuable": count(0),
        "max_user_queuable": count(0),
        "max_running": count(0),
        "acl_host_enable": flag,
        "acl_hosts": _ACL,
        "acl_user_enable": flag,
        "acl_users": _ACL,
        "from_route_only": flag,
        "resources_max": str,
        "resources_min": str,
        "resources_default": str,
        "features_required": list_of(attribute_types.name),
        "disallowed_types": list_of(one_of(JOB_TYPES)),
        "acl_group_enable": flag,
        "acl_groups": _ACL,
        **_FOR_SERVER_OR_QUEUE,
        "checkpoint_min": count(0),
        "route_destinations": list_of(_parse_queue_address),
        "enabled": flag,
        "started": flag,
    },
    "node": {
        "state": _parse_offline,
        "np": count(1, MAX_SLOTS),
        "gpus": count(0, MAX_GPUS),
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
    "server_state",
    "total_jobs",
    "state_count",
    "pbs_version",
    "jobs",
    "mtime",
    "resources_assigned",
    "net_counter",
)


def check_known(kind: str, attribute: str) -> None:
    """Refuses an attribute that this kind of record has neither in Torsion nor in TORQUE."""
    setting, dot, _ = attribute.lower().partition(".")
    is_settable = setting in _BY_LOWER_NAME[kind] and (not dot or setting in _BY_RESOURCE)
    if not (is_settable or setting in _READ_ONLY or unsupported_settings.notice(kind, attribute)):
        cause = f"{attribute[:200]} is not a {kind} setting; those are {', '.join(_PARSERS[kind])}"
        raise errors.UsageError("Syntax error - cannot locate attribute", cause)


def assigned(
    record: Settings, attribute: str, operator: str, text: str, declared: Collection[str]
) -> Settings:
    """Returns a copy of the record with one setting changed.

    `operator` is `=`, `+=` or `-=`, or is empty to restore the default. `declared` has the names of
    the server's extra resources.
    """
    kind = _kind_of(record)
    check_known(kind, attribute)
    setting, _, resource = attribute.partition(".")
    setting = setting.lower()
    if setting in _READ_ONLY:
        raise errors.refusal(errors.READ_ONLY, detail=attribute)
    field = _field_of(setting)
    old_value = getattr(record, field)
    if setting in _BY_RESOURCE:
        value: Any = _with_resource(old_value, setting, resource, operator, text, declared)
    elif not operator:
        value = next(info.default for info in structs.fields(record) if info.name == field)
    else:
        parse = _BY_LOWER_NAME[kind][setting]
        try:
            value = _apply_operator(field, old_value, operator, parse(text), parse)
        except ValueError as error:
            raise errors.refusal(errors.BAD_VALUE, str(error), detail=f"for {attribute}") from None
    return structs.replace(record, **{field: value})


def shown(record: Server | Queue | Node) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each setting that has a value, with texts that qmgr could set it to again.

    A list has one text for each of its items. Any other setting has a single text.
    """
    for attribute in _PARSERS[_kind_of(record)]:
        value = getattr(record, _field_of(attribute))
        if attribute == "state":
            yield attribute, ("offline" if value else "free",)
        elif isinstance(value, dict):
            for resource, text in value.items():
                yield f"{attribute}.{resource}", (text,)
        elif isinstance(value, tuple):
            if value:
                yield attribute, value
        elif value is not None:
            yield attribute, (str(value),)


def _kind_of(record: Server | Queue | Node) -> str:
    return type(record).__name__.lower()


def _field_of(attribute: str) -> str:
    """Returns the name of the record's field that holds an attribute."""
    return "offline" if attribute == "state" else attribute.lower()


def _apply_operator(
    field: str, old: Any, operator: str, given: Any, parse: Callable[[str], Any]
) -> Any:
    """Returns a field's new value. A sum is parsed again, so that its bounds are checked."""
    if operator == "=":
        return given
    if operator not in ("+=", "-="):
        raise ValueError(f"{operator!r} is not =, += or -=")
    is_adding = operator == "+="
    if isinstance(given, tuple):
        others = tuple(item for item in old if item not in given)
        return others + given if is_adding else others
    if field == "offline":
        # `state += offline` and `state -= offline` set and clear it. Other states change nothing.
        return is_adding if given else old
    if field == "note" and is_adding:
        return parse(f"{old or ''}{given or ''}")
    if type(given) is int and old is not None:
        return parse(str(old + given if is_adding else old - given))
    raise ValueError(f"{operator} does not apply here; use =")


def _with_resource(
    old: dict[str, str],
    setting: str,
    resource: str,
    operator: str,
    text: str,
    declared: Collection[str],
) -> dict[str, str]:
    """Returns a setting's values with one resource's changed. Unsetting no resource unsets all."""
    resource = resources.canonical(resource, declared)
    if not operator:
        if not resource:
            return {}
        return {name: value for name, value in old.items() if name != resource}
    if operator != "=":
        cause = f"{operator} does not apply here; use ="
        raise errors.refusal(errors.BAD_VALUE, cause, detail=f"for {setting}.{resource}")
    if setting == "resources_default":
        return old | {resource: resources.normalize(resource, text, setting, declared)}
    return old | {resource: resource_limits.normalize(resource, text, setting)}
