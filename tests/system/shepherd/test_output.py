"""A job's output on a personal cluster: whole under its name, or reported."""

import os
import shutil
import stat
import subprocess

import pytest

from tests.support.checkpoints import SAVING_COUNTER, Logs, assert_counts_up, await_growth
from tests.support.shell import HOST, wait_until

IN_PLACE = ("-k", "oed")


def finish(cluster, script, *words):
    """Returns the attributes of a job that has run in the work directory."""
    words = ("-d", ".", "-j", "oe", "-W", "block=true", *words)
    return cluster.job(cluster.run("qsub", *words, stdin=script).stdout.strip())


@pytest.fixture
def small_disk(tmp_path):
    mounted = []

    def mount(size):
        (directory := tmp_path / f"disk{len(mounted)}").mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        mounted.append(directory)
        return directory

    yield mount
    for directory in mounted:
        subprocess.run(["umount", "--lazy", directory], check=True)


def test_output_appears_when_it_is_whole_and_can_be_followed_meanwhile(cluster):
    job_id, _ = cluster.start_gated("-o", "out", before="echo first", then="echo last")
    wait_until(lambda: cluster.ok("torsion", "logs", job_id) == "first\n")
    spool = cluster.home / f"undelivered/{job_id}.OU"
    assert cluster.job(job_id)["output_spool"] == f"{HOST}:{spool}"
    assert spool.read_text() == "first\n" and not (cluster.work / "out").exists()
    follower = cluster.spawn("torsion", "logs", "-f", job_id)
    cluster.open_gate()
    wait_until((cluster.work / "out").exists)
    assert (cluster.work / "out").read_text() == follower.communicate()[0] == "first\nlast\n"
    assert not {"comment", "output_spool"} & cluster.wait_for(job_id).keys()
    cluster.await_nothing_left()


def test_keep_and_the_setting_write_in_place(cluster):
    job_id, _ = cluster.start_gated("-k", "o", "-o", "out", "-e", "err", before="echo live")
    assert (cluster.work / "out").read_text() == "live\n" and not (cluster.work / "err").exists()
    assert "output_spool" not in cluster.job(job_id) and "error_spool" in cluster.job(job_id)
    cluster.qmgr("set server spool_as_final_name = true")
    cluster.start_gated("-e", "err2", before="echo live >&2")
    assert (cluster.work / "err2").read_text() == "live\n"


def test_nothing_that_the_script_does_to_the_name_harms_the_output(cluster):
    harms = {
        "copied": 'cp -r . "$TMPDIR/all"; echo one; cp -r "$TMPDIR/all/." .',
        "removed": "echo one; rm -f logs/run.*",
        "directory removed": "echo one; rm -r logs",
        "spool removed": 'echo one; rm "$TORSION_HOME"/undelivered/*',
        "written": "echo one; echo result > logs/run.out",
    }
    (cluster.work / "logs").mkdir()
    for name, harm in harms.items():
        job = finish(cluster, f"{harm}; echo two", "-o", "logs/run.out")
        assert (cluster.work / "logs/run.out").read_text() == "one\ntwo\n", name
        assert ("comment" in job) == (name in ("written",)), (name, job.get("comment"))
    assert job["comment"].endswith("logs/run.out.before-job4")
    assert (cluster.work / "logs/run.out.before-job4").read_text() == "result\n"


def test_output_that_is_written_in_place_is_recovered_or_reported(cluster):
    job = finish(cluster, "echo one; rm -f run.*; echo two", "-o", "run.out", *IN_PLACE)
    assert (cluster.work / "run.out").read_text() == "one\ntwo\n"
    assert "was removed or replaced" in job["comment"]
    job = finish(cluster, "echo one; echo new > x; mv x run.out", "-o", "run.out", *IN_PLACE)
    texts = [(cluster.work / name).read_text() for name in ("run.out", "run.out.recovered")]
    assert texts == ["new\n", "one\n"] and job["comment"].endswith("run.out.recovered")
    assert cluster.ok("torsion", "logs", "1") == "one\n"
    job = finish(cluster, "echo one; : > run.out", "-o", "run.out", *IN_PLACE)
    assert "may be incomplete: it was truncated" in job["comment"]
    job = finish(cluster, "trap '' XFSZ; seq 9999; true", "-o", "big", "-l", "file=4kb")
    assert "may be incomplete: it reached the job's limit" in job["comment"]


