"""Ranges and arrays behave like plain sets of numbers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from torsion.model.job_array import JobArray
from torsion.model.ranges import Ranges
from torsion.pbs.array_spec import parse_array
from torsion.pbs.errors import PbsError

numbers = st.sets(st.integers(0, 60))
index_ranges = st.lists(
    st.builds(
        lambda first, length, step: range(first, first + length, step),
        st.integers(0, 50),
        st.integers(1, 40),
        st.integers(1, 7),
    ),
    min_size=1,
    max_size=4,
)


def ranges_of(members):
    return Ranges.of((number, number + 1) for number in members)


@given(numbers, numbers)
def test_ranges_behave_as_sets(ours, theirs):
    assert ranges_of(ours) | ranges_of(theirs) == ranges_of(ours | theirs)
    assert ranges_of(ours) & ranges_of(theirs) == ranges_of(ours & theirs)
    assert ranges_of(ours) - ranges_of(theirs) == ranges_of(ours - theirs)
    assert len(ranges_of(ours)) == len(ours)
    assert list(ranges_of(ours).numbers()) == sorted(ours)


@given(numbers, st.integers(0, 60))
def test_ranges_find_and_drop_single_numbers(members, number):
    ranges = ranges_of(members)
    assert (number in ranges) == (number in members)
    assert ranges.without(number) == ranges_of(members - {number})
    assert ranges.nth(number) == dict(enumerate(sorted(members))).get(number)


@given(index_ranges, index_ranges)
def test_an_array_holds_and_selects_exactly_the_indices_named(parts, selection):
    array = JobArray.of(parts, None, 1000)
    indices = set().union(*parts)
    assert list(array.indices()) == sorted(indices)
    assert {index for index in range(100) if array.has(index)} == indices
    selected = map(array.index, array.select(selection, 1000).numbers())
    assert set(selected) == indices & set().union(*selection)


def test_a_huge_stepped_array_is_one_range():
    indices, limit = parse_array("1-2000000000:2%8")
    assert list(JobArray.of(indices, limit, 1).every.spans()) == [(0, 10**9)]


@pytest.mark.parametrize("text", ["", "a", "5-1", "1-", "1-5:0", "1-5%0", "1-5%", "1,,2", "-1"])
def test_bad_array_requests_are_refused(text):
    with pytest.raises(PbsError) as refusal:
        parse_array(text)
    assert refusal.value.code == 235


spans = st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 400)), max_size=2)
changes = st.lists(st.tuples(st.sampled_from("|-&"), spans, st.sampled_from([1, 1, 3])), max_size=8)


@given(st.integers(2, 5), changes, st.integers(0, 3500))
def test_ranges_of_many_blocks_behave_as_sets(step, changes, probe):
    members = set(range(0, 3000, step))
    ranges = ranges_of(members)
    for operator, parts, stride in changes:
        other = set()
        for start, length in parts:
            other.update(range(start, start + length, stride))
        assert ranges.overlaps(ranges_of(other)) == bool(members & other)
        if operator == "|":
            ranges |= ranges_of(other)
            members |= other
        elif operator == "-":
            assert set((ranges_of(other) - ranges).numbers()) == other - members
            ranges -= ranges_of(other)
            members -= other
        else:
            assert set((ranges & ranges_of(other)).numbers()) == members & other
        assert ranges == ranges_of(members) and len(ranges) == len(members)
    ranges = msgpack.decode(msgpack.encode(ranges), type=Ranges)
    assert list(ranges.numbers(probe)) == sorted(n for n in members if n >= probe)
    assert ranges.count_below(probe) == sum(n < probe for n in members)
    assert ranges.nth(probe // 3) == dict(enumerate(sorted(members))).get(probe // 3)
    assert {n for n in range(3500) if n in ranges} == members


def test_ranges_that_were_stored_as_one_list_are_read():
    ranges = msgpack.decode(msgpack.encode([list(range(2000))]), type=Ranges)
    assert list(ranges.numbers()) == list(range(0, 2000, 2))
