import json
from datetime import datetime
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torsion.client.submit.qsub_options import QSUB, QsubOptions
from torsion.commands.pbs.formats import qstat_xml_json
from torsion.model.job import Condition
from torsion.model.settings import Queue, Server
from torsion.pbs import acl, moab_extensions, output_paths, qmgr_parser, resource_limits, resources
from torsion.pbs.array_spec import parse_array
from torsion.pbs.datetime_spec import parse_moment
from torsion.pbs.depend import parse_depend
from torsion.pbs.directives import clean_script, find_directives
from torsion.pbs.environment import join_variables, split_variables
from torsion.pbs.errors import PbsError
from torsion.pbs.migration.torque_cfg import parse_site_config
from torsion.pbs.signals import parse_signal
from torsion.rules.admin import attributes

MOMENTS = st.datetimes(datetime(1970, 1, 1), datetime(2060, 1, 1))
PIECES = "1 2 10 - : , % [ ] + = @ . ; | ^ after ok on before array ppn mem gb tasks x set queue"
NEAR_MISSES = st.lists(st.sampled_from([*PIECES.split(), " ", '"', "\u0663"])).map("".join)


def fields(moment):
    return moment.timetuple()[:6]


@given(MOMENTS, MOMENTS)
def test_a_full_date_is_read_back_the_same(moment, now):
    assert parse_moment(f"{moment:%Y%m%d%H%M.%S}", fields(now)) == fields(moment)


@given(MOMENTS, MOMENTS, st.sampled_from(["%H%M", "%d%H%M", "%m%d%H%M"]))
def test_a_short_date_is_the_next_that_fits(moment, now, form):
    found = datetime(*parse_moment(moment.strftime(form), fields(now)))
    assert found.strftime(form) == moment.strftime(form)
    assert now.replace(second=0, microsecond=0) <= found
    assert moment < now or found <= moment


@given(
    st.dictionaries(st.sampled_from(Condition), st.sets(st.integers(0, 99), min_size=1), min_size=1)
)
def test_dependencies_are_read_back_the_same(wanted):
    text = ",".join(":".join([kind, *map("{}.head".format, ids)]) for kind, ids in wanted.items())
    expected = {(kind, number) for kind, ids in wanted.items() for number in ids}
    for side, spelled in (("after", text), ("before", text.replace("after", "before"))):
        terms = getattr(parse_depend(spelled, "head"), side)
        assert {(term.condition, term.number) for term in terms} == expected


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
        *(
            lambda text, name=name: resources.to_request(resources.normalized({name: text}))
            for name in ("nodes", "select", "place", "feature", "hostlist", "gres", "mem", "cput")
        ),
        lambda text: resource_limits.normalize("nodect", text, "resources_max"),
    ],
)
@given(text=st.text() | NEAR_MISSES)
def test_any_text_is_understood_or_refused_with_a_message(parse, text):
    try:
        assert parse(text) is not None
    except PbsError as error:
        assert error.text


SETTINGS = st.sampled_from(
    [(Queue("q"), name) for name in ("comment", "acl_users", "Priority", "route_destinations")]
    + [(Server("s", "0"), name) for name in ("mail_body_fmt", "usecp", "resources_max.mem")]
)


@given(SETTINGS, st.text() | NEAR_MISSES | st.text("a\\\"'\u201c\u201d\u2013 =1#;,"))
def test_whatever_can_be_set_is_printed_so_as_to_be_read_back_the_same(setting, text):
    blank, name = setting
    try:
        record = attributes.assigned(blank, name, "=", text, ())
    except PbsError:
        return
    copy = blank
    for attribute, items in attributes.shown(record):
        for position, item in enumerate(items):
            line = (
                f"set queue q {attribute} {'+=' if position else '='} {qmgr_parser.quote(item)}\n"
            )
            ((_, command),) = qmgr_parser.split_commands(line)
            copy = attributes.assigned(copy, *qmgr_parser.parse_command(command).assignments[0], ())
    assert copy == record


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])))
def test_any_value_survives_json_and_leaves_xml_well_formed(value):
    row = f"1.head\0Variable_List.A\0{value}"
    member = qstat_xml_json.json_member(*qstat_xml_json.row_pairs(row))
    assert json.loads(f"{{{member}}}")["1.head"]["Variable_List"]["A"] == value
    xml = qstat_xml_json.job_xml(row)
    read = ElementTree.fromstring(xml).findtext("Variable_List")
    assert len(xml.splitlines()) == 1
    assert not value.isprintable() or read == f"A={value}".replace(",", "\\,")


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


ARGUMENTS = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]))


@given(st.sampled_from(sorted(QSUB.flags)), ARGUMENTS | NEAR_MISSES)
def test_any_value_of_any_option_makes_a_request_or_a_message(letter, value):
    submission = QsubOptions("job", [])
    try:
        submission.take(letter, value)
        assert submission.message(b"true", [value])
    except PbsError as error:
        assert error.text


@given(st.dictionaries(st.sampled_from("ABC"), st.text("a ,=#$").map("{}it's".format), min_size=1))
def test_quoted_variables_in_a_directive_are_read_back_the_same(wanted):
    text = ",".join(f'{name}="{value}"' for name, value in wanted.items())
    ((_, (_, value)),) = find_directives(f"#PBS -v {text}\n".encode(), ("#PBS",), [])
    submission = QsubOptions("job", [])
    submission.take("v", value)
    assert submission.variables == wanted


@given(st.dictionaries(st.from_regex(rb"[^=\0]+", fullmatch=True), st.binary()))
def test_stored_variables_are_read_back_the_same(given):
    wanted = {name: value.replace(b"\0", b"") for name, value in given.items()}
    assert split_variables(join_variables(wanted)) == wanted
