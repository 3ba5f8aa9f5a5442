"""Reading and writing sizes, durations and job ids, and escaping text."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torsion.pbs import units
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import one_line
from torsion.pbs.ids import JobRef, format_id, parse_id


@pytest.mark.parametrize(
    ("text", "size"),
    [("1024", 1024), ("4gb", 4 << 30), ("4G", 4 << 30), ("1.5TiB", 3 << 39), ("2kw", 16384)],
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("1:30", 90),
        ("100:00:00", 360000),
        ("1:02:00:00", 93600),
        ("1h30m", 5400),
        ("0.5", 1),
    ],
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@given(st.integers(0, 2**62), st.integers(0, 10**10))
def test_sizes_and_durations_round_trip(size, seconds):
    assert units.parse_size(units.format_size(size)) == size
    assert units.parse_duration(units.format_duration(seconds)) == seconds


@given(st.text("0123456789.:-kmgbdhs ", max_size=12))
def test_any_text_is_read_as_a_quantity_or_refused(text):
    for parse in (units.parse_size, units.parse_duration):
        with suppress(ValueError):
            assert parse(text) >= 0


@given(st.integers(0, 10**12), st.none() | st.integers(0, 10**9))
def test_ids_round_trip(number, element):
    text = format_id(number, "head.example.org", element)
    assert parse_id(text, "head.example.org") == JobRef(number, element, element is not None)


@pytest.mark.parametrize(("text", "code"), [("x", 1), ("1[", 1), ("", 1), ("1.elsewhere", 153)])
def test_bad_ids(text, code):
    with pytest.raises(PbsError) as refusal:
        parse_id(text, "head")
    assert refusal.value.code == code


@given(st.binary() | st.text())
def test_any_text_becomes_one_line_of_utf8(text):
    assert len(one_line(text).encode().decode().splitlines()) <= 1
