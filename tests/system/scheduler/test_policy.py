from tests.support.scheduling import (
    ENDLESS,
    estimated_start,
    idle_order,
    reason,
    set_policy,
    submit,
    wait_for_states,
)
from tests.support.shell import HOST, wait_until
from torsion.daemon.own_user import own_account

USER = own_account().user
SITE = """SERVERHOST head
FSDEPTH    7  # a week
USERCFG[DEFAULT] MAXJOB=2,4
NODEALLOCATIONPOLICY PRIORITY
NODECFG[DEFAULT] PRIORITYF='APROCS - LOAD'
"""


def settings(cluster):
    """Each origin, by its line."""
    parts = (line.partition(" # ") for line in cluster.ok("showconfig").splitlines())
    return {" ".join(line.split()): origin for line, _, origin in parts if origin}


def test_the_policy_is_live_stored_and_says_where_it_comes_from(cluster):
    (path := cluster.work / "maui.cfg").write_text(SITE)
    at_first = settings(cluster)
    assert at_first["FSDEPTH 8"] == "default"
    trial = cluster.run("torsion", "policy", "load", "--dry-run", "maui.cfg")
    assert trial.stdout == f"would load 4 settings from {path}\n"
    assert f"{path}, line 1: SERVERHOST has no effect" in trial.stderr
    assert settings(cluster) == at_first

    cluster.ok("torsion", "policy", "load", "maui.cfg")
    cluster.ok("changeparam", "FSDECAY", "0.5")
    cluster.ok("torsion", "policy", "unset", "FSDEPTH")
    loaded = settings(cluster)
    assert loaded["USERCFG[DEFAULT] MAXJOB=2,4"] == f"{path}, line 3"
    assert loaded["FSDECAY 0.5"] == f"set by {USER}@{HOST}"
    assert loaded["FSDEPTH 8"] == loaded["QUEUETIMEWEIGHT 1"] == "Maui's default"

    for words, text, cause in (
        (("set", "FSDECAY", "much"), "", "FSDECAY: 'much' is not a number"),
        (("load", "-"), "", "has no settings"),
        (("set", "FSDEPHT", "3"), "", "did you mean FSDEPTH?"),
        (("unset", "USERCFG[nobody]"), "", "is not set"),
    ):
        refused = cluster.run("torsion", "policy", *words, stdin=text)
        assert (refused.returncode, cause in refused.stderr) == (1, True)
    cluster.kill("pbs_server")
    cluster.up()
    assert settings(cluster) == loaded

    printed = cluster.ok("showconfig")
    assert cluster.run("torsion", "policy", "load", "-", stdin=printed).stderr == ""
    assert cluster.ok("showconfig") == printed
    cluster.ok("torsion", "policy", "reset")
    assert settings(cluster) == at_first
    defaults = cluster.ok("showconfig")
    assert cluster.run("torsion", "policy", "load", "-", stdin=defaults).stderr == ""
    assert cluster.ok("showconfig") == defaults
    cluster.ok("torsion", "policy", "load", "-", stdin=printed)
    assert settings(cluster).keys() == loaded.keys()


def test_a_soft_limit_yields_to_others_and_a_hard_one_holds(cluster):
    set_policy(cluster, "ACCOUNTCFG[a] MAXJOB=1,2")
    cluster.qmgr("set server scheduling = false")
    own = [submit(cluster, 1, "10:00", "-A", "a") for _ in range(3)]
    other = submit(cluster, 3)
    assert "scheduling is turned off" in cluster.run("showstart", other).stderr
    cluster.qmgr("set server scheduling = true")
    wait_for_states(cluster, "RQQR")
    assert "more only on slots that nobody else can use" in reason(cluster, own[1])
    cluster.ok("qdel", other)
    wait_for_states(cluster, "RRQC")
    assert "at most 2 jobs at a time (ACCOUNTCFG[a] MAXJOB)" in reason(cluster, own[2])
    cluster.ok("torsion", "policy", "unset", "ACCOUNTCFG[a]")
    wait_for_states(cluster, "RRRC")


def test_jobs_beyond_an_idle_limit_are_blocked_until_there_is_room_in_line(cluster):
    set_policy(cluster, "USERCFG[DEFAULT] MAXIJOB=1")
    first, _, last = (submit(cluster, 4) for _ in range(3))
    assert idle_order(cluster) == ["1"]
    assert "at most 1 job in line (USERCFG[DEFAULT] MAXIJOB)" in reason(cluster, last)
    cluster.kill("pbs_server")
    cluster.up()
    wait_until(lambda: idle_order(cluster) == ["1"])
    cluster.ok("qdel", first)
    wait_until(lambda: idle_order(cluster) == ["2"])


