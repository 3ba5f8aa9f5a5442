"""Changing, holding, starting and deleting jobs."""

import time

from tests.support.scheduling import ENDLESS
from tests.support.shell import HOST


def test_a_refused_qalter_changes_nothing(site):
    site.qmgr("set queue batch resources_max.walltime = 100")
    running, waiting = site.qsub(ENDLESS), site.qsub("true", "-h")
    done = site.qsub("true")
    before = site.job(waiting)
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
        result = site.run("qalter", "-N", "changed", *words)
        assert (result.returncode, text in result.stderr) == (code, True), result.stderr
    assert site.job(waiting) == before


def test_a_job_waits_for_its_time_across_a_restart(site):
    job = site.qsub("true", "-a", "203001010000")
    assert site.states() == "W"
    assert "Execution_Time comes in" in site.job(job)["comment"]
    due = int(site.now) + 3
    site.ok("qalter", "-a", time.strftime("%Y%m%d%H%M.%S", time.localtime(due)), job)
    site.restart()
    site.wait(2)
    assert site.states() == "W"
    site.wait(1)
    assert site.finished(job)["start_time"] == time.ctime(due)


def test_qrun_starts_what_the_scheduler_would_not(site):
    site.qmgr("set server scheduling = false")
    array, held = site.qsub(ENDLESS, "-t", "0-5%2"), site.qsub("true", "-h")
    wide = site.qsub("true", "-l", "ncpus=4")
    site.ok("qrun", "0[4]")
    site.ok("qrun", "-H", HOST, "0[1]")
    assert site.states("-t", array) == "HRHHRH"
    for words, text in (
        (["0[2]"], "Invalid request MSG=Cannot run job. Array slot limit is 2 and there are"),
        (["0[1]"], f"Request invalid for state of job MSG=job already running 0[1].{HOST}"),
        ([held], "HELD"),
        ([wide], "it waits for 4 slots"),
        (["-H", "nosuch", wide], f"Unknown node in hostlist 'nosuch...' for job {wide}"),
        (["9999"], f"Unknown Job Id Error MSG=cannot locate job 9999.{HOST}"),
    ):
        result = site.run("qrun", *words)
        assert (result.returncode, text in result.stderr) == (2, True), result.stderr


def test_qalter_refuses_what_would_change_nothing_or_too_much(site):
    array = site.qsub("true", "-h", "-t", "1-3")
    for words, text in (
        (["-t", "", "-h", "n"], "not an index"),
        (["-t", "1-2"], "say what to change"),
        (["-W", "block=true"], "only to qsub"),
    ):
        assert text in site.run("qalter", *words, array).stderr
    assert site.states("-t", array) == "HHH"


def test_holds(site):
    job = site.qsub("true", "-h")
    site.ok("qhold", "-h", "os", job)
    assert site.job(job)["Hold_Types"] == "sou"
    site.ok("qrls", job)
    assert "release it with qrls -h so" in site.job(job)["comment"]
    assert site.run("qhold", "-h", "x", job).returncode == 2
    site.ok("qrls", "-h", "os", job)
    assert site.finished(job)["exit_status"] == "0"


def test_holding_a_running_job_says_that_it_goes_on(site):
    job = site.qsub(ENDLESS)
    assert "already running" in site.run("qhold", job).stderr
    assert (site.job(job)["job_state"], site.job(job)["Hold_Types"]) == ("R", "u")


def test_qdel_all(site):
    running = site.qsub(ENDLESS)
    waiting = site.qsub("true", "-h")
    site.ok("qdel", "all")
    assert site.finished(running)["exit_status"] == "271"
    assert "exit_status" not in site.finished(waiting)


def test_qrls_names_the_holds_that_remain(site, alice):
    job, array = alice.qsub(ENDLESS, "-h"), alice.qsub(ENDLESS, "-h", "-t", "1-3")
    site.ok("qhold", "-h", "o", job)
    site.ok("qhold", "-h", "s", "-t", "2", array)
    result = alice.run("qrls", job)
    assert result.returncode == 0
    assert f"{job} still has an operator hold; release it with qrls -h o, which" in result.stderr
    assert alice.run("qrls", "-t", "1", array).stderr == ""
    warning = site.run("qrls", array).stderr
    assert warning.endswith("still has elements with a system hold; release it with qrls -h s\n")
    assert site.run("qrls", "-h", "os", job, array).stderr == ""
