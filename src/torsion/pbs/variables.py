"""A job's submitted variables, in the form in which they are stored."""

from torsion.pbs.text import one_line

# A job that calls `qsub -V` must not hand its own identity to the next.
RUN_VARIABLES = frozenset(
    b"PBS_" + name
    for name in (
        *(b"ARRAYID", b"ENVIRONMENT", b"GPUFILE", b"JOBCOOKIE", b"JOBID", b"JOBNAME", b"MICFILE"),
        *(b"MOMPORT", b"NODEFILE", b"NODENUM", b"NP", b"NUM_NODES", b"NUM_PPN", b"O_INITDIR"),
        *(b"QUEUE", b"TASKNUM", b"VERSION", b"VNODENUM", b"WALLTIME"),
    )
)


def join_variables(variables: dict[bytes, bytes]) -> bytes:
    """In the layout of /proc/PID/environ."""
    return b"".join([b"%s=%s\0" % pair for pair in variables.items()])


def split_variables(block: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def format_variables(block: bytes) -> str:
    """As `Variable_List` shows them."""
    return one_line(block.rstrip(b"\0").replace(b",", b"\\,").replace(b"\0", b","))
