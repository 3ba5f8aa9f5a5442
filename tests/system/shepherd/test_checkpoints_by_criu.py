"""What CRIU carries over, and what becomes of a job when a dump or a restore fails."""

import sys

import pytest

from tests.support.checkpoints import (
    COUNTER,
    Logs,
    assert_counts_up,
    await_growth,
    failed_restart,
    image_of,
    numbers_in,
    refusal_of,
    restart,
)
from tests.support.findings import await_finding
from tests.support.shell import wait_until

PYTHON = f"#!{sys.executable} -Su\nimport os, time\nos.chdir(os.environ['PBS_O_WORKDIR'])\n"
# An orphan in a session of its own counts in a thread. Its numbers pass through pipes and TMPDIR.
MENAGERIE = f"""cd "$PBS_O_WORKDIR"; mkdir "$TMPDIR/deep"; echo kept > "$TMPDIR/deep/file"
chmod 500 "$TMPDIR/deep"; mkfifo "$TMPDIR/pipe"
exec 8<>"$TMPDIR/deleted"; echo ghost >&8; rm "$TMPDIR/deleted"
(setsid {sys.executable} -Suc '
import os, threading, time
def count(n=0):
    while not os.path.exists("gate"):
        print(n := n + 1); time.sleep(0.02)
threading.Thread(target=count).start()' > "$TMPDIR/pipe" &)
cat "$TMPDIR/pipe" | tee "$TMPDIR/copy"
cp "$TMPDIR/copy" copy; cat "$TMPDIR/deep/file" /dev/fd/8 >&2
"""
CONNECTED = f"""{PYTHON}import socket
listener = socket.create_server(("127.0.0.1", 0))
ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
number = 0
while not os.path.exists("gate"):
    print(number := number + 1)
    time.sleep(0.02)
"""


@pytest.fixture
def criu_cluster(criu_cluster):
    """Most of these tests follow the output's file itself."""
    criu_cluster.qmgr("set server spool_as_final_name = true")
    return criu_cluster


@pytest.mark.parametrize("in_place", [True, False])
def test_orphans_threads_pipes_and_tmpdir_carry_over(criu_cluster, in_place):
    cluster, output = criu_cluster, criu_cluster.work / "out"
    cluster.qmgr(f"set server spool_as_final_name = {in_place}")
    job_id = cluster.qsub(MENAGERIE, "-c", "enabled", "-o", "out", "-e", "err")
    for _ in range(2):
        await_growth(Logs(cluster, job_id))
        cluster.ok("qchkpt", job_id)
        cluster.ok("qhold", job_id)
        assert not cluster.processes(lambda process: "PBS_JOBID" in process.environ())
        assert not list(cluster.work.parent.glob("torsion.*"))
        cluster.ok("qrls", job_id)
    await_growth(Logs(cluster, job_id))
    cluster.open_gate()
    assert cluster.wait_for(job_id)["exit_status"] == "0"
    assert_counts_up(output)
    assert numbers_in(cluster.work / "copy") == numbers_in(output)
    assert (cluster.work / "err").read_text() == "kept\nghost\n"
    cluster.await_nothing_left()


def test_periodic_images_are_kept_to_their_depth(criu_cluster):
    cluster, directory = criu_cluster, criu_cluster.work / "images"
    job_id = cluster.qsub(COUNTER, "-c", f"interval=0.005,depth=2,dir={directory}", "-o", "out")
    wait_until(lambda: cluster.job(job_id).get("checkpoint_name", "-0").split("-")[-1] > "2")
    cluster.ok("qhold", job_id)
    job = cluster.job(job_id)
    assert (job["start_count"], job["checkpoint_dir"]) == ("1", f"{directory}/{job_id}.CK")
    wait_until(lambda: len(list(image_of(job).parent.iterdir())) == 2, "old images to go")
    assert image_of(job).exists() and "checkpoint_time" in job
    assert_counts_up(cluster.work / "out")
    cluster.ok("qdel", job_id)
    wait_until(lambda: not list(directory.iterdir()), "the images to go")


