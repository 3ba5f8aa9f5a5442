"""The resources of `-l`: checking them, and working out what they ask of nodes."""

from collections.abc import Callable

from msgspec.structs import replace

from torsion.model.request import Ceilings, Chunk, Request
from torsion.pbs import chunks, errors, units

# TORQUE or PBS Pro knows these, so they deserve a better answer than "no such resource".
_UNSUPPORTED = frozenset({"feature", "gres", "naccesspolicy", "nice", "qos", "wd"})
_SIZING = ("nodes", "ncpus", "procs", "select")
_MIXED = 4


def _checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    def normalize(text: str) -> str:
        parse(text)
        return "".join(text.split())

    return normalize


def _duration(text: str) -> str:
    return units.format_duration(units.parse_duration(text))


_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "nodes": _checked_by(chunks.parse_nodes),
    "select": _checked_by(chunks.parse_select),
    "place": _checked_by(chunks.parse_place),
    **dict.fromkeys(("ncpus", "procs"), lambda text: str(chunks.parse_count(text))),
    **dict.fromkeys(("gpus", "ngpus"), lambda text: str(chunks.parse_optional_count(text))),
    **dict.fromkeys(("mem", "pmem", "vmem", "pvmem", "file"), units.normalize_size),
    **dict.fromkeys(("walltime", "cput", "pcput"), _duration),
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
        if name in ("nodes", "select"):
            raise errors.refusal(errors.BAD_SYNTAX, f"in {name}={text[:200]}, {error}") from None
        detail = f"for {attribute}.{name}"
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=detail) from None


def with_defaults(asked: dict[str, str], *defaults: dict[str, str]) -> dict[str, str]:
    """Fills the gaps in normalized resources, from the first defaults that can."""
    resources = dict(asked)
    for layer in (*defaults, {"nodes": "1"}):
        settled: tuple[str, ...] = _SIZING if resources.keys() & _SIZING else ()
        # A default mem must not cut down what a job asked for by slot, nor the reverse.
        by_chunk = "mem=" in resources.get("select", "") + resources.get("nodes", "")
        if by_chunk or resources.keys() & {"mem", "pmem"}:
            settled += ("mem", "pmem")
        for name, value in layer.items():
            if name not in settled:
                resources.setdefault(name, value)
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
    by_slot = size("pmem") * Request(pieces).slots
    if by_slot >= 2**63:
        raise errors.refusal(errors.BAD_VALUE, "it is too large", detail="for Resource_List.pmem")
    return Request(
        pieces,
        memory_bytes=min(filter(None, (size("mem"), by_slot)), default=0),
        walltime_s=seconds("walltime"),
        exclusive=exclusive,
        ceilings=Ceilings(
            seconds("cput"), size("vmem"), seconds("pcput"), size("pvmem"), size("file")
        ),
    )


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
    if not gpus:
        return pieces
    if "procs" in resources:
        raise _mixed("procs", "gpus", "ask for nodes=N:ppn=N:gpus=N")
    return tuple(replace(chunk, gpus=chunk.gpus or gpus) for chunk in pieces)


def _arranged(pieces: tuple[Chunk, ...], arrangement: str) -> tuple[Chunk, ...]:
    if arrangement != "pack":
        return tuple(replace(chunk, scattered=arrangement == "scatter") for chunk in pieces)
    whole = Request(pieces)
    names = dict.fromkeys(name for chunk in pieces for name in chunk.names)
    memory_bytes = sum(chunk.count * chunk.memory_bytes for chunk in pieces)
    ranks = sum(it.count * (it.slots if it.ranks is None else it.ranks) for it in pieces)
    if max(whole.slots, whole.gpus, memory_bytes, ranks) >= 2**63:
        raise errors.refusal(errors.BAD_VALUE, "it is too large", detail="for Resource_List.place")
    return (Chunk(1, whole.slots, tuple(names), whole.gpus, memory_bytes, ranks),)


def _mixed(first: str, second: str, cause: str) -> errors.PbsError:
    return errors.PbsError(_MIXED, f"Jobs may not mix -l {first} with -l {second}", cause)
