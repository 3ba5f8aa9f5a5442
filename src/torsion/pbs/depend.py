"""The value of `-W depend=`."""

from torsion.model.job import Condition
from torsion.pbs import errors, limits
from torsion.pbs.ids import JobRef, parse_id

_CONDITIONS = {condition.value: condition for condition in Condition}
_CONDITIONS |= {f"{name}array": condition for name, condition in _CONDITIONS.items()}
_CONDITIONS["afterstartarray"] = _CONDITIONS.pop("afterarray")


def parse_depend(text: str, server: str) -> list[tuple[Condition, JobRef]]:
    """Reads `afterok:1:2,afterokarray:3[]`. Either form of a condition suits any job."""
    found: list[tuple[Condition, JobRef]] = []
    for clause in text.split(","):
        name, *ids = (part.strip() for part in clause.split(":"))
        if name not in _CONDITIONS:
            raise _illegal(clause, f"the types are {', '.join(_CONDITIONS)}")
        if not ids or not all(ids):
            raise _illegal(clause, "a job id is missing")
        for job_id in ids:
            try:
                found.append((_CONDITIONS[name], parse_id(job_id, server)))
            except errors.PbsError as error:
                if error.code == errors.UNKNOWN_JOB[0]:
                    raise errors.refusal(errors.BAD_DEPENDENCY, f"{job_id}: {error}") from None
                raise _illegal(clause, f"{job_id!r} is not a job id") from None
    if len(found) > limits.DEPENDENCIES:
        cause = f"a job can depend on at most {limits.DEPENDENCIES} others"
        raise errors.refusal(errors.BAD_DEPENDENCY, cause)
    return list(dict.fromkeys(found))


def _illegal(clause: str, cause: str) -> errors.UsageError:
    return errors.UsageError(f"illegal -W dependency value: '{clause}'", cause)
