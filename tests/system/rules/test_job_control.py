import time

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


def test_a_refused_qalter_changes_nothing(cluster):
    cluster.qmgr("set queue batch resources_max.walltime = 100")
    (running, _), waiting = cluster.start_gated(), cluster.qsub("true", "-h")
    done = cluster.qsub("true", "-W", "block=true")
    before = cluster.job(waiting)
    for words, code, text in (
        (["-l", "walltime=abc", waiting], 168, "Illegal attribute or resource value"),
        (["-l", "walltime=101", waiting], 190, "max walltime"),
        (["-l", "ncpus=5", waiting], 190, "feasible"),
        (["-t", "%2", waiting], 235, "only an array"),
        (["-W", f"depend=afterok:{waiting}", waiting], 208, "wait for itself"),
        (["-l", "nodes=1:ppn=2", running], 169, f"running  Resource_List.nodes {running}"),
        ([done], 170, "COMPLETE"),
        (["9999"], 153, "Unknown Job Id"),
    ):
        result = cluster.run("qalter", "-N", "changed", *words)
        assert (result.returncode, text in result.stderr) == (code, True), result.stderr
    assert cluster.job(waiting) == before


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


def test_a_job_waits_for_its_time_across_a_restart(cluster):
    job = cluster.qsub("date +%s", "-a", "203001010000", "-o", "out")
    assert cluster.states() == "W"
    assert "Execution_Time comes in" in cluster.job(job)["comment"]
    due = int(time.time()) + 3
    cluster.ok("qalter", "-a", time.strftime("%Y%m%d%H%M.%S", time.localtime(due)), job)
    cluster.kill("pbs_server")
    cluster.up()
    cluster.wait_for(job)
    assert int((cluster.work / "out").read_text()) >= due


def test_qrun_starts_what_the_scheduler_would_not(cluster):
    cluster.qmgr("set server scheduling = false")
    array, held = cluster.qsub(GATED, "-d", ".", "-t", "0-5%2"), cluster.qsub("true", "-h")
    wide = cluster.qsub("true", "-l", "ncpus=4")
    cluster.ok("qrun", "0[4]")
    cluster.ok("qrun", "-H", HOST, "0[1]")
    assert cluster.states("-t", array) == "HRHHRH"
    for words, text in (
        (["0[2]"], "Invalid request MSG=Cannot run job. Array slot limit is 2 and there are"),
        (["0[1]"], f"Request invalid for state of job MSG=job already running 0[1].{HOST}"),
        ([held], "HELD"),
        ([wide], "it waits for 4 slots"),
        (["-H", "nosuch", wide], f"Unknown node in hostlist 'nosuch...' for job {wide}"),
        (["9999"], f"Unknown Job Id Error MSG=cannot locate job 9999.{HOST}"),
    ):
        result = cluster.run("qrun", *words)
        assert (result.returncode, text in result.stderr) == (2, True), result.stderr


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


def test_an_array_is_addressed_whole_by_element_by_range_or_by_number(cluster):
    cluster.qmgr("set server scheduling = false")
    cluster.qsub("true", "-J", "1-9")
    cluster.ok("qdel", "0[1]", f"0[2-3].{HOST}")
    cluster.ok("qhold", "0[5,7-8]")
    cluster.ok("qrls", "-t", "8", "0")
    assert cluster.states("-t", "0") == "CCCQHQHQQ"
    assert cluster.states("0[3-5]") == "CQH"
    cluster.ok("qdel", "0")
    assert cluster.states("0[]") == "C"


def test_before_makes_other_jobs_wait_and_on_counts_them(cluster):
    last = cluster.qsub("true", "-W", "depend=on:2")
    assert "2 more jobs" in cluster.job(last)["comment"]
    first, _ = cluster.start_gated("-W", f"depend=beforeok:{last}")
    assert cluster.job(first)["depend"] == f"beforeok:{last}"
    cluster.kill("pbs_server")
    cluster.up()
    assert cluster.job(last)["depend"] == f"on:1,afterok:{first}"
    cluster.wait_for(cluster.qsub("exit 1", "-W", f"depend=beforenotok:{last},after:{first}"))
    assert cluster.states(last) == "H"
    cluster.open_gate()
    assert cluster.wait_for(last)["exit_status"] == "0"


def test_a_before_that_cannot_be_met_ends_a_job_and_says_why(cluster):
    follower = cluster.qsub("true", "-W", "depend=on:1")
    both_ways = cluster.run("qsub", "-W", "depend=beforeok:0,afterok:0", stdin="true")
    assert (both_ways.returncode, "wait for itself" in both_ways.stderr) == (208, True)
    failing = cluster.qsub("exit 1", "-W", f"depend=beforeok:{follower}")
    assert f"dependency on job {failing}" in cluster.wait_for(follower)["comment"]
    late = cluster.qsub("true", "-W", f"depend=before:{failing}")
    assert cluster.wait_for(late)["comment"].endswith("it has started already")


def test_a_count_of_an_arrays_elements_can_be_awaited(cluster):
    script = f"case $PBS_ARRAYID in 1|2) ;; 3) exit 1;; *) {GATED};; esac"
    array = cluster.qsub(script, "-d", ".", "-t", "1-4")
    forms = ("afterokarray:{}[2]", "afternotokarray:{}[1]", "afterokarray:{}[4]", "afterok:0[1-2]")
    children = [cluster.qsub("true", "-W", f"depend={form.format(array)}") for form in forms]
    assert [cluster.wait_for(job)["exit_status"] for job in children] == ["0", "0", "271", "0"]
    assert cluster.states(array) == "R"


def test_a_failure_handler_of_an_array_that_succeeds_ends_with_the_reason(cluster):
    array = cluster.qsub("true", "-h", "-t", "1-3")
    ok, handler = (
        cluster.qsub("true", "-W", f"depend=after{it}array:{array}") for it in ("ok", "notok")
    )
    cluster.ok("qrls", array)
    assert cluster.wait_for(ok)["exit_status"] == "0"
    assert cluster.wait_for(handler)["comment"].endswith("it succeeded")


def test_qalter_replaces_dependencies(cluster):
    first, second = cluster.qsub("true", "-h"), cluster.qsub("true", "-h")
    child = cluster.qsub("true", "-W", f"depend=afterok:{first}")
    cluster.ok("qalter", "-W", f"depend=afterok:{second}", child)
    cluster.ok("qdel", first)
    assert cluster.states(child) == "H"
    cluster.ok("qalter", "-W", "depend=", child)
    assert cluster.wait_for(child)["exit_status"] == "0"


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


def test_qalter_refuses_what_would_change_nothing_or_too_much(cluster):
    array = cluster.qsub("true", "-h", "-t", "1-3")
    for words, text in (
        (["-t", "", "-h", "n"], "not an index"),
        (["-t", "1-2"], "say what to change"),
        (["-W", "block=true"], "only to qsub"),
    ):
        assert text in cluster.run("qalter", *words, array).stderr
    assert cluster.states("-t", array) == "HHH"