def test_output_that_finds_no_room_is_kept_or_said_to_be_cut(cluster, small_disk):
    path = small_disk("64k") / "out"
    job = finish(cluster, "seq 100000; true", "-o", path)
    assert f"cannot write {path} (No space left on device)" in job["comment"]
    assert not list(path.parent.iterdir())
    assert len(cluster.ok("torsion", "logs", "0").split()) == 100000
    job = finish(cluster, "seq 100000 2>/dev/null; true", "-o", path, *IN_PLACE)
    assert f"{path} may be incomplete: No space left on device" in job["comment"]


def test_an_array_says_how_much_output_is_undelivered_and_where(cluster):
    job_id = cluster.qsub("echo dear", "-t", "1-20", "-j", "oe", "-o", "missing/")
    waited = cluster.run("torsion", "wait", job_id)
    for text in (
        waited.stderr,
        cluster.ok("torsion", "why", job_id),
        cluster.job(job_id)["comment"],
    ):
        assert "the output of 20 elements is undelivered" in text
        assert f"the output is in {cluster.home}/undelivered/0-1." in text
    assert cluster.ok("torsion", "logs", "0[7]") == "dear\n"


def test_a_job_that_fills_the_spool_is_told_and_harms_no_other(cluster, small_disk):
    spool = small_disk("32m")
    cluster.qmgr(f"set server spool_dir = {spool}")
    steady = cluster.qsub(SAVING_COUNTER, "-o", "steady")
    await_growth(Logs(cluster, steady))
    for target in ("hog", "missing/hog"):
        job = finish(cluster, "yes", "-o", target)
        assert job["exit_status"] == "-20" and "was filling the spool" in job["comment"]
        assert finish(cluster, "seq 100000", "-o", "next").get("comment") is None
    assert (cluster.work / "hog").stat().st_size > 16 << 20
    assert "only 1mb of" in job["comment"] and "-k oed" in cluster.ok("torsion", "why", "1")
    cluster.open_gate()
    assert "comment" not in cluster.wait_for(steady)
    assert_counts_up(cluster.work / "steady")


def test_undelivered_output_that_fills_the_spool_stops_its_owners_next_jobs(cluster, small_disk):
    spool = small_disk("32m")
    cluster.qmgr(f"set server spool_dir = {spool}")
    job_id = cluster.qsub("head -c 1M /dev/zero", "-t", "1-40%1", "-j", "oe", "-o", "missing/")
    wait_until(
        lambda: "undelivered output there is filling" in cluster.ok("torsion", "why", job_id)
    )
    assert shutil.disk_usage(spool).free > 6 << 20
    (cluster.work / "missing").mkdir()
    for path in spool.glob("*/*"):
        path.unlink()
    assert cluster.wait_for(job_id)["exit_status"] == "0"


def test_a_log_that_is_truncated_and_grows_back_is_reported(cluster):
    then = "echo 'a second and longer line' > /dev/stderr"
    job_id, _ = cluster.start_gated(before="echo first >&2", then=then)
    wait_until(lambda: cluster.job(job_id).get("resources_used.walltime", "") >= "00:00:02")
    cluster.open_gate()
    assert "may be incomplete: it was truncated" in cluster.wait_for(job_id)["comment"]
    refused = cluster.run("qsub", "-o", "/dev/stdout", stdin="true")
    assert refused.returncode and "a batch job has no /dev/stdout" in refused.stderr


