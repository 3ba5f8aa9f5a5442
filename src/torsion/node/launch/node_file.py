"""The node file, which lists a run's nodes, and the other files that are kept beside it."""

from torsion.model.run import Allocation
from torsion.pbs import job_variables

_MPI_HOSTFILE_SUFFIX = b"mpi"


def contents(allocations: tuple[Allocation, ...]) -> dict[bytes, bytes]:
    """Returns the contents of the node file, the GPU file and Open MPI's host file.

    A file's key is what its name adds to the name of the node file.
    """
    node_lines = [f"{share.node}\n" * share.ranks for share in allocations]
    files = {b"": "".join(node_lines).encode()}
    gpu_lines = [f"{share.node}-gpu{gpu}\n" for share in allocations for gpu in share.gpus]
    if gpu_lines:
        files[job_variables.GPU_FILE_SUFFIX] = "".join(gpu_lines).encode()
    if len(allocations) > 1:
        mpi_lines = [f"{share.node} slots={share.ranks}\n" for share in allocations if share.ranks]
        files[_MPI_HOSTFILE_SUFFIX] = "".join(mpi_lines).encode()
    return files


def hostfile_variables(node_file: bytes, files: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Returns the variables that lead Open MPI to its host file, if that is among the files."""
    if _MPI_HOSTFILE_SUFFIX not in files:
        return {}
    path = node_file + _MPI_HOSTFILE_SUFFIX
    return {b"OMPI_MCA_orte_default_hostfile": path, b"PRTE_MCA_prte_default_hostfile": path}
