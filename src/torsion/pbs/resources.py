"""The resources of `-l`: checking them, and working out what they ask of nodes."""

import re
from collections.abc import Callable, Collection

from msgspec.structs import replace

from torsion.model.request import Ceilings, Chunk, Request
from torsion.model.settings import LoginShell
from torsion.pbs import chunks, errors, limits, signals, units, values

SIZING = ("nodes", "ncpus", "procs", "select")
SIZES = ("mem", "pmem", "vmem", "pvmem", "file")
TIMES = ("walltime", "cput", "pcput")

# Other batch systems know these, so they deserve a better answer than "no such resource".
_REFUSED = {
    "partition": "has no counterpart here; ask for a feature or a queue",
    **dict.fromkeys(("nodect", "procct"), "is worked out from nodes=, procs= or select="),
    **dict.fromkeys(("mpiprocs", "ompthreads"), "belongs in a chunk of select="),
    **dict.fromkeys(("mppnppn", "mppdepth", "mppmem"), "is Cray's; ask for nodes=N:ppn=N,mem=SIZE"),
}
_SYNONYMS = {"mppwidth": "procs", "size": "procs"}
_SHARING = {"shared": False, "singleuser": False, "singlejob": True, "singletask": True}
_COUNTED = re.compile(
    r"([A-Za-z_][\w.-]{0,63})(?:[:@+=]([0-9]{1,9})(?![\w.-]))?(?:[,+%;](?!$)|$)", re.ASCII
)
_GPU_NAMES = ("gpu", "gpus")
_MIXED = 4
_NICEST = 19


def _checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    def normalize(text: str) -> str:
        parse(text)
        return "".join(text.split())

    return normalize


def _duration(text: str) -> str:
    return units.format_duration(units.parse_duration(text))


def _sharing(text: str) -> str:
    if text.lower() not in _SHARING:
        raise ValueError(f"{text!r} is not one of {', '.join(_SHARING)}")
    return text.lower()


def parse_counted(text: str) -> tuple[tuple[str, int], ...]:
    """Reads `matlab:2+ansys`, in which a count may also follow `+`, `@` or `=`."""
    counts: dict[str, int] = {}
    rest = "".join(text.split())
    while rest or not counts:
        if not (match := _COUNTED.match(rest)):
            raise ValueError(f"{text[:200]!r} is not NAME[:COUNT], or several joined by +")
        counts[match[1].lower()] = int(match[2] or 1)
        rest = rest[match.end() :]
    return tuple(counts.items())


def _counted(resources: dict[str, str]) -> dict[str, int]:
    texts = (resources[name] for name in ("gres", "software") if name in resources)
    return {name: count for text in texts for name, count in parse_counted(text) if count}


def _nice(text: str) -> str:
    if (nice := chunks.parse_optional_count(text)) > _NICEST:
        raise ValueError(f"{text!r} is not from 0 to {_NICEST}")
    return str(nice)


def _word(text: str) -> str:
    """It goes into accounting records, which are split at white space."""
    if text.split() != [text] or not text.isprintable() or len(text) > limits.PATH_BYTES:
        raise ValueError(f"{text[:200]!r} is empty, too long, or has white space or controls")
    return text


def _script(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} is not an absolute path")
    _word(text.replace(" ", "_"))
    return text


_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "nodes": _checked_by(chunks.parse_nodes),
    "select": _checked_by(chunks.parse_select),
    "place": _checked_by(chunks.parse_place),
    **dict.fromkeys(("ncpus", "procs"), lambda text: str(chunks.parse_count(text))),
    **dict.fromkeys(("gpus", "ngpus"), lambda text: str(chunks.parse_optional_count(text))),
    **dict.fromkeys(SIZES, units.normalize_size),
    **dict.fromkeys(TIMES, _duration),
    **dict.fromkeys(("feature", "neednodes"), _checked_by(chunks.parse_features)),
    **dict.fromkeys(("host", "hostlist", "excludenodes"), _checked_by(chunks.parse_hosts)),
    "naccesspolicy": _sharing,
    **dict.fromkeys(("gres", "software"), _checked_by(parse_counted)),
    **dict.fromkeys(("advres", "qos"), _word),
    "nice": _nice,
    "login_shell": lambda text: values.one_of(LoginShell)(text).value,
    "signal": _checked_by(signals.parse_warning),
    **dict.fromkeys(("prologue", "epilogue"), _script),
}


def normalized(asked: dict[str, str], declared: Collection[str] = ()) -> dict[str, str]:
    names = (_SYNONYMS.get(name, name) for name in asked)
    pairs = zip(names, asked.values(), strict=True)
    return {name: normalize(name, text, declared=declared) for name, text in pairs}


def normalize(
    name: str, text: str, attribute: str = "Resource_List", declared: Collection[str] = ()
) -> str:
    """The value as listings show it. `declared` are the site's own, which may be any word."""
    if name not in _NORMALIZERS and name not in declared:
        known = ", ".join((*_NORMALIZERS, *declared))
        problem = _REFUSED.get(name, f"is not one of {known}; the setting extra_resc adds more")
        detail = f"{attribute}.{name[:200]}"
        raise errors.refusal(errors.UNKNOWN_RESOURCE, f"{name[:200]} {problem}", detail=detail)
    try:
        return _NORMALIZERS.get(name, _word)(text)
    except ValueError as error:
        if name in ("nodes", "select"):
            raise errors.refusal(errors.BAD_SYNTAX, f"in {name}={text[:200]}, {error}") from None
        detail = f"for {attribute}.{name}"
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=detail) from None


