import socket
from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from torsion.protocol.framing import FrameReader, frame
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.protocol.streams.resumable_stream import ResumableStream


def join(*tethers):
    for tether, end in zip(tethers, socket.socketpair(), strict=True):
        line = BrokeredConnection.__new__(BrokeredConnection)
        line.socket, line.frames, line._reader = end, deque(), FrameReader()
        tether.attach(line)


@given(st.lists(st.tuples(st.sampled_from(["send", "exchange", "break"]), st.integers(0, 1))))
def test_each_message_arrives_once_and_in_order_however_the_line_breaks(steps):
    ends, sent, received = (ResumableStream(), ResumableStream()), ([], []), ([], [])
    join(*ends)
    for action, side in [*steps, *[("exchange", 0), ("exchange", 1)] * 4]:
        if action == "send":
            sent[side].append([len(sent[side])])
            ends[side].send(*sent[side][-1])
        elif action == "exchange":
            received[side].extend(ends[side].exchange())
        else:
            join(*ends)
    assert received == sent[::-1]
    assert all(end.drained for end in ends)
    for end in ends:
        end.detach()


def test_a_peer_that_was_replaced_or_has_hung_up_is_gone():
    for parting in ("replaced", "hung up"):
        ours, theirs = ResumableStream(), ResumableStream()
        join(ours, theirs)
        for end in (theirs, ours):
            end.exchange()
        if parting == "replaced":
            theirs.detach()
            join(ours, theirs := ResumableStream())
            theirs.exchange()
        else:
            theirs.line.socket.send(frame(b""))
        ours.exchange()
        assert ours.peer_gone
        theirs.detach()
