from contextlib import closing

import pytest

from torsion.cluster import service, setbacks
from torsion.cluster.events import Caller, Now
from torsion.model.settings import Node
from torsion.server.engine import Engine, found_cluster
from torsion.store.sqlite import IN_MEMORY, SqliteStore
from torsion.wire.requests import Submit

ALICE = Caller("alice", 1000, "alice", "head", manager=False)
EPOCH = 1_800_000_000


@pytest.fixture
def state():
    """Five jobs wait for one node."""
    with closing(SqliteStore(IN_MEMORY)) as store:
        found_cluster(store, "head", "0")
        engine = Engine(store, store.load(), Now(EPOCH, 0))
        service.define(engine.cluster, Node("n1", np=1))
        for number in range(5):
            engine.ask(0, ALICE, b"%d" % number, Submit(b"true", "job", b"/work"), Now(EPOCH, 0))
        yield engine.cluster


def attempts(state, seconds):
    """Yields the first job in line, in each second that the node would take it."""
    node = state.nodes["n1"]
    for uptime in range(seconds):
        state.now = Now(EPOCH + uptime, uptime)
        setbacks.bring_back_due(state)
        service.wake_if_rested(state, node)
        if node.resting_until is None and not node.shunned:
            for line in list(state.scheduler.waiting.lines.values()):
                yield line.head


def test_several_jobs_that_cannot_start_do_not_keep_a_good_one_from_the_node(state):
    node = state.nodes["n1"]
    for job in attempts(state, 1000):
        if job.number == 4 and not node.starts:
            node.rest_s, node.failed_jobs, node.repeaters, node.starts = 0, (), (), 1
            state.scheduler.withdraw(job)
        else:
            setbacks.note_failed_start(state, node, job, "no licence file")
    assert (node.starts, node.rest_s) == (1, 0)
    assert all("where other jobs start" in state.setbacks[it].cause for it in range(4))


def test_a_broken_node_defers_nobody(state):
    for job in attempts(state, 1000):
        setbacks.note_failed_start(state, state.nodes["n1"], job, "no scratch")
    assert [it.deferrals for it in state.setbacks.values()] == [0] * 5
