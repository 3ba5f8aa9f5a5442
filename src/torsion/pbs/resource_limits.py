"""A queue's `resources_max` and `resources_min`, and how a job measures up to them."""

from collections.abc import Callable, Collection

from torsion.model.resource_request import ResourceRequest
from torsion.pbs import errors, node_spec, resources, units

_Measure = Callable[[ResourceRequest, dict[str, str]], int]


def _pieces(request: ResourceRequest, listed: dict[str, str]) -> int:
    """With `procs` the number of nodes is not the job's choice, so it counts as one."""
    return int(listed.get("nodect", 1))


def _cores(request: ResourceRequest, listed: dict[str, str]) -> int:
    """PBS Pro's ncpus is the job's total, and TORQUE's is for one node."""
    return request.slots if "select" in listed else max(chunk.slots for chunk in request.chunks)


def _memory(request: ResourceRequest, listed: dict[str, str]) -> int:
    return max(request.memory_bytes, sum(it.count * it.memory_bytes for it in request.chunks))


_COUNTS: dict[str, _Measure] = {
    **dict.fromkeys(("nodect", "nodes"), _pieces),
    "ncpus": _cores,
    **dict.fromkeys(("procs", "procct"), lambda request, _: request.slots),
    **dict.fromkeys(("gpus", "ngpus"), lambda request, _: request.gpus),
    "nice": lambda _, listed: int(listed.get("nice", 0)),
}
_ALWAYS_COUNTED = ("procct", "gpus", "ngpus")
_MEMORY = ("mem", "pmem")


def normalize(name: str, text: str, attribute: str) -> str:
    if name in (*resources.SIZES, *resources.TIMES, "nodes"):
        return resources.normalize(name, text, attribute)
    if name not in _COUNTS:
        known = ", ".join((*_COUNTS, *resources.SIZES, *resources.TIMES))
        cause = f"the resources that can be bounded are {known}"
        raise errors.refusal(errors.UNKNOWN_RESOURCE, cause, detail=f"{attribute}.{name}")
    try:
        return str(node_spec.parse_optional_count(text))
    except ValueError as error:
        detail = f"for {attribute}.{name}"
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=detail) from None


def as_defaults(maxima: dict[str, str]) -> dict[str, str]:
    """A job that names no limit would have none, so it gets the most that it may.

    Memory is reserved as well as limited, so that would give each small job a whole node.
    """
    return {name: text for name, text in maxima.items() if name not in (*_COUNTS, *_MEMORY)}


def within(defaults: dict[str, str], maxima: dict[str, str]) -> dict[str, str]:
    """These defaults, with each time and size cut down to its maximum."""
    cut = {}
    for name in defaults.keys() & maxima.keys() - _COUNTS.keys():
        parse = units.parse_size if name in resources.SIZES else units.parse_duration
        if (most := parse(maxima[name])) and not 0 < parse(defaults[name]) <= most:
            cut[name] = maxima[name]
    return defaults | cut


def applicable_minima(
    minima: dict[str, str], listed: dict[str, str], defaulted: Collection[str], *, routed: bool
) -> dict[str, str]:
    """As in TORQUE, a minimum holds only for a resource that the job names.

    A job that is being routed is also measured by its defaults, or one that names nothing would
    end in the queue for the largest jobs.
    """
    named = {name for name in listed if name not in defaulted}
    sized = named.intersection((*resources.SIZING, "tpn"))
    if "select" in sized or (routed and not sized):
        named.update(("ncpus", "procs", "nodes", "nodect"))
    elif sized & {"nodes", "tpn"}:
        named.update(("nodes", "nodect"))
    if resources.names_chunk_memory(listed):
        named.add("mem")
    if routed:
        named.update(listed.keys() - _COUNTS.keys())
    return {name: text for name, text in minima.items() if name in (*named, *_ALWAYS_COUNTED)}


def check(
    request: ResourceRequest, listed: dict[str, str], bounds: dict[str, str], side: str
) -> None:
    """`side` is "max" or "min". A limit of 0 is none, in a job and in a bound."""
    for name, text in bounds.items():
        for asked, bound, show in _comparisons(name, text, request, listed):
            unlimited = name not in _COUNTS and not asked
            if (unlimited or asked > bound) if side == "max" else (asked < bound and not unlimited):
                wish = f"no limit on {name}" if unlimited else f"{name} {show(asked)}"
                cause = f"it asks for {wish}, and resources_{side}.{name} is {text}"
                detail = f"MSG=cannot satisfy queue {side} {name} requirement"
                raise errors.refusal(errors.OVER_LIMITS, cause, detail=detail)


def _comparisons(
    name: str, text: str, request: ResourceRequest, listed: dict[str, str]
) -> list[tuple[int, int, Callable[[int], str]]]:
    if name == "nodes":
        bound = ResourceRequest(node_spec.parse_nodes(text))
        nodes = (_pieces(request, listed), sum(chunk.count for chunk in bound.chunks), str)
        slots = (request.slots, bound.slots, lambda count: f"with {count} slots")
        return [nodes, slots] if "ppn=" in text else [nodes]
    if name in _COUNTS:
        return [(_COUNTS[name](request, listed), int(text), str)]
    parse = units.parse_size if name in resources.SIZES else units.parse_duration
    show = units.format_size if name in resources.SIZES else units.format_duration
    if name == "mem":
        asked = _memory(request, listed)
    elif name == "pmem":
        asked = _memory(request, listed) // request.slots
    else:
        asked = parse(listed.get(name, "0"))
    return [(asked, parse(text), show)] if parse(text) and (asked or name in listed) else []
