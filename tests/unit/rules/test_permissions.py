"""What owners, other users, operators and managers may do."""

import pytest

from tests.support.scheduling import ENDLESS
from tests.support.shell import HOST


def test_what_is_for_operators_is_refused_to_a_jobs_owner(site, alice, bob):
    running = alice.qsub(ENDLESS, "-l", "walltime=1:00:00")
    held = alice.qsub("true", "-h")
    for words in (
        ("qalter", "-l", "walltime=5:00:00", running),
        ("qalter", "-l", "walltime=0", running),
        ("qalter", "-h", "s", held),
        ("qrerun", running),
        ("qdel", "-p", held),
        ("qdel", "-m", "why", held),
        ("qstop", "batch"),
        ("qterm",),
    ):
        assert alice.run(*words).returncode == 159, words
    assert "Unauthorized Request" in alice.run("qrun", held).stderr
    for words in (("qalter", "-N", "x"), ("qsig",), ("qmove", "batch"), ("qorder", running)):
        assert bob.run(*words, held).returncode == 159, words
    assert bob.run("qsub", "-W", f"depend=beforeok:{held}", stdin="true").returncode == 159
    assert bob.run("qsub", "-u", "alice", stdin="true").returncode == 177
    alice.ok("qalter", "-l", "walltime=30:00", running)
    site.ok("qalter", "-l", "walltime=5:00:00", running)
    assert alice.job(running)["Resource_List.walltime"] == "05:00:00"


def test_query_other_jobs_hides_them(site, alice, bob):
    job = alice.qsub("true", "-h")
    site.qmgr("set server query_other_jobs = false")
    assert bob.ok("qstat") == bob.ok("qselect") == ""
    assert bob.run("qstat", job).stderr == f"qstat: Unauthorized Request  {job}\n"
    assert bob.run("tracejob", job).returncode == 159
    assert alice.states() == site.states() == "H"


def test_a_group_list_looks_at_the_jobs_group_unless_it_is_sloppy(site, alice, bob):
    site.qmgr("set queue batch acl_group_enable = true, acl_groups = lab")
    assert alice.run("qsub", stdin="true").returncode == 159
    alice.qsub("true", "-W", "group_list=lab")
    site.qmgr("set server acl_group_sloppy = true")
    alice.qsub("true")
    assert bob.run("qsub", stdin="true").returncode == 159


@pytest.mark.parametrize("holds", ["uso", "suo", "osu"])
def test_qalter_needs_no_right_to_a_hold_that_the_job_has_and_keeps(site, alice, holds):
    job = alice.qsub("true", "-h")
    site.qmgr(f"set server operators = alice@{HOST}")
    assert alice.run("qalter", "-h", holds, job).returncode == 159
    site.ok("qalter", "-h", "s", job)
    alice.ok("qalter", "-h", holds, job)
    assert alice.job(job)["Hold_Types"] == "sou"
    assert alice.run("qalter", "-h", "uo", job).returncode == 159
