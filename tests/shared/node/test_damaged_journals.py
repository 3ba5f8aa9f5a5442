"""Damaged and removed files on a node of a shared cluster, where jobs run as their owners."""

import shutil

import pytest

from tests.support import damage
from tests.support.shell import wait_until


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_jobs_go_on_or_are_lost_but_never_run_twice(network, alice, has_cgroups):
    node = network.add_host("n1")
    if not has_cgroups:
        node.root.ok("mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup")
    network.join(node, "--slots", "4")
    jobs = damage.start_jobs(alice)
    processes = damage.processes_of(jobs)

    node.kill()
    damage.damage_journals(node.home, jobs, remove_directory=True)
    node.root.up()
    assert alice.states() == "RRRR"

    node.kill()
    for executor in node.processes("pbs_deputy"):
        executor.suspend()  # It would end its job as soon as its shepherd is gone.
    damage.kill_shepherds(node.processes)
    damage.damage_journals(node.home, jobs, remove_directory=False)
    node.root.up()
    damage.check_ended_once(alice, network.admin, jobs, processes, "-4")


def test_a_node_puts_back_its_directories_for_its_users(node, alice):
    job, _ = alice.start_gated("-o", "kept", before="echo before", then="echo after")
    alice.output_of("true")  # Its executor stays for a moment.
    names = ("aux", "undelivered", "bin", "mom_priv/jobs", "mom_priv/pam.d")
    for name in names:
        shutil.rmtree(node.home / name)
    (node.home / "roles").unlink()
    wait_until(lambda: all((node.home / name).exists() for name in (*names, "roles")))
    assert alice.output_of("pbsdsh whoami") == "alice\n"
    alice.open_gate()
    assert alice.wait_for(job)["exit_status"] == "0"
    assert (alice.work / "kept").read_text() == "before\nafter\n"
