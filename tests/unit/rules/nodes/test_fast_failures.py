"""A node on which scripts fail at once must cost few jobs, and no other node may be blamed."""

import random

import pytest

from tests.support.workload import NOT_FOUND, PROLOGUE_ABORTS, Workload, failing_on
from torsion.model.run import Ending, RunEnd
from torsion.protocol import requests
from torsion.rules.explain import resource_reason
from torsion.rules.nodes import node_faults, node_state

DAY_S = 24 * 3600
NODES = ["n1", "n2", "n3"]


def everywhere(node, job, element):
    return NOT_FOUND


def submit_hundred(rig, form, user="ada"):
    if form == "array":
        rig.submit("low", array="1-100", user=user)
    elif form == "array with a limit":
        rig.submit("low", array="1-100%2", user=user)
    elif form == "small arrays":
        for _ in range(10):
            rig.submit("low", array="1-10", user=user)
    else:
        for number in range(100):
            rig.submit("low", f"walltime={7200 + number}", user=user)
            rig.advance(0.05)


@pytest.mark.parametrize("form", ["array", "array with a limit", "small arrays", "jobs"])
@pytest.mark.parametrize("seconds", [0, 3, 1200])
@pytest.mark.parametrize(("slots", "broken"), [(4, "n1"), (4, "n3"), (16, "n1"), (16, "n3")])
def test_one_broken_node_in_three_costs_at_most_twenty_of_a_hundred(slots, broken, seconds, form):
    rig = Workload([slots] * 3, seconds, failing_on(broken, NOT_FOUND))
    submit_hundred(rig, form)
    rig.run(max(1, seconds / 8))
    assert rig.failed[broken] <= 20 and rig.succeeded.total() == 100 - rig.failed[broken]
    assert rig.faulty_nodes() == ([broken] if rig.failed[broken] else [])
    assert rig.in_service() == NODES


@pytest.mark.parametrize("seconds", [2, 60, 3600])
def test_few_elements_fail_though_each_failure_frees_a_slot_for_the_next(seconds):
    rig = Workload([16] * 3, seconds)
    array = rig.submit("low", array="1-100")
    lost = 0
    while rig.cluster.jobs:
        while parts := rig.cluster.nodes["n2"].parts:
            rig.end(array, next(iter(parts.values())).live.record.element, 127)
            lost += 1
        rig.advance(seconds / 20)
    assert 16 < lost <= 20


def run_parallel_array(sizes, request, seconds, broken, breaks_after=0):
    """Runs an array whose runs fail at once if any of their nodes is broken.

    Returns how many elements failed, and the nodes that were named as faulty at any time.
    """
    rig = Workload(sizes, seconds)
    array = rig.submit("low", request, array="1-100")
    lost = 0
    named = set()

    def elements_on_broken_nodes():
        nodes = [rig.cluster.nodes[name] for name in broken]
        return [part.live.record.element for node in nodes for part in node.parts.values()]

    while rig.cluster.jobs:
        while rig.succeeded.total() >= breaks_after and (elements := elements_on_broken_nodes()):
            rig.end(array, min(elements), 255)
            lost += 1
            named.update(rig.faulty_nodes())
        if len(broken) == len(sizes):
            assert lost == 100, "an element was held back"
        rig.advance(seconds / 4)
        named.update(rig.faulty_nodes())
    assert len(rig.in_service()) == len(sizes)
    assert not any(series.probes for series in rig.cluster.series.by_key.values())
    return lost, named


@pytest.mark.parametrize("seconds", [2, 120])
@pytest.mark.parametrize("broken", NODES)
@pytest.mark.parametrize(
    ("sizes", "request_"),
    [
        ([4] * 3, "nodes=2:ppn=2"),
        ([4] * 3, "nodes=2"),
        ([16] * 3, "nodes=2:ppn=2"),
        ([16] * 3, "nodes=2"),
        ([16, 4, 8], "nodes=2:ppn=2"),
        ([4] * 4, "nodes=3:ppn=4"),
        ([4] * 20, "nodes=8:ppn=4"),
    ],
)
def test_only_the_broken_one_of_a_runs_nodes_is_blamed(sizes, request_, broken, seconds):
    lost, named = run_parallel_array(sizes, request_, seconds, [broken])
    assert lost <= 20 and named == ({broken} if lost else set())


