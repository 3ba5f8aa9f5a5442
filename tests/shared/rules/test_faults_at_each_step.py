"""A node fails at each step of a parallel job, in each way. Nothing may hang or run twice."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from tests.support.hosts import started_network
from tests.support.parallel import HOOK, SCRIPT
from tests.support.shell import wait_until

STEPS = ("before the order", "while it prepares", "once it is ready", "while it runs", "as it ends")


class Fault(NamedTuple):
    inject: Callable
    repair: Callable


FAULTS = {
    "stopped": Fault(lambda host: host.freeze(), lambda host: host.thaw()),
    "killed": Fault(lambda host: host.kill(), lambda host: host.root.up()),
    "cut off": Fault(lambda host: host.cut_off(), lambda host: host.reconnect()),
}


def hook_to_hold(step, failing_rank):
    """Returns the rank of the node, and the name of the hook, that keep the job at this step."""
    match step:
        case "while it prepares":
            return failing_rank, "prologue"
        case "once it is ready":
            return 1 - failing_rank, "prologue"
        case "as it ends":
            return failing_rank, "epilogue"
    return 0, "nothing"  # pbs_mom never runs a hook of this name.


class Scenario:
    """Brings a two-node job to a step, makes one node fail there, and lets the job continue."""

    def __init__(self, network, nodes, step, rank, fault):
        self.network = network
        self.alice = network.alice
        self.nodes = nodes
        self.failing_node = nodes[rank]
        self._fault = FAULTS[fault]
        held_rank, role = hook_to_hold(step, rank)
        held_host = nodes[held_rank]
        hook = f"{role}.parallel" if held_rank else role
        held_host.script(hook, HOOK)
        held_host.path(f"/tmp/hold-{hook}").touch()
        if step == "before the order":
            # The server notices a killed daemon at once, so the order must already be on its way.
            self.failing_node.freeze()
        self.job = self.alice.qsub(SCRIPT, "-l", "nodes=n1+n2")
        if step == "as it ends":
            self.alice.open_gate()
        if step == "while it runs":
            wait_until((self.alice.work / "running").exists)
        elif step != "before the order":
            wait_until(held_host.path(f"/tmp/in-{hook}").exists)
        if step == "once it is ready":
            wait_until(lambda: f"waits for {held_host.name} to be" in self.comment())
        self._fault.inject(self.failing_node)
        if (step, fault) == ("before the order", "cut off"):
            self.failing_node.thaw()
        held_host.path(f"/tmp/hold-{hook}").unlink()

    def comment(self):
        return self.alice.job(self.job).get("comment", "")

    def run_count(self):
        path = self.alice.work / "runs"
        return len(path.read_text().split()) if path.exists() else 0

    def repair(self):
        self._fault.repair(self.failing_node)

    def check_cluster_is_healthy(self):
        for host in self.nodes:
            wait_until(lambda host=host: "jobs" not in self.network.wait_for_node(host.name))
            assert not host.processes("sleep")
        wait_until(lambda: "unconfirmed" not in self.comment())
        assert self.alice.output_of("pbsdsh -s hostname", "-l", "nodes=n1+n2") == "n1\nn2\n"


@pytest.fixture(scope="module")
def two_nodes(namespaces, tmp_path_factory):
    """One cluster serves many tests, because each test ends by checking its health."""
    with started_network(tmp_path_factory.mktemp("cluster")) as network:
        network.set("job_start_timeout = 3, node_check_rate = 5")
        yield network, [network.add_node("n1"), network.add_node("n2")]


@pytest.fixture(params=STEPS)
def step(request):
    return request.param


@pytest.fixture(params=[(rank, fault) for rank in (0, 1) for fault in FAULTS], ids=str)
def scenario(two_nodes, step, request):
    network, nodes = two_nodes
    leftovers = [network.alice.work / name for name in ("runs", "running", "gate")]
    for host in nodes:
        leftovers += host.home.glob("mom_priv/*logue*")
        leftovers += host.path("/tmp").glob("in-*")
    for path in leftovers:
        path.unlink(missing_ok=True)
    return Scenario(network, nodes, step, *request.param)


def test_qdel_completes_the_job_while_the_node_is_still_out(scenario, step):
    result = scenario.alice.run("qdel", scenario.job)
    assert result.returncode == 0 or (step == "as it ends" and "COMPLETE" in result.stderr)
    scenario.alice.wait_for(scenario.job)
    scenario.repair()
    scenario.check_cluster_is_healthy()
    may_have_run = STEPS.index(step) >= STEPS.index("once it is ready")
    assert scenario.run_count() <= (1 if may_have_run else 0)


def test_left_alone_the_job_says_which_node_failed_and_runs_once(scenario, step):
    name = scenario.failing_node.name
    wait_until(
        lambda: name in scenario.comment() and "Starting" not in scenario.comment(), "a reason"
    )
    if step in STEPS[:2]:
        assert f"did not start on {name}: it did not answer within 3 s" in scenario.comment()
        assert (scenario.alice.states(scenario.job), scenario.run_count()) == ("Q", 0)
    scenario.repair()
    scenario.alice.open_gate()
    assert scenario.alice.wait_for(scenario.job)["exit_status"] == "7"
    scenario.check_cluster_is_healthy()
    assert scenario.run_count() == 1
