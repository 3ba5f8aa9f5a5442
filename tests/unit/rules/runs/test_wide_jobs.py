"""The work, storage and traffic for a parallel job grow in proportion to its number of nodes."""

import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.operations import count_operations
from tests.support.rig import Rig, submission
from torsion.model.run import Allocation, Ending, RunEnd, Usage
from torsion.node.launch import node_file
from torsion.node.launch.unpack_start_order import StartUnpacker
from torsion.pbs import exit_status
from torsion.pbs.ids import parse_id
from torsion.protocol import node_list, node_messages, requests
from torsion.rules.events import Caller, NodeMessageReceived, SendOrder
from torsion.rules.runs import attach_permissions
from torsion.server.net.pack_start_order import NodeLists, StartPacker
from torsion.store.rows import rows_of

STOPPED = RunEnd(Ending.FINISHED, "", exit_status.DELETED, usage=Usage(cpu_s=1))
OUT_OF_MEMORY = RunEnd(Ending.FINISHED, "no memory", exit_status.OVER_MEMORY, usage=Usage(cpu_s=1))


class WideJob:
    """One job on all the nodes, which answer in a random order, each in a commit of its own."""

    def __init__(self, width, **fields):
        self.rig = Rig([8] * width)
        self.width = width
        self.fields = fields
        self.stored_bytes = self.sent_bytes = 0
        self.orders = []
        self._node_lists = NodeLists()

    def start(self):
        self.rig.send(submission("low", f"nodes={self.width}:ppn=8", **self.fields))
        self.commit()
        self.run_id = self.orders[0].run
        self.first, *self.sisters = [allocation.node for allocation in self.orders[0].allocations]
        random.Random(0).shuffle(self.sisters)
        for name in (self.first, *self.sisters):
            self.say(name, prepared=True)
        self.say(self.first, prepared=True, session=1)

    def say(self, name, **fields):
        status = node_messages.RunStatus(self.run_id, **fields)
        node = self.rig.cluster.nodes[name]
        event = NodeMessageReceived(node.connection_id, name, node_messages.Update(status))
        self.rig.engine.apply(event, self.rig.now)
        self.commit()

    def commit(self):
        engine = self.rig.engine
        changes = engine.cluster.changes
        if write := engine.close_batch(self.rig.now):
            self.stored_bytes += len(msgspec.msgpack.encode(rows_of(changes)))
            write()
        for effect in engine.finish_commit():
            if isinstance(effect, SendOrder):
                order = effect.order
                if isinstance(order, node_messages.Start):
                    self.orders.append(order)
                    order = StartPacker(2, self._node_lists).pack(order, engine)
                self.sent_bytes += len(msgspec.msgpack.encode(order))


def ends_by_itself(job):
    caller = Caller("ada", 1000, "lab", job.first, False, False, via=job.sisters[0])
    cluster = job.rig.cluster
    ref = parse_id("0", "head")
    spec = job.rig.engine.spec(0)
    for name in job.sisters:
        request = requests.AttachToJob("0", b"", node=name)
        part = attach_permissions.part_to_attach_to(
            cluster, caller, request, cluster.jobs[0], ref, spec
        )
        assert part.node.record.name == name
    job.say(job.first, session=1, script_ended=True)
    for name in job.sisters:
        job.say(name, end=STOPPED)
    job.say(job.first, end=RunEnd(Ending.FINISHED, "", 7))
    return 7


def is_deleted(job):
    job.rig.send(requests.Delete(["0"]))
    for name in (job.first, *job.sisters):
        job.say(name, end=STOPPED)
    return exit_status.DELETED


def runs_out_of_memory_everywhere(job):
    for name in (*job.sisters, job.first):
        job.say(name, end=OUT_OF_MEMORY)
    return exit_status.OVER_MEMORY


