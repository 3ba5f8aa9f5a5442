"""What a queue admits, how many of its jobs run, and in what order."""

import pytest

from tests.support.scheduling import ENDLESS
from tests.support.shell import HOST
from torsion.daemon.own_user import own_account

USER, _, GROUP, _, _ = own_account()
USER_AND_QUEUE = f"user {USER}@{HOST}, queue batch"


def refusal(site, *words):
    result = site.run("qsub", *words, stdin="true")
    assert result.stdout == ""
    return result.returncode, result.stderr.removeprefix("qsub: submit error (")


def test_a_queue_bounds_what_jobs_ask_for(site):
    for bound, refused, accepted in (
        ("max.walltime=2:00:00", "walltime=3:00:00", "walltime=2:00:00"),
        ("max.walltime=2:00:00", "walltime=0", "walltime=1"),
        ("min.walltime=60", "walltime=59", "ncpus=1"),
        ("max.mem=200mb", "nodes=1:ppn=3,pmem=100mb", "nodes=1:ppn=2,pmem=100mb"),
        ("max.ncpus=2", "nodes=1:ppn=3", "select=2"),
        ("max.procct=2", "procs=3", "procs=2"),
        ("min.procct=2", "nodes=1", "ncpus=2"),
        ("max.nodect=1", "select=2", "procs=4"),
        ("max.nodes=1:ppn=2", "nodes=1:ppn=3", "nodes=1:ppn=2"),
    ):
        side, name = bound.partition("=")[0].split(".")
        site.qmgr(f"unset queue batch resources_max, resources_min; s q batch resources_{bound}")
        code, text = refusal(site, "-l", refused)
        assert code == 190
        assert f"MSG=cannot satisfy queue {side} {name} requirement)" in text
        site.qsub("true", "-h", "-l", accepted)


def test_a_job_that_gives_no_limit_gets_the_maximum(site):
    site.qmgr("set server resources_max.walltime=100, resources_max.cput=50")
    site.qmgr("set queue batch resources_max.walltime=200")
    job = site.job(site.qsub("true", "-h"))
    assert (job["Resource_List.walltime"], job["Resource_List.cput"]) == ("00:03:20", "00:00:50")


@pytest.mark.parametrize(
    ("setting", "code", "text"),
    [
        ("queue batch max_user_queuable=2", 228, f"exceeds the queue limit: {USER_AND_QUEUE})"),
        (
            "queue batch max_queuable=2",
            200,
            f"jobs in queue exceeds the queue limit: {USER_AND_QUEUE})",
        ),
        ("server max_user_queuable=2", 228, "the server's max_user_queuable is 2"),
    ],
)
def test_limits_on_queued_jobs_count_elements_and_survive_a_restart(site, setting, code, text):
    site.qmgr(f"set {setting}")
    assert refusal(site, "-t", "1-3")[0] == code
    site.qsub("true", "-h", "-t", "1-2")
    site.restart()
    refused = refusal(site)
    assert (refused[0], text in refused[1]) == (code, True)
    site.ok("qdel", "0[1]")
    site.qsub("true")


@pytest.mark.parametrize("scope", ["queue batch", "server"])
@pytest.mark.parametrize("limit", ["max_running", "max_user_run", "max_group_run"])
def test_limits_on_running_jobs_hold_and_say_so(site, scope, limit):
    site.qmgr(f"set {scope} {limit} = 2")
    array = site.qsub(ENDLESS, "-t", "1-3")
    last = site.qsub("true")
    assert site.states("-t") == "RRQQ"
    assert "at most 2 jobs at a time" in site.job(last)["comment"]
    assert f"({limit})" in site.job(last)["comment"]
    site.end_all()
    assert [site.finished(job)["exit_status"] for job in (array, last)] == ["0", "0"]