def test_a_dump_that_fails_or_is_late_leaves_the_job_running(criu_cluster, criu):
    cluster = criu_cluster
    outputs = [cluster.work / "connected", cluster.work / "slow"]
    connected = cluster.qsub(CONNECTED, "-c", "enabled", "-o", outputs[0])
    slow = cluster.qsub(COUNTER, "-c", "enabled", "-o", outputs[1])
    await_growth(outputs[0])
    for command in ("qchkpt", "qhold"):
        assert "socket" in refusal_of(cluster, command, connected).split("criu dump failed")[1]
    cluster.ok("qchkpt", slow)
    earlier = image_of(cluster.job(slow))
    cluster.ok("qdel", connected)
    assert_counts_up(outputs[0])

    cluster.qmgr("set server checkpoint_timeout = 1")
    late = cluster.qsub(COUNTER, "-c", "enabled", "-o", outputs[0])
    wait_until(lambda: "session_id" in cluster.job(late))
    criu.stall_at("post-dump")
    assert "did not finish within 1 s" in refusal_of(cluster, "qhold", late)
    criu.end_stall()
    job = cluster.job(late)
    assert (job["job_state"], job["Hold_Types"], job["start_count"]) == ("R", "n", "1")
    await_growth(outputs[0])
    assert list(earlier.parents[1].glob("*/*")) == [earlier]
    cluster.open_gate()
    for job_id, output in zip((late, slow), outputs, strict=True):
        assert cluster.wait_for(job_id)["exit_status"] == "0"
        assert_counts_up(output)
    cluster.await_nothing_left()


def test_a_bad_image_holds_the_job_until_it_is_mended_or_given_up(criu_cluster):
    cluster, output = criu_cluster, criu_cluster.work / "out"
    job_id = cluster.qsub(f"echo began >&2\n{COUNTER}", "-c", "enabled", "-o", "out", "-e", "err")
    await_growth(output)
    cluster.ok("qhold", job_id)
    image = image_of(cluster.job(job_id))
    whole, before = image.read_bytes(), output.read_text()
    image.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "is damaged or has been changed" in failed_restart(cluster, job_id)
    await_finding(cluster, job_id, "its restart failed", "torsion why")
    assert "qalter -c none" in cluster.ok("torsion", "why", job_id)
    image.unlink()
    assert "No such file" in failed_restart(cluster, job_id)
    assert output.read_text() == before
    image.write_bytes(whole)
    restart(cluster, job_id, output)
    assert cluster.job(job_id)["checkpoint_restart_status"].startswith("Successfully")
    cluster.ok("qhold", job_id)
    assert_counts_up(output)
    assert not list(cluster.work.glob("*.run*"))

    for runs, give_up in ((2, ["qrerun"]), (3, ["qalter", "-c", "none"])):
        cluster.ok(*give_up, job_id)
        wait_until(lambda: not list(image.parent.glob("*")), "the images to go")
        restart(cluster, job_id, output)
        assert (cluster.work / f"err.run{runs}").read_text() == "began\n"
        cluster.ok("qhold", job_id)
    assert "was not submitted with -c" in refusal_of(cluster, "qchkpt", job_id)
    cluster.open_gate()
    assert cluster.wait_for(job_id)["exit_status"] == "0"
    assert_counts_up(output)
    cluster.await_nothing_left()


