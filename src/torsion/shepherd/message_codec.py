"""Turning the classes of `messages` into the lists that are sent, and back.

The kinds in `_KINDS` are fixed, because shepherds of earlier releases use them too.
"""

from collections.abc import Callable
from typing import Any, TypeVar, get_args

from torsion.model.user import UserAccount
from torsion.shepherd import messages
from torsion.shepherd.records import Ending, Image, OutputState, RunEnd, Usage
from torsion.shepherd.run_order import read_image, read_launch_spec


def encode(message: messages.Downward | messages.Upward) -> tuple[object, ...]:
    """Returns the kind and the fields, ready to be packed."""
    fields: tuple[Any, ...] = message
    if type(message) in _FLATTENED:
        fields = fields[0]
    return (_KINDS[type(message)], *fields)


def decode_to_shepherd(unpacked: list[Any]) -> messages.ToShepherd | None:
    """Returns None for a kind that this release does not know."""
    return _decode(_TO_SHEPHERD, unpacked)


def decode_to_executor(unpacked: list[Any]) -> messages.ToExecutor | None:
    return _decode(_TO_EXECUTOR, unpacked)


def decode_from_shepherd(unpacked: list[Any]) -> messages.FromShepherd | None:
    """Returns None for a kind that this release does not know."""
    return _decode(_FROM_SHEPHERD, unpacked)


def decode_from_executor(unpacked: list[Any]) -> messages.FromExecutor | None:
    return _decode(_FROM_EXECUTOR, unpacked)


_Message = TypeVar("_Message")
# A reader makes a message or a record from its unpacked fields.
_Reader = Callable[[list[Any]], _Message]


def _decode(readers: dict[str, _Reader[_Message]], unpacked: list[Any]) -> _Message | None:
    reader = readers.get(unpacked[0])
    return reader(unpacked[1:]) if reader else None


def _plain(record_type: type[_Message]) -> _Reader[_Message]:
    """Returns the reader for a named tuple whose fields need no conversion."""
    field_count = len(record_type._fields)  # type: ignore[attr-defined]
    return lambda fields: record_type(*fields[:field_count])


_ENDING_INDEX = RunEnd._fields.index("ending")
_USAGE_INDEX = RunEnd._fields.index("usage")
_OUTPUT_INDEX = RunEnd._fields.index("output")
_read_usage = _plain(Usage)
_read_kill_reason = _plain(messages.KillReason)


def _read_end(fields: list[Any]) -> RunEnd:
    """Converts the nested fields in place, which is quicker than `_replace`."""
    fields[_ENDING_INDEX] = Ending(fields[_ENDING_INDEX])
    if fields[_USAGE_INDEX] is not None:
        fields[_USAGE_INDEX] = _read_usage(fields[_USAGE_INDEX])
    if len(fields) > _OUTPUT_INDEX:  # Release 0.1.0 does not send this field.
        fields[_OUTPUT_INDEX] = OutputState(fields[_OUTPUT_INDEX])
    return RunEnd(*fields[: len(RunEnd._fields)])


def _read_optional_image(fields: list[Any] | None) -> Image | None:
    return None if fields is None else read_image(fields)


def _read_launch_spec_update(fields: list[Any]) -> messages.LaunchSpecUpdate:
    number, spec, dropped = fields[:3]
    return messages.LaunchSpecUpdate(
        number, None if spec is None else read_launch_spec(spec), dropped
    )


def _read_restore_result(fields: list[Any]) -> messages.RestoreResult:
    pid, failure = fields
    return messages.RestoreResult(pid, None if failure is None else _read_end(failure))


def _read_end_report(fields: list[Any]) -> messages.EndReport:
    return messages.EndReport(_read_end(fields[0]), fields[1])


def _read_executors_end(fields: list[Any]) -> messages.EndReport | messages.ExecutorFailed:
    """Tells apart the two messages from an executor that have the kind "ended"."""
    return (
        messages.ExecutorFailed(_read_end(fields[0]))
        if len(fields) == 1
        else _read_end_report(fields)
    )


