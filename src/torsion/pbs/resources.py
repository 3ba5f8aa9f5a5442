"""A Resource_List: the resources of `-l` by name, as text, and their typed form.

A job's record and a queue's defaults keep resources as such a list, whichever front end the job
came from. The list is *normalized*: its names are canonical, and its values are valid and spelled
as listings show them. Throughout, `declared` holds the names in the setting `extra_resc`.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from torsion.model.job_refusal import JobRefused, Reason, resource_field
from torsion.model.job_request import Arrangement, Resources, Sharing, WarningSignal
from torsion.model.resource_request import ResourceRequest, RetryState
from torsion.model.settings import LoginShell
from torsion.pbs import (
    attribute_types,
    input_limits,
    node_choices,
    node_spec,
    refusals,
    resource_layout,
    signals,
    units,
)
from torsion.pbs.escaping import is_number
from torsion.pbs.moab_extensions import HINTS

# The ways to give a job's size, which exclude each other.
SIZING = ("nodes", "ncpus", "procs", "select")
# The field of `Resources` for each amount of bytes, and for each length of time.
SIZES = {
    "mem": "memory_bytes",
    "pmem": "slot_memory_bytes",
    "vmem": "virtual_bytes",
    "pvmem": "process_virtual_bytes",
    "file": "file_bytes",
}
TIMES = {"walltime": "walltime_s", "cput": "cpu_s", "pcput": "process_cpu_s"}

_SYNONYMS = {
    "mppwidth": "procs",
    "size": "procs",
    "mppnppn": "tpn",
    "mppmem": "pmem",
    "retry_walltime": "retry_time",
}
# Other batch systems know these, so they deserve a better answer than "no such resource".
_ADVICE = {
    **dict.fromkeys(("nodect", "procct"), "is worked out from nodes=, procs= or select="),
    **dict.fromkeys(("mpiprocs", "ompthreads"), "belongs in a chunk of select="),
    **dict.fromkeys(
        ("mppdepth", "mppnodes", "mpplabels"), "is Cray's; ask for nodes=N:ppn=N,mem=SIZE"
    ),
}
# Sites use these names in their own ways, so one that is in `extra_resc` loses its meaning here.
_OPEN_TO_SITES = frozenset(HINTS) | {
    "arch",
    "dmem",
    "flags",
    "jobflags",
    "mppmem",
    "mppnppn",
    "nmatchpolicy",
    "nodeset",
    "opsys",
    "os",
    "other",
    "partition",
    "tpn",
}
_GENERIC_RESOURCE = re.compile(
    r"([A-Za-z_][\w.-]{0,63})(?:[:@+=]([0-9]{1,9})(?![\w.-]))?(?:[,+%;:](?!$)|$)", re.ASCII
)
_GPU_MODE = re.compile(rf"(?<=[0-9])(:({'|'.join(node_spec.GPU_MODES)}))+(?![\w.-])", re.IGNORECASE)
_MAX_NICENESS = 19
_MAX_RETRIES = 100
_MAX_RETRY_FACTOR = 100


def normalized(asked: dict[str, str], declared: Collection[str] = ()) -> dict[str, str]:
    """Checks the resources that a user typed, and returns them normalized. Raises PbsError."""
    named = {canonical(name, declared): text for name, text in asked.items()}
    return {name: normalize(name, text, declared=declared) for name, text in named.items()}


def normalize(
    name: str, text: str, attribute: str = "Resource_List", declared: Collection[str] = ()
) -> str:
    """Returns one value as listings show it. Raises PbsError, which names the `attribute`."""
    try:
        return _normalize(name, text, declared)
    except JobRefused as refusal:
        raise refusals.as_error(refusal, attribute) from None


def canonical(name: str, declared: Collection[str]) -> str:
    return name if _is_sites_own(name, declared) else _SYNONYMS.get(name, name)


def completed(listed: dict[str, str], declared: Collection[str] = ()) -> dict[str, str]:
    """Adds the size of a job that names none, and the count of its nodes. Raises JobRefused."""
    for name in (listed.keys() & _OPEN_TO_SITES & _NORMALIZERS.keys()).difference(declared):
        # The name may have been the site's own, and so unchecked, when the value was given.
        _normalize(name, listed[name], ())
    listed = dict(listed)
    per_node = None if "tpn" in declared else listed.get("tpn")
    if listed.keys().isdisjoint(SIZING):
        if per_node:
            listed["procs"] = str(_parse_tasks_per_node(per_node))
        else:
            listed["nodes"] = "1"
    if per_node:
        chunks = resource_layout.chunks_by_node(parse(listed, declared))
    elif "select" in listed:
        chunks = node_spec.parse_select(listed["select"])
    elif "nodes" in listed:
        chunks = node_spec.parse_nodes(listed["nodes"])
    else:
        return listed
    listed["nodect"] = str(sum(chunk.count for chunk in chunks))
    return listed


def to_request(listed: dict[str, str]) -> ResourceRequest:
    """Returns what a normalized list asks of the scheduler. Raises PbsError."""
    with refusals.in_torque_words():
        return resource_layout.lay_out(parse(listed))


def parse(listed: dict[str, str], declared: Collection[str] = ()) -> Resources:
    """Returns the typed form of a normalized list."""
    fields: dict[str, Any] = {}
    recorded = {}
    among: list[tuple[str, ...]] = []
    avoided: list[str] = []
    for name, text in listed.items():
        if name not in _HAVE_AN_EFFECT or _is_sites_own(name, declared):
            recorded[name] = text
        elif name in _FIELDS:
            field, parse_value, _ = _FIELDS[name]
            fields[field] = parse_value(text)
        elif name in node_choices.PARSERS:
            choices = node_choices.PARSERS[name](text)
            among += choices.among
            avoided += choices.avoided
        elif name == "tpn":
            fields["slots_per_node"] = _parse_tasks_per_node(text)
            fields["more_per_node"] = text.endswith("+")
        elif name == "nmatchpolicy":
            fields["spread"] = True
        elif name == "place":
            fields["arrangement"], fields["whole_nodes"] = node_spec.parse_place(text)
            if "scatter" in text:
                fields["spread"] = True
    if gpus := listed.get("gpus") or listed.get("ngpus"):
        fields["gpus_per_node"], fields["gpu_properties"] = node_spec.parse_gpus(gpus)
    return Resources(
        **fields,
        among=tuple(among),
        avoided=tuple(avoided),
        generic=_generic_resources(listed),
        recorded=recorded,
        spelling=listed,
    )


def as_list(resources: Resources, declared: Collection[str]) -> dict[str, str]:
    """Returns the normalized list for typed resources. Raises JobRefused if one is invalid."""
    if resources.spelling:
        return resources.spelling
    listed = dict(resources.recorded)
    for name, (field, _, format_value) in _FIELDS.items():
        value = getattr(resources, field)
        if value != getattr(_NO_RESOURCES, field):
            try:
                listed[name] = format_value(value)
            except ValueError as error:
                raise resource_layout.invalid_resource(name, str(error)) from None
    if resources.slots_per_node:
        suffix = "+" if resources.more_per_node else ""
        listed["tpn"] = f"{resources.slots_per_node}{suffix}"
    if resources.spread:
        listed["nmatchpolicy"] = "exactnode"
    if resources.arrangement or resources.whole_nodes:
        usual = Arrangement.SCATTER if resources.nodes else Arrangement.FREE
        suffix = ":excl" if resources.whole_nodes else ""
        listed["place"] = f"{resources.arrangement or usual}{suffix}"
    if resources.gpus_per_node:
        listed["gpus"] = ":".join((str(resources.gpus_per_node), *resources.gpu_properties))
    if resources.among or resources.avoided:
        listed["feature"] = node_spec.format_features(resources.among, resources.avoided)
    if resources.generic:
        listed["gres"] = "+".join(f"{name}:{count}" for name, count in resources.generic.items())
    return {name: _normalize(name, text, declared) for name, text in listed.items()}


def with_retry(listed: dict[str, str], retry: RetryState | None) -> dict[str, str]:
    """Returns a job's resources, with the limits that a retry has raised."""
    if retry and retry.memory_bytes:
        listed = listed | {"mem": units.format_size(retry.memory_bytes)}
    if retry and retry.walltime_s:
        listed = listed | {"walltime": units.format_duration(retry.walltime_s)}
    return listed


