"""Reading and writing Xauthority files, in which X clients find their cookies."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

COOKIE_SCHEME = b"MIT-MAGIC-COOKIE-1"
# The address families of entries.
INTERNET, INTERNET6, LOCAL, ANYWHERE = 0, 6, 256, 65535
FIRST_PORT = 6000  # The TCP port of display 0.


class XauthorityEntry(NamedTuple):
    """The secret for one display."""

    family: int
    address: bytes  # For LOCAL, the host's name.
    display: bytes  # The display's number, or empty for any display.
    scheme: bytes
    secret: bytes

    def encode(self) -> bytes:
        encoded = struct.pack(">H", self.family)
        for field in (self.address, self.display, self.scheme, self.secret):
            encoded += struct.pack(">H", len(field)) + field
        return encoded


def entries(data: bytes) -> Iterator[XauthorityEntry]:
    """Yields the entries in a file's contents, and stops at the first incomplete entry."""
    offset = 0
    with suppress(struct.error):
        while True:
            (family,) = struct.unpack_from(">H", data, offset)
            offset += 2
            fields: list[bytes] = []
            for _ in range(4):
                (size,) = struct.unpack_from(">H", data, offset)
                (field,) = struct.unpack_from(f"{size}s", data, offset + 2)
                fields.append(field)
                offset += 2 + size
            yield XauthorityEntry(family, *fields)
