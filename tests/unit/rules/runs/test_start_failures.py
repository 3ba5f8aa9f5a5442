"""A failed start costs the job nothing, and delays only the jobs that the fault concerns."""

import pytest

from tests.support.workload import NO_HOME, PROLOGUE_FAILS, Workload, failing_on

NODES = ["n1", "n2", "n3"]


def pass_time(rig, seconds):
    for _ in range(seconds):
        rig.advance(1)


def deferrals(rig):
    return sum(failures.deferrals for failures in rig.cluster.jobs.start_failures.values())


@pytest.mark.parametrize("end", [NO_HOME, PROLOGUE_FAILS])
def test_every_element_runs_elsewhere_and_the_node_is_named(end):
    rig = Workload([4] * 3, 10, failing_on("n1", end))
    rig.submit("low", array="1-100")
    assert rig.run() == 130
    assert rig.succeeded.total() == 100 and rig.in_service() == NODES
    (finding,) = rig.findings()
    assert (finding.serious, finding.subject) == (True, "n1") and end.note in finding.cause
    rig.wait(23 * 3600)
    assert rig.faulty_nodes() == ["n1"]
    rig.wait(2 * 3600)
    assert not (rig.faulty_nodes() or rig.cluster.scheduler.exclusions.by_user)


@pytest.mark.parametrize("end", [NO_HOME, PROLOGUE_FAILS])
def test_one_users_failed_starts_keep_nobody_else_from_the_node(end):
    rig = Workload([4], 1, failing_on("n1", end, users={"ada"}))
    stuck = [rig.submit("low") for _ in range(5)]
    for _ in range(100):
        assert rig.states(rig.submit("low", user="bob")) == "R"
        rig.advance(1)
    assert end.note in rig.reason(stuck[0]) and not deferrals(rig)


def test_a_node_on_which_several_users_cannot_start_backs_off():
    rig = Workload([4] * 3, 100, failing_on("n1", NO_HOME))
    for user in ("ada", "bob"):
        rig.submit("low", user=user)
    assert rig.in_service() == NODES
    rig.submit("low", user="cyd")
    assert rig.in_service() == ["n2", "n3"] and rig.states() == "RRR"


def test_a_node_that_has_started_another_users_job_does_not_back_off():
    barred = ("ada", "bob", "cyd")
    rig = Workload([4], 1, failing_on("n1", NO_HOME, users=barred))
    for user in (*barred, "dan"):
        rig.submit("low", user=user)
    pass_time(rig, 3)
    assert rig.succeeded == {"n1": 1}
    for _ in range(100):
        rig.advance(1)
        assert rig.in_service() == ["n1"]


def test_several_jobs_that_cannot_start_do_not_keep_a_good_one_from_the_node():
    rig = Workload([1], 1, lambda node, job, element: PROLOGUE_FAILS if job.number < 4 else None)
    for _ in range(5):
        rig.submit("low")
    pass_time(rig, 500)
    assert rig.states() == "QQQQC"
    for number in range(4):
        assert "where other jobs start" in rig.cluster.jobs.start_failures[number].cause


def test_a_broken_node_defers_nobody():
    rig = Workload([1], 1, failing_on("n1", PROLOGUE_FAILS))
    for _ in range(5):
        rig.submit("low")
    pass_time(rig, 500)
    assert not deferrals(rig) and rig.refused["n1"] < 30


def test_a_job_that_no_node_can_start_says_why_and_holds_up_no_other():
    rig = Workload([4] * 3, 1, lambda node, job, element: None if job.number else NO_HOME)
    failing = rig.submit("low")
    for _ in range(100):
        assert rig.states(rig.submit("low")) == "R"
        rig.advance(1)
    assert "deferred" in rig.reason(failing) and NO_HOME.note in rig.reason(failing)
    assert not rig.faulty_nodes()


def test_a_job_gets_past_more_broken_nodes_than_it_takes_to_defer_it():
    rig = Workload([4] * 6, 1, lambda node, job, element: None if node == "n6" else NO_HOME)
    rig.submit("low")
    assert rig.run() < 60 and rig.succeeded == {"n6": 1}


def test_a_job_that_one_node_refuses_goes_elsewhere_although_its_owners_others_start_there():
    def fault(node, job, element):
        return NO_HOME if (node, job.number) == ("n1", 1) else None

    rig = Workload([4, 1], 30, fault)
    rig.submit("low", "nodes=n2")
    failing = rig.submit("low")
    for _ in range(8):
        rig.submit("low", "nodes=n1")
        pass_time(rig, 10)
    assert rig.states(failing) in "RC" and rig.refused.keys() == {"n1"}
