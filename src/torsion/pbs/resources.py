"""The resources of `-l`: checking them, and working out what they ask of nodes."""

import re
from collections.abc import Callable

from torsion.model.request import Chunk, Request
from torsion.pbs import errors, units
from torsion.pbs.text import is_number

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_MOST_CHUNKS = 10_000
# TORQUE or PBS Pro knows these, so they deserve a better answer than "no such resource".
_UNSUPPORTED = frozenset(
    {"cput", "feature", "file", "gpus", "gres", "naccesspolicy", "ngpus", "nice", "pcput", "place"}
    | {"pmem", "procs", "pvmem", "qos", "select", "vmem", "wd"}
)


def parse_nodes(text: str) -> tuple[Chunk, ...]:
    """Reads `2:ppn=8:fast+host:ppn=2`."""
    parts = text.split("+")
    if len(parts) > _MOST_CHUNKS:
        raise errors.refusal(errors.BAD_SYNTAX, f"nodes= has more than {_MOST_CHUNKS} parts")
    try:
        return tuple(_parse_chunk(part) for part in parts)
    except ValueError as error:
        raise errors.refusal(errors.BAD_SYNTAX, f"in nodes={text}, {error}") from None


def _parse_chunk(text: str) -> Chunk:
    count, slots, names = 1, 1, []
    for position, field in enumerate(part.strip() for part in text.split(":")):
        key, equals, value = (part.strip() for part in field.partition("="))
        if key == "ppn" and equals:
            slots = _parse_count(value)
        elif equals:
            raise ValueError(f"{key}= is not supported")
        elif position == 0 and field.isdigit():
            count = _parse_count(field)
        elif NAME.fullmatch(field):
            names.append(field)
        else:
            raise ValueError(f"{field!r} is not a count, a node or a property")
    return Chunk(count, slots, tuple(names))


def _parse_count(text: str) -> int:
    if not is_number(text) or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def _normalize_nodes(text: str) -> str:
    parse_nodes(text)
    return "".join(text.split())


_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "mem": units.normalize_size,
    "ncpus": lambda text: str(_parse_count(text)),
    "nodes": _normalize_nodes,
    "walltime": lambda text: units.format_duration(units.parse_duration(text)),
}


def normalize(name: str, text: str, attribute: str = "Resource_List") -> str:
    """The value as listings show it. Refuses an unknown name or a bad value."""
    if name not in _NORMALIZERS:
        problem = "is not supported by this version" if name in _UNSUPPORTED else "is unknown"
        cause = f"{name} {problem}; the resources are {', '.join(_NORMALIZERS)}"
        raise errors.refusal(errors.UNKNOWN_RESOURCE, cause, detail=f"{attribute}.{name}")
    try:
        return _NORMALIZERS[name](text)
    except ValueError as error:
        detail = f"for {attribute}.{name}"
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=detail) from None


def with_defaults(asked: dict[str, str], *defaults: dict[str, str]) -> dict[str, str]:
    """Fills the gaps in normalized resources, from the first defaults that can."""
    resources = dict(asked)
    for layer in (*defaults, {"nodes": "1"}):
        sized = "nodes" in resources or "ncpus" in resources
        for name, value in layer.items():
            if not (sized and name in ("nodes", "ncpus")):
                resources.setdefault(name, value)
    if "nodes" in resources:
        resources["nodect"] = str(sum(chunk.count for chunk in parse_nodes(resources["nodes"])))
    return resources


def to_request(resources: dict[str, str]) -> Request:
    """What normalized resources ask for. As in TORQUE, a limit of 0 is no limit."""
    chunks = parse_nodes(resources.get("nodes", "1"))
    if "ncpus" in resources:
        cores = int(resources["ncpus"])
        if len(chunks) > 1 or chunks[0].count > 1 or chunks[0].slots not in (1, cores):
            cause = f"nodes={resources['nodes']} and ncpus={cores} disagree; give only one"
            raise errors.PbsError(4, "Jobs may not mix -l nodes with -l ncpus", cause)
        chunks = (Chunk(1, cores, chunks[0].names),)
    return Request(
        chunks,
        memory_bytes=units.parse_size(resources.get("mem", "0")),
        walltime_s=units.parse_duration(resources.get("walltime", "0")),
    )
