"""The variables that a job is submitted with, and the form in which they are stored."""

from __future__ import annotations

from torsion.pbs.escaping import one_line
from torsion.pbs.inherited_variables import users_own

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.model.job_request import SubmitRequest

# The settings that lead MPI's launchers to the job's own nodes.
MPI_VARIABLES = frozenset(
    b"""
    OMPI_MCA_plm OMPI_MCA_ras OMPI_MCA_plm_rsh_agent
    OMPI_MCA_orte_default_hostfile OMPI_MCA_orte_set_default_slots
    PRTE_MCA_plm PRTE_MCA_ras PRTE_MCA_plm_ssh_agent
    PRTE_MCA_prte_default_hostfile PRTE_MCA_prte_set_default_slots
    HYDRA_LAUNCHER HYDRA_LAUNCHER_EXEC HYDRA_ENV I_MPI_HYDRA_BOOTSTRAP I_MPI_HYDRA_BOOTSTRAP_EXEC
    """.split()
)
RESTART_VARIABLE = b"TORSION_RESTART_COUNT"
# These describe one run. A job that calls `qsub -V` must not hand them on to the next job.
RUN_VARIABLES = MPI_VARIABLES.union(
    [RESTART_VARIABLE],
    b"""
    PBS_ARRAYID PBS_ARRAY_ID PBS_ARRAY_INDEX PBS_ENVIRONMENT PBS_GPUFILE PBS_JOBCOOKIE PBS_JOBID
    PBS_JOBNAME PBS_MICFILE PBS_MOMPORT PBS_MSHOST PBS_NODEFILE PBS_NODENUM PBS_NP PBS_NUM_NODES
    PBS_NUM_PPN PBS_O_INITDIR PBS_QUEUE PBS_TASKNUM PBS_VERSION PBS_VNODENUM PBS_WALLTIME
    MOAB_CLASS MOAB_JOBARRAYINDEX MOAB_JOBID MOAB_JOBNAME MOAB_NODECOUNT MOAB_PROCCOUNT
    MOAB_SUBMITDIR TORSION_CPUS TORSION_MEMORY_MB TORSION_NODE_ADDRESS
    """.split(),
)


def submitted_variables(
    request: SubmitRequest, host: str, server: str, queue: str
) -> dict[bytes, bytes]:
    """Returns a new job's variables, with those that say where it came from.

    They are in TORQUE's order, which some clients depend on.
    """
    variables = {b"PBS_O_QUEUE": queue.encode(), **request.variables}
    if request.start_dir:
        variables[b"PBS_O_INITDIR"] = request.start_dir
    variables[b"PBS_O_WORKDIR"] = request.work_dir
    variables[b"PBS_O_HOST"] = host.encode()
    variables[b"PBS_O_SERVER"] = server.encode()
    for name, value in users_own(request.environment).items():
        if name not in RUN_VARIABLES:
            variables.setdefault(name, value)
    return variables


def join_variables(variables: dict[bytes, bytes]) -> bytes:
    """Returns the variables as one block, in the layout of /proc/PID/environ."""
    return b"".join([b"%s=%s\0" % pair for pair in variables.items()])


def split_variables(block: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def format_variables(block: bytes, show_all: bool) -> str:
    """Returns the value of `Variable_List`.

    Without `show_all`, it has only the variables that say where the job came from.
    """
    if not show_all:
        block = b"\0".join(entry for entry in block.split(b"\0") if entry.startswith(b"PBS_O_"))
    return one_line(block.rstrip(b"\0").replace(b",", b"\\,").replace(b"\0", b","))