def test_an_older_image_cuts_growth_back_and_minds_any_other_change(criu_cluster):
    cluster = criu_cluster
    output, data, given = (cluster.work / name for name in ("out", "data", "given"))
    given.write_text("input\n")
    (cluster.work / "out.run1").write_text("of another job\n")
    script = f'cd "$PBS_O_WORKDIR"; {{ {COUNTER} }} 7< given | tee data'
    job_id = cluster.qsub(script, "-c", "depth=2", "-o", "out")
    await_growth(data)
    cluster.ok("qchkpt", job_id)
    older = cluster.job(job_id)["checkpoint_name"]
    await_growth(data)
    cluster.ok("qhold", job_id)
    assert older in refusal_of(cluster, "qalter", "-W", "checkpoint_name=other", job_id)
    cluster.ok("qalter", "-W", f"checkpoint_name={older}", job_id)
    whole_output = output.read_text()
    for path, text, complaint in (
        (data, "", "bytes and now has 0"),
        (data, data.read_text().replace("1", "7"), "has been rewritten"),
        (given, "input\nmore\n", "had 6 bytes and now has 11"),
    ):
        original = path.read_text()
        path.write_text(text)
        assert complaint in failed_restart(cluster, job_id)
        assert (path.read_text(), output.read_text()) == (text, whole_output)
        path.write_text(original)
    restart(cluster, job_id, output)
    cluster.open_gate()
    assert cluster.wait_for(job_id)["exit_status"] == "0"
    assert_counts_up(data)
    assert numbers_in(output) == numbers_in(data)
    assert (cluster.work / "out.run1").read_text() == whole_output


def test_usage_adds_up_and_the_limits_apply_to_the_sum(criu_cluster):
    cluster = criu_cluster
    script = f"""{PYTHON}for part in "12":
    began = time.process_time()
    while time.process_time() < began + 1.1: pass
    open("done" + part, "w").close()
    while not os.path.exists("gate"): time.sleep(0.1)
time.sleep(1000)
"""
    busy = cluster.qsub(script, "-c", "enabled", "-l", "cput=2")
    idle = cluster.qsub("sleep 1000", "-c", "enabled", "-l", "walltime=1000")
    wait_until((cluster.work / "done1").exists)
    wait_until(lambda: cluster.job(idle).get("resources_used.walltime", "") >= "00:00:03")
    cluster.ok("qhold", busy, idle)
    assert cluster.job(busy)["resources_used.cput"] == "00:00:01"
    cluster.ok("qalter", "-l", "walltime=2", idle)
    cluster.open_gate()
    cluster.ok("qrls", busy, idle)
    job = cluster.wait_for(idle)
    assert job["exit_status"] == "-11" and job["resources_used.walltime"] >= "00:00:03"
    job = cluster.wait_for(busy)
    assert job["exit_status"] == "-12" and job["resources_used.cput"] >= "00:00:02"


def test_elements_are_held_one_by_one_and_restart_within_the_slot_limit(criu_cluster):
    cluster = criu_cluster
    outputs = [cluster.work / f"out-{index}" for index in range(3)]
    array = cluster.qsub(COUNTER, "-c", "enabled", "-t", "0-2%1", "-o", "out")
    for index, states in enumerate(("HRH", "HHR")):
        await_growth(outputs[index])
        cluster.ok("qhold", "-t", str(index), array)
        wait_until(lambda states=states: cluster.states("-t", array) == states)
    cluster.ok("qrls", array)
    assert cluster.states("-t", array) == "HHR"
    cluster.ok("qhold", array)
    restart(cluster, array.replace("[]", "[1]"), outputs[1])
    cluster.ok("qrls", array)
    assert cluster.states("-t", array) == "HRH"
    cluster.open_gate()
    cluster.wait_for(array)
    for output in outputs[:2]:
        assert_counts_up(output)
    assert not list(cluster.work.glob("*.run*"))
    cluster.await_nothing_left()


def test_shutdown_saves_the_jobs_that_asked_for_it(criu_cluster):
    cluster, output = criu_cluster, criu_cluster.work / "out"
    saved = cluster.qsub(COUNTER, "-c", "shutdown", "-r", "n", "-o", "out")
    failing = cluster.qsub(CONNECTED, "-c", "shutdown", "-o", "connected")
    await_growth(cluster.work / "connected")
    await_growth(output)
    said = cluster.ok("torsion", "down")
    assert "1 job checkpointed" in said and "1 job still running" in said
    assert not cluster.processes(lambda process: process.name() == "bash")
    cluster.up()
    await_growth(output)
    cluster.open_gate()
    for job_id, starts in ((saved, "2"), (failing, "1")):
        job = cluster.wait_for(job_id)
        assert (job["exit_status"], job["start_count"]) == ("0", starts)
    assert_counts_up(output)
    cluster.await_nothing_left()