def loses_its_sisters(job):
    for name in job.sisters:
        job.say(name, end=RunEnd(Ending.LOST, "its shepherd was killed"))
    job.say(job.first, end=RunEnd(Ending.FINISHED, "", 7))
    return 7


def costs(width, ending):
    job = WideJob(width, fault_tolerant=ending is loses_its_sisters)

    def whole_life():
        job.start()
        status = ending(job)
        assert job.rig.store.job(0).outcome.exit_status == status

    operations = count_operations(whole_life)
    assert job.rig.store.load().releases == []
    return operations, job.stored_bytes, job.sent_bytes


@pytest.mark.parametrize(
    "ending", [ends_by_itself, is_deleted, runs_out_of_memory_everywhere, loses_its_sisters]
)
def test_ten_times_the_nodes_cost_about_ten_times_as_much(ending):
    for narrow, wide in zip(costs(30, ending), costs(300, ending), strict=True):
        assert wide < 12 * narrow


def test_a_restarted_server_knows_which_nodes_are_done_and_what_they_used():
    job = WideJob(6)
    job.start()
    job.say(job.first, session=1, script_ended=True)
    for stage in (job.sisters[:2], job.sisters[2:4]):
        for name in stage:
            job.say(name, end=STOPPED)
        for name in (job.first, *job.sisters[job.sisters.index(stage[-1]) + 1 :]):
            job.rig.node_runs[name] = {
                job.run_id: node_messages.RunStatus(job.run_id, 1, stopping=True)
            }
        for name in stage:
            job.rig.node_runs[name] = {}
        job.rig.restart()
    parts = job.rig.cluster.live_run(0, None).parts.values()
    assert {part.node.record.name for part in parts} == {job.first, job.sisters[4]}
    job.say(job.sisters[4], end=STOPPED)
    job.say(job.first, end=RunEnd(Ending.FINISHED, usage=Usage(cpu_s=1)))
    assert job.rig.store.last_run(0, None).usage.cpu_s == 6
    assert job.rig.store.load().releases == []


NAMES = st.text("n-.019", min_size=1, max_size=24)
GPUS = st.lists(st.integers(0, 7), max_size=2).map(tuple)
SLOTS = st.lists(st.integers(0, 99), min_size=1, max_size=3).map(tuple)
ALLOCATIONS = st.builds(Allocation, NAMES, SLOTS, ranks=st.integers(0, 3), gpus=GPUS)


def slot_counts(allocations):
    return [len(allocation.slots) for allocation in allocations]


@given(st.lists(ALLOCATIONS), st.booleans())
def test_a_packed_list_gives_the_same_node_files(allocations, by_name):
    if by_name:
        allocations.sort(key=lambda allocation: allocation.node)
    unpacked = node_list.unpack(node_list.pack(tuple(allocations)))
    assert node_file.contents(unpacked) == node_file.contents(allocations)
    assert slot_counts(unpacked) == slot_counts(allocations)


@pytest.mark.parametrize("pattern", ["node{:04}.lab", "n{}"])
def test_nodes_numbered_in_a_row_take_a_few_bytes(pattern):
    allocations = tuple(
        Allocation(name, (0, 1)) for name in sorted(map(pattern.format, range(5000)))
    )
    assert len(node_list.pack(allocations)) < 100


@pytest.mark.parametrize("protocol", [1, 2])
def test_each_node_gets_its_own_allocation_whole(protocol):
    job = WideJob(4)
    job.start()
    for order in job.orders:
        packed = StartPacker(protocol, NodeLists()).pack(order, job.rig.engine)
        assert len(packed.allocations) == (4 if protocol == 1 else 1)
        received = msgspec.msgpack.decode(msgspec.msgpack.encode(packed), type=node_messages.Start)
        StartUnpacker().unpack(received)
        assert received.allocations[order.rank] == order.allocations[order.rank]
        node_files = node_file.contents(order.allocations)
        assert node_file.contents(received.allocations) == node_files
        assert received.body.script == (b"" if order.rank else b"true")
