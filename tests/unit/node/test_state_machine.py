"""The node's rules for deadlines, walltime changes and repeated orders."""

import pytest

from torsion.model.run import Allocation, RunId, Usage
from torsion.model.settings import Hardware, LoginShell
from torsion.node import effects, events, state_machine
from torsion.node.monitor.memory_and_cpu_limits import RunLimits
from torsion.protocol import node_messages

RUN = RunId("a1", 0, 1)
HELLO = node_messages.Hello(1, "n1", "boot", 1, Hardware(1, 1 << 30, 10))
SETTINGS = node_messages.NodeSettings(silent_after_s=1e9)


def connected(*found):
    """Returns a state machine that began with these runs, and that the server has welcomed."""
    node = state_machine.NodeStateMachine(HELLO, found, 0)
    node.apply(events.ServerConnected(), 0)
    node.apply(node_messages.Welcome(1, SETTINGS), 0)
    return node


@pytest.fixture
def node():
    """A state machine with one run, which began at 0 and has a walltime of 100 s."""
    machine = connected()
    allocations = (Allocation("n1", (0,)),)
    start = node_messages.Start(
        2, RUN, "boot", 9, "head", None, "q", allocations, 0, 100, 2, LoginShell.NEVER, 1
    )
    machine.apply(start, 0)
    machine.apply(events.RunBegan(RUN, 77, 0), 0)
    return machine


def kills_run_by(node, now, awake_s=45):
    """Ticks once a second for the `awake_s` up to `now`, and returns whether a run was killed."""
    results = []
    for seconds_before in range(awake_s, -1, -1):
        results += node.apply(events.NodeTick(node_messages.NodeLoad()), now - seconds_before)
    return any(isinstance(effect, effects.KillRun) for effect in results)


def test_a_stalled_node_reads_its_shepherds_reports_before_it_kills_their_runs():
    node = connected(events.RunFound(RUN, "boot", RunLimits(), None))
    assert not kills_run_by(node, 1000, awake_s=1)
    node.apply(events.RunBegan(RUN, 77, 1), 1000)
    assert not kills_run_by(node, 2000)


def test_a_stalled_node_kills_the_run_of_a_shepherd_that_stays_silent(node):
    assert (kills_run_by(node, 1000, awake_s=1), kills_run_by(node, 1046)) == (False, True)


def test_a_new_walltime_is_reported_and_kept_only_once_the_shepherd_has_it(node):
    for serial in (3, 4):
        order = node_messages.SetWalltime(serial, RUN, 1000)
        assert node.apply(order, 1) == [order]
    assert node.statuses()[0].walltime_s == 100
    (update,) = node.apply(events.WalltimeChanged(RUN, 1000), 1)
    assert update.status.walltime_s == 1000
    assert (kills_run_by(node, 1000), kills_run_by(node, 1100)) == (False, True)


def test_the_shepherd_gets_time_to_act_when_the_walltime_is_cut_to_less_than_is_used(node):
    node.apply(events.WalltimeChanged(RUN, 1), 90)
    assert (kills_run_by(node, 91), kills_run_by(node, 140)) == (False, True)


def test_a_run_without_a_walltime_has_a_deadline_only_once_it_is_being_stopped(node):
    node.apply(events.WalltimeChanged(RUN, 0), 1)
    assert not kills_run_by(node, 1e6)
    node.apply(node_messages.Stop(3, RUN, 2), 1e6)
    node.apply(events.WalltimeChanged(RUN, 0), 1e6)
    assert kills_run_by(node, 1e6 + 100)


def test_after_a_restart_the_journals_walltime_is_not_taken_for_the_one_in_force():
    node = connected(events.RunFound(RUN, "boot", RunLimits(walltime_s=100), None))
    assert node.statuses()[0].walltime_s is None


def test_orders_for_an_unknown_run_and_repeated_signals_are_dropped(node):
    assert node.apply(node_messages.SetWalltime(3, RUN._replace(attempt=2), 5), 1) == []
    order = node_messages.SignalRun(4, RUN, 10)
    assert node.apply(order, 1) == [order]
    assert node.apply(order, 1) == []


def reported_status(node):
    (report,) = node.apply(events.ReportNow(), 0)
    return report.runs[0]


def test_a_report_has_the_most_memory_since_the_previous_one(node):
    def recent_after(*sizes_kb):
        for size_kb in sizes_kb:
            node.apply(events.UsageSampled(RUN, Usage(1, 1, size_kb), memory_kb=size_kb), 0)
        return reported_status(node).recent_memory_kb

    assert [recent_after(5, 90, 7), recent_after(8, 6), recent_after()] == [90, 8, 8]
    # A shepherd gives the peak, which is news only when it rises.
    for peak_kb, recent_kb in ((90, 6), (200, 200)):
        node.apply(events.UsageSampled(RUN, Usage(2, 2, peak_kb), from_shepherd=True), 0)
        assert recent_after(6) == recent_kb


def test_the_reported_walltime_is_that_at_which_the_cpu_time_was_measured(node):
    node.apply(events.UsageSampled(RUN, Usage(4, 4)), 4)
    node.apply(events.UsageSampled(RUN, Usage(4.9), from_shepherd=True), 4.9)
    assert reported_status(node).usage == Usage(4, 4)
