"""The resources of `-l`: checking them, and working out what they ask of nodes."""

import re
from collections.abc import Callable, Collection

from msgspec.structs import replace

from torsion.model.resource_request import Chunk, ProcessLimits, ResourceRequest
from torsion.model.settings import LoginShell
from torsion.pbs import (
    attribute_types,
    errors,
    input_limits,
    node_choices,
    node_spec,
    signals,
    units,
)
from torsion.pbs.moab_extensions import HINTS

SIZING = ("nodes", "ncpus", "procs", "select")
SIZES = ("mem", "pmem", "vmem", "pvmem", "file")
TIMES = ("walltime", "cput", "pcput")

# Other batch systems know these, so they deserve a better answer than "no such resource".
_REFUSED = {
    **dict.fromkeys(("nodect", "procct"), "is worked out from nodes=, procs= or select="),
    **dict.fromkeys(("mpiprocs", "ompthreads"), "belongs in a chunk of select="),
    **dict.fromkeys(
        ("mppdepth", "mppnodes", "mpplabels"), "is Cray's; ask for nodes=N:ppn=N,mem=SIZE"
    ),
}
SYNONYMS = {"mppwidth": "procs", "size": "procs", "mppnppn": "tpn", "mppmem": "pmem"}
# Sites use these names in their own ways, so one that is in `extra_resc` is the site's own.
_OPEN_TO_SITES = frozenset(
    (
        *(*HINTS, "arch", "opsys", "os", "partition", "nodeset", "nmatchpolicy", "other", "tpn"),
        *("flags", "jobflags", "dmem", "mppnppn", "mppmem"),
    )
)
_SHARING = {"shared": False, "singleuser": False, "singlejob": True, "singletask": True}
_COUNTED = re.compile(
    r"([A-Za-z_][\w.-]{0,63})(?:[:@+=]([0-9]{1,9})(?![\w.-]))?(?:[,+%;:](?!$)|$)", re.ASCII
)
_GPU_NAMES = ("gpu", "gpus")
_GPU_MODE = re.compile(rf"(?<=[0-9])(:({'|'.join(node_spec.GPU_MODES)}))+(?![\w.-])", re.IGNORECASE)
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
    rest = _GPU_MODE.sub("", "".join(text.split()))
    while rest or not counts:
        if not (match := _COUNTED.match(rest)):
            raise ValueError(f"{text[:200]!r} is not NAME[:COUNT], or several joined by +")
        counts[match[1].lower()] = int(match[2] or 1)
        rest = rest[match.end() :]
    return tuple(counts.items())


def _counted(resources: dict[str, str]) -> dict[str, int]:
    texts = (resources[name] for name in ("gres", "software") if name in resources)
    return {name: count for text in texts for name, count in parse_counted(text) if count}


def _gpus(text: str) -> str:
    count, _ = node_spec.parse_gpus(text)
    return ":".join((str(count), *map(str.strip, text.removesuffix(";").split(":")[1:])))


def _tasks_per_node(text: str) -> int:
    """A `+` after it makes it the least, and no longer the exact number."""
    return node_spec.parse_count(text.removesuffix("+"))


def _node_matching(text: str) -> str:
    if text.lower() != "exactnode":
        raise ValueError(f"{text[:200]!r} is not exactnode")
    return text.lower()


def _nice(text: str) -> str:
    if (nice := node_spec.parse_optional_count(text)) > _NICEST:
        raise ValueError(f"{text!r} is not from 0 to {_NICEST}")
    return str(nice)


def _word(text: str) -> str:
    """It goes into accounting records, which are split at white space."""
    if text.split() != [text] or not text.isprintable() or len(text) > input_limits.PATH_BYTES:
        raise ValueError(f"{text[:200]!r} is empty, too long, or has white space or controls")
    return text


def _script(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} is not an absolute path")
    _word(text.replace(" ", "_"))
    return text


_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "nodes": _checked_by(node_spec.parse_nodes),
    "select": _checked_by(node_spec.parse_select),
    "place": _checked_by(node_spec.parse_place),
    **dict.fromkeys(("ncpus", "procs"), lambda text: str(node_spec.parse_count(text))),
    **dict.fromkeys(("gpus", "ngpus"), _gpus),
    "tpn": _checked_by(_tasks_per_node),
    "nmatchpolicy": _node_matching,
    **dict.fromkeys(SIZES, units.normalize_size),
    **dict.fromkeys(TIMES, _duration),
    **{name: _checked_by(parse) for name, parse in node_choices.PARSERS.items()},
    "naccesspolicy": _sharing,
    **dict.fromkeys(("gres", "software"), _checked_by(parse_counted)),
    **dict.fromkeys(("advres", "qos", "other", *HINTS), _word),
    "nice": _nice,
    "login_shell": lambda text: attribute_types.one_of(LoginShell)(text).value,
    "signal": _checked_by(signals.parse_warning),
    **dict.fromkeys(("prologue", "epilogue"), _script),
}


