"""The rules' typed refusals and warnings about a job, put into TORQUE's words and exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torsion.model.job_refusal import RESOURCE_PREFIX, JobRefused, JobWarning, Reason
from torsion.pbs import errors, qsub_option_table
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line


class _Wording(NamedTuple):
    """Templates, which may use the refusal's `cause` and facts, and those that `as_error` adds."""

    kind: tuple[int, str]  # The exit code and TORQUE's text.
    detail: str = ""  # What TORQUE appends to that text.
    cause: str = "{cause}"  # It is empty where TORQUE's text says everything.


_ILLEGAL = (errors.USAGE, "illegal -{flag} value")
_WHOSE = "user {user}@{host}, queue {queue}"
_NOT_FOUND = "MSG=requested queue not found"
_WORDINGS = {
    Reason.INVALID_VALUE: _Wording(_ILLEGAL),
    Reason.TOO_LARGE: _Wording(errors.BAD_REQUEST),
    Reason.INTERACTIVE_ARRAY: _Wording((errors.USAGE, "-I and -t do not go together"), cause=""),
    Reason.PATH_IS_A_STREAM: _Wording(_ILLEGAL, cause="{cause}; name a file, or use -j or -I"),
    Reason.HOME_DIRECTORY_UNKNOWN: _Wording(_ILLEGAL, cause="{cause}; use -o and -e"),
    Reason.INVALID_ARRAY: _Wording(errors.BAD_ARRAY),
    Reason.ARRAY_TOO_LARGE: _Wording(
        errors.BAD_ARRAY, "MSG=Requested array size too large, limit is {limit}", cause=""
    ),
    Reason.SLOT_LIMIT_TOO_HIGH: _Wording(
        errors.BAD_ARRAY, "MSG=Requested slot limit invalid, limit is {limit}", cause=""
    ),
    Reason.INVALID_DEPENDENCY: _Wording(errors.BAD_DEPENDENCY),
    Reason.UNKNOWN_RESOURCE: _Wording(errors.UNKNOWN_RESOURCE, "{resource_list}.{resource}"),
    Reason.INVALID_RESOURCE: _Wording(errors.BAD_VALUE, "for {resource_list}.{resource}"),
    Reason.INVALID_CHUNKS: _Wording(errors.BAD_SYNTAX),
    Reason.CONFLICTING_RESOURCES: _Wording((4, "Jobs may not mix -l {first} with -l {second}")),
    Reason.INVALID_SWEEP: _Wording(errors.BAD_REQUEST),
    Reason.NOTHING_TO_RERUN: _Wording(errors.NOTHING_TO_RERUN),
    Reason.USER_BARRED: _Wording(errors.BAD_USER),
    Reason.NOT_PERMITTED: _Wording(errors.UNAUTHORIZED),
    Reason.GROUP_NOT_PERMITTED: _Wording(errors.BAD_GROUP),
    Reason.NOT_IN_GROUP: _Wording(
        errors.BAD_GROUP,
        "MSG=user {user} is not a member of group {group} in server password file",
        cause="",
    ),
    Reason.JOB_IS_RUNNING: _Wording(errors.RUNNING, "{attribute}", cause=""),
    Reason.NO_DEFAULT_QUEUE: _Wording(errors.NO_DEFAULT_QUEUE, _NOT_FOUND, "name one with -q"),
    Reason.UNKNOWN_QUEUE: _Wording(errors.UNKNOWN_QUEUE, _NOT_FOUND),
    Reason.OTHER_SERVER: _Wording(errors.UNKNOWN_QUEUE),
    Reason.NO_ROUTE: _Wording(errors.NO_ROUTE),
    Reason.OUTSIDE_BOUNDS: _Wording(
        errors.OVER_LIMITS, "MSG=cannot satisfy queue {side} {resource} requirement"
    ),
    Reason.AGAINST_POLICY: _Wording(errors.OVER_LIMITS),
    Reason.NO_SUITABLE_NODES: _Wording(
        errors.OVER_LIMITS,
        "MSG=cannot locate feasible nodes (nodes file is empty, all systems are busy,"
        " or no nodes have the requested feature)",
    ),
    Reason.USER_LIMIT_ON_SERVER: _Wording(
        errors.USERS_QUEUE_FULL,
        "MSG=total number of current user's jobs exceeds the server limit: user {user}",
    ),
    Reason.QUEUE_DISABLED: _Wording(
        errors.QUEUE_DISABLED, f"MSG=queue is disabled: {_WHOSE}", cause=""
    ),
    Reason.ROUTED_JOBS_ONLY: _Wording(
        errors.QUEUE_DENIED, f"MSG=queue only allows jobs from routing queues: {_WHOSE}", cause=""
    ),
    Reason.HOST_NOT_ADMITTED: _Wording(
        errors.BAD_HOST, f"MSG=host ACL rejected the submitting host: {_WHOSE}, host {{host}}"
    ),
    Reason.USER_NOT_ADMITTED: _Wording(
        errors.UNAUTHORIZED, f"MSG={{credential}} ACL rejected the submitting user: {_WHOSE}"
    ),
    Reason.JOB_TYPE_NOT_ADMITTED: _Wording(
        errors.QUEUE_DENIED, f"MSG={{job_type}} job is not allowed for queue: {_WHOSE}"
    ),
    Reason.QUEUE_FULL: _Wording(
        errors.QUEUE_FULL, f"MSG=total number of jobs in queue exceeds the queue limit: {_WHOSE}"
    ),
    Reason.USER_LIMIT_IN_QUEUE: _Wording(
        errors.USERS_QUEUE_FULL,
        f"MSG=total number of current user's jobs exceeds the queue limit: {_WHOSE}",
    ),
}


def as_error(refusal: JobRefused, resource_list: str = "Resource_List") -> PbsError:
    """Returns what TORQUE would say. `resource_list` is the attribute that a resource is in."""
    wording = _WORDINGS[refusal.reason]
    values = {**refusal.facts, "cause": _cause_of(refusal), "resource_list": resource_list}
    if option := qsub_option_table.BY_FIELD.get(refusal.field.partition(".")[0]):
        values["flag"] = option.flag
        values["attribute"] = qsub_option_table.attribute_of(refusal.field)
    code, text = wording.kind
    text = text.format_map(values)
    if wording.detail:
        text += " " + one_line(wording.detail.format_map(values))
    return PbsError(code, text, wording.cause.format_map(values), field=refusal.field)


@contextmanager
def in_torque_words() -> Iterator[None]:
    """Raises a JobRefused from within the block again, as a PbsError."""
    try:
        yield
    except JobRefused as refusal:
        raise as_error(refusal) from None


def as_warning(warning: JobWarning) -> str:
    """Returns the warning's text, with qsub's flag in place of the field."""
    if not warning.field:
        return warning.text
    if warning.field.startswith(RESOURCE_PREFIX):
        option = f"-l {warning.field.removeprefix(RESOURCE_PREFIX)}"
    else:
        option = f"-{qsub_option_table.BY_FIELD[warning.field].flag}"
    return warning.text.replace("{field}", option, 1)


def _cause_of(refusal: JobRefused) -> str:
    """A routing queue's refusal quotes those of its destinations, which need TORQUE's words too."""
    causes = []
    for queue, of_destination in refusal.facts.get("refusals", {}).items():
        error = as_error(of_destination)
        causes.append(f"{queue}: {error.cause or error.text}")
    return "; ".join(causes) or refusal.cause
