import pytest

from torsion.model.run import Allocation, RunId
from torsion.model.settings import Hardware, LoginShell
from torsion.node import state_machine
from torsion.node.monitor.job_limits import RunLimits
from torsion.protocol import node_messages

RUN = RunId("a1", 0, 1)
HELLO = node_messages.Hello(1, "n1", "boot", 1, Hardware(1, 1 << 30, 10))
SETTINGS = node_messages.NodeSettings(silent_after_s=1e9)


def connected(*found):
    node = state_machine.NodeStateMachine(HELLO, found, 0)
    node.apply(state_machine.ServerConnected(), 0)
    node.apply(node_messages.Welcome(1, SETTINGS), 0)
    return node


@pytest.fixture
def node():
    """With a run that began at 0, and may last for 100 s."""
    made, where = connected(), (Allocation("n1", (0,)),)
    start = node_messages.Start(
        2, RUN, "boot", 9, "head", None, "q", where, 0, 100, 2, LoginShell.NEVER, 1
    )
    made.apply(start, 0)
    made.apply(state_machine.RunBegan(RUN, 77, 0), 0)
    return made


def sweeps(node, now, awake_s=45):
    effects = [
        node.apply(state_machine.NodeTick(node_messages.NodeLoad()), now - it)
        for it in range(awake_s, -1, -1)
    ]
    return any(isinstance(it, state_machine.KillRun) for each in effects for it in each)


def test_a_node_that_stood_still_hears_its_shepherds_before_it_gives_them_up():
    node = connected(state_machine.RunFound(RUN, "boot", RunLimits(), None))
    assert not sweeps(node, 1000, awake_s=1)
    node.apply(state_machine.RunBegan(RUN, 77, 1), 1000)
    assert not sweeps(node, 2000)


def test_a_node_that_stood_still_gives_up_on_a_shepherd_that_stays_silent(node):
    assert (sweeps(node, 1000, awake_s=1), sweeps(node, 1046)) == (False, True)


def test_a_new_walltime_is_reported_and_kept_only_once_the_shepherd_has_it(node):
    for serial in (3, 4):
        assert node.apply(order := node_messages.SetWalltime(serial, RUN, 1000), 1) == [order]
    assert node.statuses()[0].walltime_s == 100
    (update,) = node.apply(state_machine.WalltimeChanged(RUN, 1000), 1)
    assert update.status.walltime_s == 1000
    assert (sweeps(node, 1000), sweeps(node, 1100)) == (False, True)


def test_the_shepherd_gets_its_turn_when_the_walltime_is_cut_to_less_than_is_used(node):
    node.apply(state_machine.WalltimeChanged(RUN, 1), 90)
    assert (sweeps(node, 91), sweeps(node, 140)) == (False, True)


def test_no_walltime_is_no_deadline_but_does_not_spare_a_run_that_is_being_stopped(node):
    node.apply(state_machine.WalltimeChanged(RUN, 0), 1)
    assert not sweeps(node, 1e6)
    node.apply(node_messages.Stop(3, RUN, 2), 1e6)
    node.apply(state_machine.WalltimeChanged(RUN, 0), 1e6)
    assert sweeps(node, 1e6 + 100)


def test_after_a_restart_the_journals_walltime_is_not_taken_for_the_one_in_force():
    node = connected(state_machine.RunFound(RUN, "boot", RunLimits(walltime_s=100), None))
    assert node.statuses()[0].walltime_s is None


def test_orders_for_an_unknown_run_and_repeated_signals_are_dropped(node):
    assert node.apply(node_messages.SetWalltime(3, RUN._replace(attempt=2), 5), 1) == []
    assert node.apply(order := node_messages.SignalRun(4, RUN, 10), 1) == [order]
    assert node.apply(order, 1) == []
