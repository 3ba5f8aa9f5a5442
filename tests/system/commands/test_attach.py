"""`torsion attach`, and the Python API's way to run a command inside a job."""

import os
import termios

import pytest

from tests.support.checkpoints import SAVING_COUNTER
from tests.support.shell import HOST, is_alive, wait_until
from tests.support.terminal import Terminal
from torsion.client.api import Client
from torsion.pbs.errors import PbsError

ATTACH = ("torsion", "attach")


def refusal(cluster, *words):
    result = cluster.run(*ATTACH, *words)
    assert result.returncode and result.stderr.count("\n") == 1, result
    return result.stderr


def test_a_command_gets_what_the_script_got_and_its_streams_are_relayed(cluster):
    (cluster.user_home / ".profile").write_text("export FROM_LOGIN=yes; umask 027; ulimit -n 200")
    job_id = cluster.qsub("sleep 999", "-d", ".", "-l", "login_shell=always,ncpus=2,mem=300mb")
    cluster.wait_for(job_id, "R")
    script = (
        "echo $FROM_LOGIN $TORSION_CPUS $TORSION_MEMORY_MB $TERM [$MINE] $(umask) $(ulimit -n);"
        ' pwd; cat; echo "$0" >&2; exit 3'
    )
    words = (job_id, "--node", HOST, "--", "sh", "-c", script, "--")
    result = cluster.run(*ATTACH, *words, stdin="input", env={"TERM": "vt52", "MINE": "x"})
    assert result.stdout == f"yes 2 300 vt52 [] 0027 200\n{cluster.work}\ninput"
    assert (result.returncode, result.stderr) == (3, "--\n")
    assert cluster.ok(*ATTACH, job_id, stdin="echo $PBS_JOBID") == f"{job_id}\n"
    missing = cluster.run(*ATTACH, job_id, "nothing")
    assert (missing.returncode, missing.stderr) == (127, "torsion: nothing: command not found\n")

    script = "trap 'exit 9' TERM; echo $$ > trapping; sleep 999 & wait"
    trapping = cluster.spawn(*ATTACH, job_id, "--", "sh", "-c", script)
    cluster.process_in("trapping")
    trapping.terminate()
    assert trapping.wait() == 9

    with Client(cluster.home) as client:
        data = os.urandom(2_000_000)
        result = client.attach(job_id, ["cat"], input=data)
        assert result == (0, data, b"")
        with pytest.raises(TimeoutError):
            client.attach(job_id, ["sleep", "999"], timeout_s=0.1)
        token = client.make_token(60)
    with (
        Client(cluster.home, token=token) as client,
        pytest.raises(PbsError, match="a token cannot start tasks"),
    ):
        client.attach(job_id, ["true"])


def test_shells_have_real_terminals_and_leave_the_job_alone(cluster):
    cluster.qmgr("set server kill_delay = 999")
    job_id, _ = cluster.start_gated("-d", ".", "-e", "errors", then="exit 7")
    exiting, closing, staying = (Terminal(cluster, job_id, command=ATTACH) for _ in range(3))

    exiting.type("echo size $(stty size) > /dev/tty\n")
    exiting.expect("size 30 100")
    termios.tcsetwinsize(exiting.master, (50, 132))
    exiting.type('until [ "$(stty size)" = "50 132" ]; do :; done\n')
    exiting.type("sh -c 'echo $$ > sleep; exec sleep 999'\n")
    sleep = cluster.process_in("sleep")
    exiting.type("\x03")
    wait_until(lambda: not is_alive(sleep))
    exiting.type("setsid sh -c 'trap \"\" HUP TERM; echo $$ > orphan; exec sleep 999' &\n")
    orphan = cluster.process_in("orphan")
    exiting.type("seq 20000; exit 4\n")
    exiting.expect("19999\r\n20000\r\n")
    assert exiting.process.wait() == 4
    assert termios.tcgetattr(exiting.master) == exiting.modes

    closing.type("echo $$ > closing\n")
    shell = cluster.process_in("closing")
    os.close(closing.master)
    wait_until(lambda: not is_alive(shell))

    staying.type("trap '' HUP; echo $$ > staying\n")
    shell = cluster.process_in("staying")
    assert is_alive(orphan)
    cluster.open_gate()
    job = cluster.wait_for(job_id)
    assert (job["exit_status"], job.get("comment")) == ("7", None)
    assert not is_alive(shell) and not is_alive(orphan)
    assert staying.process.wait()
    os.close(exiting.master)
    os.close(staying.master)


def test_an_attached_process_takes_no_part_in_a_checkpoint(cluster):
    job_id = cluster.qsub(SAVING_COUNTER, "-d", ".", "-c", "signal=USR1")
    cluster.wait_for(job_id, "R")
    script = "trap 'touch signalled' USR1; echo $$ > attached; while :; do sleep 0.05; done"
    attached = cluster.spawn(*ATTACH, job_id, "--", "sh", "-c", script)
    cluster.process_in("attached")
    cluster.ok("qhold", job_id)
    assert attached.wait() and not (cluster.work / "signalled").exists()
    assert "is not running yet: it has a user hold" in refusal(cluster, job_id)


def test_refusals_say_why(cluster):
    job_id, _ = cluster.start_gated()
    array = cluster.qsub("sleep 999", "-t", "3-4%1")
    cluster.wait_for("1[3]", "R")
    assert f"such as 1[3].{HOST}" in refusal(cluster, array)
    assert f"n9 is not one of the job's nodes: it runs on {HOST}" in refusal(
        cluster, "--node", "n9", job_id
    )
    cluster.ok("qsig", "-s", "suspend", job_id)
    cluster.wait_for(job_id, "S")
    assert "is suspended" in refusal(cluster, job_id)
    cluster.ok("qdel", job_id)
    cluster.wait_for(job_id)
    assert "has ended" in refusal(cluster, job_id)


def test_a_job_does_not_inherit_the_share_of_the_job_that_submitted_it(cluster):
    stale = {"TORSION_CPUS": "9", "TORSION_MEMORY_MB": "9"}
    script = "echo $TORSION_CPUS ${TORSION_MEMORY_MB-absent}"
    assert cluster.output_of(script, "-V", env=stale) == "1 absent\n"