def test_access_lists(site):
    def code_with(settings):
        site.qmgr(f"set {settings}")
        return site.run("qsub", "-h", stdin="true").returncode

    assert code_with("queue batch acl_users = somebody") == 0
    assert code_with("queue batch acl_user_enable = true") == 159
    assert f"MSG=user ACL rejected the submitting user: {USER_AND_QUEUE})" in refusal(site)[1]
    assert code_with(f"queue batch acl_users += {USER}@elsewhere") == 159
    assert code_with(f"queue batch acl_users += {USER}@*") == 0
    assert code_with("queue batch acl_group_enable = t, acl_groups = others") == 159
    assert code_with("queue batch acl_logic_or = t") == 0
    assert code_with(f"queue batch acl_logic_or = f, acl_groups = {GROUP}") == 0
    assert code_with("queue batch acl_host_enable = t, acl_hosts = *.elsewhere") == 162
    assert code_with(f"queue batch acl_hosts += {HOST}") == 0
    assert code_with("queue batch disallowed_types = batch") == 176
    assert code_with("queue batch disallowed_types = job_array") == 0
    assert code_with(f"server acl_user_enable = t, acl_users = '+,-{USER}'") == 159


@pytest.mark.parametrize(
    "setting", ["resources_default.neednodes=big", "features_required=big", "acl_hosts=other"]
)
def test_a_queue_can_be_tied_to_some_nodes(site, setting):
    site.qmgr(f"create node other properties=big; set queue batch {setting}")
    assert "other is down" in site.job(site.qsub("true"))["comment"]


def test_qmove_checks_the_new_queue_and_swaps_defaults(site):
    site.qmgr("s q batch resources_default.walltime=500, started=f")
    site.qmgr("c q quick enabled=t, started=t, resources_max.walltime=60")
    defaulted, long = site.qsub("true"), site.qsub("true", "-l", "walltime=500")
    result = site.run("qmove", "quick", defaulted, long)
    assert (result.returncode, long in result.stderr) == (190, True)
    moved = site.finished(defaulted)
    assert (moved["queue"], moved["Resource_List.walltime"]) == ("quick", "00:01:00")
    assert site.job(long)["queue"] == "batch"
    assert site.run("qmove", "nosuch", long).stderr.startswith(f"qmove: Unknown queue {long}")
    running = site.qsub(ENDLESS, "-q", "quick")
    assert site.run("qmove", "batch", running).returncode == 170


def test_queues_are_switched_by_name_or_all_at_once(site):
    def switches():
        return [row.split()[3:5] for row in site.ok("qstat", "-Q").splitlines()[2:]]

    site.qmgr("create queue other")
    site.ok("qstop", "batch")
    site.ok("qenable", f"@{HOST}")
    assert switches() == [["yes", "no"], ["yes", "no"]]
    site.ok("qstart", "other")
    assert site.run("qdisable", "nosuch", "batch").returncode == 172
    assert switches() == [["no", "no"], ["yes", "yes"]]
    assert refusal(site) == (
        175,
        f"Queue is not enabled MSG=queue is disabled: {USER_AND_QUEUE})\n",
    )


def test_priorities_and_qorder_decide_who_goes_first(site):
    site.qmgr(f"s s scheduling=f; s n {HOST} np=1; c q urgent enabled=t, started=t, Priority=5")
    first, second, third = (site.qsub("true") for _ in range(3))
    raised, urgent = site.qsub("true", "-p", "10"), site.qsub("true", "-q", "urgent")
    site.ok("qorder", first, third)
    assert site.ok("qselect").split() == [third, second, first, raised, urgent]
    site.restart()
    site.qmgr("set server scheduling = true")
    site.finished(first)
    assert [job for _, job, _ in site.accounting("S")] == [urgent, raised, third, second, first]


def test_a_queues_list_of_nodes_may_have_patterns(site):
    site.qmgr(f"set queue batch acl_hosts = {HOST[0]}*")
    assert site.finished(site.qsub("true"))["exit_status"] == "0"
    site.qmgr(f"set queue batch acl_hosts = not-{HOST}*")
    assert refusal(site)[0] == 190


def test_a_resource_that_a_default_uses_stays_declared(site):
    site.qmgr("set server extra_resc=jobfs; set queue batch resources_default.jobfs=1gb")
    assert "still has a default" in site.run("qmgr", "-c", "unset server extra_resc").stderr


@pytest.mark.parametrize(
    ("setting", "words", "code"),
    [
        ("set queue batch enabled=false", [], 175),
        ("unset server default_queue", [], 191),
        ("set server max_job_array_size=5", ["-t", "1-10"], 235),
        ("set server max_slot_limit=2", ["-t", "1-4%3"], 235),
    ],
)
def test_settings_that_refuse_jobs(site, setting, words, code):
    site.qmgr(setting)
    assert site.run("qsub", *words, stdin="true").returncode == code
