"""When a job is complete, its processes are gone."""

import os
import signal
import sys

import pytest

from tests.support.shell import is_alive, wait_until

ESCAPEES = """
setsid sh -c 'echo $$ > session; exec sleep 999' &
(sh -c 'echo $$ > orphan; exec env -i sleep 999' &)
(setsid sh -c 'trap "" TERM; echo $$ > stubborn; exec env -i sleep 999' &)
until [ -s session ] && [ -s orphan ] && [ -s stubborn ]; do sleep 0.01; done
"""
NOTE_TERM = "trap 'echo TERM >> signals' TERM"


def escapees(cluster):
    return [cluster.process_in(name) for name in ("session", "orphan", "stubborn")]


@pytest.mark.parametrize(
    ("ending", "status"), [("exit", "0"), ("qdel", "271"), ("walltime", "-11")]
)
def test_no_process_outlives_its_job(cluster, ending, status):
    cluster.qmgr("set server kill_delay = 1")
    words = ["-l", "walltime=4"] if ending == "walltime" else []
    job, shell = cluster.start_gated(*words, before=ESCAPEES)
    processes = [shell, *escapees(cluster)]
    if ending == "exit":
        cluster.open_gate()
    elif ending == "qdel":
        cluster.ok("qdel", job)
    assert cluster.wait_for(job)["exit_status"] == status
    assert not any(map(is_alive, processes))


@pytest.mark.parametrize("down", [["pbs_server"], ["pbs_server", "pbs_mom"]], ids=" and ".join)
def test_walltime_is_enforced_with_the_daemons_down(cluster, down):
    job, shell = cluster.start_gated("-l", "walltime=3", before=NOTE_TERM)
    for name in down:
        cluster.kill(name)
    wait_until(lambda: not is_alive(shell))
    assert (cluster.work / "signals").read_text() == "TERM\n"
    cluster.up()
    attributes = cluster.wait_for(job)
    assert attributes["exit_status"] == "-11"
    assert attributes["resources_used.walltime"] >= "00:00:05"
    errors = (cluster.work / "STDIN.e0").read_text()
    assert "=>> PBS: job killed: walltime " in errors
    assert " exceeded limit 3\n" in errors


def test_a_deleted_job_has_kill_delay_to_tidy_up(cluster):
    cluster.qmgr("set queue batch kill_delay = 1000")
    job, shell = cluster.start_gated(before=NOTE_TERM, then="echo tidied")
    cluster.ok("qdel", job)
    wait_until((cluster.work / "signals").exists)
    assert (cluster.states(job), is_alive(shell)) == ("E", True)
    cluster.ok("qdel", job)
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "271"
    assert (cluster.work / "STDIN.o0").read_text() == "tidied\n"
    assert [letter for letter, _, _ in cluster.accounting()] == ["Q", "S", "D", "E"]


def test_a_stopped_job_can_be_deleted(cluster):
    cluster.qmgr("set server kill_delay = 1000")
    job, shell = cluster.start_gated()
    shell.suspend()
    cluster.ok("qdel", job)
    assert cluster.wait_for(job)["exit_status"] == "271"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_that_kills_or_stops_its_shepherd_is_killed_and_lost(cluster, number):
    bystander, _ = cluster.start_gated()
    job, shell = cluster.start_gated(before=ESCAPEES)
    processes = [shell, *escapees(cluster)]
    shell.parent().send_signal(number)
    attributes = cluster.wait_for(job)
    assert attributes["exit_status"] == "-4"
    assert "lost" in attributes["comment"]
    assert not any(map(is_alive, processes))
    cluster.open_gate()
    assert cluster.wait_for(bystander)["exit_status"] == "0"
    wait_until(lambda: not list((cluster.home / "aux").iterdir()), "the node files to go")


def test_a_run_is_cleared_even_if_every_process_above_it_was_killed(cluster):
    job, shell = cluster.start_gated(before="(setsid sh -c 'echo $$ > far; exec sleep 999' &)")
    far, shepherd = cluster.process_in("far"), shell.parent()
    cluster.kill("pbs_mom")
    shepherd.parent().kill()
    shepherd.kill()
    cluster.up()
    assert cluster.wait_for(job)["exit_status"] == "-4"
    assert not is_alive(shell) and not is_alive(far)


def test_polite_signals_do_not_disturb_a_shepherd(cluster):
    assert (
        cluster.output_of("#!/bin/sh\nfor s in TERM HUP INT; do kill -$s $PPID; done; echo on")
        == "on\n"
    )


def test_jobs_still_start_after_the_fork_server_is_killed(cluster):
    job, shell = cluster.start_gated()
    shell.parent().parent().kill()
    others = [cluster.start_gated()[0] for _ in range(3)]
    cluster.open_gate()
    assert {cluster.wait_for(each)["exit_status"] for each in (job, *others)} == {"0"}


def test_a_job_over_its_memory_is_killed_and_says_so(cluster):
    script = f"#!{sys.executable}\nimport time\nkeep = b'x' * (200 << 20)\ntime.sleep(999)\n"
    attributes = cluster.wait_for(cluster.qsub(script, "-l", "mem=100mb"))
    assert attributes["exit_status"] == "-10"
    assert "exceeded limit 100mb" in attributes["comment"]


def test_memory_that_processes_share_is_counted_once(cluster):
    program = (
        "import os, time; keep = b'x' * (100 << 20); os.fork(); os.fork()\n"
        "while not os.path.exists('gate'): time.sleep(0.05)"
    )
    job = cluster.qsub(f"#!{sys.executable}\n{program}", "-d", ".", "-l", "mem=250mb")
    wait_until(lambda: int(cluster.job(job).get("resources_used.mem", "0kb")[:-2]) > 100 << 10)
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "0"


def test_a_job_says_that_what_it_left_running_was_killed(cluster):
    attributes = cluster.wait_for(cluster.qsub("sleep 999 & setsid sleep 999 &"))
    assert attributes["comment"] == "killed 2 processes that the script left running"


def test_a_personal_cluster_has_tasks_staging_hooks_and_a_tmpdir_too(cluster):
    (hook := cluster.home / "mom_priv/prologue").write_text("#!/bin/sh\necho prologue of $4\n")
    hook.chmod(0o700)
    (cluster.work / "input").write_text("staged\n")
    words = ("-l", "ncpus=2", "-W", "stagein=$TMPDIR/copy@localhost:input")
    output = cluster.output_of("pbsdsh cat $TMPDIR/copy", *words)
    assert output.splitlines()[0] == "prologue of STDIN" and output.endswith("staged\nstaged\n")
    hook.unlink()
    tmpdir = cluster.output_of("pbsdsh sh -c 'echo $TMPDIR'").splitlines()[-1]
    assert not os.path.exists(tmpdir)


def test_one_element_cannot_spoil_the_files_of_the_next(cluster):
    script = """#!/bin/sh
        echo $(wc -l < $PBS_NODEFILE) $(ls -A $TMPDIR) $(stat -c %a $TMPDIR)
        case $PBS_ARRAYID in
            1) echo x >> $PBS_NODEFILE; echo 'echo spoilt' >> $0; exit;;
            2) touch $TMPDIR/left;;
            3) chmod 777 $TMPDIR;;
        esac
    """
    cluster.qsub(script, "-t", "1-5%1", "-W", "block=true", "-o", "out")
    assert {path.read_text() for path in cluster.work.glob("out-*")} == {"1 700\n"}
