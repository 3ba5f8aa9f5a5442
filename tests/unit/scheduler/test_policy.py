"""The scheduler's policy, set and seen through the commands."""

from tests.support.scheduling import (
    ENDLESS,
    estimated_start,
    idle_order,
    reason,
    set_policy,
    submit,
)
from tests.support.shell import HOST
from torsion.daemon.own_user import own_account

USER = own_account().user
SITE = """SERVERHOST head
FSDEPTH    7  # a week
USERCFG[DEFAULT] MAXJOB=2,4
NODEALLOCATIONPOLICY PRIORITY
NODECFG[DEFAULT] PRIORITYF='APROCS - LOAD'
"""


def settings(site):
    """Returns where each setting comes from, by the setting's line."""
    parts = (line.partition(" # ") for line in site.ok("showconfig").splitlines())
    return {" ".join(line.split()): origin for line, _, origin in parts if origin}


def test_the_policy_is_live_stored_and_says_where_it_comes_from(site):
    (path := site.work / "maui.cfg").write_text(SITE)
    at_first = settings(site)
    assert at_first["FSDEPTH 8"] == "default"
    trial = site.run("torsion", "policy", "load", "--dry-run", "maui.cfg")
    assert trial.stdout == f"would load 4 settings from {path}\n"
    assert f"{path}, line 1: SERVERHOST has no effect" in trial.stderr
    assert settings(site) == at_first

    site.ok("torsion", "policy", "load", "maui.cfg")
    site.ok("changeparam", "FSDECAY", "0.5")
    site.ok("torsion", "policy", "unset", "FSDEPTH")
    loaded = settings(site)
    assert loaded["USERCFG[DEFAULT] MAXJOB=2,4"] == f"{path}, line 3"
    assert loaded["FSDECAY 0.5"] == f"set by {USER}@{HOST}"
    assert loaded["FSDEPTH 8"] == loaded["QUEUETIMEWEIGHT 1"] == "Maui's default"

    for words, text, cause in (
        (("set", "FSDECAY", "much"), "", "FSDECAY: 'much' is not a number"),
        (("load", "-"), "", "has no settings"),
        (("set", "FSDEPHT", "3"), "", "did you mean FSDEPTH?"),
        (("unset", "USERCFG[nobody]"), "", "is not set"),
    ):
        refused = site.run("torsion", "policy", *words, stdin=text)
        assert (refused.returncode, cause in refused.stderr) == (1, True)
    site.restart()
    assert settings(site) == loaded

    printed = site.ok("showconfig")
    assert site.run("torsion", "policy", "load", "-", stdin=printed).stderr == ""
    assert site.ok("showconfig") == printed
    site.ok("torsion", "policy", "reset")
    assert settings(site) == at_first
    defaults = site.ok("showconfig")
    assert site.run("torsion", "policy", "load", "-", stdin=defaults).stderr == ""
    assert site.ok("showconfig") == defaults
    site.ok("torsion", "policy", "load", "-", stdin=printed)
    assert settings(site).keys() == loaded.keys()


def test_a_soft_limit_yields_to_others_and_a_hard_one_holds(site):
    set_policy(site, "ACCOUNTCFG[a] MAXJOB=1,2")
    site.qmgr("set server scheduling = false")
    own = [submit(site, 1, "10:00", "-A", "a") for _ in range(3)]
    other = submit(site, 3)
    assert "scheduling is turned off" in site.run("showstart", other).stderr
    site.qmgr("set server scheduling = true")
    assert site.states("-t") == "RQQR"
    assert "more only on slots that nobody else can use" in reason(site, own[1])
    site.ok("qdel", other)
    assert site.states("-t") == "RRQC"
    assert "at most 2 jobs at a time (ACCOUNTCFG[a] MAXJOB)" in reason(site, own[2])
    site.ok("torsion", "policy", "unset", "ACCOUNTCFG[a]")
    assert site.states("-t") == "RRRC"


def test_jobs_beyond_an_idle_limit_are_blocked_until_there_is_room_in_line(site):
    set_policy(site, "USERCFG[DEFAULT] MAXIJOB=1")
    first, _, last = (submit(site, 4) for _ in range(3))
    assert idle_order(site) == ["1"]
    assert "at most 1 job eligible to start (USERCFG[DEFAULT] MAXIJOB)" in reason(site, last)
    site.restart()
    assert idle_order(site) == ["1"]
    site.ok("qdel", first)
    assert idle_order(site) == ["2"]


