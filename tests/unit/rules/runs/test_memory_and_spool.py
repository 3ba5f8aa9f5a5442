"""The rules for a node that is short of memory or of spool, and for a run that loses a node."""

import pytest

from tests.support.rig import Rig
from tests.unit.node.test_state_machine import connected
from torsion.model.run import Allocation, Ending, RunEnd, RunId, Usage
from torsion.node import events
from torsion.protocol import node_messages
from torsion.shepherd.files.disk_space import is_filling

MB, GB = 1 << 20, 1 << 30
KILLED = RunEnd(Ending.FINISHED, "the node ran out", -10, node_out_of_memory=True)


def start(node, number, memory_bytes):
    allocations = (Allocation("n1", (0,), memory_bytes),)
    run = RunId("a1", number, 1)
    order = node_messages.Start(
        number + 2, run, "boot", 9, "head", None, "q", allocations, 0, 0, 2, "never", 1
    )
    return run, node.apply(order, 0)


def test_a_node_hands_back_a_run_whose_memory_is_no_longer_free():
    """The node has 1024 MB, of which 224 are in use."""
    node = connected()
    node.apply(events.NodeTick(node_messages.NodeLoad(available_bytes=800 * MB)), 0)
    first, (order,) = start(node, 0, 500 * MB)
    assert isinstance(order, node_messages.Start)
    _, (report, update) = start(node, 1, 301 * MB)
    assert report.load.unreserved_bytes == 224 * MB
    assert update.status.end.never_began and update.status.end.node_out_of_memory
    # The memory that the first run uses counts against its own reservation.
    node.apply(events.NodeTick(node_messages.NodeLoad(available_bytes=400 * MB)), 0)
    node.apply(events.UsageSampled(first, Usage(), held_bytes=400 * MB), 0)
    for number, wanted in ((2, 300 * MB), (3, 0)):
        assert isinstance(start(node, number, wanted)[1][0], node_messages.Start)


@pytest.mark.parametrize(("rerunnable", "starts"), [(None, 2), (True, 2), (False, 1)])
def test_a_rerunnable_job_is_requeued_once_if_its_node_runs_out_of_memory(rerunnable, starts):
    def kill_at_once(name, order):
        orders.append(order)
        return KILLED

    orders = []
    rig = Rig([2])
    rig.immediate_end = kill_at_once
    plain = rig.submit("low", rerunnable=rerunnable)
    assert [order.requeue_on_oom for order in orders] == [True, False][-starts:]
    array = rig.submit("low", rerunnable=rerunnable, array="0-2")
    assert [rig.store.job(number).starts for number in (plain, array)] == [starts, 3 * starts]
    assert rig.store.job(plain).outcome.exit_status == -10


def test_a_script_that_succeeds_after_losing_a_node_is_no_success():
    rig = Rig([1, 1])
    number = rig.submit("low", "nodes=2")
    rig.lose_part(number, rig.nodes_of(number)[1])
    rig.end(number, status=0)
    assert rig.store.job(number).outcome.exit_status == -4


def test_a_fault_tolerant_job_says_which_node_it_lost():
    rig = Rig([1, 1])
    number = rig.submit("low", "nodes=2", fault_tolerant=True)
    sister = rig.nodes_of(number)[1]
    rig.lose_part(number, sister)
    rig.end(number, status=0)
    outcome = rig.store.job(number).outcome
    assert (outcome.exit_status, outcome.comment) == (0, f"it went on without {sister}: gone")


@pytest.mark.parametrize(
    ("size", "free", "filling"),
    [
        (90 * GB, 5 * GB, False),
        (90 * GB, 3 * GB, True),
        (2 * GB, 3 * GB, False),
        (2 * GB, 50 * MB, True),
        (100_000, 0, False),
    ],
)
def test_the_largest_output_is_the_first_to_be_stopped(size, free, filling):
    assert is_filling(size, 100 * GB, free) == filling
