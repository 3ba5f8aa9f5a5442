"""A small MessagePack encoder and decoder, for commands and shepherds.

Importing msgspec would triple their start-up time.
"""

from __future__ import annotations

from _struct import Struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DOUBLE = Struct(">Bd")
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# A value starts with a marker byte. For each marker here, the table gives the kind of value, and
# the width in bytes of the length or integer that follows the marker.
_SIZED_MARKERS = {
    **{0xC4 + power: ("bytes", 1 << power) for power in range(3)},
    **{0xCC + power: ("unsigned", 1 << power) for power in range(4)},
    **{0xD0 + power: ("signed", 1 << power) for power in range(4)},
    **{0xD9 + power: ("text", 1 << power) for power in range(3)},
    **{0xDC + power: ("list", 2 << power) for power in range(2)},
    **{0xDE + power: ("map", 2 << power) for power in range(2)},
}


def pack(value: object) -> bytes:
    out = bytearray()
    _pack(value, out)
    return bytes(out)


def unpack(data: bytes) -> Any:
    """Decodes one value. Raises ValueError if `data` is anything but exactly one value."""
    try:
        value, end = _unpack(data, 0)
    except (LookupError, TypeError, RecursionError, UnicodeDecodeError):
        raise ValueError("garbled message") from None
    if end != len(data):
        raise ValueError("garbled message")
    return value


def _pack(value: object, out: bytearray) -> None:
    if type(value) is int and 0 <= value < 0x80:
        out.append(value)
    elif type(value) is float:
        out += _DOUBLE.pack(0xCB, value)
    elif isinstance(value, bytes):
        out += b"\xc6" + len(value).to_bytes(4, "big") + value
    elif isinstance(value, str):
        # Bytes that were not valid UTF-8 become escapes. Paths avoid that by travelling as bytes.
        text = value.encode("utf-8", "backslashreplace")
        out += b"\xdb" + len(text).to_bytes(4, "big") + text
    elif value is None:
        out.append(0xC0)
    elif isinstance(value, bool):
        out.append(0xC3 if value else 0xC2)
    elif isinstance(value, int) and 0 <= value < 0x80:  # A member of an IntEnum.
        out.append(value)
    elif isinstance(value, int):
        out.append(0xD3 if value < 0 else 0xCF)
        out += value.to_bytes(8, "big", signed=value < 0)
    elif isinstance(value, (list, tuple)):
        out += b"\xdd" + len(value).to_bytes(4, "big")
        for item in value:
            _pack(item, out)
    elif isinstance(value, dict):
        out += b"\xdf" + len(value).to_bytes(4, "big")
        for key, item in value.items():
            _pack(key, out)
            _pack(item, out)
    else:
        raise TypeError(f"cannot pack {type(value).__name__}")


def _unpack(data: bytes, offset: int) -> tuple[Any, int]:
    """Returns the value that starts at `offset`, and the offset after it."""
    marker = data[offset]
    offset += 1
    if marker < 0x80:
        return marker, offset
    if marker < 0x90:
        kind, size = "map", marker - 0x80
    elif marker < 0xA0:
        kind, size = "list", marker - 0x90
    elif marker < 0xC0:
        kind, size = "text", marker - 0xA0
    elif marker >= 0xE0:
        return marker - 0x100, offset
    elif marker in _CONSTANTS:
        return _CONSTANTS[marker], offset
    elif marker == 0xCB and offset + 8 <= len(data):
        return _DOUBLE.unpack_from(data, offset - 1)[1], offset + 8
    else:
        kind, width = _SIZED_MARKERS[marker]
        size = int.from_bytes(data[offset : offset + width], "big", signed=kind == "signed")
        offset += width

    if kind == "bytes":
        return data[offset : offset + size], offset + size
    if kind == "text":
        return data[offset : offset + size].decode(), offset + size
    if kind == "list":
        return _unpack_items(data, offset, size)
    if kind == "map":
        items, offset = _unpack_items(data, offset, 2 * size)
        return dict(zip(items[::2], items[1::2], strict=True)), offset
    return size, offset


def _unpack_items(data: bytes, offset: int, count: int) -> tuple[list[Any], int]:
    """Returns `count` consecutive values, and the offset after them.

    Short byte strings and small integers are decoded here, without a call, because they are the
    commonest kinds and a shepherd reads sixty values for each job.
    """
    items: list[Any] = []
    for _ in range(count):
        marker = data[offset]
        if marker == 0xC4:
            start = offset + 2
            offset = start + data[offset + 1]
            items.append(data[start:offset])
        elif marker < 0x80:
            items.append(marker)
            offset += 1
        else:
            item, offset = _unpack(data, offset)
            items.append(item)
    return items, offset