def test_links_pipes_devices_and_modes_stay(cluster):
    work = cluster.work
    (work / "link").symlink_to("real")
    finish(cluster, "echo through", "-o", "link")
    assert (work / "link").is_symlink() and (work / "real").read_text() == "through\n"
    cluster.qsub("echo out; echo err >&2", "-o", "real", "-e", "link", "-W", "block=true")
    assert {(work / name).read_text() for name in ("real", "link.before-job1")} == {
        "out\n",
        "err\n",
    }
    (work / "real").chmod(0o600)
    finish(cluster, "echo private", "-o", "real")
    assert stat.S_IMODE((work / "real").stat().st_mode) == 0o600
    os.link(work / "real", work / "twin")
    finish(cluster, "echo both", "-o", "real")
    assert (work / "twin").read_text() == "both\n"
    os.mkfifo(work / "pipe")
    pipe = os.open(work / "pipe", os.O_RDWR)
    finish(cluster, "echo piped", "-o", "pipe")
    assert os.read(pipe, 99) == b"piped\n" and (work / "pipe").is_fifo()
    os.close(pipe)
    assert "comment" not in finish(cluster, "echo gone", "-o", "/dev/null")


def test_a_run_that_is_requeued_does_not_take_the_name(cluster):
    job_id, _ = cluster.start_gated("-o", "out", before='echo "run $TORSION_ATTEMPT"')
    cluster.ok("qrerun", job_id)
    wait_until(lambda: cluster.ok("torsion", "logs", job_id) == "run 2\n")
    assert (cluster.work / "out.run1").read_text() == "run 1\n"
    assert not (cluster.work / "out").exists()
    cluster.open_gate()
    cluster.wait_for(job_id)
    assert (cluster.work / "out").read_text() == "run 2\n"


def test_output_goes_on_through_checkpoints_and_takes_its_name_at_the_end(cluster):
    job_id = cluster.qsub(SAVING_COUNTER, "-c", "signal=USR1", "-o", "out")
    await_growth(Logs(cluster, job_id))
    cluster.ok("qchkpt", job_id)
    await_growth(Logs(cluster, job_id))
    cluster.ok("qhold", job_id)
    assert not (cluster.work / "out").exists()
    assert_counts_up(cluster.work / "out.partial")
    assert cluster.ok("torsion", "logs", job_id) == (cluster.work / "out.partial").read_text()
    cluster.ok("qrls", job_id)
    await_growth(Logs(cluster, job_id))
    cluster.open_gate()
    assert "comment" not in cluster.wait_for(job_id)
    assert_counts_up(cluster.work / "out")
    assert not list(cluster.work.glob("*.partial"))
    cluster.await_nothing_left()


def test_a_pipeline_that_reads_the_scripts_last_output_may_finish(cluster):
    slow = "(cat > data; until [ -e gate ]; do :; done; wc -l < data > count)"
    job_id = cluster.qsub(f"#!/bin/bash\necho $$ > pid; seq 1000 > >{slow}; sleep 999 &", "-d", ".")
    wait_until(lambda: cluster.job(job_id).get("resources_used.walltime", "") >= "00:00:01")
    cluster.open_gate()
    assert cluster.wait_for(job_id)["comment"] == "killed 1 process that the script left running"
    assert (cluster.work / "count").read_text() == "1000\n"


def test_staging_out_loses_no_file(cluster):
    work = cluster.work
    script = "cd $TMPDIR; mkdir a b; echo 1 > a/x; echo 2 > b/x"
    job = finish(cluster, script, "-W", f"stageout=$TMPDIR/*/x@{HOST}:res/")
    assert "another of the files has the same name" in job["comment"]
    (kept,) = cluster.home.glob("undelivered/*.staged")
    assert [(kept / name).read_text() for name in ("a/x", "b/x")] == ["1\n", "2\n"]
    script = "cd $TMPDIR; mkdir r; echo big > big; ln -s ../big r/data; ln -s . r/loop; echo 3 > f"
    (work / "link").symlink_to("real")
    job = finish(cluster, script, "-W", f"stageout=$TMPDIR/r@{HOST}:r,$TMPDIR/f@{HOST}:link")
    assert "comment" not in job and (work / "r/data").read_text() == "big\n"
    assert (work / "r/loop").is_symlink() and (work / "real").read_text() == "3\n"
