"""Output and staged files between hosts that share no file system."""

import os
from contextlib import suppress

import pytest

from tests.support.shell import wait_until


@pytest.fixture
def apart(network):
    """A node that shares no file system with any other host."""
    return network.add_node("n1", shared_homes=False)


def test_output_reaches_the_submitting_host_with_no_shared_file_system(network, apart):
    login = network.add_login_host("login1", shared_homes=False)
    for user in (network.alice, login.alice):
        script = "seq 1000000; echo oops >&2"
        user.qsub(script, "-o", "out.$PBS_JOBNAME", "-e", "err", "-W", "block=true,umask=027")
        assert (user.work / "out.STDIN").read_text().split() == list(map(str, range(1, 1000001)))
        assert (user.work / "err").read_text() == "oops\n"
        status = (user.work / "err").stat()
        assert (status.st_uid, status.st_mode & 0o777) == (2001, 0o640)
    assert not os.listdir(apart.alice.work) and not os.listdir(apart.home / "undelivered/alice")


def test_a_whole_array_is_delivered_and_output_can_go_to_another_host(network, apart, alice):
    login = network.add_login_host("login1", shared_homes=False)
    words = ("-t", "1-40", "-j", "oe", "-o", "login1:/home/alice/out", "-W", "block=true")
    alice.qsub("echo $PBS_ARRAYID", *words)
    assert {path.name: path.read_text() for path in login.alice.work.iterdir()} == {
        f"out-{index}": f"{index}\n" for index in range(1, 41)
    }


def test_kept_output_is_written_in_place_where_a_probe_or_usecp_shows_a_shared_directory(
    network, node, alice
):
    alice.start_gated("-k", "o", "-o", "live", before="echo so far")
    assert (alice.work / "live").read_text() == "so far\n"
    assert not list(alice.work.glob(".torsion-probe*"))
    network.head.root.ok("mkdir", "-m", "777", "/tmp/export")
    network.set('usecp = "he*:/tmp/export /home/alice"')
    alice.start_gated("-k", "o", "-o", "/tmp/export/mapped", before="echo there")
    assert (alice.work / "mapped").read_text() == "there\n"


def start_while_frozen(network, login, *flag_lists):
    """Submits a job with each list of flags. The jobs start while the login host is frozen."""
    network.set("scheduling = false")
    script = "echo so far; touch $PBS_JOBNAME.began; until [ -e gate ]; do sleep 0.05; done"
    job_ids = [login.alice.qsub(script, "-j", "oe", *flags) for flags in flag_lists]
    login.freeze()
    network.set("scheduling = true")
    return job_ids


def test_a_node_learns_of_a_shared_directory_although_the_host_was_too_busy_for_the_probe(
    network, node, alice
):
    login = network.add_login_host("login1")
    (first,) = start_while_frozen(network, login, ("-N", "first"))
    wait_until((alice.work / "first.began").exists)
    login.thaw()
    second = login.alice.qsub("echo direct", "-h", "-j", "oe", "-o", "second")
    alice.open_gate()
    alice.wait_for(first)
    login.kill()
    alice.ok("qrls", second)
    assert "comment" not in alice.wait_for(second)
    assert (alice.work / "second").read_text() == "direct\n"


def test_kept_output_is_written_in_place_although_the_host_is_slow_to_answer_the_probe(
    network, node, alice
):
    login = network.add_login_host("login1")
    start_while_frozen(network, login, ("-N", "kept", "-k", "oe"), ("-N", "spooled"))
    # The other job begins when it has given up its probe.
    wait_until((alice.work / "spooled.began").exists)
    login.thaw()
    wait_until((alice.work / "kept.began").exists)
    assert (alice.work / "kept.o0").read_text() == "so far\n"


def test_output_waits_for_its_host_and_never_replaces_a_newer_file(network, apart):
    network.set("prologalarm = 3")
    login = network.add_login_host("login1", shared_homes=False)
    network.set("scheduling = false")
    job = login.alice.qsub("echo precious", "-j", "oe")
    array = login.alice.qsub("echo $PBS_ARRAYID", "-t", "1-2", "-j", "oe", "-o", "out")
    login.kill()
    network.set("scheduling = true")
    attributes = network.alice.wait_for(job)
    kept = "/var/spool/torsion/undelivered/alice/0.head.OU"
    assert attributes["exit_status"] == "0"
    assert (
        "login1 is down" in attributes["comment"]
        and f"on n1, the output is in {kept}" in attributes["comment"]
    )
    assert apart.alice.ok("cat", kept) == "precious\n"
    assert apart.bob.run("cat", kept).returncode == 1
    assert "the output of 2 elements is undelivered" in network.alice.wait_for(array)["comment"]
    login.alice.ok("sh", "-c", "echo newer > out-2")
    network.head.kill("pbs_server")
    network.admin.up()
    login.root.up()
    wait_until(lambda: not any("comment" in network.alice.job(job_id) for job_id in (job, array)))
    assert {path.name: path.read_text() for path in login.alice.work.iterdir()} == {
        "STDIN.o0": "precious\n",
        "out-1": "1\n",
        "out-2": "newer\n",
        "out-2.job1": "2\n",
    }
    assert network.alice.job("1[2]")["comment"].endswith("the output is in /home/alice/out-2.job1")
    assert login.alice.ok("torsion", "logs", "1[2]") == "2\n"
    assert not os.listdir(apart.home / "undelivered/alice")


