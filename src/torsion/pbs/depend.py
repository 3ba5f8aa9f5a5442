"""The value of `-W depend=`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from torsion.model.job import Condition
from torsion.pbs import errors, input_limits
from torsion.pbs.array_spec import parse_indices
from torsion.pbs.escaping import is_number
from torsion.pbs.ids import JobRef, parse_id, split_range

_AFTER = {condition.value: condition for condition in Condition}
_BEFORE = {name.replace("after", "before"): condition for name, condition in _AFTER.items()}
_AFTER |= {f"{name}array": condition for name, condition in _AFTER.items()}
_AFTER["afterstartarray"] = _AFTER.pop("afterarray")
_INDICES_OR_MARK = re.compile(r"\[[0-9,:-]*\]|[,:]")
_COUNTED = re.compile(r"([0-9]+\[\].*?)\[([0-9]{1,15})\](.*)")


class DependTerm(NamedTuple):
    condition: Condition
    job: JobRef
    needed: int = 0  # Of an array's elements; 0 for all.


class Depend(NamedTuple):
    after: tuple[DependTerm, ...]
    before: tuple[DependTerm, ...]  # Each of these jobs is to await this one, on that condition.
    on: int  # How many jobs will name this one in a `before`.


# A request is read once for the records that it needs and once more, and may be long.
@lru_cache(maxsize=1)
def parse_depend(text: str, server: str) -> Depend:
    """Reads `afterok:1:2,afterokarray:3[][5],beforeany:4,on:2`. Any form suits any job."""
    after: list[DependTerm] = []
    before: list[DependTerm] = []
    on = 0
    for clause in _split(text, ","):
        name, *ids = (part.strip() for part in _split(clause, ":"))
        name = name.lower()
        if name == "on":
            if len(ids) != 1 or not is_number(ids[0]):
                raise _illegal(clause, "on takes a count, such as on:2")
            on += int(ids[0])
        elif name not in _AFTER and name not in _BEFORE:
            raise _illegal(clause, f"the types are {', '.join((*_AFTER, *_BEFORE, 'on'))}")
        elif not ids or not all(ids):
            raise _illegal(clause, "a job id is missing")
        else:
            condition, terms = (_AFTER[name], after) if name in _AFTER else (_BEFORE[name], before)
            found = chain.from_iterable(_terms(clause, condition, it, server) for it in ids)
            terms += islice(found, input_limits.DEPENDENCIES + 1)
        if max(on, len(after) + len(before)) > input_limits.DEPENDENCIES:
            cause = f"a job can depend on at most {input_limits.DEPENDENCIES} others"
            raise errors.refusal(errors.BAD_DEPENDENCY, cause)
    return Depend(tuple(dict.fromkeys(after)), tuple(dict.fromkeys(before)), on)


def _split(text: str, mark: str) -> Iterator[str]:
    """At each such mark that is not among indices, as in `12[1,3-9:2]`."""
    start = 0
    for found in _INDICES_OR_MARK.finditer(text):
        if found[0] == mark:
            yield text[start : found.start()]
            start = found.end()
    yield text[start:]


def _terms(clause: str, condition: Condition, text: str, server: str) -> Iterator[DependTerm]:
    counted = _COUNTED.fullmatch(text)
    job_id, indices = split_range(counted[1] + counted[3] if counted else text)
    try:
        job = parse_id(job_id, server)
        elements = [] if indices is None else parse_indices(indices)
    except errors.PbsError as error:
        if error.code == errors.UNKNOWN_JOB[0]:
            raise errors.refusal(errors.BAD_DEPENDENCY, f"{text}: {error}") from None
        raise _illegal(clause, f"{text!r} is not a job id") from None
    if indices is None:
        yield DependTerm(condition, job, int(counted[2]) if counted else 0)
    for element in chain.from_iterable(elements):
        yield DependTerm(condition, job._replace(element=element))


def _illegal(clause: str, cause: str) -> errors.UsageError:
    return errors.UsageError(f"illegal -W dependency value: '{clause[:200]}'", cause)
