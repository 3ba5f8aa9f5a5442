"""TORQUE's and Moab's names for the variables that a running job sees, and for its files on a node.

The node and the shepherd work with typed fields, and come here for these names. The names of
output files, and the variables that their paths may use, are in `output_paths`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torsion.model.job import JobSpec
    from torsion.model.run import Allocation

Variables = dict[bytes, bytes]

# pbs_mom looks for these two in /proc, to find the processes of a run that has lost its shepherd.
JOB_ID = b"PBS_JOBID"
COOKIE = b"PBS_JOBCOOKIE"
JOB_NAME = b"PBS_JOBNAME"
# What the name of the GPU file adds to the name of the node file.
GPU_FILE_SUFFIX = b"gpu"

# Scripts look at this to tell TORQUE from PBS Pro. It is the release that Torsion matches.
_PBS_VERSION = b"TORQUE-6.1.3"
_WORK_DIR = b"PBS_O_WORKDIR"
_IDENTIFYING_A_RUN = (JOB_ID, JOB_NAME, b"PBS_ARRAYID", b"PBS_ARRAY_INDEX", b"PBS_ARRAY_ID")
_PASSED_TO_HOOKS = (
    b"PBS_GPUFILE",
    JOB_ID,
    b"PBS_MSHOST",
    b"PBS_NODEFILE",
    b"PBS_NODENUM",
    b"PBS_NP",
    b"PBS_NUM_NODES",
    b"PBS_NUM_PPN",
)


def for_job(
    spec: "JobSpec", queue: str, walltime_s: int, allocations: "tuple[Allocation, ...]", rank: int
) -> Variables:
    """Returns the variables that all the runs of a job share, on the node of that rank."""
    node_count = b"%d" % len(allocations)
    slot_count = b"%d" % sum(len(allocation.slots) for allocation in allocations)
    variables = {
        b"ENVIRONMENT": b"BATCH",
        b"PBS_ENVIRONMENT": b"PBS_INTERACTIVE" if spec.interactive else b"PBS_BATCH",
        b"PBS_MOMPORT": b"0",
        b"PBS_MSHOST": allocations[0].node.encode(),
        b"PBS_NODENUM": b"%d" % rank,
        b"PBS_NP": slot_count,
        b"PBS_NUM_NODES": node_count,
        b"PBS_NUM_PPN": b"%d" % len(allocations[0].slots),
        b"PBS_QUEUE": queue.encode(),
        b"PBS_TASKNUM": b"1",
        b"PBS_VERSION": _PBS_VERSION,
        b"PBS_VNODENUM": b"%d" % sum(allocation.ranks for allocation in allocations[:rank]),
    }
    if walltime_s:
        variables[b"PBS_WALLTIME"] = b"%d" % walltime_s
    if spec.moab_variables:
        variables |= {
            b"MOAB_CLASS": queue.encode(),
            b"MOAB_JOBNAME": spec.name.encode(),
            b"MOAB_NODECOUNT": node_count,
            b"MOAB_PROCCOUNT": slot_count,
            b"MOAB_SUBMITDIR": spec.work_dir,
        }
    return variables


def for_run(
    spec: "JobSpec", naming: Variables, element: int | None, node_file: bytes, cookie: bytes
) -> Variables:
    """Returns the variables of one run. `naming` comes from `output_paths.naming_variables`."""
    variables = {name: naming[name] for name in _IDENTIFYING_A_RUN if name in naming}
    variables[COOKIE] = cookie
    variables[b"PBS_NODEFILE"] = node_file
    variables[b"PBS_GPUFILE"] = node_file + GPU_FILE_SUFFIX
    variables[b"PBS_MICFILE"] = node_file + b"mic"
    if spec.moab_variables:
        variables[b"MOAB_JOBID"] = naming[JOB_ID].partition(b".")[0]  # Moab's ids name no server.
        if element is not None:
            variables[b"MOAB_JOBARRAYINDEX"] = b"%d" % element
    return variables


def for_hook(assigned: Variables, submitted: Variables, resources: bytes) -> Variables:
    """Returns the variables of a prologue, an epilogue or a checkpoint script.

    `assigned` are the variables that the node set. Such a script may run as root, so the working
    directory is all that it gets of the variables that the user `submitted`.
    """
    variables = {name: assigned[name] for name in _PASSED_TO_HOOKS if name in assigned}
    variables[_WORK_DIR] = submitted.get(_WORK_DIR, b"")
    variables[b"PBS_RESOURCE_NODES"] = b""
    for resource in resources.split(b","):
        name, _, value = resource.partition(b"=")
        if name == b"nodes":
            variables[b"PBS_RESOURCE_NODES"] = value
    return variables


def script_name(stem: str) -> str:
    """Returns the name of the node's copy of a job script. `stem` identifies the run."""
    return f"{stem}.SC"


def image_directory_name(job_id: str) -> bytes:
    """Returns the name of the directory that holds a job's checkpoint images."""
    return f"{job_id}.CK".encode()


def image_name(job_id: str, attempt: int, number: int) -> str:
    """Returns the name of a run's checkpoint image. `number` counts the run's checkpoints."""
    return f"ckpt.{job_id}.{attempt}-{number}"
