"""Jobs that save their own state, and a site's scripts, on a personal cluster."""

import sys

from tests.support.checkpoints import (
    COUNTER,
    SAVING_COUNTER,
    Logs,
    assert_counts_up,
    await_growth,
    failed_restart,
    refusal_of,
    restart,
)
from tests.support.shell import wait_until

# Its shell has no trap, and so dies at once. The program leaves when it is let.
SLOW_TO_SAVE = f"""cd "$PBS_O_WORKDIR"; {sys.executable} -Suc '
import os, signal, time
signal.signal(signal.SIGUSR1, lambda *_: open("signalled", "w").close())
print("restart", os.environ.get("TORSION_RESTART_COUNT"))
while not os.path.exists("gate"): time.sleep(0.02)
print("saved")'
echo not reached
"""


def test_a_job_saves_its_own_state_through_holds_and_checkpoints(cluster):
    output = cluster.work / "out"
    job_id = cluster.qsub(SAVING_COUNTER, "-c", "signal=USR1", "-r", "n", "-k", "o", "-o", "out")
    await_growth(output)
    for _ in range(3):
        cluster.ok("qhold", job_id)
        cluster.ok("qrls", job_id)
    for _ in range(2):
        cluster.ok("qchkpt", job_id)
    assert cluster.job(job_id)["start_count"] == "6"
    cluster.ok("qalter", "-c", "signal=USR1,interval=0.005", job_id)
    wait_until(lambda: int(cluster.job(job_id)["start_count"]) > 7)
    cluster.ok("qhold", job_id)
    cluster.ok("qalter", "-c", "signal=USR1", job_id)
    assert_counts_up(output)
    output.unlink()
    restart(cluster, job_id, output)
    output.unlink()
    cluster.ok("qchkpt", job_id)
    await_growth(output)
    cluster.open_gate()
    assert cluster.wait_for(job_id)["exit_status"] == "0"
    cluster.await_nothing_left()


def test_a_job_that_does_not_answer_its_signal_runs_on(cluster):
    cluster.qmgr("set server checkpoint_timeout = 1")
    scripts = {"deaf": COUNTER, "stubborn": f"trap : USR1\n{COUNTER}", "slow": SLOW_TO_SAVE}
    jobs = [cluster.qsub(text, "-c", "signal=USR1", "-o", name) for name, text in scripts.items()]
    for job_id in jobs:
        wait_until(Logs(cluster, job_id).read_text)
    deaf, stubborn, slow = refusal_of(cluster, "qhold", *jobs).splitlines()
    assert "none of its processes handles SIGUSR1" in deaf
    assert "did not exit within 1 s of SIGUSR1" in stubborn and "did not exit" in slow
    assert {(job["job_state"], job["Hold_Types"]) for job in cluster.jobs().values()} == {
        ("R", "n")
    }
    cluster.open_gate()
    assert [cluster.wait_for(job_id)["exit_status"] for job_id in jobs] == ["0", "0", "138"]
    assert (cluster.work / "slow").read_text() == "restart None\nsaved\n"
    cluster.await_nothing_left()


def test_a_program_outlives_its_shell_to_save_and_a_failed_start_holds_the_job(cluster):
    output, directory = cluster.work / "out", cluster.work / "start"
    directory.mkdir()
    script = SLOW_TO_SAVE.replace('"$PBS_O_WORKDIR"', str(cluster.work))
    job_id = cluster.qsub(
        script, "-c", "signal=USR1", "-o", output, "-e", "/dev/null", "-d", directory
    )
    holding = cluster.spawn("qhold", job_id)
    wait_until((cluster.work / "signalled").exists)
    cluster.open_gate()
    assert holding.wait() == 0
    directory.rmdir()
    assert f"cannot enter {directory}" in failed_restart(cluster, job_id)
    directory.mkdir()
    cluster.ok("qrls", job_id)
    assert cluster.wait_for(job_id)["exit_status"] == "0"
    assert output.read_text() == "restart None\nsaved\nrestart 1\nsaved\nnot reached\n"
    cluster.await_nothing_left()


def test_a_sites_scripts_get_torques_arguments_and_their_failures_are_told(cluster):
    def install(name, text):
        path = cluster.work / name
        path.write_text(f'#!/bin/sh\necho "$@" > {path}.arguments\n{text}\n')
        path.chmod(0o755)
        return path

    def arguments(name):
        return (cluster.work / f"{name}.arguments").read_text().split()

    for options, lack in (("enabled", "a working CRIU"), ("mechanism=scripts", "a checkpoint_")):
        result = cluster.run("qsub", "-c", options, stdin="true")
        assert f"no node has {lack}" in result.stderr
        assert cluster.wait_for(result.stdout.strip())["exit_status"] == "0"
    saver, restarter = install("save", "echo no tape >&2; exit 3"), install("restart", "exit 4")
    cluster.qmgr(f"set server checkpoint_script = {saver}, restart_script = {restarter}")
    job_id, shell = cluster.start_gated("-c", "depth=2", before='echo kept > "$TMPDIR/file"')
    assert "checkpoint_script exited with 3: no tape" in refusal_of(cluster, "qhold", job_id)
    install("save", 'echo state > "$6.part"')
    for command, signal in (("qchkpt", "0"), ("qhold", "15")):
        assert shell.is_running()
        cluster.ok(command, job_id)
        job = cluster.job(job_id)
        owner = [job["euser"], job["egroup"]]
        facts = [str(shell.pid), job_id, *owner, job["checkpoint_dir"], job["checkpoint_name"]]
        assert arguments("save") == [*facts, signal, "2"]
    assert not shell.is_running()

    say = 'qalter -W checkpoint_restart_status="{}" "$2"'.format
    install("restart", f"{say('Failed to rewind')}; exit 4")
    assert "restart_script exited with 4 (Failed to rewind)" in failed_restart(cluster, job_id)
    assert arguments("restart") == facts
    restarter.unlink()
    assert "No such file" in failed_restart(cluster, job_id)
    install("restart", f'{say("Under way")}; cat "$5/$6.part" "$TMPDIR/file"; exit 9')
    cluster.ok("qrls", job_id)
    job = cluster.wait_for(job_id)
    assert (job["exit_status"], job["checkpoint_restart_status"]) == ("9", "Under way")
    assert next(cluster.work.glob("*.o2")).read_text() == "state\nkept\n"
    cluster.await_nothing_left()


def test_down_waits_for_a_slow_checkpoint_at_shutdown(cluster):
    output = cluster.work / "out"
    slow = SAVING_COUNTER.replace("then echo", "then until [ -e done ]; do sleep 0.1; done; echo")
    job_id = cluster.qsub(slow, "-c", "shutdown,signal=USR1", "-r", "n", "-o", "out")
    await_growth(Logs(cluster, job_id))
    down = cluster.spawn("torsion", "down")
    assert "waiting for the checkpoints" in down.stderr.readline()
    (cluster.work / "done").touch()
    assert down.wait() == 0
    cluster.up()
    await_growth(Logs(cluster, job_id))
    cluster.open_gate()
    job = cluster.wait_for(job_id)
    assert (job["exit_status"], job["start_count"]) == ("0", "2")
    assert_counts_up(output)
