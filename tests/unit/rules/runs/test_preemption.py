"""Which jobs are preempted, how, and when they come back."""

import pytest

from tests.support.rig import Rig, submission
from torsion.protocol import requests

PREEMPTOR = "CLASSCFG[high] JOBFLAGS=PREEMPTOR"
CAN_CHECKPOINT = {"checkpoint": "signal=USR1"}


def rig_of(nodes, preempt_policy="REQUEUE", *policy):
    """Returns a rig in which the jobs of the queue `high` preempt those of `low`."""
    return Rig(
        nodes,
        PREEMPTOR,
        f"CLASSCFG[low] JOBFLAGS=PREEMPTEE PREEMPTPOLICY={preempt_policy}",
        *policy,
    )


def ppn(slots, more=""):
    return f"nodes=1:ppn={slots},{more}"


def reserve(rig, hosts, in_s):
    rig.ask(requests.Reserve(hosts, "maint", int(rig.now.wall + in_s), duration_s=3600))


@pytest.mark.parametrize("preempt_policy", ["REQUEUE", "SUSPEND", "CHECKPOINT"])
@pytest.mark.parametrize("by", ["queue", "qos"])
def test_a_victim_gives_way_and_comes_back(preempt_policy, by):
    if by == "queue":
        rig = rig_of([2], preempt_policy)
        low, high = ("low", ppn(2)), ("high", ppn(2))
    else:
        rig = Rig(
            [2],
            "SYSCFG QLIST=big,small",
            "QOSCFG[big] PRIORITY=9 QFLAGS=PREEMPTOR",
            "QOSCFG[small] QFLAGS=PREEMPTEE",
            f"PREEMPTPOLICY {preempt_policy}",
        )
        low, high = ("high", ppn(2, "qos=small")), ("low", ppn(2, "qos=big"))
    rig.submit(*low, **CAN_CHECKPOINT)
    rig.wait(100)
    rig.submit(*high)
    if preempt_policy != "SUSPEND":
        assert rig.states() == "EQ" and "job 1.head" in rig.reason(0)
        assert "as soon as the jobs that it has preempted have left" in rig.reason(1)
        rig.settle()
    assert rig.states() == ("SR" if preempt_policy == "SUSPEND" else "QR")
    assert "it waits for 2 slots to be free; its start is reserved" in rig.reason(0)
    rig.wait(50)
    rig.end(1)
    assert rig.states() == "RC"
    used_s = rig.cluster.live_run(0, None).record.used_s(rig.now.wall)
    assert used_s == (0 if preempt_policy == "REQUEUE" else 100)


def test_the_victims_lose_the_least_work():
    rig = rig_of([4, 4, 4])
    for slots, then_s in ((4, 0), (1, 20), (1, 0), (1, 0), (1, 0), (1, 0), (1, 0), (1, 0), (1, 30)):
        rig.submit("low", ppn(slots))
        rig.wait(then_s)
    for number in (2, 3, 4):
        rig.end(number)
    rig.submit("low", array="1-3")
    rig.wait(1)
    # The second node loses 51 + 3, though it has an older job than the third, which loses 4 * 31.
    rig.submit("high", ppn(4))
    assert rig.states(0, 1, 5, 6, 7, 8, 9) == "RERRRREEE"


def test_one_wide_victim_may_lose_less_than_several_narrow_ones():
    rig = rig_of([4])
    rig.submit("low", array="1-2")
    rig.wait(4)
    rig.submit("low", ppn(2))
    rig.wait(6)
    rig.submit("high", ppn(2))
    assert rig.states() == "RREQ"


def test_a_job_that_loses_nothing_goes_first_and_one_that_cannot_rerun_never():
    rig = rig_of([3], "CHECKPOINT")
    rig.submit("low", **CAN_CHECKPOINT, rerunnable=False)
    rig.wait(50)
    rig.submit("low")
    rig.wait(50)
    rig.submit("low", rerunnable=False)
    rig.wait(1)
    for states in ("QRRR", "QQRRR", "QQRRRQ"):
        rig.submit("high")
        rig.settle()
        assert rig.states() == states
    assert "no jobs to preempt" in rig.reason(5)


