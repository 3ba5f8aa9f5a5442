"""The parts of X11 forwarding: tunnels and Xauthority files."""

import os
import select
import socket
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from torsion.protocol.streams import tunnels, xauthority

FIELD = st.binary(max_size=40)
ENTRY = st.builds(xauthority.XauthorityEntry, st.integers(0, 65535), FIELD, FIELD, FIELD, FIELD)


class End(tunnels.Tunnels):
    """One end of the tunnels. It also acts as the stream, and delivers each message at once."""

    congested = False

    def __init__(self):
        super().__init__(self)

    def send(self, _, *message):
        self.other.handle(*message)

    def add(self, number):
        inner, outer = socket.socketpair()
        inner.setblocking(False)
        outer.setblocking(False)
        self._open[number] = tunnels.Tunnel(inner)
        return outer


def settle(*ends):
    """Moves data until no socket is ready."""
    moved = True
    while moved:
        moved = False
        for end in ends:
            poll = select.poll()
            end.watch(poll)
            ready = [descriptor for descriptor, _ in poll.poll(0)]
            if ready:
                end.move(ready)
                moved = True


def test_a_stalled_tunnel_holds_back_only_its_writer_and_loses_nothing():
    near = End()
    far = End()
    near.other = far
    far.other = near
    with near.add(0) as writer, far.add(0) as reader, near.add(1) as ping, far.add(1) as pong:
        sent = b""
        with suppress(BlockingIOError):
            while len(sent) < 8 << 20:
                piece = os.urandom(50_000)
                sent += piece[: writer.send(piece)]
                settle(near, far)
        assert len(sent) < 4 << 20
        ping.send(b"hello")
        settle(near, far)
        assert pong.recv(9) == b"hello"
        writer.close()
        received = b""
        while data := reader.recv(1 << 20):
            received += data
            settle(near, far)
        assert received == sent
    settle(near, far)


@given(st.lists(ENTRY), ENTRY, st.integers(0, 9))
def test_cookies_are_read_back_up_to_a_truncated_entry(entries, last, kept_bytes):
    data = b"".join(entry.encode() for entry in entries) + last.encode()[:kept_bytes]
    assert list(xauthority.entries(data)) == entries