def test_a_file_that_was_written_meanwhile_on_the_other_host_is_kept(apart, alice):
    job = alice.qsub("touch began; until [ -e gate ]; do sleep 0.05; done; echo log", "-o", "same")
    wait_until((apart.alice.work / "began").exists)
    alice.ok("sh", "-c", "echo precious > same")
    apart.alice.open_gate()
    assert alice.wait_for(job)["comment"].endswith("same.before-job0")
    texts = [(alice.work / name).read_text() for name in ("same", "same.before-job0")]
    assert texts == ["log\n", "precious\n"]


def test_what_was_written_before_a_node_died_is_delivered_when_it_returns(network, node, alice):
    """Its spool is on shared storage, and the rest of its runs' files go with the power."""
    network.head.root.ok("mkdir", "-m", "1777", "/home/spool")
    network.set("spool_dir = /home/spool")
    before = 'echo "run $TORSION_ATTEMPT"'
    lost, _ = alice.start_gated("-r", "n", "-o", "lost", before=before)
    again, _ = alice.start_gated("-o", "again", before=before)
    assert alice.job(lost)["output_spool"] == "n1:/home/spool/alice/0.head.OU"
    node.lose_power()
    for journal in (node.home / "mom_priv/journal").iterdir():
        journal.unlink()
    alice.open_gate()
    node.root.up()
    assert [alice.wait_for(job_id)["exit_status"] for job_id in (lost, again)] == ["-4", "0"]
    wait_until(lambda: not os.listdir(node.path("/home/spool/alice")))
    texts = [(alice.work / name).read_text() for name in ("lost", "again.run1", "again")]
    assert texts == ["run 1\n", "run 1\n", "run 2\n"]
    wait_until(lambda: alice.job(lost)["comment"] == "lost on n1: the node was rebooted")


def test_a_stage_out_that_a_reboot_cuts_short_keeps_its_files(network, apart, alice):
    apart.script("epilogue", "touch /tmp/epilogue; sleep 999")
    job = alice.qsub("echo dear > $TMPDIR/r", "-W", "stageout=$TMPDIR/r@head:r")
    wait_until(apart.path("/tmp/epilogue").exists)
    apart.lose_power()
    apart.root.up()
    assert "stageout may not have finished; on n1, its TMPDIR" in alice.wait_for(job)["comment"]
    wait_until((alice.work / "STDIN.o0").exists)
    assert [path.read_text() for path in apart.path("/tmp").glob("torsion.*/r")] == ["dear\n"]


def test_a_script_never_runs_on_a_node_that_lacks_its_home(network, apart, alice):
    apart.alice.work.rmdir()
    job = alice.qsub("pwd; hostname", "-o", "out")
    wait_until(
        lambda: "cannot enter the home directory of alice" in alice.job(job).get("comment", "")
    )
    network.add_node("n2")
    assert alice.wait_for(job)["start_count"] == "1"
    assert (alice.work / "out").read_text() == "/home/alice\nn2\n"


def test_delivery_outwaits_the_server_and_the_node_daemon(network, apart, alice):
    job = alice.qsub(
        "echo $$ > /tmp/pid; until [ -e /tmp/gate ]; do sleep 0.05; done; echo late; exit 7"
    )
    wait_until(apart.path("/tmp/pid").exists)
    network.head.kill("pbs_server")
    apart.kill()
    apart.path("/tmp/gate").touch()
    spool = apart.home / "undelivered/alice/0.head.OU"
    wait_until(lambda: spool.read_text() == "late\n")
    network.admin.up()
    apart.root.up()
    attributes = alice.wait_for(job)
    assert (attributes["exit_status"], attributes.get("comment")) == ("7", None)
    assert (alice.work / "STDIN.o0").read_text() == "late\n"


def test_a_reboot_during_delivery_keeps_the_exit_status_and_the_output(network, apart, alice):
    job = alice.qsub(
        "touch /tmp/began; until [ -e /tmp/gate ]; do sleep 0.05; done; echo done; exit 7"
    )
    wait_until(apart.path("/tmp/began").exists)
    network.head.kill("pbs_server")
    apart.path("/tmp/gate").touch()
    (claim,) = (apart.home / "mom_priv/journal").glob("*-*")
    wait_until(lambda: b"concluded" in claim.read_bytes())
    apart.lose_power()
    network.admin.up()
    apart.root.up()
    attributes = alice.wait_for(job)
    assert (attributes["exit_status"], attributes["start_count"]) == ("7", "1")
    wait_until(lambda: "comment" not in alice.job(job))
    assert (alice.work / "STDIN.o0").read_text() == "done\n"


