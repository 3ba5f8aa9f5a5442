"""The syntax of the resources that say which nodes a job needs. Bad text raises ValueError."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torsion.model.job_request import Arrangement
from torsion.model.resource_request import Chunk
from torsion.pbs import host_ranges, input_limits, units
from torsion.pbs.escaping import is_number

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
# Each GPU goes to one job, whichever of these modes is named.
GPU_MODES = ("default", "exclusive", "exclusive_process", "exclusive_thread", "shared", "reseterr")
# After a `#`, these are old PBS's words for whether slots are shared. No slot ever is.
_SLOT_SHARING = ("shared", "excl")
_TRUE = ("true", "t", "yes", "y")
_FALSE = ("false", "f", "no", "n")
_ARRANGEMENTS = {
    "free": Arrangement.FREE,
    "pack": Arrangement.PACK,
    "scatter": Arrangement.SCATTER,
    "vscatter": Arrangement.SCATTER,
}
_IS_EXCLUSIVE = {"excl": True, "exclhost": True, "shared": False}
_MAX_RANKS = 100_000


class PlaceSpec(NamedTuple):
    """The value of PBS Pro's `place`."""

    arrangement: Arrangement
    exclusive: bool


class NodeChoices(NamedTuple):
    """A node must have one name or property from each of `among`, and none of `avoided`."""

    among: list[tuple[str, ...]]
    avoided: list[str]


def parse_count(text: str, lowest: int = 1) -> int:
    if not is_number(text) or int(text) < lowest:
        raise ValueError(f"{text!r} is not a whole number{' above 0' if lowest else ''}")
    return int(text)


def parse_optional_count(text: str) -> int:
    """Reads a count that may be 0."""
    return parse_count(text, 0)


def _parse_ranks(text: str) -> int:
    ranks = parse_optional_count(text)
    if ranks > _MAX_RANKS:
        raise ValueError(f"mpiprocs is at most {_MAX_RANKS}")
    return ranks


# For each key of a chunk: the field of Chunk that it sets, and how its value is read.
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
    """Reads `2:ppn=8:gpus=1:fast+host:ppn=2`. What follows a `#` holds for every part."""
    text, *suffixes = text.split("#")
    common = [word for suffix in suffixes for word in suffix.split(":")]
    common = [word for word in common if word.strip() not in _SLOT_SHARING]
    parts = _split_parts(text)
    if len(parts) * len(common) > input_limits.CHUNKS:
        raise ValueError("too much follows the #")
    return tuple(_parse_nodes_part(":".join((part, *common))) for part in parts)


def format_nodes(chunks: Iterable[Chunk]) -> str:
    parts = []
    for chunk in chunks:
        if chunk.ranks is not None or chunk.without or not chunk.scattered:
            raise ValueError("ranks, properties to avoid and shared nodes need chunks, not nodes")
        words = [str(chunk.count), f"ppn={chunk.slots}", *map(_check_name, chunk.names)]
        if chunk.gpus:
            words.append(f"gpus={chunk.gpus}")
        if chunk.memory_bytes:
            words.append(f"mem={units.format_size(chunk.memory_bytes)}")
        parts.append(":".join(words))
    return "+".join(parts)


def parse_select(text: str) -> tuple[Chunk, ...]:
    """Reads `2:ncpus=8:mpiprocs=8:mem=4gb+host=n1`. A site's own keys name properties."""
    return tuple(_parse_select_part(part) for part in _split_parts(text))


def format_select(chunks: Iterable[Chunk]) -> str:
    parts = []
    for chunk in chunks:
        ranks = chunk.slots if chunk.ranks is None else chunk.ranks
        words = [str(chunk.count), f"ncpus={chunk.slots}", f"mpiprocs={ranks}"]
        if chunk.gpus:
            words.append(f"ngpus={chunk.gpus}")
        if chunk.memory_bytes:
            words.append(f"mem={units.format_size(chunk.memory_bytes)}")
        words += map(_check_name, chunk.names)
        words += (f"{_check_name(name)}=false" for name in chunk.without)
        parts.append(":".join(words))
    return "+".join(parts)


