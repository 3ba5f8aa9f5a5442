"""The variables and files that tell a job, and its MPI library, what it has been given."""

import os

from torsion.home import host_name
from torsion.model.job import Spec
from torsion.model.run import Allotment
from torsion.node.site import Site
from torsion.pbs.chunks import threads_of
from torsion.wire.link import Start

# Scripts look at this to tell TORQUE from PBS Pro. It is the release that Torsion matches.
_PBS_VERSION = b"TORQUE-6.1.3"
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_FROM_DAEMON = (b"LANG", b"TZ")


def defaults(spec: Spec, site: Site) -> dict[bytes, bytes]:
    """Those that the user's own replace."""
    variables = {name: os.environb[name] for name in _FROM_DAEMON if name in os.environb}
    variables[b"PATH"] = _DEFAULT_PATH
    if site.settings.slots > len(site.cpus):
        # Open MPI 5 refuses to start more ranks than it can give a core each.
        variables[b"PRTE_MCA_hwloc_default_binding_policy"] = b"none"
    if "select" in spec.resources:
        variables[b"OMP_NUM_THREADS"] = b"%d" % threads_of(spec.resources["select"])
    return variables


def of_job(order: Start, spec: Spec, site: Site) -> dict[bytes, bytes]:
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


def for_gpus(own: Allotment, site: Site) -> dict[bytes, bytes]:
    """A job that asked for none sees none, unless no other user's job could be using them."""
    if not own.gpus and not (site.shared and site.settings.gpus and not own.exclusive):
        return {}
    devices = ",".join(map(str, own.gpus)).encode()
    # Without this, CUDA would number them by speed, and nvidia-smi by bus.
    return {b"CUDA_VISIBLE_DEVICES": devices, b"CUDA_DEVICE_ORDER": b"PCI_BUS_ID"}


def node_files(allotments: tuple[Allotment, ...]) -> dict[bytes, bytes]:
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


def _for_mpi(allotments: tuple[Allotment, ...], site: Site) -> dict[bytes, bytes]:
    """A site's build of Open MPI may have TORQUE's tm launcher, which would find no TORQUE."""
    variables = {
        b"OMPI_MCA_plm": b"^tm",
        b"OMPI_MCA_ras": b"^tm",
        b"PRTE_MCA_plm": b"^tm",
        b"PRTE_MCA_ras": b"^pbs",
    }
    agent = os.fsencode(f"{site.home.commands}/pbs_tmrsh")
    variables |= {b"HYDRA_LAUNCHER": b"rsh", b"HYDRA_LAUNCHER_EXEC": agent}
    if len(allotments) > 1:
        variables[b"TORSION_NODE_ADDRESS"] = site.address.encode()
        return variables | {b"OMPI_MCA_plm_rsh_agent": agent, b"PRTE_MCA_plm_ssh_agent": agent}
    slots = b"%d" % max(1, allotments[0].ranks)
    variables[b"OMPI_MCA_orte_set_default_slots"] = slots
    return variables | {b"PRTE_MCA_prte_set_default_slots": slots}
