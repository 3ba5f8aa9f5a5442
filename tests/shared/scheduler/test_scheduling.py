"""Scheduling on real nodes: start failures, the choice of nodes, and who may change the policy."""

from tests.support.scheduling import (
    idle_order,
    submit,
)
from tests.support.shell import wait_until

# The fourth argument is the job's name.
PICKY = '[ "$4" = odd ] && [ ! -e /tmp/mended ] && { echo no licence file; exit 2; }; exit 0'


def test_a_failed_start_is_retried_on_another_node_and_not_deferred(network, nodes, alice):
    nodes[0].script("prologue", "echo no scratch; exit 2")
    attributes = alice.wait_for(alice.qsub("true"))
    assert (attributes["exit_status"], attributes["exec_host"]) == ("0", "n2/0")
    assert "node n1 gets none of alice" in network.head.log("server")
    assert "deferred" not in network.head.log("server")


def test_a_job_starts_unaided_and_in_its_place_once_the_node_is_repaired(network, alice):
    node = network.add_node("n1", slots=1)
    node.script("prologue", "[ -e /tmp/mended ] || { touch /tmp/mended; exit 2; }")
    submit(alice), submit(alice)
    wait_until(lambda: node.processes("sleep"))
    assert "node n1 gets none of alice" in network.head.log("server")
    assert alice.states() == "RQ"


def test_a_job_that_fails_wherever_it_goes_is_deferred_and_comes_back(network, nodes, alice):
    for host in nodes:
        host.script("prologue", PICKY)
    odd = submit(alice, 4, "10:00", "-N", "odd")

    def deferred(times):
        wait_until(lambda: network.head.log("server").count("job 0 is deferred") >= times)

    deferred(1)
    wait_until(
        lambda: (
            "State: Deferred" in (shown := alice.ok("checkjob", odd)) and "no licence file" in shown
        )
    )
    alice.output_of("true")
    alice.ok("releasehold", odd)
    deferred(2)

    network.admin.ok("setres", "ALL")
    submit(alice, 4, "10:00")
    for host in nodes:
        host.path("/tmp/mended").touch()
    wait_until(lambda: idle_order(alice) == ["0", "2"])
    network.admin.ok("releaseres", "SYSTEM")
    wait_until(lambda: all(host.processes("sleep") for host in nodes))


def test_nodes_are_chosen_as_the_policy_says(network, alice):
    network.add_node("big")
    network.add_node("small", slots=2)

    def hosts(*words):
        return alice.output_of("cat $PBS_NODEFILE", *words).split()

    assert (hosts(), hosts("-l", "nodes=2")) == (["big"], ["big", "small"])
    network.admin.ok("torsion", "policy", "load", "-", stdin="NODEALLOCATIONPOLICY MINRESOURCE")
    assert hosts("-l", "nodes=2") == ["small", "small"]
    network.admin.ok("setres", "-u", "alice", "big")
    assert hosts() == ["big"]


def test_everyone_may_look_but_changes_need_rights(network, node, alice):
    network.set("operators = olga@head")
    bob, olga, job = network.bob, network.head.olga, submit(alice, 1, "10:00", "-h")
    for command in ("showq -i", "diagnose -f", "showconfig", "checkjob 0"):
        bob.ok(*command.split())
    for user, command, cause in (
        (alice, "setres ALL", "is not an operator"),
        (alice, "releaseres SYSTEM", "is not an operator"),
        (alice, "setspri 1 0", "only an operator"),
        (bob, "releasehold 0", "Unauthorized"),
        (olga, "torsion policy reset", "is not a manager"),
        (olga, "changeparam FSDEPTH 3", "is not a manager"),
    ):
        refused = user.run(*command.split())
        assert (refused.returncode != 0, cause in refused.stderr) == (True, True), refused
    assert (
        bob.run("canceljob", "0").stdout == "\n\nuser bob is not authorized to cancel job '0'\n\n"
    )
    bob.ok("releasehold", "-u", "ALL")
    assert alice.states(job) == "H"
    for command in ("setres ALL", "releaseres SYSTEM", "setspri 1 0", "canceljob 0"):
        olga.ok(*command.split())
