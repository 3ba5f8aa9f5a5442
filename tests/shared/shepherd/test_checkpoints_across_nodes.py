"""Images that move between nodes, outlive a node or fill a disk, and MPI jobs that save state."""

import shutil
import subprocess

import pytest

from tests.support.checkpoints import (
    COUNTER,
    Logs,
    add_criu_node,
    assert_counts_up,
    await_growth,
    refusal_of,
    restart,
)
from tests.support.shell import wait_until

DIRECTORY = "/home/alice"
IN_SHARED_DIRECTORY = ("-o", f"{DIRECTORY}/out", "-j", "oe", "-d", DIRECTORY)
SHARED_COUNTER = COUNTER.replace('"$PBS_O_WORKDIR"', DIRECTORY)
SAVING_RANKS = r"""
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static volatile sig_atomic_t signalled;
static void on_signal(int number) { signalled = 1; }
int main(int argc, char **argv) {
    int rank, step = 0, own[2], all[2] = {0, 0};
    MPI_Init(&argc, &argv);
    signal(SIGUSR1, on_signal);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc > 1 && fscanf(fopen("state", "r"), "%d", &step) != 1) return 3;
    for (;;) {
        /* The ranks stop when all have had the signal, or all see the gate. */
        own[0] = signalled;
        own[1] = access("gate", F_OK) == 0;
        MPI_Allreduce(own, all, 2, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
        if (all[0] || all[1]) break;
        step++;
        if (rank == 0) {
            printf("%d\n", step);
            fflush(stdout);
        }
        usleep(20000);
    }
    if (rank == 0) {
        FILE *state = fopen("state", "w");
        fprintf(state, "%d", step);
        fclose(state);
    }
    return MPI_Finalize();
}
"""


def node_of(shell, job_id):
    return shell.job(job_id)["exec_host"].split("/")[0]


def test_an_image_moves_only_if_its_directory_is_shared_and_outlives_its_node(network):
    nodes = {name: add_criu_node(network, name) for name in ("n1", "n2")}
    admin, output = network.admin, network.alice.work / "out"
    for options, moves in (("enabled", False), ("dir=/tmp", False), (f"dir={DIRECTORY}", True)):
        job_id = admin.qsub(SHARED_COUNTER, "-c", options, "-r", "y", *IN_SHARED_DIRECTORY)
        await_growth(Logs(admin, job_id))
        first = node_of(admin, job_id)
        admin.ok("qhold", job_id)
        admin.ok("pbsnodes", "-o", first)
        if not moves:
            admin.ok("qrls", job_id)
            wait_until(lambda job_id=job_id, first=first: waits_for(admin.job(job_id), first))
            admin.ok("pbsnodes", "-c", first)
            await_growth(Logs(admin, job_id))
            assert node_of(admin, job_id) == first
            admin.ok("qdel", job_id)
            admin.wait_for(job_id)
            assert_counts_up(output)
            output.unlink()
    restart(admin, job_id, Logs(admin, job_id))
    second = node_of(admin, job_id)
    assert second != first

    admin.ok("pbsnodes", "-c", first)
    admin.ok("qchkpt", job_id)
    await_growth(Logs(admin, job_id))
    nodes[second].lose_power()
    admin.qmgr(f"set node {second} state = dead")
    wait_until(lambda: has_begun(admin.job(job_id), start_count="3"))
    await_growth(Logs(admin, job_id))
    network.alice.open_gate()
    assert admin.wait_for(job_id)["exit_status"] == "0"
    assert_counts_up(output)
    wait_until(lambda: not list(network.alice.work.glob("*.CK")), "the images to go")
    nodes[second].root.up()
    wait_until(output.with_name("out.run2").exists, "the lost run's output")
    assert_counts_up(output.with_name("out.run2"))


def has_begun(job, start_count):
    return "session_id" in job and job["start_count"] == start_count


def waits_for(job, node):
    return job["job_state"] == "Q" and node in job.get("comment", "")


@pytest.mark.parametrize("small", ["/tmp/images", "/tmp/scratch"])
def test_a_full_disk_keeps_the_job_running_and_its_last_image(network, small):
    node, admin = add_criu_node(network, "n1"), network.admin
    output = network.alice.work / "out"
    node.root.ok("mkdir", "/tmp/images", "/tmp/scratch")
    node.root.ok("mount", "-t", "tmpfs", "-o", "size=64m", "small", small)
    admin.qmgr("set node n1 tmpdir = /tmp/scratch")
    job_id = admin.qsub(SHARED_COUNTER, "-c", "dir=/tmp/images", *IN_SHARED_DIRECTORY)
    await_growth(Logs(admin, job_id))
    admin.ok("qchkpt", job_id)
    kept = admin.job(job_id)["checkpoint_name"]
    node.root.run("sh", "-c", f"cat /dev/zero > {small}/filler; truncate -s -64K {small}/filler")
    for command in ("qchkpt", "qhold"):
        assert "No space left on device" in refusal_of(admin, command, job_id)
    job = admin.job(job_id)
    assert (job["job_state"], job["checkpoint_name"]) == ("R", kept)
    assert node.root.ok("ls", "-A", job["checkpoint_dir"]).split() == [kept]
    await_growth(Logs(admin, job_id))
    node.root.ok("rm", f"{small}/filler")
    admin.ok("qhold", job_id)
    restart(admin, job_id, Logs(admin, job_id))
    network.alice.open_gate()
    assert admin.wait_for(job_id)["exit_status"] == "0"
    assert_counts_up(output)
    wait_until(lambda: not node.root.ok("find", "/tmp/images", "/tmp/scratch", "-mindepth", "1"))


@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
def test_every_rank_of_an_mpi_job_is_told_to_save_its_state(network, nodes, alice, flavour):
    if not shutil.which(f"mpicc.{flavour}"):
        pytest.skip(f"needs Debian's {flavour}")
    build = [f"mpicc.{flavour}", "-o", alice.work / "a.out", "-xc", "-"]
    subprocess.run(build, input=SAVING_RANKS.encode(), check=True, umask=0o022)
    script = f"mpirun.{flavour} ./a.out $TORSION_RESTART_COUNT"
    output = alice.work / "out"
    job_id = alice.qsub(script, "-c", "signal=USR1", "-l", "nodes=n1+n2", "-o", "out")
    await_growth(Logs(alice, job_id))
    alice.ok("qhold", job_id)
    assert not any(node.processes("a.out") for node in nodes)
    restart(alice, job_id, Logs(alice, job_id))
    alice.open_gate()
    job = alice.wait_for(job_id)
    assert (job["exit_status"], job["start_count"]) == ("0", "2")
    assert_counts_up(output)
