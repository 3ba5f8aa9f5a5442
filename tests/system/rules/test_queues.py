import pytest

from tests.support.shell import HOST, wait_until
from torsion.daemon.own_user import own_account

USER, _, GROUP, _, _ = own_account()
WHOSE = f"user {USER}@{HOST}, queue batch"


def refusal(cluster, *words):
    result = cluster.run("qsub", *words, stdin="true")
    assert result.stdout == ""
    return result.returncode, result.stderr.removeprefix("qsub: submit error (")


def test_a_queue_bounds_what_jobs_ask_for(cluster):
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
        cluster.qmgr(f"unset queue batch resources_max, resources_min; s q batch resources_{bound}")
        code, text = refusal(cluster, "-l", refused)
        assert code == 190
        assert f"MSG=cannot satisfy queue {side} {name} requirement)" in text
        cluster.qsub("true", "-h", "-l", accepted)


def test_a_job_that_names_no_limit_gets_the_most_that_it_may(cluster):
    cluster.qmgr("set server resources_max.walltime=100, resources_max.cput=50")
    cluster.qmgr("set queue batch resources_max.walltime=200")
    job = cluster.job(cluster.qsub("true", "-h"))
    assert (job["Resource_List.walltime"], job["Resource_List.cput"]) == ("00:03:20", "00:00:50")


@pytest.mark.parametrize(
    ("setting", "code", "text"),
    [
        ("queue batch max_user_queuable=2", 228, f"exceeds the queue limit: {WHOSE})"),
        ("queue batch max_queuable=2", 200, f"jobs in queue exceeds the queue limit: {WHOSE})"),
        ("server max_user_queuable=2", 228, "the server's max_user_queuable is 2"),
    ],
)
def test_limits_on_queued_jobs_count_elements_and_survive_a_restart(cluster, setting, code, text):
    cluster.qmgr(f"set {setting}")
    assert refusal(cluster, "-t", "1-3")[0] == code
    cluster.qsub("true", "-h", "-t", "1-2")
    cluster.kill("pbs_server")
    cluster.up()
    refused = refusal(cluster)
    assert (refused[0], text in refused[1]) == (code, True)
    cluster.ok("qdel", "0[1]")
    cluster.qsub("true")


@pytest.mark.parametrize("holder", ["queue batch", "server"])
@pytest.mark.parametrize("limit", ["max_running", "max_user_run", "max_group_run"])
def test_limits_on_running_jobs_hold_and_say_so(cluster, holder, limit):
    cluster.qmgr(f"set {holder} {limit} = 2")
    array = cluster.qsub("until [ -e gate ]; do sleep 0.05; done", "-d", ".", "-t", "1-3")
    last = cluster.qsub("true")
    assert cluster.states("-t") == "RRQQ"
    assert "at most 2 jobs at a time" in cluster.job(last)["comment"]
    assert f"({limit})" in cluster.job(last)["comment"]
    cluster.open_gate()
    assert [cluster.wait_for(job)["exit_status"] for job in (array, last)] == ["0", "0"]


def test_access_lists(cluster):
    def code_with(settings):
        cluster.qmgr(f"set {settings}")
        return cluster.run("qsub", "-h", stdin="true").returncode

    assert code_with("queue batch acl_users = somebody") == 0
    assert code_with("queue batch acl_user_enable = true") == 159
    assert f"MSG=user ACL rejected the submitting user: {WHOSE})" in refusal(cluster)[1]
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
def test_a_queue_can_be_tied_to_some_nodes(cluster, setting):
    cluster.qmgr(f"create node other properties=big; set queue batch {setting}")
    assert "other is down" in cluster.job(cluster.qsub("true"))["comment"]


@pytest.fixture
def routed(cluster):
    cluster.qmgr("create queue short,long enabled=t, started=t, from_route_only=t")
    cluster.qmgr("s q short resources_max.walltime=60; s q long resources_max.walltime=600")
    cluster.qmgr("c q entry queue_type=route, route_destinations='short,long', enabled=t")
    cluster.qmgr("set queue entry started=t; set server default_queue=entry")
    return cluster


