"""TORQUE's error texts and exit codes, which programs parse."""

USAGE = 2  # The exit code for a command that is used wrongly.

# Each kind of error is an exit code and a text. The server's codes are PBS's modulo 256.
BAD_SYNTAX = (27, "Command syntax invalid MSG=Invalid Syntax")
UNREACHABLE = (111, "cannot connect to server")
UNKNOWN_JOB = (153, "Unknown Job Id Error")
UNKNOWN_ATTRIBUTE = (154, "Undefined attribute  MSG=detected presence of an unknown attribute")
READ_ONLY = (155, "Cannot set attribute, read only or insufficient permission ")
BAD_REQUEST = (156, "Invalid request")
UNAUTHORIZED = (159, "Unauthorized Request ")
BAD_TOKEN = (173, "Invalid credential")
BAD_HOST = (162, "Access from host not allowed, or unknown host")
SYSTEM = (164, "System error occurred")
BAD_SIGNAL = (167, "Unknown/illegal signal name")
BAD_VALUE = (168, "Illegal attribute or resource value")
RUNNING = (169, "Cannot modify attribute while job running ")
BAD_STATE = (170, "Request invalid for state of job")
UNKNOWN_QUEUE = (172, "Unknown queue")
QUEUE_DISABLED = (175, "Queue is not enabled")
QUEUE_DENIED = (176, "Access to queue is denied")
BAD_USER = (177, "Bad UID for job execution")
NOT_SUPPORTED = (183, "No support for requested service")
QUEUE_EXISTS = (179, "Queue already exists")
QUEUE_BUSY = (181, "Cannot delete busy queue")
UNKNOWN_RESOURCE = (189, "Unknown resource type ")
OVER_LIMITS = (190, "Job exceeds queue resource limits")
NO_DEFAULT_QUEUE = (191, "No default queue specified")
NOT_RERUNNABLE = (192, "job is not rerunnable")
NO_ROUTE = (193, "Job rejected by all possible destinations")
TEMPORARILY_UNAVAILABLE = (198, "Resource temporarily unavailable")
BAD_GROUP = (199, "Bad GID for job execution")
QUEUE_FULL = (200, "Maximum number of jobs already in queue")
BAD_DEPENDENCY = (208, "Invalid Job Dependency")
UNKNOWN_NODE = (216, "Unknown node ")
NODE_EXISTS = (225, "Node name already exists")
USERS_QUEUE_FULL = (228, "Maximum number of jobs already in queue for user")
BAD_ARRAY = (235, "Bad Job Array Request")
NOTHING_TO_RERUN = (1, "nothing to rerun")
BAD_JOB_ID = (1, "illegally formed job identifier")


class PbsError(Exception):
    """A refusal: TORQUE's `text` and exit `code`, and the `cause` in plain words.

    When a job is refused for one of its options, `field` names that option.
    """

    def __init__(self, code: int, text: str, cause: str = "", field: str = "") -> None:
        super().__init__(f"{text}: {cause}" if cause else text)
        self.code = code
        self.text = text
        self.cause = cause
        self.field = field

    def __reduce__(self) -> tuple[object, ...]:
        """Lets the error come back from a pool's worker, whatever a subclass's arguments are."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class UsageError(PbsError):
    """A command or a call was used wrongly."""

    def __init__(self, text: str, cause: str = "", field: str = "") -> None:
        super().__init__(USAGE, text, cause, field)


def refusal(kind: tuple[int, str], cause: str = "", *, detail: str = "") -> PbsError:
    """Returns an error of one of the kinds above. `detail` is what TORQUE appends to its text."""
    code, text = kind
    return PbsError(code, f"{text} {detail}" if detail else text, cause)


def illegal(flag: str, cause: str, field: str = "") -> UsageError:
    """Returns the error for a flag's bad value."""
    return UsageError(f"illegal -{flag} value", cause, field)
