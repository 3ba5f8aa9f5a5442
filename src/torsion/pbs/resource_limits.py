"""A queue's `resources_max` and `resources_min`, and whether a job is within them."""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from torsion.model.job_refusal import JobRefused, Reason, resource_field
from torsion.model.resource_request import ResourceRequest
from torsion.pbs import errors, node_spec, resource_defaults, resources, units

Side = Literal["max", "min"]


class _Comparison(NamedTuple):
    asked: int
    bound: int
    describe: Callable[[int], str]


def _count_nodes(request: ResourceRequest, listed: dict[str, str]) -> int:
    """With `procs` the number of nodes is not the job's choice, so it counts as one."""
    return int(listed.get("nodect", 1))


def _count_cores(request: ResourceRequest, listed: dict[str, str]) -> int:
    """PBS Pro's ncpus is the job's total, and TORQUE's is for one node."""
    return request.slots if "select" in listed else max(chunk.slots for chunk in request.chunks)


# The bounds that are plain numbers, each with the function that measures a job.
_COUNTS: dict[str, Callable[[ResourceRequest, dict[str, str]], int]] = {
    **dict.fromkeys(("nodect", "nodes"), _count_nodes),
    "ncpus": _count_cores,
    **dict.fromkeys(("procs", "procct"), lambda request, _: request.slots),
    **dict.fromkeys(("gpus", "ngpus"), lambda request, _: request.gpus),
    "nice": lambda _, listed: int(listed.get("nice", 0)),
}
_MINIMA_FOR_EVERY_JOB = ("procct", "gpus", "ngpus")
_NEVER_DEFAULTS = {*_COUNTS, "mem", "pmem"}


def normalize(name: str, text: str, attribute: str) -> str:
    """Checks a bound that an admin sets, and returns it as listings show it. Raises PbsError."""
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
    """Returns the maxima that serve as defaults, so that a job that names no limit still has one.

    Memory is left out. It is reserved as well as limited, so each small job would get a whole node.
    """
    return {name: text for name, text in maxima.items() if name not in _NEVER_DEFAULTS}


def within(defaults: dict[str, str], maxima: dict[str, str]) -> dict[str, str]:
    """Returns the defaults, with each time and size cut down to its maximum."""
    lowered = {}
    for name in defaults.keys() & maxima.keys() - _COUNTS.keys():
        parse = units.parse_size if name in resources.SIZES else units.parse_duration
        maximum = parse(maxima[name])
        if maximum and not 0 < parse(defaults[name]) <= maximum:
            lowered[name] = maxima[name]
    return defaults | lowered


def applicable_minima(
    minima: dict[str, str], listed: dict[str, str], defaulted: Collection[str], *, routed: bool
) -> dict[str, str]:
    """Returns the minima that hold for a job: as in TORQUE, those of the resources that it names.

    A job that is being routed is also measured by its defaults. Otherwise a job that names nothing
    would end in the queue for the largest jobs.
    """
    if not minima:
        return {}
    named = {name for name in listed if name not in defaulted}
    sizes = named.intersection((*resources.SIZING, "tpn"))
    if "select" in sizes or (routed and not sizes):
        named.update(("ncpus", "procs", "nodes", "nodect"))
    elif sizes & {"nodes", "tpn"}:
        named.update(("nodes", "nodect"))
    if resource_defaults.names_chunk_memory(listed):
        named.add("mem")
    if routed:
        named.update(listed.keys() - _COUNTS.keys())
    named.update(_MINIMA_FOR_EVERY_JOB)
    return {name: text for name, text in minima.items() if name in named}


def check(
    request: ResourceRequest, listed: dict[str, str], bounds: dict[str, str], side: Side
) -> None:
    """Raises JobRefused if the job is outside a bound. A size or time of 0 means no limit."""
    for name, text in bounds.items():
        for asked, bound, describe in _comparisons(name, text, request, listed):
            unlimited = name not in _COUNTS and not asked
            if side == "max":
                is_outside = unlimited or asked > bound
            else:
                is_outside = not unlimited and asked < bound
            if is_outside:
                wanted = f"no limit on {name}" if unlimited else f"{name} {describe(asked)}"
                cause = f"it asks for {wanted}, and resources_{side}.{name} is {text}"
                field = resource_field(name)
                raise JobRefused(Reason.OUTSIDE_BOUNDS, field, cause, resource=name, side=side)


def _comparisons(
    name: str, text: str, request: ResourceRequest, listed: dict[str, str]
) -> list[_Comparison]:
    """Returns what must be compared for the bound `name=text`."""
    if name == "nodes":
        bounding = ResourceRequest(node_spec.parse_nodes(text))
        node_count = sum(chunk.count for chunk in bounding.chunks)
        nodes = _Comparison(_count_nodes(request, listed), node_count, str)
        slots = _Comparison(request.slots, bounding.slots, lambda count: f"with {count} slots")
        return [nodes, slots] if "ppn=" in text else [nodes]
    if name in _COUNTS:
        return [_Comparison(_COUNTS[name](request, listed), int(text), str)]
    parse = units.parse_size if name in resources.SIZES else units.parse_duration
    describe = units.format_size if name in resources.SIZES else units.format_duration
    if name == "mem":
        asked = request.total_memory_bytes
    elif name == "pmem":
        asked = request.total_memory_bytes // request.slots
    else:
        asked = parse(listed.get(name, "0"))
    bound = parse(text)
    if bound and (asked or name in listed):
        return [_Comparison(asked, bound, describe)]
    return []
