"""A queue's `resources_max` and `resources_min`, and how a job measures up to them."""

from collections.abc import Callable

from torsion.model.request import Request
from torsion.pbs import chunks, errors, resources, units

_Measure = Callable[[Request, dict[str, str]], int]


def _pieces(request: Request, listed: dict[str, str]) -> int:
    """With `procs` the number of nodes is not the job's choice, so it counts as one."""
    return int(listed.get("nodect", 1))


def _cores(request: Request, listed: dict[str, str]) -> int:
    """PBS Pro's ncpus is the job's total, and TORQUE's is for one node."""
    return request.slots if "select" in listed else max(chunk.slots for chunk in request.chunks)


def _memory(request: Request, listed: dict[str, str]) -> int:
    return max(request.memory_bytes, sum(it.count * it.memory_bytes for it in request.chunks))


_COUNTS: dict[str, _Measure] = {
    **dict.fromkeys(("nodect", "nodes"), _pieces),
    "ncpus": _cores,
    **dict.fromkeys(("procs", "procct"), lambda request, _: request.slots),
    **dict.fromkeys(("gpus", "ngpus"), lambda request, _: request.gpus),
    "nice": lambda _, listed: int(listed.get("nice", 0)),
}


def normalize(name: str, text: str, attribute: str) -> str:
    if name in (*resources.SIZES, *resources.TIMES, "nodes"):
        return resources.normalize(name, text, attribute)
    if name not in _COUNTS:
        known = ", ".join((*_COUNTS, *resources.SIZES, *resources.TIMES))
        cause = f"the resources that can be bounded are {known}"
        raise errors.refusal(errors.UNKNOWN_RESOURCE, cause, detail=f"{attribute}.{name}")
    try:
        return str(chunks.parse_optional_count(text))
    except ValueError as error:
        detail = f"for {attribute}.{name}"
        raise errors.refusal(errors.BAD_VALUE, str(error), detail=detail) from None


def as_defaults(maxima: dict[str, str]) -> dict[str, str]:
    """A job that names no limit would have none, so it gets the most that it may."""
    return {name: text for name, text in maxima.items() if name not in _COUNTS}


def check(request: Request, listed: dict[str, str], bounds: dict[str, str], side: str) -> None:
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
    name: str, text: str, request: Request, listed: dict[str, str]
) -> list[tuple[int, int, Callable[[int], str]]]:
    if name == "nodes":
        bound = Request(chunks.parse_nodes(text))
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
