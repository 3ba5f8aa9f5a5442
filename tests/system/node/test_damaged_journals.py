"""A damaged journal means that its run may have begun."""

import pytest

from tests.support import damage
from tests.support.shell import is_alive, wait_until


@pytest.mark.parametrize("remove_directory", [False, True])
def test_a_job_goes_on_while_its_shepherd_lives(cluster, remove_directory):
    jobs = damage.start_jobs(cluster)
    processes = damage.processes_of(jobs)
    cluster.ok("torsion", "down")
    damage.damage_journals(cluster.home, jobs, remove_directory=remove_directory)
    cluster.up()
    assert cluster.states() == "RRRR"
    cluster.open_gate()
    damage.check_ended_once(cluster, cluster, jobs, processes, "7")
    cluster.await_nothing_left()


@pytest.mark.parametrize("remove_directory", [False, True])
def test_without_its_shepherd_a_job_is_lost_and_its_processes_end(cluster, remove_directory):
    jobs = damage.start_jobs(cluster)
    processes = damage.processes_of(jobs)
    cluster.ok("torsion", "down")
    damage.kill_shepherds(lambda name: cluster.processes(lambda process: process.name() == name))
    assert all(is_alive(shell) for _, shell in jobs)
    damage.damage_journals(cluster.home, jobs, remove_directory=remove_directory)
    cluster.up()
    ends = damage.check_ended_once(cluster, cluster, jobs, processes, "-4")
    causes = [end["comment"].partition("its journal there was ")[2].split(",")[0] for end in ends]
    assert causes == ["empty", "cut short", "garbled", ""]


def test_a_shepherd_that_cannot_rewrite_its_journal_is_killed_with_its_job(cluster):
    job, shell = cluster.start_gated("-r", "n")
    cluster.ok("torsion", "down")
    (shepherd := shell.parent()).suspend()
    (path,) = cluster.home.glob("mom_priv/journal/*-*")
    path.write_bytes(b"")
    cluster.up()
    end = cluster.wait_for(job)
    assert (end["exit_status"], end["start_count"]) == ("-4", "1")
    wait_until(lambda: not is_alive(shell) and not is_alive(shepherd))
