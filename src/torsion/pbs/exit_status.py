"""The exit statuses that TORQUE gives to jobs which did not simply exit."""

SETUP_FAILED = -2
LOST = -4
OVER_MEMORY = -10
OVER_WALLTIME = -11
OVER_CPU_TIME = -12
OVER_SPOOL = -20  # Torsion's own: its output was filling the node's spool.
CANNOT_EXECUTE = 126
NO_INTERPRETER = 127
SIGNAL_BASE = 128
HUNG_UP = 129
NO_SHELL = 254
DELETED = 271


def from_exit_code(code: int) -> int:
    """Python gives the number of a fatal signal negated. A shell adds it to 128."""
    return code if code >= 0 else SIGNAL_BASE - code


def as_exit_code(status: int | None) -> int:
    """A job's status as a process can return it. Only success becomes 0."""
    if status == 0:
        return 0
    return (status or 1) % 256 or 1
