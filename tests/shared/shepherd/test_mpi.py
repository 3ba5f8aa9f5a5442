"""Real MPI libraries on two hosts. `make mpi` installs those that Debian lacks."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

INSTALLED = (Path(__file__).parents[3] / ".mpi").resolve()
FLAVOURS = ("openmpi4", "openmpi5", "mpich", "intel")
RANK = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(int argc, char **argv) {
    int rank, size, sum;
    char host[64], line[4096];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    gethostname(host, sizeof host);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    int length = sprintf(line, "rank %d of %d on %s: sum %d", rank, size, host, sum);
    for (int at = 1; at < argc; at++)
        length += sprintf(line + length, " [%s]", getenv(argv[at]) ? getenv(argv[at]) : "unset");
    line[length] = '\n';
    if (write(1, line, length + 1) < 0) return 1;
    return MPI_Finalize();
}
"""
# hwloc, which these libraries ask, then describes one core with two threads.
HYPER_THREADING = 'export HWLOC_SYNTHETIC="package:1 core:1 pu:2" HWLOC_THISSYSTEM=1'
needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


class Library(NamedTuple):
    compiler: list[str]
    setup: str  # What a user's script does first.
    mpirun: str


def library_of(flavour):
    if flavour in ("openmpi4", "mpich"):
        name = flavour.removesuffix("4")
        if not shutil.which(f"mpicc.{name}"):
            pytest.skip(f"needs Debian's {name}")
        return Library([f"mpicc.{name}"], "", f"mpirun.{name}")
    prefix = INSTALLED / flavour
    if not (prefix / "installed").exists():
        pytest.skip(f"needs {flavour}; see `make mpi`")
    setup, rpath = f"PATH={prefix}/bin:$PATH", f"-Wl,-rpath,{prefix}/lib"
    if flavour == "openmpi5":
        return Library(
            ["gcc", f"-I{prefix}/include", f"-L{prefix}/lib", rpath, "-lmpi"], setup, "mpirun"
        )
    # Intel's runtime has no headers, but it has the ABI of MPICH.
    shown = subprocess.check_output([*library_of("mpich").compiler, "-show"], text=True).split()
    headers = [word for word in shown if word.startswith("-I")]
    setup += f"; export FI_PROVIDER=tcp FI_PROVIDER_PATH={prefix}/lib/libfabric"
    return Library(["gcc", *headers, f"-L{prefix}/lib", rpath, "-lmpi"], setup, "mpirun")


def build(library, user):
    compiler, *options = library.compiler
    command = [compiler, "-o", user.work / "a.out", "-xc", "-", *options]
    subprocess.run(command, input=RANK.encode(), check=True, umask=0o022)


def ranks_of(user, script, resources):
    """Returns the lines that begin with `rank`. Launchers also print harmless warnings."""
    output = user.output_of(f"exec 2>&1\n{script}", "-l", f"{resources},walltime=100")
    return sorted(line for line in output.splitlines() if line.startswith("rank"))


@needs_two_cpus
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_each_rank_has_its_own_nodes_gpus_and_variables(network, alice, flavour):
    library = library_of(flavour)
    build(library, alice)
    for name in ("n1", "n2"):
        network.add_node(name, slots=2).root.ok("mkdir", "-m", "1777", f"/tmp/on-{name}")
        network.admin.qmgr(f"set node {name} gpus = 2, tmpdir = /tmp/on-{name}")
    network.admin.qmgr("set node n2 np = 3")
    network.bob.start_gated("-l", "nodes=n2:gpus=1")
    script = f"""{library.setup}
        export MINE='a  b'; tool() {{ :; }}; export -f tool
        {library.mpirun} ./a.out CUDA_VISIBLE_DEVICES PBS_NODENUM HOSTNAME MINE TMPDIR
        {library.mpirun.replace("mpirun", "mpiexec")} bash -c 'echo rank has $(type -t tool)'"""
    lines = ranks_of(alice, script, "nodes=n1:ppn=2:gpus=1+n2:ppn=2:gpus=1")
    assert [line.partition("/torsion.")[0] for line in lines] == [
        "rank 0 of 4 on n1: sum 6 [0] [0] [n1] [a  b] [/tmp/on-n1",
        "rank 1 of 4 on n1: sum 6 [0] [0] [n1] [a  b] [/tmp/on-n1",
        "rank 2 of 4 on n2: sum 6 [1] [1] [n2] [a  b] [/tmp/on-n2",
        "rank 3 of 4 on n2: sum 6 [1] [1] [n2] [a  b] [/tmp/on-n2",
        *["rank has function"] * 4,
    ]
    # Only Open MPI looks for the program in the current directory.
    flag, program = ("-x", "a.out") if "openmpi" in flavour else ("-genvlist", "./a.out")
    script = f"""exec 2>&1; {library.setup}
        {library.mpirun} {flag} CUDA_VISIBLE_DEVICES {program} CUDA_VISIBLE_DEVICES"""
    output = alice.output_of(script, "-l", "nodes=n1:gpus=1+n2:gpus=1,walltime=100")
    if flavour == "mpich":
        assert "warning: CUDA_VISIBLE_DEVICES in -genvlist gives the ranks on n2" in output
    else:
        assert "on n1: sum 1 [0]" in output and "on n2: sum 1 [1]" in output
    network.bob.open_gate()
    network.admin.qmgr("set node n2 np = 2")
    script = f"{library.setup}\n{HYPER_THREADING}\n{library.mpirun} ./a.out CUDA_VISIBLE_DEVICES"
    assert ranks_of(alice, script, "nodes=n1:ppn=2:gpus=2+n2:ppn=2") == [
        "rank 0 of 4 on n1: sum 6 [0,1]",
        "rank 1 of 4 on n1: sum 6 [0,1]",
        "rank 2 of 4 on n2: sum 6 []",
        "rank 3 of 4 on n2: sum 6 []",
    ]
    assert ranks_of(alice, script, "nodes=n2:ppn=2") == [
        "rank 0 of 2 on n2: sum 1 []",
        "rank 1 of 2 on n2: sum 1 []",
    ]


