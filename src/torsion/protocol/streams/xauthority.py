"""The files in which X clients find their cookies."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

COOKIE_SCHEME = b"MIT-MAGIC-COOKIE-1"
INTERNET, INTERNET6, LOCAL, ANYWHERE = 0, 6, 256, 65535
FIRST_PORT = 6000  # Display 0's.


class XauthorityEntry(NamedTuple):
    family: int
    address: bytes  # For LOCAL, the host's name.
    display: bytes  # Its number, or empty for any.
    scheme: bytes
    secret: bytes

    def encode(self) -> bytes:
        fields = (struct.pack(">H", len(field)) + field for field in self[1:])
        return struct.pack(">H", self.family) + b"".join(fields)


def entries(data: bytes) -> Iterator[XauthorityEntry]:
    """Up to any damage."""
    at = 0
    with suppress(struct.error):
        while True:
            (family,), at = struct.unpack_from(">H", data, at), at + 2
            fields: list[bytes] = []
            for _ in range(4):
                (size,) = struct.unpack_from(">H", data, at)
                fields += struct.unpack_from(f"{size}s", data, at + 2)
                at += 2 + size
            yield XauthorityEntry(family, *fields)
