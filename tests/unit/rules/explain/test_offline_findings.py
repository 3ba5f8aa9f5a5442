"""What `torsion doctor` says about jobs that wait for offline nodes."""

from tests.support.operations import count_operations
from tests.support.rig import Rig, submission
from torsion.protocol import requests
from torsion.rules.events import Caller
from torsion.rules.explain import health_findings, offline_findings

OPERATOR = Caller("root", 0, "root", "head", manager=True, operator=True)
GPU_NODE = (4, 8, 1)


def take_offline(rig, *names):
    rig.ask(requests.Manage("set", "node", list(names), [("state", "=", "offline")]))


def problems(rig, caller=OPERATOR):
    return [each for each in health_findings.general_findings(rig.cluster, caller) if each.serious]


def test_a_cluster_that_is_all_offline_has_one_problem_once_a_job_waits():
    rig = Rig([4, 4])
    take_offline(rig, "n1", "n2")
    rig.submit("low", held=True)
    assert problems(rig) == []
    rig.submit("low", "nodes=2", array="1-3")
    rig.submit("high")
    (problem,) = problems(rig)
    assert problem.cause.startswith("every node is offline, so 4 queued jobs cannot start")
    assert "`pbsnodes -c n1 n2`" in problem.remedy


def test_only_jobs_that_need_an_offline_node_are_a_problem():
    rig = Rig([4, 4, GPU_NODE])
    take_offline(rig, "n2", "n3")
    rig.submit("low", "nodes=1:ppn=4", array="1-3")
    assert problems(rig) == []
    number = rig.submit("low", "nodes=1:gpus=1")
    (problem,) = problems(rig)
    assert problem.subject == "n3" and "`pbsnodes -c n3`" in problem.remedy
    assert problem.cause == f"1 queued job cannot start (job {number}.head) while it is offline"
    rig.submit("low", "nodes=n2")
    (problem,) = problems(rig)
    assert problem.subject == "n2, n3" and problem.cause.startswith("2 queued jobs")


def test_a_job_is_named_only_to_those_who_may_see_it():
    rig = Rig([4])
    rig.ask(requests.Manage("set", "server", [], [("query_other_jobs", "=", "false")]))
    take_offline(rig, "n1")
    rig.submit("low")
    (problem,) = problems(rig, Caller("bob", 7, "bob", "head", manager=False, operator=False))
    assert "0.head" not in problem.cause


def test_the_cost_is_not_that_of_every_request_on_every_node():
    def cost(size):
        rig = Rig([4] * size + [GPU_NODE] * 2)
        rig.ask(requests.Manage("set", "server", [], [("scheduling", "=", "false")]))
        take_offline(rig, f"n{size + 2}")
        for number in range(1, size):
            rig.send(submission("low", f"nodes=1:gpus=1,mem={number}mb"))
            rig.send(submission("low", f"nodes=n{number}"))
        rig.commit()
        rig.submit("low", "nodes=2:gpus=1")
        assert len(list(offline_findings.findings(rig.cluster, OPERATOR))) == 1
        return count_operations(lambda: list(offline_findings.findings(rig.cluster, OPERATOR)))

    assert cost(200) < 5 * cost(50)