def test_hydra_keeps_what_the_user_chose_and_takes_each_launcher_name(network, nodes, alice):
    intel, mpich = library_of("intel"), library_of("mpich")
    network.add_node("n3")
    show = "sh -c 'echo rank $(hostname) $PBS_NODENUM $TMPDIR $CUDA_VISIBLE_DEVICES'"
    script = f"""export TMPDIR=/dev/shm; chosen='-genv CUDA_VISIBLE_DEVICES 7'
        {mpich.mpirun} $chosen {show}
        {intel.setup}
        I_MPI_HYDRA_BOOTSTRAP=pbs mpirun $chosen {show}
        I_MPI_HYDRA_BOOTSTRAP=ssh I_MPI_HYDRA_BRANCH_COUNT=1 mpiexec -genvall $chosen {show}
        mpirun -gtool 'torsion-rank nice:all' $chosen {show}"""
    expected = [f"rank n{number + 1} {number} /dev/shm 7" for number in range(3)]
    assert ranks_of(alice, script, "nodes=n1+n2+n3") == sorted(expected * 4)
    script = f"CUDA_VISIBLE_DEVICES=0 {mpich.mpirun} -genvall true 2>&1"
    assert "warning: -genvall gives the ranks on n2" in alice.output_of(script, "-l", "nodes=n1+n2")


def test_intel_mpi_obeys_ppn_and_otherwise_the_node_file(network, nodes, alice):
    script = f"""{library_of("intel").setup}
        echo rank by default: $(mpirun hostname | sort)
        echo rank with ppn: $(mpirun -np 2 -ppn 1 hostname | sort)"""
    lines = ranks_of(alice, script, "nodes=n1:ppn=2+n2")
    assert lines == ["rank by default: n1 n1 n2", "rank with ppn: n1 n2"]


@needs_two_cpus
def test_two_personal_clusters_and_their_ranks_do_not_pile_on_one_cpu(network):
    host, cpus = network.add_host("desk"), sorted(os.sched_getaffinity(0))[:2]
    show = "grep Cpus_allowed_list /proc/self/status | cut -f2"
    ranks = [
        f"({library.setup or ':'}; {library.mpirun} -n 1 {show})"
        for library in map(library_of, FLAVOURS)
    ]
    for user in (host.alice, host.bob):
        user.ok("taskset", "-c", ",".join(map(str, cpus)), "torsion", "up")
    host.alice.start_gated(before=f"{show} > cpus")
    assert int((host.alice.work / "cpus").read_text()) == cpus[0]
    # The lock on a CPU outlasts a restart of the daemon.
    host.alice.ok("torsion", "down")
    host.alice.ok("taskset", "-c", ",".join(map(str, cpus)), "torsion", "up")
    assert host.bob.output_of("\n".join([show, *ranks])).split() == [str(cpus[1])] * 5
    # With too few CPUs free, the kernel is left to balance the job.
    assert host.bob.output_of("nproc", "-l", "ncpus=2") == "2\n"
    host.alice.open_gate()
    host.alice.wait_for("0")
    assert int(host.bob.output_of(show)) == cpus[0]
