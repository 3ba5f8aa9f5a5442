"""Whom access lists admit."""

import pytest

from torsion.pbs import acl


@pytest.mark.parametrize(
    ("rules", "admitted"),
    [
        (["ann"], True),
        (["ann@login1"], True),
        (["ann@*.example.org"], True),
        (["ann@login2"], False),
        (["anna", "bob"], False),
        (["+"], True),
        (["+", "-ann"], False),
        (["-", "+ann"], True),
        ([], False),
    ],
)
def test_access_lists(rules, admitted):
    assert acl.admits(rules, "ann", "login1.example.org") is admitted


@pytest.mark.parametrize(
    ("rule", "host", "admitted"),
    [
        ("node[1-20]", "node15", True),
        ("node[1-20]", "node015.example.org", True),
        ("node[1-20]", "node21", False),
        ("node[1-20]", "node0", False),
        ("r1n[5-12].example.org", "r1n10", True),
        ("Login1", "login1.example.org", True),
    ],
)
def test_host_lists_have_ranges_and_ignore_case(rule, host, admitted):
    assert acl.admits_host([acl.parse_rule(rule)], host) is admitted