def normalized(asked: dict[str, str], declared: Collection[str] = ()) -> dict[str, str]:
    named = {canonical(name, declared): text for name, text in asked.items()}
    return {name: normalize(name, text, declared=declared) for name, text in named.items()}


def canonical(name: str, declared: Collection[str]) -> str:
    return name if is_sites_own(name, declared) else SYNONYMS.get(name, name)


def is_sites_own(name: str, declared: Collection[str]) -> bool:
    return name in declared and name in _OPEN_TO_SITES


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
        return (_word if is_sites_own(name, declared) else _NORMALIZERS.get(name, _word))(text)
    except ValueError as error:
        if name in ("nodes", "select"):
            raise errors.refusal(errors.BAD_SYNTAX, f"in {name}={text[:200]}, {error}") from None
        detail = f"for {attribute}.{name}"
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=detail) from None


def with_defaults(
    asked: dict[str, str], *defaults: dict[str, str], declared: Collection[str] = ()
) -> dict[str, str]:
    """Fills the gaps in normalized resources, from the first defaults that can."""
    resources = dict(asked)
    sizes = SIZING if "tpn" in declared else (*SIZING, "tpn")
    for layer in defaults:
        settled = set(sizes) if resources.keys() & sizes else _outranked_sizes(layer)
        # A default mem must not add to what a job asked for by slot, nor the reverse.
        if names_chunk_memory(resources) or resources.keys() & {"mem", "pmem"}:
            settled |= {"mem", "pmem"}
        if "gpus=" in _chunk_text(resources) or resources.keys() & {"gpus", "ngpus"}:
            settled |= {"gpus", "ngpus"}
        for name, value in layer.items():
            if name not in settled:
                resources.setdefault(name, value)
    return resources


def names_chunk_memory(resources: dict[str, str]) -> bool:
    return "mem=" in _chunk_text(resources)


def _chunk_text(resources: dict[str, str]) -> str:
    return resources.get("select", "") + resources.get("nodes", "")


def _outranked_sizes(defaults: dict[str, str]) -> set[str]:
    """Sites often set several default sizes, which are not meant to add up. The largest counts."""
    given = [name for name in SIZING if name in defaults]
    if len(given) < 2:
        return set()
    pieces = {name: _chunks({name: defaults[name]}) for name in given}
    largest = max(given, key=lambda name: ResourceRequest(pieces[name]).slots)
    kept = {largest}
    if largest == "ncpus" and "nodes" in given and ResourceRequest(pieces["nodes"]).slots == 1:
        kept.add("nodes")  # It may name a property.
    return set(given) - kept


def completed(resources: dict[str, str], declared: Collection[str] = ()) -> dict[str, str]:
    """With the size that every job has at least, and the count of its nodes."""
    for name in (resources.keys() & _OPEN_TO_SITES & _NORMALIZERS.keys()).difference(declared):
        normalize(name, resources[name])  # It may have been the site's own when it was given.
    per_node = None if "tpn" in declared else resources.get("tpn")
    least = {"procs": str(_tasks_per_node(per_node))} if per_node else {"nodes": "1"}
    resources = dict(resources) if resources.keys() & SIZING else resources | least
    if per_node:
        resources["nodect"] = str(sum(chunk.count for chunk in _laid_out(resources)))
    elif "nodes" in resources or "select" in resources:
        resources["nodect"] = str(sum(chunk.count for chunk in _named_chunks(resources)))
    return resources


