"""Frames: four bytes of length, then that much MessagePack. Standard library only."""

# This release speaks these and all between. A field with a default, added at a message's end,
# needs no new version. A new kind of message does, and goes only to peers that agreed to it.
# A command has no turn in which to agree, so it names the oldest that can carry its request.
OLDEST_PROTOCOL, PROTOCOL_VERSION = 1, 2
HEADER_BYTES = 4
LARGEST_FRAME_BYTES = 32 * 1024 * 1024


class FrameError(Exception):
    """The peer does not speak this protocol."""


def agreed_protocol(oldest: int, newest: int) -> int | None:
    """The newest that both this release and a peer speak."""
    version = min(newest, PROTOCOL_VERSION)
    return version if version >= max(oldest, OLDEST_PROTOCOL) else None


def describe_mismatch(oldest: int, newest: int) -> str:
    """In the server's words."""

    def span(first: int, last: int) -> str:
        return f"{first} to {last}" if first < last else str(last)

    behind = "the server" if oldest > PROTOCOL_VERSION else "that host"
    return (
        f"it speaks protocol {span(oldest, newest)} and the server speaks"
        f" {span(OLDEST_PROTOCOL, PROTOCOL_VERSION)}, so {behind} needs an upgrade"
    )


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER_BYTES, "big") + payload


class FrameReader:
    def __init__(self, largest_bytes: int = LARGEST_FRAME_BYTES) -> None:
        self.largest_bytes = largest_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The payloads that this data completes."""
        buffer = self._buffer
        buffer += data
        payloads = []
        start = 0
        while len(buffer) - start >= HEADER_BYTES:
            body = start + HEADER_BYTES
            size = int.from_bytes(buffer[start:body], "big")
            if size > self.largest_bytes:
                raise FrameError(f"a message of {size} bytes exceeds {self.largest_bytes}")
            if len(buffer) < body + size:
                break
            start = body + size
            payloads.append(bytes(buffer[body:start]))
        del buffer[:start]
        return payloads