def parse_generic(text: str) -> tuple[tuple[str, int], ...]:
    """Reads the generic resources in `matlab:2+ansys`. A count may also follow `+`, `@` or `=`."""
    counts: dict[str, int] = {}
    rest = _GPU_MODE.sub("", "".join(text.split()))
    while rest or not counts:
        match = _GENERIC_RESOURCE.match(rest)
        if not match:
            raise ValueError(f"{text[:200]!r} is not NAME[:COUNT], or several joined by +")
        counts[match[1].lower()] = int(match[2] or 1)
        rest = rest[match.end() :]
    return tuple(counts.items())


def _normalize(name: str, text: str, declared: Collection[str]) -> str:
    if name not in _NORMALIZERS and name not in declared:
        known = ", ".join((*_NORMALIZERS, *declared))
        advice = _ADVICE.get(name, f"is not one of {known}; the setting extra_resc adds more")
        name = name[:200]
        cause = f"{name} {advice}"
        raise JobRefused(Reason.UNKNOWN_RESOURCE, resource_field(name), cause, resource=name)
    is_free_text = name not in _NORMALIZERS or _is_sites_own(name, declared)
    try:
        return _normalize_word(text) if is_free_text else _NORMALIZERS[name](text)
    except ValueError as error:
        if name in ("nodes", "select"):
            cause = f"in {name}={text[:200]}, {error}"
            raise JobRefused(Reason.INVALID_CHUNKS, resource_field(name), cause) from None
        raise resource_layout.invalid_resource(name, str(error)) from None


