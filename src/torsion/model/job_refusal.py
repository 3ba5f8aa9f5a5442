"""The typed errors and warnings with which the rules answer a request to submit or modify a job.

They name a field of the request, and never a command's flag. Each dialect puts them into its own
words; `torsion.pbs.refusals` does so for TORQUE's.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

RESOURCE_PREFIX = "resources."


class Reason(Enum):
    """Why a job is refused. A comment lists the `facts` that come with the reason."""

    # The request itself is at fault.
    INVALID_VALUE = auto()
    TOO_LARGE = auto()
    INTERACTIVE_ARRAY = auto()
    PATH_IS_A_STREAM = auto()
    HOME_DIRECTORY_UNKNOWN = auto()
    INVALID_ARRAY = auto()
    ARRAY_TOO_LARGE = auto()  # limit
    SLOT_LIMIT_TOO_HIGH = auto()  # limit
    INVALID_DEPENDENCY = auto()
    UNKNOWN_RESOURCE = auto()  # resource
    INVALID_RESOURCE = auto()  # resource
    INVALID_CHUNKS = auto()
    CONFLICTING_RESOURCES = auto()  # first, second
    INVALID_SWEEP = auto()
    NOTHING_TO_RERUN = auto()

    # The caller may not do this.
    USER_BARRED = auto()
    NOT_PERMITTED = auto()
    GROUP_NOT_PERMITTED = auto()
    NOT_IN_GROUP = auto()  # user, group
    JOB_IS_RUNNING = auto()

    # No queue takes the job.
    NO_DEFAULT_QUEUE = auto()
    UNKNOWN_QUEUE = auto()
    OTHER_SERVER = auto()
    NO_ROUTE = auto()  # refusals, which has each destination's own refusal
    OUTSIDE_BOUNDS = auto()  # resource, side
    AGAINST_POLICY = auto()
    NO_SUITABLE_NODES = auto()
    USER_LIMIT_ON_SERVER = auto()  # user

    # One queue does not take the job. Each of these also has user, host and queue.
    QUEUE_DISABLED = auto()
    ROUTED_JOBS_ONLY = auto()
    HOST_NOT_ADMITTED = auto()
    USER_NOT_ADMITTED = auto()  # credential, which is "user" or "group"
    JOB_TYPE_NOT_ADMITTED = auto()  # job_type
    QUEUE_FULL = auto()
    USER_LIMIT_IN_QUEUE = auto()


class JobRefused(Exception):
    """The rules refuse to submit or modify a job, and have changed nothing.

    `field` is the request's field that is at fault, or empty if no single field is. `cause` is a
    plain explanation. A `temporary` refusal may be lifted by time alone.
    """

    def __init__(
        self, reason: Reason, field: str, cause: str, *, temporary: bool = False, **facts: Any
    ) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.reason = reason
        self.field = field
        self.cause = cause
        self.temporary = temporary
        self.facts = facts


class JobWarning(NamedTuple):
    """Something that the user should know about a request that was accepted."""

    text: str  # With a `field`, it starts with `{field}`, where a dialect puts its own name for it.
    field: str = ""


def invalid_value(field: str, cause: str) -> JobRefused:
    return JobRefused(Reason.INVALID_VALUE, field, cause)


def resource_field(name: str) -> str:
    """Returns the field for one resource. `name` is the one in queues' settings, such as `mem`."""
    return RESOURCE_PREFIX + name
