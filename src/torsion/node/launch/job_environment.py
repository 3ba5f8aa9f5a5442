"""The variables that tell a job, its MPI library and CUDA what the job has been given.

TORQUE's own variables, whose names start with PBS_, are in `torsion.pbs.job_variables`.
"""

import os
from collections.abc import Iterable

from torsion.model.job import JobSpec
from torsion.model.run import Allocation
from torsion.node.host_info import HostInfo
from torsion.pbs import hydra, job_variables
from torsion.pbs.inherited_variables import marked
from torsion.pbs.node_spec import threads_of
from torsion.protocol.node_messages import Start
from torsion.state_directory import host_name

_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_INHERITED_FROM_DAEMON = (b"LANG", b"TZ")


def default_variables(order: Start, spec: JobSpec, host: HostInfo) -> dict[bytes, bytes]:
    """Returns the variables that the submitted variables and the user's login may replace."""
    variables = {name: os.environb[name] for name in _INHERITED_FROM_DAEMON if name in os.environb}
    variables[b"PATH"] = _DEFAULT_PATH
    chosen = _binding_variables(order, host)
    if "select" in spec.resources:
        chosen[b"OMP_NUM_THREADS"] = b"%d" % threads_of(spec.resources["select"])
    if len(order.allocations) > 1:
        chosen[b"I_MPI_GTOOL"] = os.fsencode(hydra.gtool_setting(host.state_dir.commands))
        # Otherwise Intel MPI ignores -ppn. Without that flag, it still follows the node file.
        chosen[b"I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] = b"0"
    return variables | marked(chosen)


def final_variables(order: Start, spec: JobSpec, host: HostInfo) -> dict[bytes, bytes]:
    """Returns the variables that all of a job's runs share, and that a login cannot replace."""
    allocations = order.allocations
    variables = job_variables.for_job(spec, order.queue, order.walltime_s, allocations, order.rank)
    variables[b"HOSTNAME"] = os.fsencode(host_name())
    variables[b"TORSION_HOME"] = os.fsencode(host.state_dir.path)
    own = allocations[order.rank]
    variables[b"TORSION_CPUS"] = b"%d" % len(own.slots)
    if own.memory_bytes:
        # It is rounded down, so that a program which takes this much stays within the limit.
        variables[b"TORSION_MEMORY_MB"] = b"%d" % max(1, own.memory_bytes // 2**20)
    first_chunk = spec.resources.get("select", "").partition("+")[0]
    if ":ompthreads=" in f":{first_chunk}":
        # The job asked for this number, so a profile or -V must not replace it.
        variables[b"OMP_NUM_THREADS"] = b"%d" % threads_of(spec.resources["select"])
    return variables | _mpi_launcher_variables(allocations, host)


def for_gpus(order: Start, submitted: dict[bytes, bytes], host: HostInfo) -> dict[bytes, bytes]:
    """Returns the variables that limit a run to its GPUs.

    They replace the job's own values, from -V or a profile, wherever those could name wrong GPUs.
    """
    devices = _visible_gpus(order, submitted.get(b"CUDA_VISIBLE_DEVICES"), host)
    if devices is None:
        return {}
    # Without this order, CUDA would number the GPUs by speed, and nvidia-smi by bus.
    return marked({b"CUDA_VISIBLE_DEVICES": devices, b"CUDA_DEVICE_ORDER": b"PCI_BUS_ID"})


def _visible_gpus(order: Start, submitted: bytes | None, host: HostInfo) -> bytes | None:
    """Returns the value of CUDA_VISIBLE_DEVICES, or None to leave the choice to the job."""
    own = order.allocations[order.rank]
    job_has_gpus = any(allocation.gpus for allocation in order.allocations)
    # On a node where the job has no GPU the value must be empty, or the job's tasks there would
    # inherit the first node's value.
    if job_has_gpus and (own.gpus or not own.exclusive):
        return _comma_separated(own.gpus)
    if host.shared:
        return _unrequested_gpus_on_shared_cluster(own, host)
    return _unrequested_gpus_on_personal_cluster(submitted, host)


def _unrequested_gpus_on_shared_cluster(own: Allocation, host: HostInfo) -> bytes | None:
    """A job that has the node to itself sees all its GPUs, and any other job sees none."""
    given = host.gpus.given_numbers
    if given is None and not host.settings.gpus and not host.gpus.lacks_driver:
        return None
    if not own.exclusive:
        return b""
    offered = range(host.settings.gpus) if given is None else sorted(given)
    return _comma_separated(offered[: host.settings.gpus])


def _unrequested_gpus_on_personal_cluster(submitted: bytes | None, host: HostInfo) -> bytes | None:
    """All the jobs are one user's, so each may use any GPU that the cluster was given."""
    gpus = host.gpus
    given = gpus.given_numbers
    if given is None:
        return None
    if gpus.given.startswith("MIG-"):
        return os.fsencode(gpus.given)
    if submitted is not None:
        chosen = gpus.numbers_in(os.fsdecode(submitted))
        wants_none = submitted in (b"", b"-1")
        if set(chosen) <= set(given) and (chosen or wants_none):
            return _comma_separated(chosen)
    return _comma_separated(given)


def _comma_separated(numbers: Iterable[int]) -> bytes:
    return ",".join(map(str, numbers)).encode()


def _binding_variables(order: Start, host: HostInfo) -> dict[bytes, bytes]:
    """Returns the variables that tell Open MPI whether and how to bind its ranks to cores.

    Open MPI binds ranks to the first cores of its cpuset, whatever the job's affinity is. It may
    therefore bind only if the job has a cpuset of its own or the whole machine.
    """
    own = order.allocations[order.rank]
    pinning = host.pinning
    has_cpuset = host.shared and order.pin_cores and host.cgroups and host.cgroups.cpuset
    has_node = len(own.slots) >= pinning.cores or (host.shared and own.exclusive)
    # A daemon that runs under taskset has only a part of the machine.
    has_machine = has_node and len(pinning.cpus) == os.cpu_count()
    if not pinning.is_possible or not (has_cpuset or has_machine):
        return {
            b"OMPI_MCA_hwloc_base_binding_policy": b"none",
            b"PRTE_MCA_hwloc_default_binding_policy": b"none",
        }
    if own.exclusive and host.settings.slots <= pinning.cores < len(pinning.cpus):
        return {}  # Here a slot is a core, and the job has all of that core's threads.
    # A slot may be one thread of a core, and Open MPI 5 would refuse more ranks than cores.
    return {b"PRTE_MCA_rmaps_default_mapping_policy": b"core:hwtcpus"}


def _mpi_launcher_variables(
    allocations: tuple[Allocation, ...], host: HostInfo
) -> dict[bytes, bytes]:
    """Returns the variables that make MPI libraries start their remote ranks with pbs_tmrsh."""
    agent = os.fsencode(f"{host.state_dir.commands}/pbs_tmrsh")
    variables = {
        # A site's build of Open MPI may include the tm launcher, which would find no TORQUE.
        b"OMPI_MCA_plm": b"^tm",
        b"OMPI_MCA_ras": b"^tm",
        b"PRTE_MCA_plm": b"^tm",
        b"PRTE_MCA_ras": b"^pbs",
        b"HYDRA_LAUNCHER": b"rsh",
        b"HYDRA_LAUNCHER_EXEC": agent,
        b"I_MPI_HYDRA_BOOTSTRAP": b"rsh",
        b"I_MPI_HYDRA_BOOTSTRAP_EXEC": agent,
    }
    if len(allocations) > 1:
        # MPICH would replace each other node's variables with this node's. Its ranks get the
        # user's variables from pbs_tmrsh instead.
        variables[b"HYDRA_ENV"] = b"none"
        variables[b"TORSION_NODE_ADDRESS"] = host.address.encode()
        variables[b"OMPI_MCA_plm_rsh_agent"] = agent
        variables[b"PRTE_MCA_plm_ssh_agent"] = agent
    else:
        slots = b"%d" % max(1, allocations[0].ranks)
        variables[b"OMPI_MCA_orte_set_default_slots"] = slots
        variables[b"PRTE_MCA_prte_set_default_slots"] = slots
    return variables
