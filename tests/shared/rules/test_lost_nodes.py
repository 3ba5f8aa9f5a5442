"""Nodes stop, reboot and fall silent. Nothing may hang or run twice."""

import re

import pytest

from tests.support.findings import await_finding
from tests.support.parallel import HOOK, SCRIPT
from tests.support.shell import is_alive, wait_until


def test_a_job_spanning_a_stopped_node_runs_on_others_and_keeps_its_place(network, nodes, alice):
    network.add_node("n3")
    network.set("job_start_timeout = 3")
    nodes[1].freeze()
    job = alice.qsub("echo wide >> order; pbsdsh -u -s hostname", "-r", "n", "-l", "nodes=2:ppn=4")
    later = alice.qsub("echo later >> order", "-l", "nodes=2:ppn=4")
    attributes = alice.wait_for(job)
    assert (attributes["exec_host"], attributes["start_count"]) == ("n1/0-3+n3/0-3", "1")
    assert "did not start on n2" in attributes["comment"]
    assert "did not answer" in network.node("n2")["comment"]
    alice.wait_for(later)
    nodes[1].thaw()
    wait_until(lambda: "jobs" not in network.wait_for_node("n2"))
    assert (alice.work / "STDIN.o0").read_text() == "n1\nn3\n"
    assert (alice.work / "order").read_text() == "wide\nlater\n"


def test_a_node_that_wakes_starts_no_job_that_was_deleted_meanwhile(network, node, alice):
    node.freeze()
    job = alice.qsub("touch ran")
    child = alice.qsub("true", "-W", f"depend=afterany:{job}")
    alice.ok("qdel", job)
    assert "kill unconfirmed: no word from n1" in alice.wait_for(job)["comment"]
    assert alice.states(child) == "H"
    node.thaw()
    alice.wait_for(child)
    assert not (alice.work / "ran").exists()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("flag", "status", "runs"), [("y", "7", 2), ("n", "-4", 1)])
def test_a_rebooted_node_has_lost_the_run(network, nodes, alice, rank, flag, status, runs):
    job = alice.qsub(SCRIPT, "-l", "nodes=n1+n2", "-r", flag)
    wait_until((alice.work / "running").exists)
    nodes[rank].lose_power()
    nodes[rank].root.up()
    wait_until(lambda: "rebooted" in alice.job(job).get("comment", "") and alice.states(job) != "E")
    alice.open_gate()
    assert alice.wait_for(job)["exit_status"] == status
    assert len((alice.work / "runs").read_text().split()) == runs
    assert not nodes[0].processes("sleep") + nodes[1].processes("sleep")


def test_silence_requeues_only_jobs_that_said_r_y_until_the_node_is_declared_dead(
    network, node, alice
):
    network.set("node_check_rate = 3, node_lost_timeout = 4")
    (eager, old), (default, _), (once, _) = (
        alice.start_gated(*words) for words in (["-ry"], [], ["-rn"])
    )
    assert "still answering" in network.admin.run("qmgr", "-c", "set node n1 state = dead").stderr
    node.cut_off()
    network.add_node("n2")
    wait_until(lambda: alice.job(eager).get("exec_host") == "n2/0")
    assert alice.states(default, once) == "RR" and is_alive(old)
    assert "n1 has been silent" in alice.job(once)["comment"]
    says = "it has no walltime, so it stays until n1 returns or an admin declares it dead"
    assert says in alice.job(once)["comment"] and says in alice.ok("checkjob", once)
    why = " ".join(alice.ok("torsion", "why", once).split())
    assert says in why and "set node n1 state = dead" in why
    await_finding(network.admin, "n1", "each of 2 jobs on it waits for an admin's decision", "dead")
    network.admin.qmgr("set node n1 state = dead")
    assert alice.wait_for(once)["exit_status"] == "-4"
    assert alice.wait_for(default, "R")["start_count"] == "2"
    node.reconnect()
    wait_until(lambda: not node.processes("sh"), "the old runs to be killed")


def test_an_outage_of_the_whole_network_restarts_no_job(network, nodes, alice):
    network.set("node_check_rate = 3, node_lost_timeout = 4")
    jobs = [
        alice.start_gated("-ry", "-l", f"nodes={name}", then="exit 7")[0]
        for name in ("n1", "n2+n1")
    ]
    network.head.cut_off()

    def silent_s():
        return int(re.search(r"silent for (\d+)|$", alice.job(jobs[0]).get("comment", ""))[1] or 0)

    wait_until(lambda: silent_s() > 10)
    assert "2 nodes are silent together" in alice.run("pbsnodes", "-l").stderr
    assert "ALERT" in network.head.log("server")
    alice.open_gate()
    network.head.reconnect()
    for job in jobs:
        attributes = alice.wait_for(job)
        assert (attributes["exit_status"], attributes["start_count"]) == ("7", "1")


def test_a_sister_enforces_walltime_by_itself(network, nodes, alice):
    alice.qsub(SCRIPT, "-l", "nodes=n1+n2,walltime=8")
    wait_until((alice.work / "running").exists)
    network.head.kill("pbs_server")
    for host in nodes:
        host.kill()
    wait_until(lambda: not nodes[0].processes("sleep") + nodes[1].processes("sleep"))
    for host in (network.head, *nodes):
        host.root.up()
    assert alice.wait_for("0")["exit_status"] == "-11"


@pytest.mark.parametrize("mishap", ["the walltime passes", "a sister reboots"])
def test_a_script_that_has_ended_keeps_its_status_while_its_node_wraps_up(
    network, nodes, alice, mishap
):
    nodes[0].script("epilogue", HOOK)
    nodes[0].path("/tmp/hold-epilogue").touch()
    alice.open_gate()
    job = alice.qsub(SCRIPT, "-l", "nodes=n1+n2,walltime=10")
    wait_until(nodes[0].path("/tmp/in-epilogue").exists)
    wait_until(lambda: "jobs" not in network.node("n2"), "the sister to be let go")
    if mishap == "a sister reboots":
        nodes[1].lose_power()
        nodes[1].root.up()
    else:
        wait_until(lambda: alice.job(job)["resources_used.walltime"] > "00:00:11")
    assert alice.states(job) == "R"
    nodes[0].path("/tmp/hold-epilogue").unlink()
    attributes = alice.wait_for(job)
    assert (attributes["exit_status"], attributes["start_count"]) == ("7", "1")


def test_a_fault_tolerant_job_outlives_a_sister(network, nodes, alice):
    job, _ = alice.start_gated("-f", "-l", "nodes=n1+n2")
    nodes[1].lose_power()
    nodes[1].root.up()
    wait_until(lambda: "it goes on without n2" in alice.ok("tracejob", job))
    assert "jobs" not in network.node("n2")
    alice.open_gate()
    finished = alice.wait_for(job)
    assert (finished["exit_status"], finished["start_count"]) == ("0", "1")