def test_a_qos_is_for_those_who_may_use_it_and_overrides_their_limits(site):
    set_policy(
        site,
        f"USERCFG[{USER}] MAXPROC=1 QLIST=wide",
        "QOSCFG[wide] OMAXPROC=3",
        "QOSCFG[x] MAXJOB=1",
    )
    assert "may not use the QOS x" in site.run("qsub", "-l", "qos=x", stdin="true").stderr
    for words in ((), (), ("-l", "qos=wide"), ("-W", "x=QOS:wide"), ("-l", "qos=wide")):
        last = submit(site, 1, "10:00", *words)
    assert site.states("-t") == "RQRRQ"
    assert "at most 3 slots at a time (QOSCFG[wide] OMAXPROC)" in reason(site, last)


def test_licences_are_counted_across_a_restart(site):
    set_policy(site, "NODECFG[GLOBAL] GRES=matlab:2")
    assert "there are 2 in all" in site.run("qsub", "-l", "gres=matlab:3", stdin="true").stderr
    first = site.qsub(ENDLESS, "-l", "gres=matlab:2")
    second = site.qsub(ENDLESS, "-l", "software=matlab")
    site.restart()
    assert "matlab: 2 of 2 are in use" in reason(site, second)
    site.ok("qdel", first)
    assert site.states("-t") == "CR"
    replacing = site.run("changeparam", "NODECFG[GLOBAL]", "GRES=ansys:1")
    assert "was matlab:2, which this replaces" in replacing.stderr


def test_fairshare_and_system_priorities_order_jobs_and_survive_a_crash(site):
    text = "FSPOLICY DEDICATEDPS\nFSACCOUNTWEIGHT 100\nACCOUNTCFG[DEFAULT] FSTARGET=50"
    site.ok("torsion", "policy", "load", "-", stdin=text)
    heavy = submit(site, 4, "10:00", "-A", "heavy")
    site.wait(1)
    site.end(heavy)
    site.ok("setres", "ALL")
    jobs = [submit(site, 4, "10:00", "-A", account) for account in ("heavy", "light", "heavy")]
    assert idle_order(site) == ["2", "1", "3"]
    assert site.ok("setspri", "1", jobs[2]) == "\njob system priority adjusted\n"
    site.restart()
    assert idle_order(site) == ["3", "2", "1"]
    assert "\nheavy*          100.00   50.00" in site.ok("diagnose", "-f")
    site.ok("qdel", jobs[2])
    site.ok("releaseres", "SYSTEM.0")
    assert site.states("-t") == "CQRC"


def test_backfill_takes_only_what_the_reserved_job_will_not_need(site):
    set_policy(site, "BACKFILLPOLICY NONE")
    submit(site, 2, "1:00:00")
    wide, long, short = submit(site, 4), submit(site, 1, "2:00:00"), submit(site)
    assert "BACKFILLPOLICY NONE" in reason(site, short)
    site.ok("torsion", "policy", "reset")
    assert site.states("-t") == "RQQR"
    assert f"at the time reserved for job {wide}" in reason(site, long)
    endless = site.qsub("true")
    assert "it has no walltime" in reason(site, endless)
    site.ok("qalter", "-l", "walltime=60", endless)
    assert site.states("-t") == "RQQRC"


def test_a_wide_jobs_estimated_start_does_not_recede(site):
    first = submit(site, 1, "1:00:00")
    wide = submit(site, 4)
    estimate = estimated_start(site, wide)
    short = site.qsub("true", "-t", "1-6", "-l", "walltime=10:00")
    long = site.qsub(ENDLESS, "-t", "1-6", "-l", "walltime=1:01:00")
    site.finished(short)
    assert estimated_start(site, wide) == estimate

    site.ok("qhold", long)
    urgent = submit(site, 4, "20:00")
    site.ok("setspri", "1", urgent)
    assert f"job {urgent} is first in line, with priority 1000000001" in site.ok("checkjob", wide)
    site.ok("qdel", urgent)
    site.ok("qrls", long)
    assert estimated_start(site, wide) == estimate
    site.ok("qdel", first)
    assert site.states(wide) == "R"
