"""Arrays that take turns on a node have their scripts and variables sent once."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.rig import Rig
from torsion.model.run import Allocation, RunId
from torsion.node.launch.unpack_start_order import StartUnpacker
from torsion.protocol import node_messages, requests
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.protocol.peer_cache import ReceivedValues, SentValues
from torsion.server.net.pack_start_order import NodeLists, StartPacker
from torsion.shepherd import message_codec
from torsion.shepherd.launch_spec_cache import LaunchSpecReceiver, LaunchSpecSender
from torsion.shepherd.run_order import HookArguments, LaunchSpec


class Wire:
    """Passes start orders through the server's packer and a node's unpacker."""

    def __init__(self, protocol=2):
        self.rig = Rig([1])
        self.packer = StartPacker(protocol, NodeLists())
        self.unpacker = StartUnpacker()
        self.bodies_sent = 0

    def submit(self, script, **fields):
        self.rig.ask(requests.Submit(script, "job", b"/work", held=True, **fields))
        return self.rig.cluster.server.next_job_number - 1

    def start(self, number):
        """Sends a start order for the job, and returns the body that the node ends up with."""
        allocations = (Allocation("n1", (0,)),)
        order = node_messages.Start(
            1, RunId("0", number, 1), "", 0, "head", 1, "", allocations, 0, 0, 0, "", 1
        )
        packed = self.packer.pack(order, self.rig.engine)
        if packed.body is not None:
            self.bodies_sent += 1
        received = msgspec.msgpack.decode(msgspec.msgpack.encode(packed), type=node_messages.Start)
        self.unpacker.unpack(received)
        return received.body


def test_each_array_is_sent_and_read_once_even_with_plain_jobs_between():
    wire = Wire()
    arrays = {wire.submit(b"array %d" % index, array="1-9"): index for index in range(40)}
    plain_jobs = [wire.submit(b"plain") for _ in range(5)]
    for plain in plain_jobs:
        for number, index in arrays.items():
            assert wire.start(number).script == b"array %d" % index
        assert wire.start(plain).script == b"plain"
    assert wire.bodies_sent == len(arrays) + len(plain_jobs)
    assert wire.rig.engine.content.cache_info().misses <= 2 * wire.bodies_sent
    assert len(wire.unpacker.bodies) == len(arrays) + 1


def test_a_node_drops_a_finished_array_and_gets_an_altered_one_again():
    wire = Wire()
    deleted, altered = (wire.submit(b"true", array="1-9") for _ in range(2))
    wire.start(deleted)
    wire.start(altered)
    wire.rig.ask(requests.Delete([f"{deleted}[]"]))
    wire.rig.ask(requests.Alter(jobs=[f"{altered}[]"], name="renamed"))
    assert wire.start(altered).spec.name == "renamed"
    assert len(wire.unpacker.bodies) == 1


def test_a_node_of_protocol_1_is_only_expected_to_hold_the_last_body():
    wire = Wire(protocol=1)
    first, second = (wire.submit(b"true", array="1-9") for _ in range(2))
    for number in (first, first, second, first, first):
        wire.start(number)
    assert wire.bodies_sent == 3


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 1), st.integers(0, 6))))
def test_both_ends_stay_in_step_and_within_bounds(uses):
    sent = SentValues(4, 10)
    received = ReceivedValues()
    sizes = {}
    for key, version, unneeded in uses:
        number = sent.find(key, version)
        value = None
        dropped = []
        if number is None:
            value = (key, version)
            number, dropped = sent.add(key, version, key, lambda old, gone=unneeded: old != gone)
            sizes = {old: size for old, size in sizes.items() if old not in dropped} | {number: key}
        assert received.take(number, value, dropped) == (key, version)
        assert len(received) == len(sizes) <= 4 and sum(sizes.values()) <= 10


def launch_spec(user, script, *, is_array=True):
    blank = LaunchSpec(*[None] * len(LaunchSpec._fields))
    blank = blank._replace(hook_arguments=HookArguments(b"", b"", b""))
    return blank._replace(user=user, script=script, variables={}, is_array=is_array)


@pytest.mark.parametrize(("other_user", "sent_whole"), [("ada", 2), ("bob", 10)])
def test_a_shepherd_keeps_the_launch_specs_of_one_users_arrays(other_user, sent_whole):
    sender = LaunchSpecSender(with_scripts=True)
    receiver = LaunchSpecReceiver()
    messages = []
    for wanted in [launch_spec("ada", b"first"), launch_spec(other_user, b"second")] * 5:
        messages.append(unpack(pack(message_codec.encode(sender.message_for(wanted)))))
        assert receiver.take(message_codec.decode_to_shepherd(messages[-1])) == wanted
        assert sender.message_for(wanted) is None
    assert sum(fields is not None for _, _, fields, _ in messages) == sent_whole
