"""What a maui.cfg's attributes do to jobs."""

import pytest

from tests.support.bench import Bench, node, request_group
from tests.support.rig import Rig
from torsion.model.scheduler_records import PolicyDefaults
from torsion.model.settings import Queue
from torsion.protocol.requests import Submit
from torsion.scheduler.policy.job_limits import default_walltime_s
from torsion.scheduler.policy.job_policy import EffectivePolicy


def cluster(policy, slots=4) -> Bench:
    nodes = [node("n1", slots), node("n2", slots, properties=("fast",))]
    return Bench(nodes, policy, PolicyDefaults.MAUI)


def effective_policy(policy, resources="", **fields) -> EffectivePolicy:
    bench = cluster(policy)
    return bench.scheduler.effective_policy(request_group(resources, **fields), bench.now)


def started(bench, count, resources="walltime=60", **fields):
    """Submits so many jobs, and returns how many start."""
    for _ in range(count):
        bench.submit(resources, **fields)
    return len(bench.schedule())


@pytest.mark.parametrize(
    ("access", "admitted"),
    [
        ("USERLIST=!ada", {"bo", "bo, long", "cy"}),
        ("GROUPLIST=lab USERLIST=!ada", {"bo", "bo, long"}),
        ("USERLIST=bo MAXTIME=1:00:00", {"ada", "bo", "bo, long", "cy"}),
        ("USERLIST=bo MAXTIME=1:00:00*", {"bo"}),
        ("USERLIST=bo TIMELIMIT=1:00:00 TIMELOGIC=AND", {"bo"}),
        ("GROUPLIST=lab* MAXTIME=1:00:00", {"ada", "bo"}),
        ("USERLIST=ada=|cy-", {"ada", "cy"}),
        ("USERLIST=[ALL] PROCLIMIT<=1*", {"ada", "bo", "bo, long"}),
        ("JOBATTRLIST=PREEMPTEE\nUSERCFG[cy] JOBFLAGS=PREEMPTEE", {"cy"}),
        ("DEPTH=2", set()),
    ],
)
def test_who_may_use_a_reservation(access, admitted):
    jobs = {
        "ada": ("walltime=60", "ada", "lab"),
        "bo": ("walltime=60", "bo", "lab"),
        "bo, long": ("walltime=2:00:00", "bo", "lab"),
        "cy": ("walltime=60,ncpus=2", "cy", "guests"),
    }
    policy = f"SRCFG[a] HOSTLIST=n1 PERIOD=INFINITY {access}"
    assert admitted == {
        name
        for name, (resources, user, group) in jobs.items()
        if effective_policy(policy, resources, user=user, group=group).reservations
    }


@pytest.mark.parametrize(
    ("policy", "qoses"),
    [
        ("USERCFG[ada] QLIST=a\nCLASSCFG[batch] QDEF=b", ["b", "DEFAULT", "a"]),
        ("USERCFG[ada] QLIST=a:b\nCLASSCFG[batch] QLIST=b:c&", ["b", "c"]),
        ("USERCFG[ada] QDEF=a QLIST=b&\nCLASSCFG[batch] QLIST=b:c&", ["b"]),
        ("USERCFG[ada] QDEF=a^\nCLASSCFG[batch] QDEF=b QLIST=c&", ["a"]),
        ("USERCFG[ada] QLIST=[ALL]\nQOSCFG[a] PRIORITY=1", ["DEFAULT", "a"]),
    ],
)
def test_the_qoses_that_are_open_with_the_default_first(policy, qoses):
    assert effective_policy(policy).allowed_qoses == qoses


@pytest.mark.parametrize(
    ("policy", "count"),
    [
        ("CLASSCFG[batch] MAXJOB[GROUP]=3", 3),
        ("CLASSCFG[batch] MAXJOB[GROUP]=3 MAXJOB[GROUP:lab]=1", 1),
        ("CLASSCFG[batch] MAXJOB[GROUP:other]=1", 8),
        ("USERCFG[ada] MAXPROC[CLASS:batch]=2", 2),
        ("GROUPCFG[lab] MAXJOB[QOS:DEFAULT]=2", 2),
        ("USERCFG[DEFAULT] MAXJOB=2\nUSERCFG[ada] MAXJOB=-1", 8),
        ("USERCFG[DEFAULT] MAXJOB=2,-1", 8),
        ("QOSCFG[DEFAULT] MAXJOB=3\nUSERCFG[ada] QDEF=a", 3),
        ("USERCFG[ada] QDEF=a MAXJOB=1\nQOSCFG[a] OMAXJOB=-1", 8),
        ("USERCFG[ada] QDEF=a MAXJOB=1 MAXPROC=5\nQOSCFG[a] QFLAGS=IGNJOBPERUSER", 5),
        ("USERCFG[ada] QDEF=a MAXJOB=1\nQOSCFG[a] QFLAGS=IGNJOBPERGROUP", 1),
        ("USERCFG[ada] QDEF=a MAXJOB=1\nQOSCFG[a] FLAGS=IGNMAXJOB", 8),
        ("CLASSCFG[batch] NODEACCESSPOLICY=SINGLEJOB", 2),
        ("USERCFG[ada] JOBFLAGS=DEDICATEDNODE", 2),
        ("CLASSCFG[batch] DEFAULT.FEATURES=fast", 4),
    ],
)
def test_how_many_of_eight_jobs_start(policy, count):
    assert started(cluster(policy), 8) == count