@pytest.mark.parametrize("broken", ["n1", "n2"])
def test_a_node_that_breaks_in_the_middle_of_a_parallel_array_is_found(broken):
    lost, named = run_parallel_array([4] * 3, "nodes=2:ppn=2", 2, [broken], breaks_after=20)
    assert lost <= 20 and named == {broken}


@pytest.mark.parametrize("seed", range(4))
def test_parallel_elements_that_fail_at_random_leave_no_node_blamed(seed):
    bad = set(random.Random(seed).sample(range(200), 60))
    rig = Workload([4] * 3, 1)
    array = rig.submit("low", "nodes=2:ppn=2", array="0-199")
    while rig.cluster.jobs:
        while running := bad.intersection(rig.cluster.runs.of(array)):
            rig.end(array, min(running), 255)
        rig.advance(1)
    assert rig.now.uptime <= 1.3 * 140 / 2 and not rig.findings()


def test_two_broken_nodes_that_share_runs_are_both_found():
    lost, named = run_parallel_array([4] * 6, "nodes=2:ppn=2", 2, ["n1", "n2"])
    assert lost <= 20 and named == {"n1", "n2"}


@pytest.mark.parametrize("nodes", [2, 3, 12])
def test_a_parallel_script_that_fails_everywhere_is_not_slowed_and_blames_no_node(nodes):
    names = [f"n{number + 1}" for number in range(nodes)]
    assert run_parallel_array([4] * nodes, "nodes=2:ppn=2", 2, names) == (100, set())


def test_after_a_few_aborts_by_a_prologue_the_rest_go_elsewhere():
    rig = Workload([4] * 3, 1, failing_on("n1", PROLOGUE_ABORTS))
    rig.submit("low", array="1-40")
    rig.run()
    assert rig.failed == {"n1": 5}
    assert "the prologue exited with 1" in rig.findings()[0].cause


def test_a_node_that_breaks_in_the_middle_of_an_array_is_found():
    rig = Workload([4] * 3, 600)
    rig.submit("low", array="1-100")
    for _ in range(25):
        rig.advance(60)
    rig.fault = failing_on("n1", NOT_FOUND)
    rig.run(60)
    assert rig.failed["n1"] <= 7 and rig.faulty_nodes() == ["n1"]


def test_several_broken_nodes_among_many_are_all_found():
    broken = {f"n{number}" for number in range(1, 13)}
    rig = Workload([2] * 40, 30, lambda node, *_: NOT_FOUND if node in broken else None)
    rig.submit("low", array="1-300")
    rig.run(5)
    assert set(rig.faulty_nodes()) == broken and max(rig.failed.values()) <= 5


def test_the_node_is_named_for_a_day_and_the_waiting_job_says_why():
    rig = Workload([4] * 3, 60, failing_on("n2", NOT_FOUND))
    array = rig.submit("low", array="1-40")
    rig.advance(15)
    assert "n2 is left out for now, because ada's jobs fail at once there" in rig.reason(array)
    rig.run(10)
    (finding,) = rig.findings()
    assert (finding.serious, finding.subject) == (True, "n2")
    assert "5 elements of ada's array 0 in a row failed at once" in finding.cause
    assert "exit status 127" in finding.cause and "history --failed --node n2" in finding.remedy
    rig.wait(DAY_S - 1000)
    assert "ada's array 0" in resource_reason.remarks(rig.cluster, rig.cluster.nodes["n2"])
    rig.wait(1000)
    rig.wait(100)
    cluster = rig.cluster
    assert not (rig.findings() or cluster.hosts.faulty or cluster.series.by_key)
    assert not (cluster.scheduler.exclusions.by_user or cluster.series.failing)


