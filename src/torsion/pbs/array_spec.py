"""The indices of an array: `1-100`, `1,3,7-9`, `1-50:2`, `1-100%10` and Moab's `[1-100]`."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from torsion.pbs import errors, input_limits
from torsion.pbs.escaping import is_number

if TYPE_CHECKING:
    from torsion.model.job_array import JobArray
    from torsion.model.job_request import ArrayRequest
    from torsion.model.ranges import Ranges

_RANGE = re.compile(r"([0-9]{1,15})(?:-([0-9]{1,15})(?::([0-9]{1,15}))?)?")


def parse_array(text: str) -> tuple[list[range], int | None]:
    """Returns the indices, and how many elements may run at once."""
    indices, percent, limit = text.partition("%")
    if indices.startswith("[") and indices.endswith("]"):
        indices = indices[1:-1]
    return parse_indices(indices), parse_limit(limit) if percent else None


def format_array(array: "ArrayRequest") -> str:
    """Returns the text that a job's record keeps."""
    if array.spelling:
        return array.spelling
    indices = ",".join(map(_format_range, array.indices))
    return f"{indices}%{array.limit}" if array.limit else indices


def format_indices(array: "JobArray", positions: "Ranges", max_ranges: int) -> str:
    """Returns the indices at some positions, such as `1-5,9`. A longer list ends in `,...`."""
    ranges = (
        range(array.index(start), array.index(stop - 1) + 1, array.step)
        for start, stop in positions.spans()
    )
    return format_ranges(ranges, max_ranges)


def format_indices_and_limit(array: "JobArray", max_ranges: int) -> str:
    """Returns all of an array's indices and its limit, as for -t."""
    indices = format_indices(array, array.every, max_ranges)
    return f"{indices}%{array.limit}" if array.limit and indices else indices


def format_ranges(ranges: Iterable[range], max_ranges: int) -> str:
    texts = list(map(_format_range, islice(ranges, max_ranges + 1)))
    texts[max_ranges:] = ["..."] if len(texts) > max_ranges else []
    return ",".join(texts)


def parse_limit(text: str) -> int:
    if not is_number(text) or not int(text):
        raise errors.refusal(errors.BAD_ARRAY, f"the limit {text!r} is not a number above 0")
    return int(text)


def parse_indices(text: str) -> list[range]:
    return [_parse_range(part.strip()) for part in text.split(",")]


def _format_range(indices: range) -> str:
    if len(indices) == 1:
        return str(indices.start)
    text = f"{indices.start}-{indices[-1]}"
    return text if indices.step == 1 else f"{text}:{indices.step}"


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
