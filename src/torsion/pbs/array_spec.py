"""Array requests: `1-100`, `1,3,7-9`, `1-50:2`, `1-100%10` and Moab's `[1-100]`."""

import re

from torsion.pbs import errors, input_limits
from torsion.pbs.escaping import is_number

_RANGE = re.compile(r"([0-9]{1,15})(?:-([0-9]{1,15})(?::([0-9]{1,15}))?)?")


def parse_array(text: str) -> tuple[list[range], int | None]:
    """The indices, and how many elements may run at once."""
    indices, percent, limit = text.partition("%")
    if indices.startswith("[") and indices.endswith("]"):
        indices = indices[1:-1]
    return parse_indices(indices), parse_limit(limit) if percent else None


def parse_limit(text: str) -> int:
    if not is_number(text) or not int(text):
        raise errors.refusal(errors.BAD_ARRAY, f"the limit {text!r} is not a number above 0")
    return int(text)


def parse_indices(text: str) -> list[range]:
    return [_parse_range(part.strip()) for part in text.split(",")]


def _parse_range(text: str) -> range:
    match = _RANGE.fullmatch(text)
    if not match:
        raise errors.refusal(errors.BAD_ARRAY, f"{text!r} is not an index or a range such as 1-10")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise errors.refusal(errors.BAD_ARRAY, f"the range {text} runs backwards")
    if step == 0:
        raise errors.refusal(errors.BAD_ARRAY, f"the step in {text} is 0")
    if last > input_limits.ARRAY_INDEX:
        raise errors.refusal(errors.BAD_ARRAY, f"the highest index is {input_limits.ARRAY_INDEX}")
    return range(first, last + 1, step)
