"""A job that reserves memory starts only where that much is really free."""

import pytest

from tests.support.bench import GB
from tests.support.workload import Workload
from torsion.model.run import Ending, RunEnd
from torsion.protocol import node_messages

MB = 2**20
NO_MEMORY = RunEnd(Ending.NEVER_BEGAN, "too little memory is free", node_out_of_memory=True)


def cluster_of(nodes):
    """Returns a cluster in which each node has 4 slots and 8 GB."""
    return Workload([4] * nodes, 10**6)


def report(rig, **gigabytes):
    """Has the named nodes report that so much memory is in use that no job has reserved."""
    rig.unreserved |= {name: int(amount * GB) for name, amount in gigabytes.items()}
    rig.wait(1)


def test_a_job_goes_to_the_node_that_has_the_memory():
    rig = cluster_of(2)
    report(rig, n1=5, n2=1)
    assert rig.nodes_of(rig.submit("low", "mem=4gb")) == ["n2"]
    assert rig.nodes_of(rig.submit("low", "mem=3gb")) == ["n1"]
    assert rig.nodes_of(rig.submit("low")) == ["n1"]


@pytest.mark.parametrize("nodes", [1, 6])
@pytest.mark.parametrize("policy", ["BACKFILLPOLICY FIRSTFIT", "BACKFILLPOLICY NONE"])
def test_a_job_waits_says_why_blocks_nobody_and_starts_when_the_memory_is_free(nodes, policy):
    rig = cluster_of(nodes)
    rig.set(policy)
    rig.submit("low", f"nodes={nodes}")
    report(rig, **dict.fromkeys(rig.sizes, 5))
    large = rig.submit("low", "mem=4gb")
    assert rig.reason(large) == (
        "Not Running: it waits for 4gb of memory to be free; n1 has 3072mb,"
        " because 5120mb is in use by jobs without mem= and by other programs"
    )
    others = rig.submit("low", "walltime=9:00:00"), rig.submit("low", "mem=1gb,walltime=9:00:00")
    assert rig.states(large, *others) == "QRR"
    report(rig, n1=3)
    assert rig.states(large) == "R"


def test_memory_that_jobs_have_reserved_is_not_blamed_on_other_programs():
    rig = cluster_of(1)
    report(rig, n1=1)
    rig.submit("low", "mem=5gb")
    reason = rig.reason(rig.submit("low", "mem=4gb"))
    assert "4gb of memory to be free; its start is reserved" in reason


def test_a_job_that_needs_more_than_an_idle_node_has_free_is_told_so():
    rig = cluster_of(1)
    report(rig, n1=1)
    large = rig.submit("low", "mem=7500mb,nodes=1:ppn=4")
    reason = rig.reason(large)
    assert "even without jobs: on n1, the system and other programs use 1024mb of 8192mb" in reason
    (finding,) = rig.findings()
    assert finding.subject == "job 0.head" and "even without jobs" in finding.cause
    assert "qalter -l mem=" in finding.remedy
    assert rig.states(rig.submit("low", "walltime=9:00:00")) == "R"


def test_a_whole_node_job_is_not_starved_by_jobs_that_reserve_nothing():
    rig = cluster_of(1)
    report(rig, n1=1)
    first = rig.submit("low")
    report(rig, n1=5)
    whole = rig.submit("low", "mem=6gb,nodes=1:ppn=4")
    later = rig.submit("low", "walltime=2:00:00")
    assert "its start is reserved" in rig.reason(whole)
    rig.end(first)
    assert rig.states(whole, later) == "QQ"
    report(rig, n1=1)
    assert rig.states(whole, later) == "RQ"


def test_a_backfill_reservation_lapses_if_the_empty_node_turns_out_to_lack_the_memory():
    rig = cluster_of(1)
    first = rig.submit("low")
    report(rig, n1=5)
    whole = rig.submit("low", "mem=6gb,nodes=1:ppn=4")
    later = rig.submit("low", "walltime=2:00:00")
    rig.end(first)
    report(rig, n1=4)
    assert rig.states(whole, later) == "QR"


def test_jitter_causes_no_scheduling_and_hides_free_memory_only_briefly():
    rig = cluster_of(1)
    report(rig, n1=4 + 20 * MB / GB)
    waiting = rig.submit("low", "mem=4gb")
    rig.wait(1)
    capacity = rig.cluster.resources
    before = capacity.epoch, capacity.gains, capacity.nodes["n1"].version
    memory_version = capacity.memory_version
    for megabytes in (5, 19, 1, 12):
        load = node_messages.NodeLoad(unreserved_bytes=4 * GB + megabytes * MB)
        rig.send_from_node("n1", node_messages.Report(0, rig.now.uptime, load, []))
        assert not (rig.cluster.needs_scheduling or capacity.memory_version != memory_version)
    assert (capacity.epoch, capacity.gains, capacity.nodes["n1"].version) == before
    report(rig, n1=4)
    rig.wait(30)
    assert rig.states(waiting) == "R"


def test_a_start_that_the_node_refuses_goes_elsewhere_with_no_blame():
    rig = cluster_of(2)
    rig.fault = lambda node, job, element: NO_MEMORY if (node, job.number) == ("n1", 0) else None
    assert rig.nodes_of(rig.submit("low", "mem=4gb", rerunnable=False)) == ["n2"]
    assert rig.nodes_of(rig.submit("low")) == ["n1"]
    assert rig.refused == {"n1": 1} and not rig.cluster.counts.failed_starts
    assert not (rig.cluster.jobs.start_failures or rig.findings())


def test_there_is_no_hot_loop_even_if_the_nodes_reports_deny_the_shortage():
    rig = cluster_of(1)
    rig.fault = lambda node, job, element: NO_MEMORY
    array = rig.submit("low", "mem=2gb", array="1-4")
    for _ in range(100):
        rig.wait(0.1)
    assert rig.refused["n1"] <= 4 * 6 and not rig.cluster.jobs.start_failures
    rig.fault = lambda node, job, element: None
    rig.wait(3)
    assert rig.states(array) == "RRRR"