@pytest.mark.parametrize(
    ("preempt_policy", "policy", "wanted"),
    [
        ("REQUEUE", "CLASSCFG[high] MAXPROC=1,8", ppn(2)),
        ("REQUEUE", "CLASSCFG[high] MAXNODE=1", "procs=4"),
        ("REQUEUE", "CLASSCFG[high] PRIORITY=1", ppn(2)),
        ("REQUEUE", "PREEMPTMINTIME 10:00", ppn(2)),
        ("REQUEUE", "SRCFG[all] HOSTLIST=n.* STARTTIME=0:30:00 USERLIST=root", ppn(2)),
        ("REQUEUE", "NODEACCESSPOLICY SHARED", ppn(3)),
        ("SUSPEND", "NODEACCESSPOLICY SHARED", ppn(2, "mem=4gb")),
        ("SUSPEND", "NODEACCESSPOLICY SHARED", "nodes=1:gpus=1"),
        ("SUSPEND", "NODEACCESSPOLICY SHARED", "software=matlab"),
    ],
)
def test_nobody_is_preempted_in_vain(preempt_policy, policy, wanted):
    rig = rig_of([(3, 8, 1)] * 2, preempt_policy, "NODECFG[GLOBAL] GRES=matlab:2")
    for name in ("n1", "n2"):
        rig.submit("low", f"nodes={name}:ppn=2:gpus=1,mem=6gb,software=matlab")
        rig.submit("mid", f"nodes={name}")
    rig.set(policy)
    rig.submit("high", wanted)
    rig.wait(60)
    assert rig.states() == "RRRRQ"


def test_a_run_is_preempted_for_its_licence_or_memory_alone():
    rig = rig_of([4], "REQUEUE", "NODECFG[GLOBAL] GRES=matlab:1")
    for wanted in ("software=matlab", "mem=7gb", ""):
        rig.submit("low", wanted)
        rig.wait(5)
    rig.submit("high", "software=matlab,mem=2gb")
    rig.settle()
    assert rig.states() == "QQRR"


def test_runs_that_are_about_to_end_are_waited_for():
    rig = rig_of([3])
    rig.submit("mid", "walltime=100")
    rig.submit("mid")
    rig.submit("low")
    rig.wait(98)
    rig.ask(requests.Delete(["1"]))
    rig.submit("high", ppn(2))
    assert rig.states() == "RERQ"
    rig.ask(requests.Alter(jobs=["0"], resources={"walltime": "1000"}))
    rig.settle()
    assert rig.states() == "RCQR"


def test_what_is_freed_is_kept_for_the_preemptor_even_across_a_restart():
    rig = rig_of([4])
    for _ in range(3):
        rig.submit("low", ppn(2, "walltime=100"))
    rig.submit("high", ppn(4))
    rig.finish_stopping(0)
    rig.submit("mid", "walltime=1")
    rig.restart()
    assert rig.states() == "QEQQQ"
    rig.finish_stopping(1)
    assert rig.states() == "QQQRQ"


def test_a_narrow_preemptor_does_not_take_a_wide_ones_place():
    rig = rig_of([2, 4, 4])
    for slots in (2, 4, 4):
        rig.submit("low", ppn(slots))
    rig.wait(10)
    rig.submit("high", ppn(2))
    rig.wait(1)
    rig.submit("high", ppn(4))
    rig.wait(1)
    assert rig.states().count("E") == 2
    rig.settle()
    assert sorted(rig.states(0, 1, 2)) == ["Q", "Q", "R"] and rig.states(3, 4) == "RR"


def test_a_preemptor_leaves_a_higher_priority_its_backfill_reservation():
    rig = rig_of([2, 2])
    rig.submit("mid", "nodes=n1,walltime=100")
    rig.submit("low", "nodes=n2:ppn=2")
    rig.ask(requests.SetPriority([str(rig.submit("mid", "nodes=n1:ppn=2"))], 5))
    rig.submit("high")
    rig.settle()
    assert rig.nodes_of(3) == ["n2"]


def test_a_preemptor_need_not_wait_for_a_slow_victim_or_a_failed_checkpoint():
    rig = rig_of([1, 1, 1], "CHECKPOINT")
    rig.submit("mid")
    for _ in range(2):
        rig.wait(1)
        rig.submit("low", **CAN_CHECKPOINT)
    rig.submit("high")
    first, second = (1, 2) if rig.states(1) == "E" else (2, 1)
    rig.fail_checkpoint(first)
    assert rig.states(first, second) == "RE"
    rig.end(0)
    assert rig.states(first, second, 3) == "RER"


def test_a_deleted_preemptor_frees_its_place_and_a_victim_keeps_its_own_status():
    rig = rig_of([2])
    rig.submit("low")
    rig.submit("low")
    rig.submit("high", ppn(2))
    rig.end(0, status=3)
    rig.finish_stopping(1)
    assert rig.states() == "CQR" and rig.store.job(0).outcome.exit_status == 3
    rig.end(2)
    rig.submit("low")
    rig.wait(10)
    rig.submit("high", ppn(2))
    rig.finish_stopping(1)
    rig.ask(requests.Delete(["4"]))
    assert rig.states(1, 3) == "RE"


