"""Encoding and decoding the records of jobs with a checksum.

Neither database notices a changed byte within a value. A record therefore consists of a marker
byte, the CRC-32 of the body, and the body in MessagePack. A record that format 3 stored is only the
body, and can be recognised because MessagePack never starts with the marker.
"""

from collections.abc import Callable
from typing import TypeVar
from zlib import crc32

from msgspec import msgpack

Record = TypeVar("Record")
_MARKER = b"\xc1"
_HEADER_BYTES = 5
_encode = msgpack.Encoder().encode


def encode(record: object) -> bytes:
    body = _encode(record)
    return _MARKER + crc32(body).to_bytes(4) + body


def decoder(
    record_type: type[Record], decode_format_3: Callable[[bytes], Record] | None = None
) -> Callable[[bytes], Record]:
    """Returns a function that decodes a record, and raises ValueError if its checksum is wrong.

    `decode_format_3` is for a type of record that had another layout in format 3.
    """
    decode_body = msgpack.Decoder(record_type).decode
    decode_unmarked = decode_format_3 or decode_body

    def decode(stored: bytes) -> Record:
        if stored[:1] != _MARKER:
            return decode_unmarked(stored)
        body = stored[_HEADER_BYTES:]
        if crc32(body).to_bytes(4) != stored[1:_HEADER_BYTES]:
            raise ValueError("it does not match its checksum")
        return decode_body(body)

    return decode
