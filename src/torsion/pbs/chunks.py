"""The resources that say which nodes a job needs. Bad text raises ValueError."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torsion.model.request import Chunk
from torsion.pbs import limits, units
from torsion.pbs.text import is_number

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
# Each GPU goes to one job, whichever of these is named.
_GPU_MODES = ("default", "exclusive", "exclusive_process", "exclusive_thread", "shared")
_ARRANGEMENTS = ("free", "pack", "scatter", "vscatter")
_SHARING = {"excl": True, "exclhost": True, "shared": False}
_MOST_RANKS = 100_000


class Place(NamedTuple):
    arrangement: str
    exclusive: bool


def parse_count(text: str, lowest: int = 1) -> int:
    if not is_number(text) or int(text) < lowest:
        raise ValueError(f"{text!r} is not a whole number{' above 0' if lowest else ''}")
    return int(text)


def parse_optional_count(text: str) -> int:
    return parse_count(text, 0)


def _parse_ranks(text: str) -> int:
    if (ranks := parse_optional_count(text)) > _MOST_RANKS:
        raise ValueError(f"mpiprocs is at most {_MOST_RANKS}")
    return ranks


# For each key: the field of Chunk that it sets, and how its value is read.
_Keys = dict[str, tuple[str, Callable[[str], int]]]
_NODES_KEYS: _Keys = {
    "ppn": ("slots", parse_count),
    "gpus": ("gpus", parse_optional_count),
    "mem": ("memory_bytes", units.parse_size),
}
_SELECT_KEYS: _Keys = {
    "ncpus": ("slots", parse_count),
    "ngpus": ("gpus", parse_optional_count),
    "mem": ("memory_bytes", units.parse_size),
    "mpiprocs": ("ranks", _parse_ranks),
}


def parse_nodes(text: str) -> tuple[Chunk, ...]:
    """Reads `2:ppn=8:gpus=1:fast+host:ppn=2`."""
    return tuple(_nodes_chunk(part) for part in _parts(text))


def parse_select(text: str) -> tuple[Chunk, ...]:
    """Reads `2:ncpus=8:mpiprocs=8:mem=4gb+host=n1`. A site's own keys name properties."""
    return tuple(_select_chunk(part) for part in _parts(text))


def threads_of(select: str) -> int:
    """What PBS Pro would put in OMP_NUM_THREADS for the first chunk."""
    fields = dict(field.partition("=")[::2] for field in _parts(select)[0].split(":"))
    chunk = parse_select(select)[0]
    return int(fields.get("ompthreads") or max(1, chunk.slots // (chunk.ranks or 1)))


def parse_place(text: str) -> Place:
    arrangement, exclusive = "free", False
    for word in (part.strip() for part in text.split(":")):
        if word in _ARRANGEMENTS:
            arrangement = word.removeprefix("v")
        elif word in _SHARING:
            exclusive = _SHARING[word]
        else:
            raise ValueError(f"{word!r} is not one of {', '.join((*_ARRANGEMENTS, *_SHARING))}")
    return Place(arrangement, exclusive)


def parse_features(text: str) -> list[tuple[str, ...]]:
    """Reads `big:intel|amd`, as sets of which a node must have one each."""
    return [tuple(map(_name, part.split("|"))) for part in re.split("[:&]", text)]


def parse_hosts(text: str) -> tuple[str, ...]:
    """Reads `n1+n2`, without the `^` that makes it a list to avoid."""
    return with_short_names(map(_name, re.split("[+:]", text.removeprefix("^"))))


def with_short_names(hosts: Iterable[str]) -> tuple[str, ...]:
    """A node may have joined under the short form of its name."""
    return tuple(dict.fromkeys(it for host in hosts for it in (host, host.partition(".")[0])))


def _parts(text: str) -> list[str]:
    parts = text.split("+")
    if len(parts) > limits.CHUNKS:
        raise ValueError(f"there are more than {limits.CHUNKS} parts")
    return parts


def _read(text: str, keys: _Keys) -> tuple[dict[str, Any], list[tuple[str, str | None]]]:
    """The fields that the count and known keys give, and the other keys with their values."""
    fields: dict[str, Any] = {}
    others: list[tuple[str, str | None]] = []
    for position, field in enumerate(text.split(":")):
        key, equals, value = (part.strip() for part in field.partition("="))
        if equals and key in keys:
            name, parse = keys[key]
            fields[name] = parse(value)
        elif position == 0 and key.isdigit() and not equals:
            fields["count"] = parse_count(key)
        else:
            others.append((key, value if equals else None))
    return fields, others


def _nodes_chunk(text: str) -> Chunk:
    fields, others = _read(text, _NODES_KEYS)
    names = []
    for key, value in others:
        if value is not None:
            raise ValueError(f"{key}= is not one of {', '.join(_NODES_KEYS)}")
        if not (key in _GPU_MODES and "gpus" in fields):
            names.append(_name(key))
    return Chunk(**fields, names=tuple(names))


def _select_chunk(text: str) -> Chunk:
    fields, others = _read(text, _SELECT_KEYS)
    names = []
    for key, value in others:
        if key == "ompthreads":
            parse_count(value or "")
        else:
            names.append(_name(key if value is None or value.lower() == "true" else value))
    return Chunk(**{"ranks": 1, **fields}, names=tuple(names))


def _name(text: str) -> str:
    if not NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a count, a node or a property")
    return text
