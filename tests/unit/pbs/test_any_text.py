"""Every parser either reads a text or refuses it with a message."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.near_misses import NEAR_MISSES
from torsion.pbs import acl, moab_extensions, output_paths, qmgr_parser, resource_limits, resources
from torsion.pbs.array_spec import parse_array
from torsion.pbs.datetime_spec import parse_moment
from torsion.pbs.depend import parse_depend
from torsion.pbs.directives import clean_script, find_directives
from torsion.pbs.errors import PbsError
from torsion.pbs.migration.torque_cfg import parse_site_config
from torsion.pbs.signals import parse_signal


def resource_reader(name):
    return lambda text: resources.to_request(resources.normalized({name: text}))


@pytest.mark.parametrize(
    "parse",
    [
        parse_array,
        parse_signal,
        moab_extensions.extension_resources,
        lambda text: moab_extensions.task_resources([text], []),
        lambda text: parse_depend(text, "head"),
        lambda text: [
            qmgr_parser.parse_command(command) for _, command in qmgr_parser.split_commands(text)
        ],
        lambda text: find_directives(clean_script(f"#PBS {text}".encode(), []), ("#PBS",), []),
        resource_reader("nodes"),
        resource_reader("select"),
        resource_reader("place"),
        resource_reader("feature"),
        resource_reader("hostlist"),
        resource_reader("gres"),
        resource_reader("mem"),
        resource_reader("cput"),
        lambda text: resource_limits.normalize("nodect", text, "resources_max"),
    ],
)
@given(text=st.text() | NEAR_MISSES)
def test_any_text_is_understood_or_refused_with_a_message(parse, text):
    try:
        assert parse(text) is not None
    except PbsError as error:
        assert error.text


@pytest.mark.parametrize(
    "parse",
    [
        acl.parse_rule,
        acl.parse_entry,
        output_paths.parse_usecp,
        lambda text: parse_moment(text, (2026, 1, 1, 0, 0, 0)),
        lambda text: parse_site_config(text.encode()),
        lambda text: output_paths.expand_path(f"/${text}".encode(), b"/", {b"a": b"$a"}),
    ],
)
@given(text=st.text() | NEAR_MISSES)
def test_any_text_is_understood_or_is_a_value_error_that_says_why(parse, text):
    try:
        assert parse(text) is not None
    except ValueError as error:
        assert type(error) is ValueError and repr(text) in str(error)
