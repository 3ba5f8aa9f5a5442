"""Reading the values of qsub's options."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.near_misses import NEAR_MISSES
from torsion.client.submit import host_names
from torsion.client.submit.read_qsub_options import QSUB, QsubOptions
from torsion.pbs.directives import find_directives
from torsion.pbs.errors import PbsError

ARGUMENTS = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]))


@given(st.sampled_from(sorted(QSUB.flags)), ARGUMENTS | NEAR_MISSES)
def test_any_value_of_any_option_makes_a_request_or_a_message(letter, value):
    options = QsubOptions("job", [])
    try:
        options.take(letter, value)
        assert options.message(b"true", [value])
    except PbsError as error:
        assert error.text


@given(st.dictionaries(st.sampled_from("ABC"), st.text("a ,=#$").map("{}it's".format), min_size=1))
def test_quoted_variables_in_a_directive_are_read_back_the_same(wanted):
    text = ",".join(f'{name}="{value}"' for name, value in wanted.items())
    ((_, (_, value)),) = find_directives(f"#PBS -v {text}\n".encode(), ("#PBS",), [])
    options = QsubOptions("job", [])
    options.take("v", value)
    assert options.variables == wanted


@pytest.mark.parametrize(
    ("name", "known_as"),
    [
        ("head", ""),
        ("head.example.org", ""),
        ("head.archive.example", "head.archive.example"),
        ("head.unknown.example", "head.unknown.example"),
        ("n1.example.org", "n1"),
        ("n1.archive.example", "n1.archive.example"),
    ],
)
def test_a_domain_is_dropped_only_if_it_is_the_same_host(monkeypatch, name, known_as):
    addresses = {
        "head": "127.0.1.1",
        "head.example.org": "127.0.0.1",
        "head.archive.example": "198.51.100.2",
        "n1": "192.0.2.1",
        "n1.example.org": "192.0.2.1",
        "n1.archive.example": "198.51.100.1",
    }
    monkeypatch.setattr(host_names, "host_name", lambda: "head")
    monkeypatch.setattr(host_names, "_is_own_address", lambda address: address.startswith("127."))
    monkeypatch.setattr(
        host_names, "_look_up", lambda host: (set(), {addresses.get(host)} - {None})
    )
    assert host_names.known_as(name) == known_as
