"""What the script of a routed job sees. The rules are tested in tests/unit/rules/jobs."""

import pytest

from tests.support.shell import wait_until


@pytest.fixture
def routed(cluster):
    cluster.qmgr("create queue short,long enabled=t, started=t, from_route_only=t")
    cluster.qmgr("s q short resources_max.walltime=60; s q long resources_max.walltime=600")
    cluster.qmgr("c q entry queue_type=route, route_destinations='short,long', enabled=t")
    cluster.qmgr("set queue entry started=t; set server default_queue=entry")
    return cluster


def test_a_routed_job_is_told_both_its_queues(routed):
    assert routed.output_of("echo $PBS_O_QUEUE $PBS_QUEUE") == "entry short\n"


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