def threads_of(select: str) -> int:
    """Returns what PBS Pro would put in OMP_NUM_THREADS for the first chunk."""
    fields = dict(field.partition("=")[::2] for field in _split_parts(select)[0].split(":"))
    chunk = parse_select(select)[0]
    return int(fields.get("ompthreads") or max(1, chunk.slots // (chunk.ranks or 1)))


def parse_place(text: str) -> PlaceSpec:
    """Reads `scatter:excl`."""
    arrangement, exclusive = Arrangement.FREE, False
    for word in map(str.strip, text.split(":")):
        if word in _ARRANGEMENTS:
            arrangement = _ARRANGEMENTS[word]
        elif word in _IS_EXCLUSIVE:
            exclusive = _IS_EXCLUSIVE[word]
        else:
            known = ", ".join((*_ARRANGEMENTS, *_IS_EXCLUSIVE))
            raise ValueError(f"{word!r} is not one of {known}")
    return PlaceSpec(arrangement, exclusive)


def parse_gpus(text: str) -> tuple[int, tuple[str, ...]]:
    """Reads `4:shared:tesla`: a count, and then modes and the properties that the nodes need."""
    count, *words = map(str.strip, text.removesuffix(";").split(":"))
    properties = tuple(_check_name(word) for word in words if word.lower() not in GPU_MODES)
    return parse_optional_count(count), properties


def parse_features(text: str) -> NodeChoices:
    """Reads `big:intel|amd:!old`."""
    choices = NodeChoices([], [])
    for part in map(str.strip, re.split("[:&,]", text)):
        if part.startswith("!"):
            choices.avoided.append(_check_name(part[1:]))
        else:
            choices.among.append(tuple(map(_check_name, part.split("|"))))
    return choices


def format_features(among: Iterable[Iterable[str]], avoided: Iterable[str]) -> str:
    parts = ["|".join(names) for names in among]
    parts += (f"!{name}" for name in avoided)
    return ":".join(parts)


def parse_needed_nodes(text: str) -> NodeChoices:
    """Reads `neednodes`, which may be written as `nodes` is. Its counts then mean nothing."""
    if not re.search("[=+#]", text):
        count, _, rest = text.partition(":")
        if not is_number(count.strip()):
            return parse_features(text)
        return parse_features(rest) if rest else NodeChoices([], [])
    parts = [chunk.names for chunk in parse_nodes(text)]
    if len(parts) == 1:
        return NodeChoices([(name,) for name in parts[0]], [])
    if not all(parts):
        return NodeChoices([], [])
    if any(len(names) > 1 for names in parts):
        raise ValueError("with +, each part may name only one node or property")
    return NodeChoices([with_short_names(names[0] for names in parts)], [])


def parse_hosts(text: str) -> tuple[str, ...]:
    """Reads `n1+n[3-5]`, and ignores a `^` at either end.

    A leading `^` makes it a list of hosts to avoid, which the caller handles. A trailing one lets
    Moab use only some of the hosts, which Torsion always may.
    """
    hosts: list[str] = []
    for word in re.split(r"[+:,](?![0-9,-]{0,999}\])", text.removeprefix("^").removesuffix("^")):
        hosts += map(_check_name, host_ranges.expand(word, input_limits.CHUNKS))
        if "[" in word and len(hosts) > input_limits.CHUNKS:
            raise ValueError(f"its ranges have more than {input_limits.CHUNKS} nodes")
    return with_short_names(hosts)


def parse_alternatives(text: str) -> tuple[str, ...]:
    """Reads `a:b` or `a|b`: names of which any one will do."""
    return tuple(map(_check_name, re.split("[:|,]", text)))


def with_short_names(hosts: Iterable[str]) -> tuple[str, ...]:
    """Adds each host's name without its domain, because a node may have joined under that."""
    names = (name for host in hosts for name in (host, host.partition(".")[0]))
    return tuple(dict.fromkeys(names))


def _split_parts(text: str) -> list[str]:
    parts = text.split("+")
    if len(parts) > input_limits.CHUNKS:
        raise ValueError(f"there are more than {input_limits.CHUNKS} parts")
    return parts


def _read_part(text: str, keys: _Keys) -> tuple[dict[str, Any], list[tuple[str, str | None]]]:
    """Returns the fields of Chunk that the count and `keys` give, and the other keys and values."""
    fields: dict[str, Any] = {}
    others: list[tuple[str, str | None]] = []
    for position, word in enumerate(text.split(":")):
        key, equals, value = map(str.strip, word.partition("="))
        if equals and key in keys:
            field, parse = keys[key]
            fields[field] = parse(value)
        elif position == 0 and key.isdigit() and not equals:
            fields["count"] = parse_count(key)
        else:
            others.append((key, value if equals else None))
    return fields, others


def _parse_nodes_part(text: str) -> Chunk:
    fields, others = _read_part(text, _NODES_KEYS)
    names = []
    for key, value in others:
        if value is not None:
            raise ValueError(f"{key}= is not one of {', '.join(_NODES_KEYS)}")
        if not (key.lower() in GPU_MODES and "gpus" in fields):
            names.append(_check_name(key))
    return Chunk(**fields, names=tuple(names))


def _parse_select_part(text: str) -> Chunk:
    fields, others = _read_part(text, _SELECT_KEYS)
    fields.setdefault("ranks", 1)
    names, without = [], []
    for key, value in others:
        if key == "ompthreads":
            parse_count(value or "")
        elif value is None or value.lower() in _TRUE:
            names.append(_check_name(key))
        elif value.lower() in _FALSE:
            without.append(_check_name(key))
        elif key == "gpus" and is_number(value):
            fields.setdefault("gpus", int(value))
        elif (key, value.lower()) != ("arch", "linux"):
            names.append(_check_name(value))
    return Chunk(**fields, names=tuple(names), without=tuple(without))


def _check_name(text: str) -> str:
    if not NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not a count, a node or a property")
    return text