def with_defaults(asked: dict[str, str], *defaults: dict[str, str]) -> dict[str, str]:
    """Fills the gaps in normalized resources, from the first defaults that can."""
    resources = dict(asked)
    for layer in defaults:
        settled: tuple[str, ...] = SIZING if resources.keys() & SIZING else ()
        # A default mem must not cut down what a job asked for by slot, nor the reverse.
        by_chunk = "mem=" in resources.get("select", "") + resources.get("nodes", "")
        if by_chunk or resources.keys() & {"mem", "pmem"}:
            settled += ("mem", "pmem")
        for name, value in layer.items():
            if name not in settled:
                resources.setdefault(name, value)
    return resources


def completed(resources: dict[str, str]) -> dict[str, str]:
    """With the size that every job has at least, and the count of its nodes."""
    resources = with_defaults(resources, {"nodes": "1"})
    if "nodes" in resources or "select" in resources:
        resources["nodect"] = str(sum(chunk.count for chunk in _named_chunks(resources)))
    return resources


def to_request(resources: dict[str, str], *, exclusive: bool = False) -> Request:
    """What normalized resources ask for. As in TORQUE, a limit of 0 is no limit."""

    def size(name: str) -> int:
        return units.parse_size(resources[name]) if name in resources else 0

    def seconds(name: str) -> int:
        return units.parse_duration(resources[name]) if name in resources else 0

    pieces = _with_gpus(_chunks(resources), resources)
    if "place" in resources or "select" in resources:
        place = chunks.parse_place(resources.get("place", "free"))
        pieces, exclusive = _arranged(pieces, place.arrangement), exclusive or place.exclusive
    among, avoided = _node_choices(resources)
    by_slot = size("pmem") * Request(pieces).slots
    if by_slot >= 2**63:
        raise errors.refusal(errors.BAD_VALUE, "it is too large", detail="for Resource_List.pmem")
    return Request(
        pieces,
        memory_bytes=min(filter(None, (size("mem"), by_slot)), default=0),
        walltime_s=seconds("walltime"),
        exclusive=exclusive or _SHARING[resources.get("naccesspolicy", "shared")],
        ceilings=Ceilings(
            seconds("cput"), size("vmem"), seconds("pcput"), size("pvmem"), size("file")
        ),
        among=among,
        avoided=avoided,
        counted=tuple(it for it in _counted(resources).items() if it[0] not in _GPU_NAMES),
        spread="scatter" in resources.get("place", ""),
        single_user=resources.get("naccesspolicy") == "singleuser",
    )


def _node_choices(resources: dict[str, str]) -> tuple[tuple[tuple[str, ...], ...], tuple[str, ...]]:
    among: list[tuple[str, ...]] = []
    avoided: list[str] = []
    for name, text in resources.items():
        if name in ("feature", "neednodes"):
            among += chunks.parse_features(text)
        elif name == "excludenodes" or (name in ("host", "hostlist") and text.startswith("^")):
            avoided += chunks.parse_hosts(text)
        elif name in ("host", "hostlist"):
            among.append(chunks.parse_hosts(text))
    return tuple(among), tuple(avoided)


def _named_chunks(resources: dict[str, str]) -> tuple[Chunk, ...]:
    if "select" in resources:
        return chunks.parse_select(resources["select"])
    return chunks.parse_nodes(resources["nodes"]) if "nodes" in resources else ()


def _chunks(resources: dict[str, str]) -> tuple[Chunk, ...]:
    for first, second in (("select", "nodes"), ("select", "ncpus"), ("select", "procs")):
        if first in resources and second in resources:
            raise _mixed(first, second, "give only one")
    pieces = _named_chunks(resources)
    if "ncpus" in resources:
        cores, (only, *others) = int(resources["ncpus"]), pieces or (Chunk(),)
        if "procs" in resources:
            raise _mixed("procs", "ncpus", "give only one")
        if others or only.count > 1 or only.slots not in (1, cores):
            cause = f"nodes={resources['nodes']} and ncpus={cores} disagree; give only one"
            raise _mixed("nodes", "ncpus", cause)
        return (replace(only, slots=cores),)
    if "procs" in resources:
        pieces += (Chunk(int(resources["procs"]), scattered=False),)
    return pieces or (Chunk(),)


def _with_gpus(pieces: tuple[Chunk, ...], resources: dict[str, str]) -> tuple[Chunk, ...]:
    """`-l gpus=N` is for each node of the job."""
    gpus = int(resources.get("gpus") or resources.get("ngpus") or 0)
    gpus = gpus or max(_counted(resources).get(name, 0) for name in _GPU_NAMES)
    if not gpus:
        return pieces
    if "procs" in resources:
        raise _mixed("procs", "gpus", "ask for nodes=N:ppn=N:gpus=N")
    return tuple(replace(chunk, gpus=chunk.gpus or gpus) for chunk in pieces)


def _arranged(pieces: tuple[Chunk, ...], arrangement: str) -> tuple[Chunk, ...]:
    if arrangement != "pack":
        return tuple(replace(chunk, scattered=arrangement == "scatter") for chunk in pieces)
    whole = Request(pieces).as_one_chunk()
    if max(whole.slots, whole.gpus, whole.memory_bytes, whole.ranks or 0) >= 2**63:
        raise errors.refusal(errors.BAD_VALUE, "it is too large", detail="for Resource_List.place")
    return (whole,)


def _mixed(first: str, second: str, cause: str) -> errors.PbsError:
    return errors.PbsError(_MIXED, f"Jobs may not mix -l {first} with -l {second}", cause)
