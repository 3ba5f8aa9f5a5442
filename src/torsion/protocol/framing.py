"""The protocol's version, and how messages are delimited on a connection.

A frame is a four-byte length followed by that many bytes of MessagePack. This module uses only the
standard library.
"""

# This release speaks these two versions and all between them.
#
# A field that has a default and is added at the end of a message needs no new version. A new kind
# of message does, and is sent only to peers that have agreed on that version. A command sends its
# request without negotiating first, so it names the oldest version that can carry the request.
OLDEST_PROTOCOL, PROTOCOL_VERSION = 1, 2
HEADER_BYTES = 4
MAX_FRAME_BYTES = 32 * 1024 * 1024


class FrameError(Exception):
    """The peer sent something that is not a frame of this protocol."""


def agreed_protocol(oldest: int, newest: int) -> int | None:
    """Returns the newest version that this release shares with a peer, or None if there is none."""
    version = min(newest, PROTOCOL_VERSION)
    return version if version >= max(oldest, OLDEST_PROTOCOL) else None


def describe_mismatch(oldest: int, newest: int) -> str:
    """Returns the server's reason for refusing a peer that speaks only these versions."""
    outdated_side = "the server" if oldest > PROTOCOL_VERSION else "that host"
    return (
        f"it speaks protocol {_format_range(oldest, newest)} and the server speaks"
        f" {_format_range(OLDEST_PROTOCOL, PROTOCOL_VERSION)}, so {outdated_side} needs an upgrade"
    )


def _format_range(first: int, last: int) -> str:
    return f"{first} to {last}" if first < last else str(last)


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER_BYTES, "big") + payload


class FrameReader:
    """Splits the bytes that arrive on a connection into the payloads of frames."""

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self.max_frame_bytes = max_frame_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Adds newly received bytes, and returns the payloads of the frames that they complete."""
        buffer = self._buffer
        buffer += data
        payloads = []
        frame_start = 0
        while len(buffer) - frame_start >= HEADER_BYTES:
            payload_start = frame_start + HEADER_BYTES
            size = int.from_bytes(buffer[frame_start:payload_start], "big")
            if size > self.max_frame_bytes:
                raise FrameError(f"a message of {size} bytes exceeds {self.max_frame_bytes}")
            payload_end = payload_start + size
            if len(buffer) < payload_end:
                break
            payloads.append(bytes(buffer[payload_start:payload_end]))
            frame_start = payload_end
        del buffer[:frame_start]
        return payloads
