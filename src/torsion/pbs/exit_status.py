"""The exit statuses that TORQUE gives to jobs which did not simply exit."""

SETUP_FAILED = -2
LOST = -4
OVER_MEMORY = -10
OVER_WALLTIME = -11
OVER_CPU_TIME = -12
OVER_SPOOL = -20  # Torsion's own status: the job's output was filling the node's spool.
CANNOT_EXECUTE = 126
NO_INTERPRETER = 127
SIGNAL_BASE = 128
HUNG_UP = 129
NO_SHELL = 254
DELETED = 271

# A run's end has this note if the run may not be over, whatever its status is.
UNKILLABLE_NOTE = "some of its processes could not be killed"


def calls_for_retry(status: int, note: str) -> bool:
    """Whether a run that ended in this way is followed by a retry, if its job has one left."""
    return status not in (0, DELETED) and UNKILLABLE_NOTE not in note


def from_exit_code(code: int) -> int:
    """Converts Python's exit code, which is negative for a signal, to what a shell would report."""
    return code if code >= 0 else SIGNAL_BASE - code


def as_exit_code(status: int | None) -> int:
    """Converts a job's status to a code that a process can exit with. Only success becomes 0."""
    if status == 0:
        return 0
    return (status or 1) % 256 or 1
