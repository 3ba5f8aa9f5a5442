"""Suspending and resuming real jobs."""

import os
import signal

from tests.support.scheduling import reason, submit
from tests.support.shell import HOST, is_alive, is_stopped, wait_until
from tests.support.terminal import Terminal
from torsion.pbs.units import parse_duration


def used_s(cluster, job):
    return parse_duration(cluster.job(job)["resources_used.walltime"])


def test_a_suspended_job_frees_its_slots_and_outlasts_restarts(cluster):
    job, shell = cluster.start_gated(
        "-l",
        "nodes=1:ppn=4,walltime=10:00",
        before="setsid sleep 999 & echo $! >stray; sleep 999 & kill -STOP $!; echo $! >resting",
        then="exit 6",
    )
    stray, resting = cluster.process_in("stray"), cluster.process_in("resting")
    assert "it is not suspended" in cluster.run("qsig", "-s", "resume", job).stderr
    cluster.ok("qsig", "-s", "suspend", job)
    assert is_stopped(shell) and is_stopped(stray)
    assert (cluster.states(), cluster.ok("qselect", "-s", "S").split()) == ("S", [job])
    assert "resume it with qsig -s resume" in reason(cluster, job)
    assert "Suspended" in (listed := cluster.ok("showq")) and " 0 of    4 Processors" in listed
    assert "State: Suspended" in (told := cluster.ok("checkjob", job)) and "Reservation" not in told
    assert "qsig -s resume" in cluster.run("showstart", job).stderr
    assert "state = free" in (node := cluster.ok("pbsnodes", HOST)) and " jobs =" not in node

    cluster.ok("qsig", "-s", "CONT", job)
    stray.resume()
    wait_until(lambda: is_stopped(stray), "it to be stopped again")
    other = submit(cluster)
    cluster.ok("qalter", "-l", "walltime=20:00", "-N", "renamed", job)
    assert "as soon as its slots are free" in cluster.run("qsig", "-s", "resume", job).stderr
    later = submit(cluster)
    for daemon in ("pbs_server", "pbs_mom"):
        cluster.kill(daemon)
    cluster.up()
    wait_until(lambda: "its start is reserved" in reason(cluster, job), "the node to be back")
    assert cluster.states() == "SRQ" and is_stopped(shell)
    assert f"reserved for job {job}" in reason(cluster, later)
    assert "Earliest start in" in cluster.ok("showstart", job)

    cluster.ok("qdel", other)
    wait_until(lambda: not is_stopped(shell) and not is_stopped(stray), "it to resume")
    assert cluster.states() == "RCQ" and is_stopped(resting)
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "6"
    history = cluster.ok("tracejob", job)
    assert "Job suspended at request of" in history and "Job resumed" in history


def test_walltime_stands_still_and_a_warning_comes_before_it(cluster):
    trap = "trap 'echo $PBS_JOBID >>warned' USR1"
    job, shell = cluster.start_gated("-l", "walltime=10:00,signal=USR1@5:00", before=trap)
    cluster.ok("qsig", "-s", "suspend", job)
    limit_s = used_s(cluster, job) + 2
    cluster.ok("qalter", "-l", f"walltime={limit_s}", job)
    # The other job is the clock.
    clock, _ = cluster.start_gated("-l", "walltime=10:00,signal=SIGUSR1", before=trap)
    cluster.ok("qalter", "-l", f"walltime={60 + limit_s + 1}", clock)
    warned = cluster.work / "warned"
    wait_until(lambda: warned.exists() and warned.read_text(), "the warning")
    assert used_s(cluster, clock) >= limit_s and used_s(cluster, job) == limit_s - 2
    assert cluster.states() == "SR" and is_stopped(shell)

    cluster.ok("qsig", "-s", "resume", job)
    assert cluster.wait_for(job)["exit_status"] == "-11"
    assert warned.read_text().split() == [clock]
    assert "can catch" in cluster.run("qsub", "-l", "signal=KILL@5", stdin="true").stderr
    assert "sends nothing" in cluster.run("qsub", "-l", "signal=USR1", stdin="true").stderr


def test_an_arrays_elements_are_suspended_rerun_and_deleted(cluster):
    script = (
        'cd "$PBS_O_WORKDIR"; trap "touch told$PBS_ARRAYID; exit" TERM\n'
        "echo $$ >pid$PBS_ARRAYID; sleep 999 & wait"
    )
    array = cluster.qsub(script, "-t", "1-3")
    shells = [cluster.process_in(f"pid{index}") for index in (1, 2, 3)]
    cluster.ok("qsig", "-s", "suspend", "-t", "1-2", array)
    assert cluster.states("-t") == "SSR"
    assert list(map(is_stopped, shells)) == [True, True, False]
    cluster.ok("qsig", "-s", "suspend", array)
    cluster.ok("qdel", "0[1]")
    cluster.ok("qrerun", "0[2]")
    wait_until(lambda: cluster.states("-t") == "CRS", "the one to end and the other to rerun")
    assert list(map(is_alive, shells)) == [False, False, True]
    assert (cluster.work / "told1").exists()
    cluster.ok("qsig", "-s", "resume", array)
    assert cluster.states("-t") == "CRR" and not is_stopped(shells[2])
    cluster.ok("qsig", "-s", "suspend", "0[3]")
    shells[2].send_signal(signal.SIGKILL)
    assert cluster.wait_for("0[3]")["exit_status"] == "137"


def test_an_interactive_shell_does_not_see_its_command_stop(cluster):
    terminal = Terminal(cluster)
    terminal.expect("ready")
    terminal.type('sh -c \'echo $$ >"$PBS_O_WORKDIR/pid"; read word; exit $word\'; echo "got $?"\n')
    command = cluster.process_in("pid")
    for _ in range(3):
        cluster.ok("qsig", "-s", "suspend", "0")
        assert is_stopped(command)
        cluster.ok("qsig", "-s", "resume", "0")
    terminal.type("5\n")
    terminal.expect("got 5")
    os.close(terminal.master)


def test_a_warning_can_go_to_the_scripts_shell_alone(cluster):
    script = """cd "$PBS_O_WORKDIR"; trap 'kill -0 $child && touch gate' USR1
        (until [ -e gate ]; do sleep 0.05; done; echo child finished) & child=$!
        wait $child; wait $child"""
    assert cluster.output_of(script, "-l", "walltime=600,signal=B:USR1@599") == "child finished\n"