def test_a_routing_queue_sends_each_job_to_the_first_that_takes_it(routed):
    jobs = [routed.job(routed.qsub("true", "-h", "-l", it)) for it in ("ncpus=1", "walltime=61")]
    assert [(job["queue"], job["Resource_List.walltime"]) for job in jobs] == [
        ("short", "00:01:00"),
        ("long", "00:01:01"),
    ]
    assert routed.output_of("echo $PBS_O_QUEUE $PBS_QUEUE") == "entry short\n"
    assert refusal(routed, "-q", "short")[0] == 176
    code, text = refusal(routed, "-l", "walltime=601")
    assert code == 193
    assert "short: it asks for walltime 00:10:01" in text
    assert "long: it asks for walltime 00:10:01" in text


def test_jobs_wait_in_a_routing_queue_until_there_is_room(routed):
    routed.qmgr("set queue entry route_destinations=short; set queue short max_user_queuable=1")
    routed.start_gated()
    later = [routed.qsub("echo $PBS_QUEUE", "-o", f"out{number}") for number in range(3)]
    routed.kill("pbs_server")
    routed.up()
    wait_until(lambda: "max_user_queuable of queue short is 1" in routed.job(later[0])["comment"])
    assert [routed.job(job)["queue"] for job in later] == ["entry"] * 3
    assert routed.states("-e") == "R"
    routed.open_gate()
    assert [routed.wait_for(job)["Resource_List.walltime"] for job in later] == ["00:01:00"] * 3
    assert (routed.work / "out2").read_text() == "short\n"
    assert [job for _, job, _ in routed.accounting("S")][1:] == later


def test_a_dependant_leaves_a_limited_queue_to_the_job_that_it_waits_for(routed):
    routed.qmgr("set queue entry route_destinations=long; set queue long max_queuable=1")
    parent = routed.qsub("true", "-W", "depend=on:1")
    child = routed.qsub("true", "-W", f"depend=afterok:{parent}")
    assert [routed.job(job)["queue"] for job in (parent, child)] == ["entry"] * 2
    routed.qsub("true", "-W", f"depend=beforeok:{parent}")
    assert routed.wait_for(child)["exit_status"] == "0"


def test_a_job_that_loses_its_last_route_ends_and_says_why(routed):
    routed.ok("qstop", "entry")
    job = routed.qsub("true", "-l", "walltime=100")
    assert "queue entry is stopped" in routed.job(job)["comment"]
    assert "keeps its type" in routed.run("qmgr", "-c", "s q entry queue_type=e").stderr
    routed.qmgr("set queue entry route_destinations='short,entry', started=t")
    comment = routed.wait_for(job)["comment"]
    assert "rejected by all possible destinations" in comment
    assert "circle" in comment


def test_qmove_checks_the_new_queue_and_swaps_defaults(cluster):
    cluster.qmgr("s q batch resources_default.walltime=500, started=f")
    cluster.qmgr("c q quick enabled=t, started=t, resources_max.walltime=60")
    defaulted, long = cluster.qsub("true"), cluster.qsub("true", "-l", "walltime=500")
    result = cluster.run("qmove", "quick", defaulted, long)
    assert (result.returncode, long in result.stderr) == (190, True)
    moved = cluster.wait_for(defaulted)
    assert (moved["queue"], moved["Resource_List.walltime"]) == ("quick", "00:01:00")
    assert cluster.job(long)["queue"] == "batch"
    assert cluster.run("qmove", "nosuch", long).stderr.startswith(f"qmove: Unknown queue {long}")
    running, _ = cluster.start_gated("-q", "quick")
    assert cluster.run("qmove", "batch", running).returncode == 170


def test_queues_are_switched_by_name_or_all_at_once(cluster):
    def switches():
        return [row.split()[3:5] for row in cluster.ok("qstat", "-Q").splitlines()[2:]]

    cluster.qmgr("create queue other")
    cluster.ok("qstop", "batch")
    cluster.ok("qenable", f"@{HOST}")
    assert switches() == [["yes", "no"], ["yes", "no"]]
    cluster.ok("qstart", "other")
    assert cluster.run("qdisable", "nosuch", "batch").returncode == 172
    assert switches() == [["no", "no"], ["yes", "yes"]]
    assert refusal(cluster) == (175, f"Queue is not enabled MSG=queue is disabled: {WHOSE})\n")


