"""Routing queues."""

import pytest


def refusal(site, *words):
    result = site.run("qsub", *words, stdin="true")
    assert result.stdout == ""
    return result.returncode, result.stderr.removeprefix("qsub: submit error (")


@pytest.fixture
def routed(site):
    site.qmgr("create queue short,long enabled=t, started=t, from_route_only=t")
    site.qmgr("s q short resources_max.walltime=60; s q long resources_max.walltime=600")
    site.qmgr("c q entry queue_type=route, route_destinations='short,long', enabled=t")
    site.qmgr("set queue entry started=t; set server default_queue=entry")
    return site


def test_a_routing_queue_sends_each_job_to_the_first_that_takes_it(routed):
    jobs = [
        routed.job(routed.qsub("true", "-h", "-l", request))
        for request in ("ncpus=1", "walltime=61")
    ]
    assert [(job["queue"], job["Resource_List.walltime"]) for job in jobs] == [
        ("short", "00:01:00"),
        ("long", "00:01:01"),
    ]
    assert refusal(routed, "-q", "short")[0] == 176
    code, text = refusal(routed, "-l", "walltime=601")
    assert code == 193
    assert "short: it asks for walltime 00:10:01" in text
    assert "long: it asks for walltime 00:10:01" in text


def test_a_child_is_not_routed_into_a_limited_queue_ahead_of_its_parent(routed):
    routed.qmgr("set queue entry route_destinations=long; set queue long max_queuable=1")
    parent = routed.qsub("true", "-W", "depend=on:1")
    child = routed.qsub("true", "-W", f"depend=afterok:{parent}")
    assert [routed.job(job)["queue"] for job in (parent, child)] == ["entry"] * 2
    routed.qsub("true", "-W", f"depend=beforeok:{parent}")
    assert routed.finished(child)["exit_status"] == "0"


def test_a_job_that_loses_its_last_route_ends_and_says_why(routed):
    routed.ok("qstop", "entry")
    job = routed.qsub("true", "-l", "walltime=100")
    assert "queue entry is stopped" in routed.job(job)["comment"]
    assert "keeps its type" in routed.run("qmgr", "-c", "s q entry queue_type=e").stderr
    routed.qmgr("set queue entry route_destinations='short,entry', started=t")
    comment = routed.finished(job)["comment"]
    assert "rejected by all possible destinations" in comment
    assert "circle" in comment