# These messages hold one record, whose fields directly follow the kind.
_FLATTENED: set[type] = {messages.StopRequest, messages.FinishRequest}

_KINDS: dict[type, str] = {
    messages.LaunchSpecUpdate: "template",
    messages.RunRequest: "run",
    messages.LaunchPermit: "go",
    messages.AttachRequest: "call",
    messages.StopRequest: "stop",
    messages.RequeueNotice: "requeue",
    messages.SignalRequest: "signal",
    messages.WalltimeRequest: "amend",
    messages.SuspensionRequest: "pause",
    messages.ImageRequest: "checkpoint",
    messages.ExecuteRequest: "run",
    messages.SalvageRequest: "salvage",
    messages.LaunchRequest: "go",
    messages.FinishRequest: "finish",
    messages.QuiesceRequest: "pose",
    messages.ExitRequest: "leave",
    messages.DumpResult: "saved",
    messages.RestoreResult: "restore",
    messages.ShepherdHello: "attach",
    messages.PreparedReport: "prepared",
    messages.BeganReport: "began",
    messages.SharedDirectoryReport: "shared",
    messages.ScriptEndedReport: "script ended",
    messages.UsageReport: "usage",
    messages.WalltimeReport: "amend",
    messages.SuspensionReport: "pause",
    messages.CheckpointReport: "checkpoint",
    messages.EndReport: "ended",
    messages.ExecutorReady: "enlisted",
    messages.ExecutorFailed: "ended",
    messages.ConcludedReport: "concluded",
    messages.QuiesceReport: "pose",
    messages.ExitReport: "leave",
    messages.RestoreRequest: "restore",
}

# The messages that contain records. All others are read as they are.
_NESTED_READERS: dict[type, _Reader[Any]] = {
    messages.LaunchSpecUpdate: _read_launch_spec_update,
    messages.StopRequest: lambda fields: messages.StopRequest(_read_kill_reason(fields)),
    messages.ExecuteRequest: lambda fields: messages.ExecuteRequest(
        fields[0], messages.ExtraOutput(*fields[1])
    ),
    messages.SalvageRequest: lambda fields: messages.SalvageRequest(
        fields[0], messages.ExtraOutput(*fields[1]), Ending(fields[2])
    ),
    messages.FinishRequest: lambda fields: messages.FinishRequest(messages.ExtraOutput(*fields)),
    messages.DumpResult: lambda fields: messages.DumpResult(_read_optional_image(fields[0])),
    messages.RestoreResult: _read_restore_result,
    messages.UsageReport: lambda fields: messages.UsageReport(_read_usage(fields[0])),
    messages.CheckpointReport: lambda fields: messages.CheckpointReport(
        fields[0], fields[1], _read_optional_image(fields[2])
    ),
    messages.EndReport: _read_end_report,
    messages.ExecutorReady: lambda fields: messages.ExecutorReady(UserAccount(*fields[0])),
    messages.ConcludedReport: lambda fields: messages.ConcludedReport(_read_end(fields[0])),
    messages.QuiesceReport: lambda fields: messages.QuiesceReport(
        fields[0], messages.ExecutorState(*fields[1])
    ),
}


def _readers_by_kind(union: object) -> dict[str, _Reader[Any]]:
    return {
        _KINDS[message_type]: _NESTED_READERS.get(message_type) or _plain(message_type)
        for message_type in get_args(union)
    }


_TO_SHEPHERD: dict[str, _Reader[messages.ToShepherd]] = _readers_by_kind(messages.ToShepherd)
_TO_EXECUTOR: dict[str, _Reader[messages.ToExecutor]] = _readers_by_kind(messages.ToExecutor)
_FROM_SHEPHERD: dict[str, _Reader[messages.FromShepherd]] = _readers_by_kind(messages.FromShepherd)
_FROM_EXECUTOR: dict[str, _Reader[messages.FromExecutor]] = _readers_by_kind(messages.FromExecutor)
_FROM_EXECUTOR[_KINDS[messages.ExecutorFailed]] = _read_executors_end
