"""Job control that reaches a real script. The rules alone are tested in tests/unit/rules."""

import pytest

from tests.support.shell import HOST, is_alive, wait_until

GATED = "until [ -e gate ]; do sleep 0.05; done"


def test_qalter_changes_a_waiting_job_and_it_runs_so(cluster):
    job = cluster.qsub("echo $PBS_JOBNAME $PBS_NP $PBS_WALLTIME $A $B", "-h", "-v", "A=1,B=1")
    words = "-N renamed -l walltime=2:00:00,ncpus=2 -p 5 -o new.out -j oe -A lab -v B=2 -r n"
    cluster.ok("qalter", *words.split(), job)
    cluster.kill("pbs_server")
    cluster.up()
    shown = cluster.job(job)
    assert (shown["Priority"], shown["Account_Name"], shown["Rerunable"]) == ("5", "lab", "False")
    assert "Resource_List.nodes" not in shown
    cluster.ok("qalter", "-h", "n", job)
    cluster.wait_for(job)
    assert (cluster.work / "new.out").read_text() == "renamed 2 7200 1 2\n"


def test_qalter_on_a_running_array_reaches_its_later_elements(cluster):
    array = cluster.qsub(f"{GATED}; echo $PBS_NP", "-d", ".", "-N", "a", "-t", "1-3%1")
    assert "share their attributes" in cluster.run("qalter", "-l", "ncpus=2", "0[3]").stderr
    cluster.ok("qalter", "-t", "%2", "-l", "ncpus=2", array)
    assert cluster.states("-t") == "RRH"
    cluster.open_gate()
    cluster.wait_for(array)
    assert [(cluster.work / f"a.o0-{index}").read_text() for index in "123"] == [
        "1\n",
        "2\n",
        "2\n",
    ]


def test_qrerun_kills_the_run_and_starts_another_with_one_outcome(cluster):
    (job, first), (once, _) = cluster.start_gated(), cluster.start_gated("-r", "n")
    result = cluster.run("qrerun", job, once)
    assert result.returncode == 192
    assert result.stderr == f"qrerun: job is not rerunnable MSG=job {once} not rerunnable {once}\n"
    wait_until(lambda: cluster.job(job)["start_count"] == "2")
    assert not is_alive(first)
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "0"
    assert "".join(kind for kind, job_id, _ in cluster.accounting() if job_id == job) == "QSRSE"


def test_a_silent_node_gets_no_signal_and_only_a_forced_rerun(cluster):
    job, first = cluster.start_gated()
    cluster.kill("pbs_mom")
    wait_until(lambda: cluster.ok("pbsnodes", "-l"))
    for command in ("qsig", "qrerun"):
        result = cluster.run(command, job)
        assert (result.returncode, f"{HOST} is down" in result.stderr) == (170, True)
    cluster.ok("qrerun", "-f", job)
    assert cluster.states() == "Q"
    cluster.up()
    wait_until(lambda: not is_alive(first))


def test_a_rerun_that_its_node_never_confirms_holds_the_job(cluster):
    job, first = cluster.start_gated()
    cluster.ok("qmgr", "-c", "set server node_lost_timeout = 1")
    mom = cluster.daemon("pbs_mom")
    mom.suspend()
    cluster.ok("qrerun", job)
    cluster.ok("qmgr", "-c", "set server job_start_timeout = 1")
    assert "not all its nodes confirmed" in cluster.wait_for(job, "H")["comment"]
    cluster.ok("qmgr", "-c", "unset server job_start_timeout")
    mom.resume()
    wait_until(lambda: not is_alive(first))
    cluster.open_gate()
    cluster.ok("qrls", job)
    assert cluster.wait_for(job)["exit_status"] == "0"


def test_qsig_refuses_in_torques_words(cluster):
    (running, _), held = cluster.start_gated(), cluster.qsub("true", "-h")
    for words, code, text in (
        (["-s", "BOGUS", running], 167, f"Unknown/illegal signal name {running}"),
        ([held], 170, f"Request invalid for state of job {held}"),
        (["9999"], 153, f"Unknown Job Id Error MSG=cannot locate job 9999.{HOST}"),
    ):
        result = cluster.run("qsig", *words)
        assert (result.returncode, result.stderr) == (code, f"qsig: {text}\n")
    cluster.ok("qsig", "-s", "0", running)
    cluster.ok("qsig", running)
    assert cluster.wait_for(running)["exit_status"] == "143"


@pytest.mark.parametrize(("submitted", "deleted"), [(["-K", "0"], []), ([], ["-W", "0"])])
def test_a_kill_delay_of_the_jobs_or_qdels_own_beats_the_servers(cluster, submitted, deleted):
    cluster.qmgr("set server kill_delay = 3600")
    job, shell = cluster.start_gated(*submitted, before="trap '' TERM")
    cluster.ok("qdel", *deleted, "-m", "wrong input", job)
    assert cluster.wait_for(job)["comment"].endswith(": wrong input")
    assert not is_alive(shell)


def test_a_purged_job_is_gone_at_once_and_killed_when_its_node_returns(cluster):
    job, shell = cluster.start_gated()
    child = cluster.qsub("true", "-W", f"depend=afterany:{job}")
    cluster.kill("pbs_mom")
    cluster.ok("qdel", "-p", job)
    assert (cluster.run("qstat", job).returncode, cluster.states()) == (153, "Q")
    assert "Job deleted" in cluster.ok("tracejob", job)
    cluster.up()
    wait_until(lambda: not is_alive(shell))
    cluster.wait_for(child)
    cluster.ok("qdel", "-p", child)
    assert cluster.ok("qstat") == ""


def test_qterm_stops_the_server_and_harms_no_job(cluster):
    job, shell = cluster.start_gated()
    cluster.ok("qterm", "-t", "quick")
    assert not cluster.daemon("pbs_server")
    result = cluster.run("qsub", "-b", "0", stdin="true")
    assert (result.returncode, "cannot connect to server" in result.stderr) == (111, True)
    assert is_alive(shell)
    cluster.up()
    cluster.open_gate()
    assert cluster.wait_for(job)["exit_status"] == "0"


def test_qalter_takes_back_joining_keeping_and_extensions(cluster):
    words = "-h -N a -j oe -o both -W x=NACCESSPOLICY:SINGLEJOB"
    joined = cluster.qsub("echo out; echo err >&2", *words.split())
    kept = cluster.qsub("echo out; echo err >&2", "-h", "-N", "b", "-k", "oe", "-e", "named")
    cluster.ok("qalter", "-j", "n", "-k", "n", "-W", "x=", "-h", "n", joined, kept)
    assert "Resource_List.naccesspolicy" not in cluster.wait_for(joined)
    cluster.wait_for(kept)
    written = {path.name: path.read_text() for path in cluster.work.iterdir()}
    assert written == {"both": "out\n", "a.e0": "err\n", "b.o1": "out\n", "named": "err\n"}
