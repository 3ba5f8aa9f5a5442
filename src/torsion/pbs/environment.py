"""A job's submitted variables, in the form in which they are stored."""

from torsion.pbs.escaping import one_line

# The settings that lead MPI's launchers to the job's own nodes.
MPI_VARIABLES = frozenset(
    (
        *(b"OMPI_MCA_plm", b"OMPI_MCA_ras", b"OMPI_MCA_plm_rsh_agent"),
        *(b"OMPI_MCA_orte_default_hostfile", b"OMPI_MCA_orte_set_default_slots"),
        *(b"PRTE_MCA_plm", b"PRTE_MCA_ras", b"PRTE_MCA_plm_ssh_agent"),
        *(b"PRTE_MCA_prte_default_hostfile", b"PRTE_MCA_prte_set_default_slots"),
        *(b"HYDRA_LAUNCHER", b"HYDRA_LAUNCHER_EXEC"),
        *(b"HYDRA_ENV", b"I_MPI_HYDRA_BOOTSTRAP", b"I_MPI_HYDRA_BOOTSTRAP_EXEC"),
    )
)
RESTART_VARIABLE = b"TORSION_RESTART_COUNT"
# A job that calls `qsub -V` must not hand its own identity to the next.
RUN_VARIABLES = MPI_VARIABLES | {
    *(b"PBS_ARRAYID", b"PBS_ARRAY_ID", b"PBS_ARRAY_INDEX", b"PBS_ENVIRONMENT", b"PBS_GPUFILE"),
    *(b"PBS_JOBCOOKIE", b"PBS_JOBID", b"PBS_JOBNAME", b"PBS_MICFILE", b"PBS_MOMPORT"),
    *(b"PBS_MSHOST", b"PBS_NODEFILE", b"PBS_NODENUM", b"PBS_NP", b"PBS_NUM_NODES", b"PBS_NUM_PPN"),
    *(b"PBS_O_INITDIR", b"PBS_QUEUE", b"PBS_TASKNUM", b"PBS_VERSION", b"PBS_VNODENUM"),
    *(b"PBS_WALLTIME", b"MOAB_CLASS", b"MOAB_JOBARRAYINDEX", b"MOAB_JOBID", b"MOAB_JOBNAME"),
    *(b"MOAB_NODECOUNT", b"MOAB_PROCCOUNT", b"MOAB_SUBMITDIR", RESTART_VARIABLE),
    b"TORSION_NODE_ADDRESS",
}


def join_variables(variables: dict[bytes, bytes]) -> bytes:
    """In the layout of /proc/PID/environ."""
    return b"".join([b"%s=%s\0" % pair for pair in variables.items()])


def split_variables(block: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def format_variables(block: bytes, private: bool) -> str:
    """As `Variable_List` shows them. Other users see only those that say where the job is from."""
    if not private:
        block = b"\0".join(entry for entry in block.split(b"\0") if entry.startswith(b"PBS_O_"))
    return one_line(block.rstrip(b"\0").replace(b",", b"\\,").replace(b"\0", b","))