def _is_sites_own(name: str, declared: Collection[str]) -> bool:
    return name in declared and name in _OPEN_TO_SITES


def _generic_resources(listed: dict[str, str]) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for resource in ("gres", "software"):
        if resource in listed:
            amounts |= {name: count for name, count in parse_generic(listed[resource]) if count}
    return amounts


def _parse_tasks_per_node(text: str) -> int:
    """A `+` after the number makes it a minimum."""
    return node_spec.parse_count(text.removesuffix("+"))


def _parse_warning(text: str) -> WarningSignal:
    return WarningSignal(*signals.parse_warning(text), signals.warns_shell_only(text))


def _format_warning(warning: WarningSignal) -> str:
    return signals.format_warning(*warning)


def _checked_by(parse_value: Callable[[str], object]) -> Callable[[str], str]:
    """Returns a normalizer that keeps the user's spelling, without its white space."""

    def check(text: str) -> str:
        parse_value(text)
        return "".join(text.split())

    return check


def _normalize_count(text: str) -> str:
    return str(node_spec.parse_count(text))


def _normalize_duration(text: str) -> str:
    return units.format_duration(units.parse_duration(text))


def _normalize_sharing(text: str) -> str:
    if text.lower() not in tuple(Sharing):
        raise ValueError(f"{text!r} is not one of {', '.join(Sharing)}")
    return text.lower()


def _normalize_gpus(text: str) -> str:
    count, _ = node_spec.parse_gpus(text)
    words = text.removesuffix(";").split(":")[1:]
    return ":".join((str(count), *map(str.strip, words)))


def _normalize_node_matching(text: str) -> str:
    if text.lower() != "exactnode":
        raise ValueError(f"{text[:200]!r} is not exactnode")
    return text.lower()


