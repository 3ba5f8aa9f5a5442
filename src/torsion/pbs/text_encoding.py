"""Byte-order marks and UTF-16, which Windows editors and PowerShell put into text files."""

import codecs

# The codec for a stream that is too long to pass through `to_utf8`. It skips a byte-order mark.
STREAM_ENCODING = "utf-8-sig"


def is_utf16(data: bytes) -> bool:
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def to_utf8(data: bytes, *, strict: bool = False) -> bytes:
    """Returns the content of a text file as UTF-8 without a byte-order mark.

    Only UTF-16 with a mark is converted; all other bytes stay as they are. Damaged UTF-16 gets
    replacement characters, or raises UnicodeError if `strict` is set.
    """
    if is_utf16(data):
        data = data.decode("utf-16", "strict" if strict else "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)
