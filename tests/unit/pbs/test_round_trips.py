"""What is written in one of PBS's notations is read back the same."""

import json
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from tests.support.near_misses import NEAR_MISSES
from torsion.commands.pbs.formats import qstat_xml_json
from torsion.model.job import Condition
from torsion.model.settings import Queue, Server
from torsion.pbs import qmgr_parser
from torsion.pbs.depend import parse_depend
from torsion.pbs.environment import join_variables, split_variables
from torsion.pbs.errors import PbsError
from torsion.rules.admin import qmgr_attributes


@given(
    st.dictionaries(st.sampled_from(Condition), st.sets(st.integers(0, 99), min_size=1), min_size=1)
)
def test_dependencies_are_read_back_the_same(wanted):
    text = ",".join(":".join([kind, *map("{}.head".format, ids)]) for kind, ids in wanted.items())
    expected = {(kind, number) for kind, ids in wanted.items() for number in ids}
    spellings = {"after": text}
    if Condition.NAMESAKE_SUCCEEDED not in wanted:
        spellings["before"] = text.replace("after", "before")
    for side, spelled in spellings.items():
        terms = getattr(parse_depend(spelled, "head"), side)
        assert {(term.condition, term.number) for term in terms} == expected


@given(st.dictionaries(st.from_regex(rb"[^=\0]+", fullmatch=True), st.binary()))
def test_stored_variables_are_read_back_the_same(variables):
    wanted = {name: value.replace(b"\0", b"") for name, value in variables.items()}
    assert split_variables(join_variables(wanted)) == wanted


SETTINGS = st.sampled_from(
    [(Queue("q"), name) for name in ("comment", "acl_users", "Priority", "route_destinations")]
    + [(Server("s", "0"), name) for name in ("mail_body_fmt", "usecp", "resources_max.mem")]
)


@given(SETTINGS, st.text() | NEAR_MISSES | st.text("a\\\"'\u201c\u201d\u2013 =1#;,"))
def test_whatever_can_be_set_is_printed_so_as_to_be_read_back_the_same(setting, text):
    blank, name = setting
    try:
        record = qmgr_attributes.assigned(blank, name, "=", text, ())
    except PbsError:
        return
    copy = blank
    for attribute, items in qmgr_attributes.shown(record):
        for position, item in enumerate(items):
            operator = "+=" if position else "="
            line = f"set queue q {attribute} {operator} {qmgr_parser.quote(item)}\n"
            ((_, command),) = qmgr_parser.split_commands(line)
            assignment = qmgr_parser.parse_command(command).assignments[0]
            copy = qmgr_attributes.assigned(copy, *assignment, ())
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
