"""The value of `-W depend=`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice

from torsion.model.job import Condition
from torsion.model.job_request import Dependencies, DependencyTerm
from torsion.pbs import errors, input_limits
from torsion.pbs.array_spec import parse_indices
from torsion.pbs.escaping import is_number
from torsion.pbs.ids import parse_id, split_range

_AFTER = {
    "after": Condition.STARTED,
    "afterok": Condition.SUCCEEDED,
    "afternotok": Condition.FAILED,
    "afterany": Condition.ENDED,
    "aftercorr": Condition.NAMESAKE_SUCCEEDED,
    "afterokarray": Condition.SUCCEEDED,
    "afternotokarray": Condition.FAILED,
    "afteranyarray": Condition.ENDED,
    "afterstartarray": Condition.STARTED,
}
_BEFORE = {
    "before": Condition.STARTED,
    "beforeok": Condition.SUCCEEDED,
    "beforenotok": Condition.FAILED,
    "beforeany": Condition.ENDED,
}
_INDICES_OR_SEPARATOR = re.compile(r"\[[0-9,:-]*\]|[,:]")
# In `12[][5]`, five of the array's elements must meet the condition.
_ID_WITH_COUNT = re.compile(r"([0-9]+\[\].*?)\[([0-9]{1,15})\](.*)")


# The text may be long, and it is read twice: first to find the records that the request needs.
@lru_cache(maxsize=1)
def parse_depend(text: str, server: str) -> Dependencies:
    """Reads `afterok:1:2,afterokarray:3[][5],beforeany:4,on:2,afterok:5?afterany:6`.

    Every type of dependency can be used with plain jobs and with arrays.
    """
    after: list[DependencyTerm] = []
    before: list[DependencyTerm] = []
    expected = 0
    for position, clause in enumerate(_split(text, ","), 1):
        name, ids = _type_and_ids(clause)
        if "?" in clause:
            after += _alternatives(clause, position, server)
        elif name == "on":
            if len(ids) != 1 or not is_number(ids[0]):
                raise _illegal(clause, "on takes a count, such as on:2")
            expected += int(ids[0])
        elif name in _AFTER:
            after += _terms_of_clause(clause, _AFTER[name], ids, server)
        elif name in _BEFORE:
            before += _terms_of_clause(clause, _BEFORE[name], ids, server)
        else:
            raise _illegal(clause, f"the types are {', '.join((*_AFTER, *_BEFORE, 'on'))}")
        if max(expected, len(after) + len(before)) > input_limits.DEPENDENCIES:
            cause = f"a job can depend on at most {input_limits.DEPENDENCIES} others"
            raise errors.refusal(errors.BAD_DEPENDENCY, cause)
    return Dependencies(tuple(dict.fromkeys(after)), tuple(dict.fromkeys(before)), expected)


def _split(text: str, separator: str) -> Iterator[str]:
    """Splits at each separator that is outside brackets, which may hold `12[1,3-9:2]`."""
    start = 0
    for found in _INDICES_OR_SEPARATOR.finditer(text):
        if found[0] == separator:
            yield text[start : found.start()]
            start = found.end()
    yield text[start:]


def _type_and_ids(clause: str) -> tuple[str, list[str]]:
    name, *ids = (part.strip() for part in _split(clause, ":"))
    return name.lower(), ids


def _alternatives(clause: str, choice: int, server: str) -> list[DependencyTerm]:
    """Reads `afterok:1:2?afterany:3`. As in Slurm, any one of the three ids is enough."""
    terms: list[DependencyTerm] = []
    for alternative in clause.split("?"):
        name, ids = _type_and_ids(alternative)
        if name not in _AFTER:
            raise _illegal(clause, f"each side of a ? starts with one of {', '.join(_AFTER)}")
        if any(split_range(text)[1] for text in ids):
            raise _illegal(clause, "a range of elements cannot be one of several alternatives")
        terms += _terms_of_clause(clause, _AFTER[name], ids, server)
        if len(terms) > input_limits.ALTERNATIVES:
            raise _illegal(clause, f"it has more than {input_limits.ALTERNATIVES} alternatives")
    return [term._replace(choice=choice) for term in terms]


def _terms_of_clause(
    clause: str, condition: Condition, ids: list[str], server: str
) -> Iterator[DependencyTerm]:
    """Stops just beyond the limit, because a range of elements may be huge."""
    if not ids or not all(ids):
        raise _illegal(clause, "a job id is missing")
    terms = chain.from_iterable(_terms_of_id(clause, condition, text, server) for text in ids)
    return islice(terms, input_limits.DEPENDENCIES + 1)


def _terms_of_id(
    clause: str, condition: Condition, text: str, server: str
) -> Iterator[DependencyTerm]:
    with_count = _ID_WITH_COUNT.fullmatch(text)
    job_id, indices = split_range(with_count[1] + with_count[3] if with_count else text)
    try:
        job = parse_id(job_id, server)
        elements = [] if indices is None else parse_indices(indices)
    except errors.PbsError as error:
        if error.code == errors.UNKNOWN_JOB[0]:
            raise errors.refusal(errors.BAD_DEPENDENCY, f"{text}: {error}") from None
        raise _illegal(clause, f"{text!r} is not a job id") from None
    if indices is None:
        needed = int(with_count[2]) if with_count else 0
        yield DependencyTerm(condition, job.number, job.element, job.bracketed, needed)
    for element in chain.from_iterable(elements):
        yield DependencyTerm(condition, job.number, element, job.bracketed)


def _illegal(clause: str, cause: str) -> errors.UsageError:
    return errors.UsageError(f"illegal -W dependency value: '{clause[:200]}'", cause)
