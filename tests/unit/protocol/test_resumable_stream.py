"""A resumable stream over connections that break."""

import socket
from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from torsion.protocol.framing import FrameReader, frame
from torsion.protocol.streams.brokered_connection import BrokeredConnection
from torsion.protocol.streams.resumable_stream import ResumableStream


def connect(*streams):
    """Gives the two ends of a stream a new connection, with no server between them."""
    for stream, end in zip(streams, socket.socketpair(), strict=True):
        connection = BrokeredConnection.__new__(BrokeredConnection)
        connection.socket = end
        connection.frames = deque()
        connection._reader = FrameReader()
        stream.attach(connection)


@given(st.lists(st.tuples(st.sampled_from(["send", "exchange", "break"]), st.integers(0, 1))))
def test_each_message_arrives_once_and_in_order_however_the_connection_breaks(steps):
    ends = (ResumableStream(), ResumableStream())
    sent = ([], [])
    received = ([], [])
    final_exchanges = [("exchange", 0), ("exchange", 1)] * 4
    connect(*ends)
    for action, side in steps + final_exchanges:
        if action == "send":
            sent[side].append([len(sent[side])])
            ends[side].send(*sent[side][-1])
        elif action == "exchange":
            received[side].extend(ends[side].exchange())
        else:
            connect(*ends)
    assert received == sent[::-1]
    assert all(end.drained for end in ends)
    for end in ends:
        end.detach()


def test_a_peer_that_was_replaced_or_has_hung_up_is_gone():
    for departure in ("replaced", "hung up"):
        ours = ResumableStream()
        theirs = ResumableStream()
        connect(ours, theirs)
        for end in (theirs, ours):
            end.exchange()
        if departure == "replaced":
            theirs.detach()
            theirs = ResumableStream()
            connect(ours, theirs)
            theirs.exchange()
        else:
            theirs.connection.socket.send(frame(b""))
        ours.exchange()
        assert ours.peer_gone
        theirs.detach()
