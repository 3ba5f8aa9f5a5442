"""Reading qmgr's commands."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torsion.pbs.errors import UsageError
from torsion.pbs.qmgr_parser import parse_command, quote, split_commands


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("s s a = 1", ("set", "server", [], [("a", "=", "1")])),
        ("set server a=1, b=2", ("set", "server", [], [("a", "=", "1"), ("b", "=", "2")])),
        ("set server head a += 1", ("set", "server", ["head"], [("a", "+=", "1")])),
        ("set node n1,n2 p = x, y", ("set", "node", ["n1", "n2"], [("p", "=", "x,y")])),
        ("create queue q", ("create", "queue", ["q"], [])),
        ("unset queue q a, b", ("unset", "queue", ["q"], [("a", "", ""), ("b", "", "")])),
        ("LIST Nodes", ("list", "node", [], [])),
    ],
)
def test_commands(text, parsed):
    assert parse_command(text) == parsed


@pytest.mark.parametrize("text", ["frob server", "set thing a=1", "set server", "set server a='1"])
def test_bad_commands(text):
    with pytest.raises(UsageError):
        parse_command(text)


def test_input_is_split_at_line_ends_and_semicolons_outside_quotes():
    text = "\ufeffl s; l q # why\r\n# all\r\ns n a note = 'x;#y'\n"
    assert split_commands(text) == [(1, "l s"), (1, "l q"), (3, "s n a note = 'x;#y'")]


@given(st.lists(st.sampled_from([*"a =,;#'\"", "\\x22", "\\x5c"]), min_size=1).map("".join))
def test_a_printed_value_is_read_back_the_same(value):
    ((_, text),) = split_commands(f"set node a note = {quote(value)}")
    assert parse_command(text).assignments == [("note", "=", value)]
