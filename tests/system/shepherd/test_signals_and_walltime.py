"""Signals that reach a job, and the enforcement of its walltime."""

import time

import pytest

from tests.support.shell import is_alive, is_stopped, wait_until

# Each process notes every signal that it gets. A real-time signal is never merged with another.
LISTENER = """\
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGRTMIN + 1])
open(sys.argv[1], "w").write(f"{os.getpid()}\\n")
count = 0
while signal.sigwait([signal.SIGRTMIN, signal.SIGRTMIN + 1]) == signal.SIGRTMIN:
    count += 1
print(sys.argv[1], count, flush=True)
"""


@pytest.fixture(params=["shepherd", "executor"])
def tended(request, cluster):
    """Any prologue makes the shepherd hand its runs to an executor."""
    if request.param == "executor":
        hook(cluster, "true")
    return cluster


def hook(cluster, text):
    path = cluster.home / "mom_priv/prologue"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def wait_for_limit(cluster, limit):
    wait_until(lambda: f"walltime_limit={limit} " in cluster.ok("momctl", "-d3"), limit)


def outlives(process, seconds):
    """Waits until the process has reached that age."""
    wait_until(lambda: not is_alive(process) or time.time() - process.create_time() > seconds)
    return is_alive(process)


def test_a_signal_reaches_each_process_once_and_none_of_torsions(tended):
    (tended.work / "listen.py").write_text(LISTENER)
    script = (
        "#!/bin/bash\ncd $PBS_O_WORKDIR\ntrap '' RTMIN RTMIN+1\npython listen.py child &\n"
        "setsid python listen.py apart &\npbsdsh python listen.py task\necho pbsdsh $?\nwait\n"
    )
    job = tended.qsub(script, "-V", "-o", "out")
    for name in ("child", "apart", "task"):
        tended.process_in(name)
    for number in ("34", "34", "35"):
        tended.ok("qsig", "-s", number, job)
    assert tended.wait_for(job)["exit_status"] == "0"
    lines = (tended.work / "out").read_text().splitlines()
    assert sorted(lines) == ["apart 2", "child 2", "pbsdsh 0", "task 2"]


def test_a_job_can_be_stopped_continued_and_killed(tended):
    job, shell = tended.start_gated()
    tended.ok("qsig", "-s", "STOP", job)
    wait_until(lambda: is_stopped(shell))
    tended.ok("qsig", "-s", "CONT", job)
    wait_until(lambda: not is_stopped(shell))
    tended.ok("qsig", "-s", "KILL", job)
    assert tended.wait_for(job)["exit_status"] == "137"


@pytest.mark.parametrize("delayed_by", ["prologue", "login"])
def test_a_signal_waits_for_the_script(cluster, delayed_by):
    waiting = f"cd {cluster.work}; echo $$ > early; until [ -e gate ]; do sleep 0.05; done; echo ok"
    if delayed_by == "prologue":
        hook(cluster, waiting)
    else:
        cluster.qmgr("set server login_shell = always")
        (cluster.user_home / ".profile").write_text(waiting)
    job = cluster.qsub("#!/bin/sh\nexec sleep 999", "-o", "out")
    cluster.process_in("early")
    cluster.ok("qsig", "-s", "USR1", job)
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "138"
    assert (cluster.work / "out").read_text() == "ok\n"


def test_a_shorter_walltime_ends_the_job_in_the_usual_way(tended):
    job, shell = tended.start_gated("-l", "walltime=1:00:00", before="trap 'touch told; exit' TERM")
    assert outlives(shell, 3)
    tended.ok("qalter", "-l", "walltime=1", job)
    attributes = tended.wait_for(job)
    assert attributes["exit_status"] == "-11"
    assert attributes["comment"].endswith("exceeded limit 1")
    assert (tended.work / "told").exists()


@pytest.mark.parametrize(("walltime", "shown"), [("1:00:00", "01:00:00"), ("0", "none")])
def test_a_longer_walltime_holds_across_a_restart_of_the_mom(tended, walltime, shown):
    job, shell = tended.start_gated("-l", "walltime=8")
    tended.ok("qalter", "-l", f"walltime={walltime}", job)
    wait_for_limit(tended, shown)
    tended.kill("pbs_server")
    tended.kill("pbs_mom")
    tended.spawn("pbs_mom")
    wait_until(lambda: f"walltime_limit={shown} " in tended.run("momctl", "-d3").stdout)
    assert outlives(shell, 11)
    tended.up()
    tended.open_gate()
    assert tended.wait_for(job)["exit_status"] == "0"


def test_orders_wait_for_a_shepherd_that_is_out_of_touch(cluster):
    job, shell = cluster.start_gated("-l", "walltime=1:00:00")
    wait_until(lambda: "RUNNING" in cluster.ok("momctl", "-d0"))
    shell.parent().suspend()
    cluster.kill("pbs_mom")
    socket = cluster.home / "mom_priv/shepherds.sock"
    socket.unlink()
    cluster.spawn("pbs_mom")
    wait_until(socket.exists)
    hidden = socket.rename(socket.with_name("hidden"))
    shell.parent().resume()
    cluster.up()
    cluster.ok("qalter", "-l", "walltime=2:00:00", job)
    cluster.ok("qsig", "-s", "STOP", job)
    wait_for_limit(cluster, "unknown")
    hidden.rename(socket)
    wait_for_limit(cluster, "02:00:00")
    wait_until(lambda: is_stopped(shell))


def test_orders_wait_for_a_run_that_has_no_shepherd_yet(cluster):
    def named(name):
        return cluster.processes(lambda process: process.name() == name)

    wait_until(lambda: len(named("pbs_shepherd")) == 2)
    (fork_server,) = named("pbs_forkserver")
    fork_server.suspend()
    for shepherd in named("pbs_shepherd"):
        shepherd.kill()
    wait_until(lambda: not named("pbs_shepherd"))
    job = cluster.qsub("#!/bin/sh\necho $PBS_WALLTIME\nexec sleep 999", "-lwalltime=60", "-o", "o")
    wait_for_limit(cluster, "00:01:00")
    cluster.ok("qalter", "-l", "walltime=120", job)
    cluster.ok("qsig", "-s", "USR1", job)
    wait_for_limit(cluster, "00:02:00")
    fork_server.resume()
    assert cluster.wait_for(job)["exit_status"] == "138"
    assert (cluster.work / "o").read_text() == "120\n"


def test_an_amended_walltime_is_not_the_next_jobs(cluster):
    job, _ = cluster.start_gated("-l", "walltime=60")
    cluster.ok("qalter", "-l", "walltime=120", job)
    wait_for_limit(cluster, "00:02:00")
    cluster.ok("qdel", job)
    cluster.wait_for(job)
    cluster.start_gated("-l", "walltime=180")
    cluster.kill("pbs_mom")
    cluster.up()
    wait_for_limit(cluster, "00:03:00")
