"""A damaged journal on a node of a shared cluster, where jobs run as their owners."""

import pytest

from tests.support import damage


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_jobs_go_on_or_are_lost_but_never_run_twice(network, alice, has_cgroups):
    node = network.add_host("n1")
    if not has_cgroups:
        node.root.ok("mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup")
    network.join(node, "--slots", "4")
    jobs = damage.start_jobs(alice)
    processes = damage.processes_of(jobs)

    node.kill()
    damage.damage_journals(node.home, jobs, remove_folder=True)
    node.root.up()
    assert alice.states() == "RRRR"

    node.kill()
    for deputy in node.processes("pbs_deputy"):
        deputy.suspend()  # It would end its job as soon as its shepherd is gone.
    damage.kill_shepherds(node.processes)
    damage.damage_journals(node.home, jobs, remove_folder=False)
    node.root.up()
    damage.check_ended_once(alice, network.admin, jobs, processes, "-4")
