"""Frames: four bytes of length, then that much MessagePack. Standard library only."""

PROTOCOL_VERSION = 1
HEADER_BYTES = 4
LARGEST_FRAME_BYTES = 32 * 1024 * 1024


class FrameError(Exception):
    """The peer does not speak this protocol."""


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
