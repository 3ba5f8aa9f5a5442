"""Turning text with a byte-order mark into UTF-8."""

import codecs

import pytest

from torsion.pbs.text_encoding import to_utf8

TEXT = "caf\u00e9\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
)
def test_every_marked_encoding_gives_plain_utf8(saved):
    assert to_utf8(saved) == TEXT.encode()


def test_bytes_that_are_not_utf8_are_kept():
    assert to_utf8(b"caf\xe9", strict=True) == b"caf\xe9"


def test_damaged_utf16_is_an_error_only_when_strict():
    truncated = TEXT.encode("utf-16")[:-1]
    assert to_utf8(truncated).decode() == "caf\u00e9\ufffd"
    with pytest.raises(UnicodeError):
        to_utf8(truncated, strict=True)