@pytest.mark.parametrize("preempt_policy", ["REQUEUE", "SUSPEND"])
def test_arrays_preempt_arrays_and_no_victim_returns_between_two_elements(preempt_policy):
    rig = rig_of([2, 2], preempt_policy)
    rig.submit("low", array="1-4")
    rig.submit("high", array="1-4%3")
    if preempt_policy == "REQUEUE":
        assert "it has preempted" in rig.reason(1, 3)
        assert "it has preempted" not in rig.reason(1, 4)
    rig.settle()
    victims = sorted("RQQQ" if preempt_policy == "REQUEUE" else "RSSS")
    assert (sorted(rig.states(0)), rig.states(1)) == (victims, "RRRQ")
    rig.end(1, 1)
    assert (sorted(rig.states(0)), rig.states(1)) == (victims, "RRR")
    for element in (2, 3, 4):
        rig.end(1, element)
    assert rig.states() == "RRRRC"


def test_a_victim_is_left_alone_for_longer_each_time():
    rig = rig_of([1], "SUSPEND")
    waits = []
    rig.submit("low")
    for _ in range(4):
        preemptor = rig.submit("high")
        began = rig.now.uptime
        while rig.states(preemptor) == "Q":
            rig.wait(1)
        waits.append(rig.now.uptime - began)
        rig.end(preemptor)
    assert waits == [0, 5, 10, 20]


def test_a_wide_job_preempts_on_a_large_cluster_behind_one_that_cannot():
    rig = rig_of([16] * 120, "SUSPEND")
    rig.submit("low", array="1-1919")
    rig.submit("mid")
    rig.send(submission("high", "nodes=120:ppn=16"))
    rig.send(submission("high", "nodes=20:ppn=16"))
    rig.commit()
    assert (rig.states(0).count("S"), rig.states(2, 3)) == (320, "QR")
    rig.end(3)
    assert "S" not in rig.states(0)


def test_a_suspended_job_keeps_all_but_its_slots_and_resumes_first():
    rig = Rig([(2, 8, 1)], "NODECFG[GLOBAL] GRES=matlab:1")
    rig.submit("low", "nodes=1:ppn=2:gpus=1,mem=6gb,software=matlab")
    rig.signal("suspend", 0)
    for wanted in ("mem=4gb", "nodes=1:gpus=1", "software=matlab", "", ppn(2)):
        rig.submit("high", wanted)
    rig.restart()
    assert rig.states() == "SQQQRQ"
    for number, lack in enumerate(("qsig -s resume", "memory", "GPU", "matlab")):
        assert lack in rig.reason(number)
    assert rig.signal("resume", 0).warnings
    rig.submit("high", "walltime=2:00:00")
    assert "reserved for job 0.head" in rig.reason(6) and "is waiting to resume" in rig.reason(6)
    rig.end(4)
    assert rig.states() == "RQQQCQQ"


def test_a_resumed_job_keeps_to_its_nodes_rules():
    rig = Rig([2], "NODEACCESSPOLICY SINGLEJOB")
    rig.signal("suspend", rig.submit("low"))
    rig.submit("low")
    rig.signal("resume", 0)
    assert rig.states() == "SR" and "SINGLEJOB" in rig.reason(0)


@pytest.mark.parametrize("policy", ["BACKFILLPOLICY NONE", "QOSCFG[DEFAULT] QFLAGS=NOBF"])
def test_a_suspended_job_holds_up_nobody_on_other_nodes(policy):
    rig = rig_of([1, 1], "SUSPEND", policy)
    rig.submit("low")
    rig.submit("high", "nodes=n1")
    rig.submit("low")
    assert rig.states() == "SRR"


def test_the_oldest_job_keeps_its_deadline_while_another_is_suspended():
    rig = rig_of([1, 2], "SUSPEND", "STARVATIONTIME 300", "USERCFG[bob] PRIORITY=900")
    rig.submit("low")
    rig.submit("high", "nodes=n1")
    rig.submit("mid", ppn(2))
    oldest = rig.submit("mid", ppn(2))
    rig.wait(250)
    later = rig.submit("mid", ppn(2), user="bob")
    rig.end(2)
    assert rig.states(0, oldest, later) == "SRQ"


def test_a_fault_tolerant_job_resumes_without_a_node_that_it_has_lost():
    rig = rig_of([1, 1, 1], "SUSPEND")
    rig.submit("low", "nodes=3", fault_tolerant=True)
    rig.lose_part(0, "n3")
    rig.submit("mid", "nodes=n3")
    rig.submit("high", "nodes=n2")
    assert rig.states() == "SRR"
    rig.lose_part(0, "n2")
    assert rig.states() == "RRR"