def test_a_queue_may_keep_each_node_for_one_user():
    bench = cluster("CLASSCFG[batch] NODEACCESSPOLICY=SINGLEUSER")
    assert [started(bench, 1, user=name) for name in ("ada", "bo", "cy", "ada")] == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("policy", "resources", "refusal"),
    [
        ("SYSTEMMAXJOBWALLTIME 1:00:00", "walltime=3600", ""),
        ("SYSTEMMAXJOBWALLTIME 1:00:00", "walltime=3601", "at most 01:00:00 (SYSTEMMAXJOBWALL"),
        ("SYSTEMMAXJOBWALLTIME -1", "", ""),
        ("SYSTEMMAXPROCPERJOB 3", "nodes=2:ppn=2", "at most 3 slots"),
        ("SYSTEMMAXPROCPERJOB 3\nQOSCFG[DEFAULT] QFLAGS=IGNSYSTEM", "ncpus=4", ""),
        ("SYSTEMMAXPROCPERJOB 3\nQOSCFG[DEFAULT] OMAXJPROC=4", "ncpus=4", ""),
        ("SYSTEMMAXPROCSECONDPERJOB 100", "ncpus=2,walltime=51", "at most 100 slot-seconds"),
        ("CLASSCFG[batch] MAX.WCLIMIT=60", "", "has no walltime"),
        ("CLASSCFG[DEFAULT] MAXNODEPERJOB=1", "nodes=2", "(MAXNODEPERJOB of queue batch)"),
        ("CLASSCFG[batch] MAXPROCPERJOB=2", "ncpus=3", "at most 2 slots"),
        ("CLASSCFG[batch] JOBFLAGS=ADVRES", "", "needs a reservation, and has access to none"),
        ("NODECFG[n1] PARTITION=a\nSYSCFG PLIST=", "", "access to no partition"),
    ],
)
def test_what_the_policy_refuses(policy, resources, refusal):
    found = effective_policy(policy, resources).refusal
    assert refusal in found and bool(found) == bool(refusal)


@pytest.mark.parametrize(
    ("policy", "seconds"),
    [
        ("FSDEPTH 1", 0),
        ("SYSTEMDEFAULTJOBWALLTIME 10", 10),
        ("SYSTEMDEFAULTJOBWALLTIME 10\nCLASSCFG[batch] DEFAULT.WCLIMIT=20", 20),
        ("CLASSCFG[batch] DEFAULT.WCLIMIT=20 QDEF=a\nQOSCFG[a] DEFAULT.WCLIMIT=30", 30),
    ],
)
def test_the_default_walltime(policy, seconds):
    assert default_walltime_s(cluster(policy).scheduler.policy, request_group()) == seconds


@pytest.mark.parametrize(
    ("access", "resources", "nodes"),
    [
        ("USERCFG[ada] PLIST=a", "", {"n1", "n2"}),
        ("SYSCFG PLIST=\nUSERCFG[ada] PLIST=a", "", {"n1"}),
        ("SYSCFG PLIST=\nCLASSCFG[batch] PDEF=DEFAULT", "", {"n2"}),
        ("CLASSCFG[batch] PLIST=a&", "", {"n1"}),
        ("", "feature=a", {"n1"}),
    ],
)
def test_jobs_keep_to_their_partitions(access, resources, nodes):
    bench = cluster(f"NODECFG[n1] PARTITION=a\n{access}", slots=1)
    started(bench, 2, resources)
    assert {name for number in bench.started for name in bench.nodes_of(number)} == nodes


def test_a_users_flags_and_priority_let_it_preempt():
    policy = "USERCFG[ada] JOBFLAGS=PREEMPTOR PRIORITY=5\nGROUPCFG[guests] JOBFLAGS=PREEMPTEE"
    owner, guest = effective_policy(policy), effective_policy(policy, user="bo", group="guests")
    assert (
        owner.preempts
        and guest.preemption == "REQUEUE"
        and guest.preemption_level < owner.preemption_level
    )


def test_a_queues_priority_in_qmgr_comes_before_the_default():
    bench = cluster("CLASSWEIGHT 1\nCLASSCFG[DEFAULT] PRIORITY=5")
    bench.scheduler.settings.set_server_and_queues(
        bench.scheduler.settings.server, {"high": Queue("high", priority=70)}
    )
    formulas = (
        bench.scheduler.priority_formula(request_group(queue=name), bench.now)
        for name in ("high", "batch")
    )
    assert [formula.priority(0) for formula in formulas] == [70, 5]


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [
        ("QOSCFG[DEFAULT] QFLAGS=USERESERVED:chem", {"n2"}),
        ("QOSCFG[DEFAULT] QFLAGS=USERESERVED:NOBF", {"n1", "n2"}),
        ("CLASSCFG[batch] JOBFLAGS=ADVRES:bio", {"n1"}),
    ],
)
def test_a_flag_keeps_jobs_within_reservations(flags, nodes):
    policy = f"""{flags}
        SRCFG[bio] PERIOD=INFINITY HOSTLIST=n1 USERLIST=ada
        SRCFG[chem] PERIOD=INFINITY PARTITION=p TASKCOUNT=1 USERLIST=ada
        NODECFG[n2] PARTITION=p"""
    bench = Bench([node(name, 1) for name in ("n1", "n2", "n3")], policy, PolicyDefaults.MAUI)
    started(bench, 3)
    assert {name for number in bench.started for name in bench.nodes_of(number)} == nodes


def test_a_submitted_job_gets_the_policys_default_walltime():
    rig = Rig([4], "CLASSCFG[low] DEFAULT.WCLIMIT=1:00:00 MAX.WCLIMIT=2:00:00")
    for queue, resources in (("low", {}), ("low", {"walltime": "60"}), ("mid", {})):
        rig.ask(Submit(b"true", "job", b"/work", destination=queue, resources=resources))
    assert [job.request_group.request.walltime_s for job in rig.cluster.jobs.values()] == [
        3600,
        60,
        0,
    ]
