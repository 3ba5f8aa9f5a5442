"""The messages between pbs_mom, a shepherd and its executor keep their form on the socket."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from torsion.model import run as model
from torsion.model.user import UserAccount
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd import message_codec, messages, records
from torsion.shepherd.records import Ending, Image, Mechanism, OutputState, RunEnd, RunPaths, Usage

ROOT = Path(__file__).parents[3]

USAGE = Usage(2.0, 1.0, 30, 40)
END = RunEnd(Ending.LOST, "note", -4, 9.5, 77, USAGE, output=OutputState.PENDING)
SENT_END = [2, "note", -4, 9.5, 77, [2.0, 1.0, 30, 40], False, 0.0, 3, "", "", {}]
PATHS = RunPaths(b"script", b"nodes", b"tmp", b"spool")
IMAGE = Image(Mechanism.CRIU, "ada", b"", b"/i", "n", b"d", 1.0, USAGE, "n1", 7, 1, True, PATHS, {})
SENT_IMAGE = unpack(pack(IMAGE))
EXTRA = messages.ExtraOutput(b"out", b"err", True)

PASSED_DOWN = [
    (messages.LaunchSpecUpdate(3, None, [1]), ["template", 3, None, [1]]),
    (messages.AttachRequest(b"t", b"s", None, 1.5), ["call", b"t", b"s", None, 1.5]),
    (messages.StopRequest(messages.KillReason(271, "why", 2)), ["stop", 271, "why", 2]),
    (messages.SignalRequest(10), ["signal", 10]),
    (messages.WalltimeRequest(60), ["amend", 60]),
    (messages.SuspensionRequest(1, [2]), ["pause", 1, [2]]),
]
TO_SHEPHERD = [
    *PASSED_DOWN,
    (messages.RunRequest(b"order"), ["run", b"order"]),
    (messages.LaunchPermit(5.0), ["go", 5.0]),
    (messages.RequeueNotice(), ["requeue"]),
    (messages.ImageRequest(2, True), ["checkpoint", 2, True]),
]
TO_EXECUTOR = [
    *PASSED_DOWN,
    (messages.ExecuteRequest(b"order", EXTRA), ["run", b"order", [b"out", b"err", True]]),
    (messages.SalvageRequest(b"o", EXTRA, Ending.LOST), ["salvage", b"o", list(EXTRA), 2]),
    (messages.LaunchRequest(), ["go"]),
    (messages.FinishRequest(EXTRA), ["finish", b"out", b"err", True]),
    (messages.QuiesceRequest(), ["pose"]),
    (messages.ExitRequest(), ["leave"]),
    (messages.DumpResult(IMAGE), ["saved", SENT_IMAGE]),
    (messages.RestoreResult(0, END), ["restore", 0, SENT_END]),
]
PASSED_UP = [
    (messages.PreparedReport(), ["prepared"]),
    (messages.BeganReport(77, 1.5), ["began", 77, 1.5]),
    (messages.SharedDirectoryReport("head", b"/home"), ["shared", "head", b"/home"]),
    (messages.SuspensionReport(1, 2.0, 3.0), ["pause", 1, 2.0, 3.0]),
    (messages.EndReport(END, True), ["ended", SENT_END, True]),
]
FROM_SHEPHERD = [
    *PASSED_UP,
    (messages.ShepherdHello(2, b"name", 60), ["attach", 2, b"name", 60]),
    (messages.ScriptEndedReport(), ["script ended"]),
    (messages.UsageReport(USAGE), ["usage", [2.0, 1.0, 30, 40]]),
    (messages.WalltimeReport(60), ["amend", 60]),
    (messages.CheckpointReport(1, "", IMAGE), ["checkpoint", 1, "", SENT_IMAGE]),
]
ACCOUNT = UserAccount("ada", 1000, "users", b"/home/ada", b"/bin/sh")
STATE = messages.ExecutorState(7, b"/tmp/t", {"o": b""})
FROM_EXECUTOR = [
    *PASSED_UP,
    (messages.ExecutorReady(ACCOUNT), ["enlisted", list(ACCOUNT)]),
    (messages.ExecutorFailed(END), ["ended", SENT_END]),
    (messages.ConcludedReport(END), ["concluded", SENT_END]),
    (messages.QuiesceReport("", STATE), ["pose", "", list(STATE)]),
    (messages.ExitReport("", {"o": b"/o"}, 3), ["leave", "", {"o": b"/o"}, 3]),
    (messages.RestoreRequest(b"/tmp/t"), ["restore", b"/tmp/t"]),
]


@pytest.mark.parametrize(
    ("union", "decode", "examples"),
    [
        (messages.ToShepherd, message_codec.decode_to_shepherd, TO_SHEPHERD),
        (messages.ToExecutor, message_codec.decode_to_executor, TO_EXECUTOR),
        (messages.FromShepherd, message_codec.decode_from_shepherd, FROM_SHEPHERD),
        (messages.FromExecutor, message_codec.decode_from_executor, FROM_EXECUTOR),
    ],
)
def test_every_message_is_sent_in_its_fixed_form_and_read_back(union, decode, examples):
    assert {type(message) for message, _ in examples} == set(get_args(union))
    for message, sent in examples:
        assert pack(message_codec.encode(message)) == pack(sent)
        # `repr` also compares the classes of the message and of the records within it.
        assert repr(decode(unpack(pack(sent)))) == repr(message)


def test_the_messages_of_a_shepherd_of_release_0_1_0_are_understood():
    decode = message_codec.decode_from_shepherd
    report = decode(["ended", [0, "", 7, 9.5, 77, [2.0, 1.0, 30, 40]], False])
    usage = model.Usage(2.0, 1.0, 30, 40)
    expected = model.RunEnd(model.Ending.FINISHED, "", 7, 9.5, 77, usage)
    assert msgspec.convert(report.end, model.RunEnd) == expected
    assert decode(["checkpoint", 1, "", SENT_IMAGE[:-1]]).image == IMAGE
    assert decode(["login", None]) is None


def test_fields_that_a_later_release_adds_are_ignored():
    decode = message_codec.decode_from_shepherd
    assert decode(["began", 77, 1.5, "new"]) == messages.BeganReport(77, 1.5)
    assert decode(["ended", [*SENT_END, "new"], True, "new"]) == messages.EndReport(END, True)
    assert decode(["checkpoint", 1, "", [*SENT_IMAGE, "new"]]).image == IMAGE


@pytest.mark.parametrize(("record", "struct"), [(END, model.RunEnd), (IMAGE, model.Image)])
def test_a_shepherds_record_converts_to_the_models(record, struct):
    converted = msgspec.convert(record, struct)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(converted)) == unpack(pack(record))


def test_the_generated_records_match_the_model(tmp_path):
    script, generated = ROOT / "scripts/generate-shepherd-records", tmp_path / "records.py"
    subprocess.run([sys.executable, script, generated], check=True)
    assert generated.read_text() == Path(records.__file__).read_text(), f"run {script.name}"
