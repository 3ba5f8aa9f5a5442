"""The variables and files that tell a job, and its MPI library, what it has been given."""

import os
from collections.abc import Iterable

from torsion.model.job import JobSpec
from torsion.model.run import Allocation
from torsion.node.host_info import HostInfo
from torsion.pbs import hydra
from torsion.pbs.inherited_variables import marked
from torsion.pbs.node_spec import threads_of
from torsion.protocol.node_messages import Start
from torsion.state_directory import host_name

# Scripts look at this to tell TORQUE from PBS Pro. It is the release that Torsion matches.
_PBS_VERSION = b"TORQUE-6.1.3"
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_FROM_DAEMON = (b"LANG", b"TZ")


def defaults(order: Start, spec: JobSpec, site: HostInfo) -> dict[bytes, bytes]:
    """Those that the user's own replace."""
    variables = {name: os.environb[name] for name in _FROM_DAEMON if name in os.environb}
    variables[b"PATH"] = _DEFAULT_PATH
    chosen = _for_binding(order, site)
    if "select" in spec.resources:
        chosen[b"OMP_NUM_THREADS"] = b"%d" % threads_of(spec.resources["select"])
    if len(order.allotments) > 1:
        chosen[b"I_MPI_GTOOL"] = os.fsencode(hydra.gtool_setting(site.home.commands))
        # Intel MPI would ignore -ppn. Without that flag, it still follows the node file.
        chosen[b"I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] = b"0"
    return variables | marked(chosen)


def of_job(order: Start, spec: JobSpec, site: HostInfo) -> dict[bytes, bytes]:
    allotments = order.allotments
    variables = {
        b"ENVIRONMENT": b"BATCH",
        b"HOSTNAME": os.fsencode(host_name()),
        b"PBS_ENVIRONMENT": b"PBS_INTERACTIVE" if spec.interactive else b"PBS_BATCH",
        b"PBS_MOMPORT": b"0",
        b"PBS_MSHOST": allotments[0].node.encode(),
        b"PBS_NODENUM": b"%d" % order.rank,
        b"PBS_NP": b"%d" % sum(len(allotment.slots) for allotment in allotments),
        b"PBS_NUM_NODES": b"%d" % len(allotments),
        b"PBS_NUM_PPN": b"%d" % len(allotments[0].slots),
        b"PBS_QUEUE": order.queue.encode(),
        b"PBS_TASKNUM": b"1",
        b"PBS_VERSION": _PBS_VERSION,
        b"PBS_VNODENUM": b"%d" % sum(allotment.ranks for allotment in allotments[: order.rank]),
        b"TORSION_HOME": os.fsencode(site.home.path),
    }
    if order.walltime_s:
        variables[b"PBS_WALLTIME"] = b"%d" % order.walltime_s
    if ":ompthreads=" in f":{spec.resources.get('select', '').partition('+')[0]}":
        # The job asked for this number, so a profile or -V must not replace it.
        variables[b"OMP_NUM_THREADS"] = b"%d" % threads_of(spec.resources["select"])
    if spec.from_msub:
        variables |= {
            b"MOAB_CLASS": order.queue.encode(),
            b"MOAB_JOBNAME": spec.name.encode(),
            b"MOAB_NODECOUNT": variables[b"PBS_NUM_NODES"],
            b"MOAB_PROCCOUNT": variables[b"PBS_NP"],
            b"MOAB_SUBMITDIR": spec.work_dir,
        }
    return variables | _for_mpi(allotments, site)


def of_msub_run(job_id: str, element: int | None) -> dict[bytes, bytes]:
    """Moab's ids name no server."""
    variables = {b"MOAB_JOBID": job_id.partition(".")[0].encode()}
    return variables if element is None else variables | {b"MOAB_JOBARRAYINDEX": b"%d" % element}


def for_gpus(order: Start, submitted: dict[bytes, bytes], site: HostInfo) -> dict[bytes, bytes]:
    """They replace the job's own, from -V or a profile, wherever those could name wrong cards."""
    devices = _visible_gpus(order, submitted.get(b"CUDA_VISIBLE_DEVICES"), site)
    if devices is None:
        return {}
    # Without this order, CUDA would number them by speed, and nvidia-smi by bus.
    return marked({b"CUDA_VISIBLE_DEVICES": devices, b"CUDA_DEVICE_ORDER": b"PCI_BUS_ID"})


def node_files(allotments: tuple[Allocation, ...]) -> dict[bytes, bytes]:
    """Each one's content, by what its name adds to the node file's."""
    files = {b"": "".join([f"{it.node}\n" * it.ranks for it in allotments]).encode()}
    if gpus := [f"{it.node}-gpu{gpu}\n" for it in allotments for gpu in it.gpus]:
        files[b"gpu"] = "".join(gpus).encode()
    if len(allotments) > 1:
        lines = [f"{it.node} slots={it.ranks}\n" for it in allotments if it.ranks]
        files[b"mpi"] = "".join(lines).encode()
    return files


def naming_files(node_file: bytes, files: dict[bytes, bytes]) -> dict[bytes, bytes]:
    variables = {
        b"PBS_NODEFILE": node_file,
        b"PBS_GPUFILE": node_file + b"gpu",
        b"PBS_MICFILE": node_file + b"mic",
    }
    if b"mpi" in files:
        variables[b"OMPI_MCA_orte_default_hostfile"] = node_file + b"mpi"
        variables[b"PRTE_MCA_prte_default_hostfile"] = node_file + b"mpi"
    return variables


def _visible_gpus(order: Start, submitted: bytes | None, site: HostInfo) -> bytes | None:
    """None leaves the choice to the job."""
    own, cards = order.allotments[order.rank], site.gpus
    given = cards.given_numbers
    # A node on which the job has no card must say so, or its tasks would inherit the first node's.
    if any(allotment.gpus for allotment in order.allotments) and (own.gpus or not own.exclusive):
        return _listed(own.gpus)
    if site.shared:
        if given is None and not site.settings.gpus and not cards.lacks_driver:
            return None
        offered = range(site.settings.gpus) if given is None else sorted(given)
        return _listed(offered[: site.settings.gpus]) if own.exclusive else b""
    # All jobs of a personal cluster are its owner's, so each may use any card that it was given.
    if given is None:
        return None
    if cards.given.startswith("MIG-"):
        return os.fsencode(cards.given)
    if submitted is not None:
        chosen = cards.numbers_in(os.fsdecode(submitted))
        if set(chosen) <= set(given) and (chosen or submitted in (b"", b"-1")):
            return _listed(chosen)
    return _listed(given)


def _listed(numbers: Iterable[int]) -> bytes:
    return ",".join(map(str, numbers)).encode()


def _for_binding(order: Start, site: HostInfo) -> dict[bytes, bytes]:
    """Open MPI binds ranks to the first cores of its cpuset, whatever the job's affinity is."""
    own, pinning = order.allotments[order.rank], site.pinning
    has_cpuset = site.shared and order.pin_cores and site.cgroups and site.cgroups.cpuset
    has_node = len(own.slots) >= pinning.cores or (site.shared and own.exclusive)
    # A daemon under taskset has only part of the machine.
    has_machine = has_node and len(pinning.cpus) == os.cpu_count()
    if not pinning.is_possible or not (has_cpuset or has_machine):
        return {
            b"OMPI_MCA_hwloc_base_binding_policy": b"none",
            b"PRTE_MCA_hwloc_default_binding_policy": b"none",
        }
    if own.exclusive and site.settings.slots <= pinning.cores < len(pinning.cpus):
        return {}  # Here a slot is a core, and the job has all of that core's threads.
    # A slot may be one thread of a core, and Open MPI 5 would refuse more ranks than cores.
    return {b"PRTE_MCA_rmaps_default_mapping_policy": b"core:hwtcpus"}


def _for_mpi(allotments: tuple[Allocation, ...], site: HostInfo) -> dict[bytes, bytes]:
    """A site's build of Open MPI may have TORQUE's tm launcher, which would find no TORQUE."""
    variables = {
        b"OMPI_MCA_plm": b"^tm",
        b"OMPI_MCA_ras": b"^tm",
        b"PRTE_MCA_plm": b"^tm",
        b"PRTE_MCA_ras": b"^pbs",
    }
    agent = os.fsencode(f"{site.home.commands}/pbs_tmrsh")
    variables |= {b"HYDRA_LAUNCHER": b"rsh", b"HYDRA_LAUNCHER_EXEC": agent}
    variables |= {b"I_MPI_HYDRA_BOOTSTRAP": b"rsh", b"I_MPI_HYDRA_BOOTSTRAP_EXEC": agent}
    if len(allotments) > 1:
        # MPICH would lay this node's variables over each other node's. Its ranks get the user's
        # from pbs_tmrsh instead.
        variables[b"HYDRA_ENV"] = b"none"
        variables[b"TORSION_NODE_ADDRESS"] = site.address.encode()
        return variables | {b"OMPI_MCA_plm_rsh_agent": agent, b"PRTE_MCA_plm_ssh_agent": agent}
    slots = b"%d" % max(1, allotments[0].ranks)
    variables[b"OMPI_MCA_orte_set_default_slots"] = slots
    return variables | {b"PRTE_MCA_prte_set_default_slots": slots}