def test_files_and_directories_are_staged_in_and_out(network, apart, alice):
    alice.ok(
        "sh",
        "-c",
        "mkdir -p in/sub; echo 1 > in/sub/a; ln -s sub/a in/l; echo 2 > 'b c'; chmod 755 b*",
    )
    script = """cd $TMPDIR; cat data/sub/a data/l; stat -c %a ~/tool
        mkdir out; echo 3 > out/c; echo 4 > x.dat; echo 5 > y.dat"""
    words = (
        "-W",
        "stagein=$TMPDIR/data@head:in,tool@head:/home/alice/b c",
        "-W",
        "stageout=$TMPDIR/out@head:result.$PBS_JOBID",
        "-W",
        "stageout=$TMPDIR/*.dat@head:dats",
    )
    assert alice.output_of(script, *words).split() == ["1", "1", "755"]
    names = ("result.0.head/c", "dats/x.dat", "dats/y.dat")
    assert [(alice.work / name).read_text() for name in names] == ["3\n", "4\n", "5\n"]


def test_staging_a_shared_file_onto_itself_harms_nothing(node, alice):
    alice.ok("sh", "-c", "seq 200000 > same")
    before = (alice.work / "same").read_text()
    assert alice.output_of("wc -l < same", "-W", "stagein=same@head:same,stageout=same@head:same")
    assert (alice.work / "same").read_text() == before


def test_failed_staging_says_why_and_loses_nothing(network, apart, alice):
    (network.bob.work / "secret").touch()
    attributes = alice.wait_for(alice.qsub("touch ran", "-W", "stagein=x@head:/home/bob/secret"))
    assert attributes["exit_status"] == "-2"
    assert "stagein failed: /home/bob/secret: Permission denied" in attributes["comment"]
    assert not os.listdir(apart.alice.work)
    job = alice.qsub("echo dear > $TMPDIR/r", "-W", "stageout=$TMPDIR/r@head:/home/bob/r")
    comment = alice.wait_for(job)["comment"]
    kept = "/var/spool/torsion/undelivered/alice/1.head.staged"
    assert "Permission denied" in comment and f"on n1, it is kept in {kept}" in comment
    assert apart.alice.ok("cat", f"{kept}/r") == "dear\n"
    result = alice.run("qsub", "-W", "stagein=a@elsewhere:b", stdin="true")
    assert (result.returncode, "elsewhere is not one" in result.stderr) == (2, True)


def test_both_streams_arrive_when_they_name_one_file(apart, alice):
    alice.qsub("echo OUT; echo ERR >&2", "-o", "same", "-e", "./same", "-W", "block=true")
    assert (alice.work / "same").read_text() == "OUT\nERR\n"


def test_staging_a_directory_again_replaces_what_the_last_time_left(apart, alice):
    (alice.work / "all").mkdir()
    os.chown(alice.work / "all", 2001, 2001)
    words = ("-W", "stagein=data@head:in,$TMPDIR@head:in,stageout=data@head:data,data@head:all")
    for text in ("old", "new"):
        alice.ok("sh", "-c", f"mkdir -p in; echo {text} > in/f")
        assert alice.output_of("cat data/* $TMPDIR/in/f", *words).split() == [text] * 2
        copies = [*alice.work.glob("data/*"), *alice.work.glob("all/data/*")]
        assert [path.read_text() for path in copies] == [f"{text}\n"] * 2


def test_a_delivery_that_waits_for_a_transfer_server_is_not_given_up(network, alice):
    """Unread pipes hold up every transfer server, for longer than a host may be missing."""
    network.add_node("n1", slots=18, shared_homes=False)
    alice.ok("mkfifo", *(f"out-{index}" for index in range(18)))
    pipes = [os.open(path, os.O_RDWR | os.O_NONBLOCK) for path in alice.work.iterdir()]
    job = alice.qsub("head -c 200K /dev/zero", "-t", "0-17", "-j", "oe", "-o", "out")
    wait_until(lambda: alice.states("-t", job) == "R" * 18)
    wait_until(lambda: alice.job("0[17]")["resources_used.walltime"] > "00:00:45")
    received = dict.fromkeys(pipes, 0)

    def all_received():
        for pipe in pipes:
            with suppress(BlockingIOError):
                received[pipe] += len(os.read(pipe, 65536))
        return set(received.values()) == {200 << 10}

    wait_until(all_received)
    assert alice.wait_for(job)["exit_status"] == "0"
    for pipe in pipes:
        os.close(pipe)


def test_killing_a_nodes_jobs_leaves_no_tmpdir_and_delivers_their_output(apart, alice):
    jobs = [alice.qsub("echo so far; touch $TMPDIR/began; sleep 999") for _ in range(3)]
    wait_until(lambda: len(list(apart.path("/tmp").glob("torsion.*/began"))) == 3)
    apart.root.ok("torsion", "down", "--kill-jobs")
    assert not apart.processes("sleep")
    apart.root.up()
    wait_until(lambda: len(list(alice.work.glob("STDIN.o?"))) == len(jobs))
    assert {path.read_text() for path in alice.work.glob("STDIN.o?")} == {"so far\n"}
    wait_until(lambda: not list(apart.path("/tmp").glob("torsion.*")))
