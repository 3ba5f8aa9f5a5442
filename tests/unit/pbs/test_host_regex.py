"""Patterns for host names, which are POSIX regular expressions."""

import pytest

from torsion.pbs.host_regex import compile_host_pattern

NAMES = ("n1", "n12", "nA", "n-", "n]", "n[", "n&", "nd]")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("^n[[:digit:]]$", ["n1"]),
        ("^n[[:digit:]]{2}", ["n12"]),
        ("^n[^[:digit:][:punct:]]$", ["nA"]),
        ("^n[[:upper:]-]", ["nA", "n-"]),
        ("^n[][]", ["n]", "n["]),
        ("^n[1&&A]$", ["n1", "nA", "n&"]),
        ("^n[+--]", ["n-"]),
        (r"^n\[|^n[\d]$", ["n1", "n["]),
    ],
)
def test_brackets_mean_what_posix_says(pattern, matched):
    assert [name for name in NAMES if compile_host_pattern(pattern).search(name)] == matched


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("n[[:number:]]", "there is no class [:number:]"), ("n" + "[" * 100_000, "unterminated")],
    ids=["class", "unterminated"],
)
def test_a_wrong_pattern_is_refused_with_the_cause(pattern, cause):
    with pytest.raises(ValueError, match="is not a regular expression") as refusal:
        compile_host_pattern(pattern)
    assert cause in str(refusal.value)