@pytest.mark.parametrize("form", ["array", "array with a limit", "small arrays", "jobs"])
@pytest.mark.parametrize("nodes", [1, 2, 3, 12])
def test_a_script_that_fails_everywhere_takes_no_node_out_and_is_not_slowed(nodes, form):
    rig = Workload([4] * nodes, 5, everywhere)
    submit_hundred(rig, form)
    assert rig.failed.total() == 100
    rig.wait(1)
    assert not rig.findings() and len(rig.in_service()) == nodes
    assert not any(node_faults.is_kept_off(node, "ada") for node in rig.cluster.nodes.values())


def test_a_broken_script_is_not_slowed_while_its_owners_older_jobs_fill_the_other_nodes():
    rig = Workload([4] * 3, 1000, lambda node, job, element: NOT_FOUND if job.number else None)
    rig.submit("low", array="1-8")
    rig.advance(20)
    rig.submit("low", array="1-100")
    rig.advance(100)
    for _ in range(10):
        rig.submit("low")
    assert rig.failed == {"n3": 110} and not rig.findings()


def test_a_corrected_script_is_no_evidence_against_the_node_where_it_had_failed():
    rig = Workload([4] * 3, 5, lambda node, job, element: NOT_FOUND if job.number < 3 else None)
    for _ in range(4):
        rig.submit("low")
        rig.advance(20)
    assert rig.failed == {"n1": 3} and rig.succeeded == {"n2": 1}
    assert not rig.findings()


def test_a_script_that_failed_everywhere_does_not_hide_a_broken_node_once_it_is_corrected():
    rig = Workload([4] * 3, 60, everywhere)
    submit_hundred(rig, "jobs")
    rig.advance(30)
    rig.fault = failing_on("n1", NOT_FOUND)
    submit_hundred(rig, "jobs")
    rig.run(10)
    assert rig.succeeded.total() >= 90


@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize("seed", range(4))
def test_elements_that_fail_at_random_leave_no_node_blamed(share, seed):
    bad = set(random.Random(seed).sample(range(300), int(300 * share)))
    rig = Workload([4] * 3, 1, lambda node, job, element: NOT_FOUND if element in bad else None)
    rig.submit("low", array="0-299")
    assert rig.run() <= 1.3 * (300 - len(bad)) / 12 + 2
    assert not rig.findings()


def test_chance_failures_on_healthy_nodes_do_not_hide_the_broken_one():
    def fault(node, job, element):
        return NOT_FOUND if node == "n1" or element % 5 == 0 else None

    rig = Workload([16] * 3, 60, fault)
    rig.submit("low", array="1-100")
    rig.run(5)
    assert rig.failed["n1"] <= 20 and rig.faulty_nodes() == ["n1"]


def test_a_block_of_bad_inputs_leaves_no_node_blamed():
    rig = Workload([4] * 3, 1, lambda node, job, index: NOT_FOUND if 30 <= index < 37 else None)
    rig.submit("low", array="1-100")
    assert rig.run() <= 10
    assert not rig.findings()


def test_a_job_that_needs_the_excluded_node_gets_it():
    rig = Workload([4] * 3, 60, failing_on("n1", NOT_FOUND))
    rig.submit("low", array="1-20")
    rig.run(10)
    rig.fault = lambda *_: None
    free = rig.submit("low")
    assert rig.nodes_of(free) == ["n2"]
    assert rig.nodes_of(rig.submit("low", "nodes=n1")) == ["n1"]
    assert rig.nodes_of(rig.submit("low", "nodes=3")) == ["n2", "n3", "n1"]
    rig.ask(requests.Manage("set", "node", ["n2", "n3"], [("state", "=", "offline")]))
    assert rig.nodes_of(rig.submit("low")) == ["n1"]


def test_one_users_failures_exclude_no_other_user():
    rig = Workload([4] * 3, 60, failing_on("n1", NOT_FOUND, users={"ada"}))
    for _ in range(4):
        rig.submit("low", array="1-20")
        rig.run(10)
    assert rig.in_service() == NODES
    assert rig.nodes_of(rig.submit("low", user="bob")) == ["n1"]