def _normalize_niceness(text: str) -> str:
    niceness = node_spec.parse_optional_count(text)
    if niceness > _MAX_NICENESS:
        raise ValueError(f"{text!r} is not from 0 to {_MAX_NICENESS}")
    return str(niceness)


def _normalize_retries(text: str) -> str:
    if not is_number(text) or int(text) > _MAX_RETRIES:
        raise ValueError(f"{text[:200]!r} is not a whole number from 0 to {_MAX_RETRIES}")
    return str(int(text))


def _normalize_factor(text: str) -> str:
    if not is_number(text.replace(".", "", 1)) or not 1 <= float(text) <= _MAX_RETRY_FACTOR:
        raise ValueError(
            f"{text[:200]!r} is not a factor from 1 to {_MAX_RETRY_FACTOR}, such as 1.5"
        )
    return f"{float(text):g}"


def _normalize_login_shell(text: str) -> str:
    return attribute_types.one_of(LoginShell)(text).value


def _normalize_word(text: str) -> str:
    """The value goes into accounting records, which are split at white space."""
    if text.split() != [text] or not text.isprintable() or len(text) > input_limits.PATH_BYTES:
        raise ValueError(f"{text[:200]!r} is empty, too long, or has white space or controls")
    return text


def _normalize_script(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} is not an absolute path")
    _normalize_word(text.replace(" ", "_"))
    return text


# Every resource, with the function that checks its value and returns it as listings show it.
_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "nodes": _checked_by(node_spec.parse_nodes),
    "select": _checked_by(node_spec.parse_select),
    "place": _checked_by(node_spec.parse_place),
    **dict.fromkeys(("ncpus", "procs"), _normalize_count),
    **dict.fromkeys(("gpus", "ngpus"), _normalize_gpus),
    "tpn": _checked_by(_parse_tasks_per_node),
    "nmatchpolicy": _normalize_node_matching,
    **dict.fromkeys(SIZES, units.normalize_size),
    **dict.fromkeys(TIMES, _normalize_duration),
    **{name: _checked_by(parser) for name, parser in node_choices.PARSERS.items()},
    "naccesspolicy": _normalize_sharing,
    **dict.fromkeys(("gres", "software"), _checked_by(parse_generic)),
    **dict.fromkeys(("advres", "qos", "other", *HINTS), _normalize_word),
    "nice": _normalize_niceness,
    "login_shell": _normalize_login_shell,
    "signal": _checked_by(signals.parse_warning),
    **dict.fromkeys(("prologue", "epilogue"), _normalize_script),
    "retries": _normalize_retries,
    **dict.fromkeys(("retry_mem", "retry_time"), _normalize_factor),
    "max_failures": lambda text: str(node_spec.parse_optional_count(text)),
}
_HAVE_AN_EFFECT = _NORMALIZERS.keys() - {"other", *HINTS}
# The resources that are exactly one field of `Resources`: the field, its parser and its formatter.
_FIELDS: dict[str, tuple[str, Callable[[str], Any], Callable[[Any], str]]] = {
    "nodes": ("nodes", node_spec.parse_nodes, node_spec.format_nodes),
    "select": ("chunks", node_spec.parse_select, node_spec.format_select),
    "ncpus": ("cores", int, str),
    "procs": ("slots", int, str),
    **{name: (field, units.parse_size, units.format_size) for name, field in SIZES.items()},
    **{name: (field, units.parse_duration, str) for name, field in TIMES.items()},
    "naccesspolicy": ("sharing", Sharing, str),
    "qos": ("qos", str, str),
    "advres": ("reservation", str, str),
    "signal": ("warning", _parse_warning, _format_warning),
    "nice": ("niceness", int, str),
    "login_shell": ("login_shell", LoginShell, str),
    "prologue": ("prologue", str, str),
    "epilogue": ("epilogue", str, str),
    "retries": ("retries", int, str),
    "retry_mem": ("retry_memory_factor", float, str),
    "retry_time": ("retry_time_factor", float, str),
    "max_failures": ("max_failures", int, str),
}
_NO_RESOURCES = Resources()