def test_priorities_and_qorder_decide_who_goes_first(cluster):
    cluster.qmgr(f"s s scheduling=f; s n {HOST} np=1; c q urgent enabled=t, started=t, Priority=5")
    first, second, third = (cluster.qsub("true") for _ in range(3))
    raised, urgent = cluster.qsub("true", "-p", "10"), cluster.qsub("true", "-q", "urgent")
    cluster.ok("qorder", first, third)
    assert cluster.ok("qselect").split() == [third, second, first, raised, urgent]
    cluster.kill("pbs_server")
    cluster.up()
    cluster.qmgr("set server scheduling = true")
    cluster.wait_for(first)
    assert [job for _, job, _ in cluster.accounting("S")] == [urgent, raised, third, second, first]


@pytest.mark.parametrize("where", ["qmgr", "torque.cfg"])
def test_a_submit_filter_rewrites_or_rejects(cluster, where):
    program = cluster.work / "filter"
    program.write_text(
        '#!/bin/sh\ncase "$*" in *refuse*) echo "not today" >&2; exit 255;; esac\n'
        "sed 's/-A wrong/-A right/'\n"
    )
    if where == "qmgr":
        cluster.qmgr(f"set server submit_filter = {program}")
    else:
        (cluster.home / "torque.cfg").write_text(f"# site\nSUBMITFILTER {program}\n")
    assert "cannot be run: Permission denied" in refusal(cluster)[1]
    program.chmod(0o755)
    assert cluster.job(cluster.qsub("#PBS -A wrong\ntrue"))["Account_Name"] == "right"
    code, text = refusal(cluster, "-N", "refuse")
    assert (code, text.startswith("not today\nqsub: Your job has been administratively")) == (
        1,
        True,
    )


@pytest.mark.parametrize("where", ["qmgr", "torque.cfg"])
def test_qalter_and_qmove_cannot_get_round_the_submit_filter(cluster, where):
    program = cluster.work / "filter"
    program.write_text(
        "#!/bin/sh\nscript=$(cat)\n"
        'case "$*" in *walltime=99:*) echo "too long" >&2; exit 255;; esac\n'
        'case "$script" in *"-q gold"*miner*) exit 255;; esac\n'
        "echo \"$script\" | sed 's/mem=9mb/mem=2mb/'\n"
    )
    program.chmod(0o755)
    cluster.qmgr("create queue gold enabled = true")
    if where == "qmgr":
        cluster.qmgr(f"set server submit_filter = {program}")
    else:
        (cluster.home / "torque.cfg").write_text(f"SUBMITFILTER {program}\n")
    miner, other = cluster.qsub("./miner", "-h"), cluster.qsub("true", "-h", "-t", "1-2")

    refused = cluster.run("qalter", "-l", "walltime=99:00:00", miner)
    assert refused.returncode == 1
    assert refused.stderr.startswith("too long\nqalter: the submit filter rejects this change to")
    assert "it wants -l mem=2mb" in cluster.run("qalter", "-l", "mem=9mb", miner).stderr
    assert cluster.run("qmove", "gold", miner, other).returncode == 1
    cluster.ok("qalter", "-l", "walltime=2:00:00", miner)

    job = cluster.job(miner)
    assert (job["queue"], job["Resource_List.walltime"]) == ("batch", "02:00:00")
    assert "Resource_List.mem" not in job and cluster.job(other)["queue"] == "gold"


def test_a_queues_list_of_nodes_may_have_patterns(cluster):
    cluster.qmgr(f"set queue batch acl_hosts = {HOST[0]}*")
    assert cluster.output_of("echo ran") == "ran\n"
    cluster.qmgr(f"set queue batch acl_hosts = not-{HOST}*")
    assert refusal(cluster)[0] == 190


def test_a_resource_that_a_default_uses_stays_declared(cluster):
    cluster.qmgr("set server extra_resc=jobfs; set queue batch resources_default.jobfs=1gb")
    assert "still has a default" in cluster.run("qmgr", "-c", "unset server extra_resc").stderr