def test_a_qos_is_for_those_who_may_use_it_and_overrides_their_limits(cluster):
    set_policy(
        cluster,
        f"USERCFG[{USER}] MAXPROC=1 QLIST=wide",
        "QOSCFG[wide] OMAXPROC=3",
        "QOSCFG[x] MAXJOB=1",
    )
    assert "may not use the QOS x" in cluster.run("qsub", "-l", "qos=x", stdin="true").stderr
    for words in ((), (), ("-l", "qos=wide"), ("-W", "x=QOS:wide"), ("-l", "qos=wide")):
        last = submit(cluster, 1, "10:00", *words)
    wait_for_states(cluster, "RQRRQ")
    assert "at most 3 slots at a time (QOSCFG[wide] OMAXPROC)" in reason(cluster, last)


def test_licences_are_counted_across_a_restart(cluster):
    set_policy(cluster, "NODECFG[GLOBAL] GRES=matlab:2")
    assert "there are 2 in all" in cluster.run("qsub", "-l", "gres=matlab:3", stdin="true").stderr
    first = cluster.qsub(ENDLESS, "-l", "gres=matlab:2")
    second = cluster.qsub(ENDLESS, "-l", "software=matlab")
    cluster.kill("pbs_server")
    cluster.up()
    wait_until(lambda: "matlab: 2 of 2 are in use" in reason(cluster, second))
    cluster.ok("qdel", first)
    wait_for_states(cluster, "CR")
    replacing = cluster.run("changeparam", "NODECFG[GLOBAL]", "GRES=ansys:1")
    assert "was matlab:2, which this replaces" in replacing.stderr


def test_fairshare_and_system_priorities_order_jobs_and_survive_a_crash(cluster):
    text = "FSPOLICY DEDICATEDPS\nFSACCOUNTWEIGHT 100\nACCOUNTCFG[DEFAULT] FSTARGET=50"
    cluster.ok("torsion", "policy", "load", "-", stdin=text)
    cluster.output_of("sleep 0.2", "-A", "heavy", "-l", "nodes=1:ppn=4")
    cluster.ok("setres", "ALL")
    jobs = [submit(cluster, 4, "10:00", "-A", it) for it in ("heavy", "light", "heavy")]
    wait_until(lambda: idle_order(cluster) == ["2", "1", "3"])
    assert cluster.ok("setspri", "1", jobs[2]) == "\njob system priority adjusted\n"
    cluster.kill("pbs_server")
    cluster.up()
    assert idle_order(cluster) == ["3", "2", "1"]
    assert "\nheavy*          100.00   50.00" in cluster.ok("diagnose", "-f")
    cluster.ok("qdel", jobs[2])
    cluster.ok("releaseres", "SYSTEM.0")
    wait_for_states(cluster, "CQRC")


def test_backfill_takes_only_what_the_reserved_job_will_not_need(cluster):
    set_policy(cluster, "BACKFILLPOLICY NONE")
    submit(cluster, 2, "1:00:00")
    wide, long, short = submit(cluster, 4), submit(cluster, 1, "2:00:00"), submit(cluster)
    assert "BACKFILLPOLICY NONE" in reason(cluster, short)
    cluster.ok("torsion", "policy", "reset")
    wait_for_states(cluster, "RQQR")
    assert f"into the time reserved for job {wide}" in reason(cluster, long)
    endless = cluster.qsub("true")
    assert "it has no walltime" in reason(cluster, endless)
    cluster.ok("qalter", "-l", "walltime=60", endless)
    wait_for_states(cluster, "RQQRC")


def test_a_wide_jobs_estimated_start_does_not_recede(cluster):
    first = submit(cluster, 1, "1:00:00")
    wide = submit(cluster, 4)
    estimate = estimated_start(cluster, wide)
    short = cluster.qsub("true", "-t", "1-6", "-l", "walltime=10:00")
    long = cluster.qsub(ENDLESS, "-t", "1-6", "-l", "walltime=1:01:00")
    cluster.wait_for(short)
    assert estimated_start(cluster, wide) == estimate

    cluster.ok("qhold", long)
    urgent = submit(cluster, 4, "20:00")
    cluster.ok("setspri", "1", urgent)
    assert f"job {urgent} is first in line, with priority 1000000001" in cluster.ok(
        "checkjob", wide
    )
    cluster.ok("qdel", urgent)
    cluster.ok("qrls", long)
    assert estimated_start(cluster, wide) == estimate
    cluster.ok("qdel", first)
    cluster.wait_for(wide, "R")
