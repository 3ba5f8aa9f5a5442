"""A node fails at each step of a parallel job, in each way. Nothing may hang or run twice."""

import pytest

from tests.support.hosts import started_network
from tests.support.parallel import HOOK, SCRIPT
from tests.support.shell import wait_until

STEPS = ("before the order", "while it prepares", "once it is ready", "while it runs", "as it ends")
FAULTS = {
    "stopped": (lambda host: host.freeze(), lambda host: host.thaw()),
    "killed": (lambda host: host.kill(), lambda host: host.root.up()),
    "cut off": (lambda host: host.cut_off(), lambda host: host.reconnect()),
}


class Scene:
    """Brings a two-node job to a step, strikes one node there, and lets the job go on."""

    def __init__(self, network, nodes, step, rank, fault):
        self.network, self.alice, self.nodes = network, network.alice, nodes
        self.victim, (strike, self._mend) = nodes[rank], FAULTS[fault]
        held = {"while it prepares": (rank, "prologue"), "once it is ready": (1 - rank, "prologue")}
        held_rank, role = (held | {"as it ends": (rank, "epilogue")}).get(step, (0, "nothing"))
        held_host = nodes[held_rank]
        hook = f"{role}.parallel" if held_rank else role
        held_host.script(hook, HOOK)
        held_host.path(f"/tmp/hold-{hook}").touch()
        if step == "before the order":
            # A daemon that is killed is missed at once, so the order must already be on its way.
            self.victim.freeze()
        self.job = self.alice.qsub(SCRIPT, "-l", "nodes=n1+n2")
        if step == "as it ends":
            self.alice.open_gate()
        if step == "while it runs":
            wait_until((self.alice.work / "running").exists)
        elif step != "before the order":
            wait_until(held_host.path(f"/tmp/in-{hook}").exists)
        if step == "once it is ready":
            wait_until(lambda: f"waits for {held_host.name} to be" in self.comment())
        strike(self.victim)
        if (step, fault) == ("before the order", "cut off"):
            self.victim.thaw()
        held_host.path(f"/tmp/hold-{hook}").unlink()

    def comment(self):
        return self.alice.job(self.job).get("comment", "")

    def runs(self):
        path = self.alice.work / "runs"
        return len(path.read_text().split()) if path.exists() else 0

    def mend(self):
        self._mend(self.victim)

    def check_all_is_well(self):
        for host in self.nodes:
            wait_until(lambda host=host: "jobs" not in self.network.wait_for_node(host.name))
            assert not host.processes("sleep")
        wait_until(lambda: "unconfirmed" not in self.comment())
        assert self.alice.output_of("pbsdsh -s hostname", "-l", "nodes=n1+n2") == "n1\nn2\n"


@pytest.fixture(scope="module")
def stage(namespaces, tmp_path_factory):
    """One cluster serves many tests, because each test ends by checking its health."""
    with started_network(tmp_path_factory.mktemp("stage")) as network:
        network.set("job_start_timeout = 3, node_check_rate = 5")
        yield network, [network.add_node("n1"), network.add_node("n2")]


@pytest.fixture(params=STEPS)
def step(request):
    return request.param


@pytest.fixture(params=[(rank, fault) for rank in (0, 1) for fault in FAULTS], ids=str)
def scene(stage, step, request):
    network, nodes = stage
    props = [network.alice.work / name for name in ("runs", "running", "gate")]
    for host in nodes:
        props += (*host.home.glob("mom_priv/*logue*"), *host.path("/tmp").glob("in-*"))
    for path in props:
        path.unlink(missing_ok=True)
    return Scene(network, nodes, step, *request.param)


def test_qdel_completes_the_job_while_the_node_is_still_out(scene, step):
    result = scene.alice.run("qdel", scene.job)
    assert result.returncode == 0 or (step == "as it ends" and "COMPLETE" in result.stderr)
    scene.alice.wait_for(scene.job)
    scene.mend()
    scene.check_all_is_well()
    assert scene.runs() <= (STEPS.index(step) >= STEPS.index("once it is ready"))


def test_left_alone_the_job_says_which_node_failed_and_runs_once(scene, step):
    name = scene.victim.name
    wait_until(lambda: name in scene.comment() and "Starting" not in scene.comment(), "a reason")
    if step in STEPS[:2]:
        assert f"did not start on {name}: it did not answer within 3 s" in scene.comment()
        assert (scene.alice.states(scene.job), scene.runs()) == ("Q", 0)
    scene.mend()
    scene.alice.open_gate()
    assert scene.alice.wait_for(scene.job)["exit_status"] == "7"
    scene.check_all_is_well()
    assert scene.runs() == 1
