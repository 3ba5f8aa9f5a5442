"""The table of job options agrees with the parsers, messages and records that derive from it."""

import pytest
from msgspec import msgpack

from tests.support.rig import Rig, submission
from torsion.client.submit.api_request import JobRequest
from torsion.client.submit.read_qalter_options import QalterOptions
from torsion.client.submit.read_qsub_options import QsubOptions
from torsion.model.job import Job, JobSpec, PlainOptions
from torsion.model.job_refusal import Reason
from torsion.model.job_request import ModifyRequest, SubmitRequest
from torsion.model.resource_request import RequestGroup
from torsion.pbs import qsub_option_table, refusals
from torsion.pbs.qsub_option_table import OPTIONS, QALTER, QSUB
from torsion.protocol.requests import Alter, Submit

COMMANDS = [
    (QSUB, QsubOptions, Submit, SubmitRequest),
    (QALTER, QalterOptions, Alter, ModifyRequest),
]


@pytest.mark.parametrize(("command", "reader", "message", "request_type"), COMMANDS)
def test_each_option_has_a_parser_a_key_and_a_field(command, reader, message, request_type):
    for option in OPTIONS:
        if command in option.commands:
            assert hasattr(reader, f"read_{option.parser}")
            assert option.local or option.sent_as in message.__struct_encode_fields__
            assert option.local or option.field in request_type.__struct_fields__


@pytest.mark.parametrize("command", [QSUB, QALTER])
def test_no_two_options_of_a_command_share_a_letter_or_a_name(command):
    options = [option for option in OPTIONS if command in option.commands]
    assert len(qsub_option_table.flags_of(command)) == sum(
        bool(option.letter) for option in options
    )
    assert len(qsub_option_table.w_names_of(command)) == sum(
        bool(option.w_name) for option in options
    )


def test_each_field_that_can_be_modified_has_a_row():
    assert qsub_option_table.BY_FIELD.keys() >= set(ModifyRequest.__struct_fields__)


def test_each_plain_option_is_stored_in_exactly_one_record():
    for field in PlainOptions.__struct_fields__:
        records = (JobSpec, RequestGroup, Job)
        assert sum(field in record.__struct_fields__ for record in records) == 1


def test_the_api_has_each_field_that_the_table_gives_it():
    api_fields = {option.api_field for option in OPTIONS if option.api_field}
    assert api_fields <= set(JobRequest.__struct_fields__)


def test_every_reason_has_torques_words():
    assert refusals._WORDINGS.keys() == set(Reason)


@pytest.mark.parametrize(
    ("message", "field"),
    [
        (submission("low", account="two words"), "account"),
        (submission("low", "mem=much"), "resources.mem"),
        (submission("low", depend="soon"), "dependencies"),
        (submission("nowhere", "mem=much"), "queue"),
        (submission("low", array="1-2", interactive=True), None),
    ],
)
def test_a_reply_names_the_field_only_if_one_is_at_fault(message, field):
    rig = Rig([4])
    rig.send(message)
    reply = msgpack.decode(msgpack.encode(rig.commit()[0]))
    assert (reply["type"], reply.get("field")) == ("problem", field)
