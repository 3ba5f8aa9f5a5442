"""Framing, and the small MessagePack codec that commands and shepherds use."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from torsion.protocol.framing import FrameError, FrameReader, frame
from torsion.protocol.msgpack_lite import pack, unpack

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.binary(), inner),
    max_leaves=20,
)


@given(values)
def test_msgpack_lite_agrees_with_msgspec(value):
    assert msgpack.decode(pack(value)) == value
    assert unpack(msgpack.encode(value)) == value


@given(values, st.data())
def test_a_truncated_value_is_refused(value, data):
    packed = msgpack.encode(value)
    with pytest.raises(ValueError):
        unpack(packed[: data.draw(st.integers(0, len(packed) - 1))])


@given(st.binary())
def test_garbage_is_refused_or_read_as_a_value(data):
    with suppress(ValueError):
        assert pack(unpack(data))


@given(st.lists(st.binary()), st.integers(1, 9))
def test_frames_are_read_whole_however_the_bytes_are_split(payloads, size):
    data = b"".join(map(frame, payloads))
    reader = FrameReader()
    received = []
    for offset in range(0, len(data), size):
        received += reader.feed(data[offset : offset + size])
    assert received == payloads


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(FrameError):
        FrameReader().feed(b"GET ")