def to_request(
    listed: dict[str, str], *, exclusive: bool = False, declared: Collection[str] = ()
) -> ResourceRequest:
    """What normalized resources ask for. As in TORQUE, a limit of 0 is no limit."""
    resources = {name: text for name, text in listed.items() if not is_sites_own(name, declared)}

    def size(name: str) -> int:
        return units.parse_size(resources[name]) if name in resources else 0

    def seconds(name: str) -> int:
        return units.parse_duration(resources[name]) if name in resources else 0

    def for_all_slots(name: str) -> int:
        if (total := size(name) * ResourceRequest(pieces).slots) >= 2**63:
            detail = f"for Resource_List.{name}"
            raise errors.refusal(errors.BAD_VALUE, "it is too large", detail=detail)
        return total

    pieces = _with_gpus(_laid_out(resources), resources)
    # As in TORQUE, of a total and an amount for each slot, the larger holds.
    memory_bytes = max(size("mem"), for_all_slots("pmem"))
    virtual_bytes = size("vmem") and max(size("vmem"), for_all_slots("pvmem"))
    pieces = tuple(_with_least_memory(chunk, size("pmem")) for chunk in pieces)
    if "place" in resources or "select" in resources:
        place = node_spec.parse_place(resources.get("place", "free"))
        if "place" in resources or not _is_spread(resources):
            pieces = _arranged(pieces, place.arrangement)
        exclusive = exclusive or place.exclusive
    among, avoided = node_choices.choices_in(resources)
    if node_choices.wants_like_nodes(resources) and sum(chunk.count for chunk in pieces) > 1:
        cause = "a job on several nodes cannot leave open which property they share; name one"
        raise errors.refusal(errors.BAD_VALUE, cause, detail="for Resource_List.nodeset")
    if len({chunk.without for chunk in pieces}) == 1 and pieces[0].without:
        avoided += pieces[0].without
        pieces = tuple(replace(chunk, without=()) for chunk in pieces)
    return ResourceRequest(
        pieces,
        memory_bytes=memory_bytes,
        walltime_s=seconds("walltime"),
        exclusive=exclusive or _SHARING[resources.get("naccesspolicy", "shared")],
        ceilings=ProcessLimits(
            seconds("cput"), virtual_bytes, seconds("pcput"), size("pvmem"), size("file")
        ),
        among=tuple(among),
        avoided=tuple(avoided),
        counted=tuple(it for it in _counted(resources).items() if it[0] not in _GPU_NAMES),
        spread=_is_spread(resources),
        single_user=resources.get("naccesspolicy") == "singleuser",
    )


def _is_spread(resources: dict[str, str]) -> bool:
    exact_tasks = "tpn" in resources and not resources["tpn"].endswith("+")
    return exact_tasks or "nmatchpolicy" in resources or "scatter" in resources.get("place", "")


def _with_least_memory(chunk: Chunk, slot_bytes: int) -> Chunk:
    if 0 < chunk.memory_bytes < slot_bytes * chunk.slots:
        return replace(chunk, memory_bytes=slot_bytes * chunk.slots)
    return chunk


def _laid_out(resources: dict[str, str]) -> tuple[Chunk, ...]:
    """As in Maui and Moab, `tpn` adds no slots. It says how many of them go on each node."""
    pieces = _chunks(resources)
    if "tpn" not in resources:
        if resources.get("naccesspolicy") == "singletask":
            return tuple(replace(chunk, scattered=True) for chunk in pieces)
        return pieces
    per_node, exact = _tasks_per_node(resources["tpn"]), not resources["tpn"].endswith("+")
    if all(chunk.slots == per_node for chunk in pieces):
        return tuple(replace(chunk, scattered=exact) for chunk in pieces)
    first, slots = pieces[0], ResourceRequest(pieces).slots
    if len(pieces) > 1 or first.gpus or first.memory_bytes or "select" in resources:
        raise _mixed("nodes", "tpn", "they disagree; ask for nodes=N:ppn=N")
    if slots < per_node:
        cause = f"tpn={per_node} is more than all {slots} of its slots; ask for nodes=N:ppn=N"
        raise errors.refusal(errors.BAD_VALUE, cause, detail="for Resource_List.tpn")
    count, rest = divmod(slots, per_node)
    full = replace(first, count=count, slots=per_node, scattered=exact)
    return (full, replace(full, count=1, slots=rest)) if rest else (full,)


def _named_chunks(resources: dict[str, str]) -> tuple[Chunk, ...]:
    if "select" in resources:
        return node_spec.parse_select(resources["select"])
    return node_spec.parse_nodes(resources["nodes"]) if "nodes" in resources else ()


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
    gpus, names = node_spec.parse_gpus(resources.get("gpus") or resources.get("ngpus") or "0")
    gpus = gpus or max(_counted(resources).get(name, 0) for name in _GPU_NAMES)
    if not gpus:
        return pieces
    if "procs" in resources and "tpn" not in resources and ResourceRequest(pieces).slots > 1:
        raise _mixed("procs", "gpus", "ask for nodes=N:ppn=N:gpus=N")
    return tuple(
        replace(chunk, gpus=chunk.gpus or gpus, names=(*chunk.names, *names)) for chunk in pieces
    )


def _arranged(pieces: tuple[Chunk, ...], arrangement: str) -> tuple[Chunk, ...]:
    if arrangement != "pack":
        return tuple(replace(chunk, scattered=arrangement == "scatter") for chunk in pieces)
    whole = ResourceRequest(pieces).as_one_chunk()
    if max(whole.slots, whole.gpus, whole.memory_bytes, whole.ranks or 0) >= 2**63:
        raise errors.refusal(errors.BAD_VALUE, "it is too large", detail="for Resource_List.place")
    return (whole,)


def _mixed(first: str, second: str, cause: str) -> errors.PbsError:
    return errors.PbsError(_MIXED, f"Jobs may not mix -l {first} with -l {second}", cause)
