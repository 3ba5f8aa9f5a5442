"""Jobs that CRIU saves and restores many times. TORSION_CYCLES=1000 runs the whole proof."""

import random
import time

import psutil
import pytest

from tests.support.checkpoints import CYCLES, SIEVE, Logs, await_growth, numbers_in, primes
from tests.support.shell import wait_until

pytestmark = pytest.mark.timeout(600 + 5 * CYCLES)


def cycle(cluster, job_id, count):
    """Holds and releases the job. Random delays vary the state in which a command finds it."""
    delays = random.Random(count)
    for _ in range(count):
        time.sleep(delays.choice((0, 0, 0, 0.01, 0.05, 0.2)))
        assert cluster.run("qhold", job_id).stderr == ""
        time.sleep(delays.choice((0, 0, 0, 0.02)))
        cluster.ok("qrls", job_id)


def descriptors(cluster):
    """Counts the daemons' open descriptors."""
    daemons = [cluster.daemon(name) for name in ("pbs_server", "pbs_mom")]
    return sum(daemon.num_fds() for daemon in daemons)


def test_a_job_never_vanishes_however_often_it_is_held_and_released(criu_cluster):
    cluster, output = criu_cluster, criu_cluster.work / "primes"
    cluster.output_of("true")
    at_first = descriptors(cluster)
    job_id = cluster.qsub(SIEVE, "-c", "enabled", "-r", "n", "-o", output, "-j", "oe")
    await_growth(Logs(cluster, job_id))
    cycle(cluster, job_id, CYCLES)
    cluster.open_gate()
    job = cluster.wait_for(job_id)
    assert (job["exit_status"], job["start_count"]) == ("7", str(CYCLES + 1))
    assert job["checkpoint_restart_status"].startswith("Successfully restarted")
    assert numbers_in(output) == primes(len(numbers_in(output)))
    assert [path.name for path in cluster.work.glob("primes*")] == ["primes"]
    assert [record[1] for record in cluster.accounting("E")].count(job_id) == 1
    assert len(cluster.accounting("C")) == len(cluster.accounting("T")) == CYCLES
    cluster.await_nothing_left()
    wait_until(lambda: descriptors(cluster) <= at_first + 1, "descriptors to be closed")


def test_a_bare_sleep_survives_the_cycles_too(criu_cluster):
    cluster = criu_cluster
    job_id = cluster.qsub("sleep 100000; echo woken by $?", "-c", "enabled", "-o", "out")

    def sleepers():
        return cluster.processes(lambda process: process.cmdline() == ["sleep", "100000"])

    wait_until(sleepers)
    cycle(cluster, job_id, CYCLES)
    session = wait_until(lambda: cluster.job(job_id).get("session_id"))
    (sleeper,) = psutil.Process(int(session)).children()
    assert sleepers() == [sleeper]
    sleeper.terminate()
    assert cluster.wait_for(job_id)["exit_status"] == "0"
    assert (cluster.work / "out").read_text() == "woken by 143\n"
    cluster.await_nothing_left()


def stall(cluster, criu, stage):
    """Returns a job that is in the middle of a dump or a restore, and the qhold that waits."""
    job_id = cluster.qsub(SIEVE, "-c", "enabled", "-o", "primes", "-j", "oe")
    await_growth(Logs(cluster, job_id))
    if "dump" not in stage:
        cluster.ok("qhold", job_id)
    criu.stall_at(stage)
    command = cluster.spawn("qhold" if "dump" in stage else "qrls", job_id)
    criu.await_stall()
    return job_id, command


@pytest.mark.parametrize("stage", ["post-dump", "post-restore"])
@pytest.mark.parametrize("daemon", ["pbs_server", "pbs_mom"])
def test_killing_a_daemon_midway_harms_nothing(criu_cluster, criu, daemon, stage):
    cluster, output = criu_cluster, criu_cluster.work / "primes"
    job_id, command = stall(cluster, criu, stage)
    cluster.kill(daemon)
    criu.end_stall()
    cluster.up()
    assert (command.wait(), command.stderr.read()) == (0, "")
    cluster.ok("qrls", job_id)
    cycle(cluster, job_id, 1)
    cluster.open_gate()
    assert cluster.wait_for(job_id)["exit_status"] == "7"
    assert numbers_in(output) == primes(len(numbers_in(output)))
    cluster.await_nothing_left()


@pytest.mark.parametrize("stage", ["pre-dump", "post-dump", "post-restore", "pre-resume"])
def test_a_job_can_be_deleted_midway(criu_cluster, criu, stage):
    cluster = criu_cluster
    job_id, command = stall(cluster, criu, stage)
    cluster.ok("qdel", job_id)
    assert cluster.wait_for(job_id)["exit_status"] == "271"
    assert ("before a checkpoint was complete" in command.communicate()[1]) == ("dump" in stage)
    cluster.await_nothing_left()


@pytest.mark.parametrize("stage", ["post-dump", "post-restore"])
def test_a_job_whose_shepherd_is_killed_midway_is_not_left_running(criu_cluster, criu, stage):
    cluster = criu_cluster
    job_id, _ = stall(cluster, criu, stage)
    (worker,) = cluster.processes(lambda process: process.name() == "pbs_clerk")
    worker.parent().kill()
    criu.end_stall()
    if stage == "post-dump":
        assert cluster.wait_for(job_id)["exit_status"] == "-4"
    else:
        wait_until(lambda: "shepherd was killed" in cluster.job(job_id).get("comment", ""))
        assert cluster.states(job_id) == "H"
        cluster.open_gate()
        cluster.ok("qrls", job_id)
        assert cluster.wait_for(job_id)["exit_status"] == "7"
    cluster.await_nothing_left()