def run_arrays(rig, *users):
    for user in users:
        rig.submit("low", array="1-20", user=user)
        rig.run(10)


def test_a_node_that_fails_several_users_is_withdrawn_for_a_while():
    rig = Workload([4] * 3, 20, failing_on("n1", NOT_FOUND))
    run_arrays(rig, "ada", "bob")
    assert rig.in_service() == NODES
    run_arrays(rig, "cyd")
    assert rig.in_service() == ["n2", "n3"]
    assert "withdrawn (the jobs of ada, bob, cyd fail at once" in rig.findings()[0].cause
    rig.wait(600)
    assert rig.in_service() == NODES
    run_arrays(rig, "cyd")
    rig.wait(1800)
    run_arrays(rig, "cyd")
    assert rig.in_service() == NODES


def test_a_node_is_not_withdrawn_while_it_works_for_another_user():
    rig = Workload([4] * 3, 20, failing_on("n1", NOT_FOUND, users={"ada", "bob", "cyd"}))
    run_arrays(rig, "ada", "bob", "dan", "cyd")
    assert rig.in_service() == NODES


def test_a_repaired_node_gets_the_array_back_by_itself():
    rig = Workload([4] * 3, 600, failing_on("n1", NOT_FOUND))
    rig.submit("low", array="1-100")
    rig.advance(15)
    rig.fault = lambda *_: None
    rig.advance(1800)
    assert len(rig.cluster.nodes["n1"].parts) == 1
    rig.advance(15)
    assert len(rig.cluster.nodes["n1"].parts) == 4
    (finding,) = rig.findings()
    assert not finding.serious and "seems to be repaired" in finding.cause
    assert finding.remedy.startswith("nothing;")


@pytest.mark.parametrize(
    "end",
    [
        RunEnd(Ending.FINISHED, "killed", 137, node_out_of_memory=True),
        RunEnd(Ending.FINISHED, "over its limit", -10),
    ],
)
def test_kills_for_memory_are_no_evidence(end):
    rig = Workload([4] * 3, 20, failing_on("n1", end))
    rig.submit("low", array="1-30", rerunnable=False)
    rig.run(10)
    assert rig.failed["n1"] == 22 and not rig.findings()


def test_runs_from_before_a_restart_of_the_server_are_evidence():
    rig = Workload([4] * 3, 600)
    array = rig.submit("low", array="1-100")
    rig.restart()
    rig.fault = failing_on("n1", NOT_FOUND)
    rig.end(array, 1, 127)
    assert rig.failed["n1"] <= 4


def test_a_restarted_server_still_names_the_node():
    rig = Workload([4] * 3, 20, failing_on("n1", NOT_FOUND))
    run_arrays(rig, "ada")
    rig.restart()
    assert [finding.subject for finding in rig.findings()] == ["n1"]
    rig.wait(DAY_S)
    rig.restart()
    assert not rig.findings()


def test_an_operator_ends_the_withdrawal_and_the_exclusions_of_a_repaired_node():
    rig = Workload([4] * 3, 20, failing_on("n1", NOT_FOUND))
    run_arrays(rig, "ada", "bob", "cyd")
    rig.fault = lambda *_: None
    rig.ask(requests.Manage("set", "node", ["n1"], [("state", "=", "free")]))
    assert rig.nodes_of(rig.submit("low")) == ["n1"]
    assert not any(finding.serious for finding in rig.findings())


def test_a_deleted_node_leaves_no_exclusion_behind():
    rig = Workload([4] * 3, 20, failing_on("n1", NOT_FOUND))
    run_arrays(rig, "ada")
    node_state.remove(rig.cluster, rig.cluster.nodes["n1"])
    del rig.node_runs["n1"]
    rig.wait(1)
    cluster = rig.cluster
    assert not (cluster.scheduler.exclusions.by_user or cluster.series.failing or rig.findings())
