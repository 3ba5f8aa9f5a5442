"""A job as the Python and REST APIs take it, and the `submit` message that is made from it."""

import os
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from msgspec import Struct

from torsion.client.submit.read_qsub_options import QSUB, UNSUPPORTED, QsubOptions
from torsion.client.submit.submit_message import SubmitDraft
from torsion.client.submit.user_context import UserContext
from torsion.pbs import errors, input_limits, qsub_option_table
from torsion.pbs.directives import clean_script
from torsion.pbs.escaping import one_line
from torsion.pbs.getopt import parse_options


class JobRequest(Struct, forbid_unknown_fields=True):
    """A job to submit. Its fields override the `#PBS` lines of its script, as qsub's flags do."""

    script: str  # The text, not a path.
    name: str | None = None
    queue: str | None = None
    account: str | None = None
    resources: dict[str, str | int | float] = {}  # As for -l.
    variables: dict[str, str] = {}
    array: str | None = None  # As for -t.
    depend: str | None = None  # As for -W depend=.
    work_dir: str | None = None  # As for -d: where the job starts, and where its output goes.
    output: str | None = None
    error: str | None = None
    hold: bool = False
    options: list[str] = []  # Any other flags of qsub, word by word.


class JobFields(TypedDict, total=False):
    """The fields of `JobRequest`, as keyword arguments."""

    name: str
    queue: str
    account: str
    resources: dict[str, str | int | float]
    variables: dict[str, str]
    array: str
    depend: str
    work_dir: str
    output: str
    error: str
    hold: bool
    options: list[str]


_LETTER_BY_FIELD = {row.api_field: row.letter for row in qsub_option_table.OPTIONS if row.api_field}
_FIELDS_WITH_FLAGS = [field for field in JobRequest.__struct_fields__ if field in _LETTER_BY_FIELD]
_FIELD_TYPES = (
    ("script", str, "the script's text"),
    ("options", (list, tuple), "a list of words"),
    ("resources", Mapping, "a dictionary"),
    ("variables", Mapping, "a dictionary"),
)


class PreparedJob(NamedTuple):
    """A job's `submit` message, and the options that explain the server's answer to it."""

    options: QsubOptions
    message: dict[str, Any]


class CommandPart(NamedTuple):
    """What a job that runs a command has in place of a script."""

    fields: dict[str, Any]  # For its `submit` message.
    digest: bytes  # It covers the command and the table, for a submission that has a key.


class _CommandLine(NamedTuple):
    """A job as qsub's arguments, in two parts, so that no flag takes a field as its value."""

    of_options: list[str]
    of_fields: list[str]


class MessageBuilder:
    """Makes `submit` messages.

    Jobs in a row that differ only in their commands, name and variables are read only once.
    """

    def __init__(
        self, user: UserContext, submit_filter: str | None, command: CommandPart | None = None
    ) -> None:
        self._user = user
        self._command = command
        self._submit_filter = submit_filter
        self._last_key: tuple[_CommandLine, bytes] | None = None
        self._last_job: PreparedJob | None = None

    def prepare(self, job: JobRequest) -> PreparedJob:
        """Raises PbsError if the job is faulty."""
        _check_types(job)
        warnings: list[str] = []
        script = clean_script(_encode(job.script), warnings)
        if len(script) > input_limits.SCRIPT_BYTES:
            megabytes = input_limits.SCRIPT_BYTES >> 20
            raise errors.PbsError(1, f"the script is larger than {megabytes}mb")
        options, message = self._read_or_reuse(
            script, _command_line(job, with_name=bool(self._submit_filter)), warnings
        )
        message = dict(message)
        _add_name_and_variables(message, job)
        if self._command:
            if "arguments" in message:
                raise errors.UsageError("a command takes its arguments directly, and not with -F")
            message |= self._command.fields
            if "sweep" in message and self._user.may_check_files:
                _check_directories(message)
        return PreparedJob(options, message)

    def _read_or_reuse(self, script: bytes, line: _CommandLine, warnings: list[str]) -> PreparedJob:
        if self._submit_filter or warnings or not script.strip():
            return self._read(script, line, warnings)
        key = (line, _header(script))
        if self._last_job and key == self._last_key:
            options, message = self._last_job
            return PreparedJob(options, message | {"script": script})
        self._last_job = self._read(script, line, warnings)
        self._last_key = key
        return self._last_job

    def _read(self, script: bytes, line: _CommandLine, warnings: list[str]) -> PreparedJob:
        words = line.of_options + line.of_fields
        flags = _flags_of(line)
        draft = SubmitDraft(script, "STDIN", flags, words, QSUB.prefixes, warnings, user=self._user)
        options, message = draft.request(self._submit_filter, needs_script=not self._command)
        if options.interactive:
            raise errors.UsageError("an interactive job needs qsub")
        if options.blocks:
            options.warnings.append("-W block has no effect here; wait for the job instead")
        return PreparedJob(options, message)


def read_changes(job: JobRequest, user: UserContext, warnings: list[str]) -> dict[str, Any]:
    """Returns the fields of a message for only those options that the job sets."""
    _check_types(job)
    options = QsubOptions("", warnings, user=user)
    del options.sent["name"]
    for letter, value in _flags_of(_command_line(job, with_name=False)):
        options.take(letter, value)
    fields = options.shared_fields() | options.local
    _add_name_and_variables(fields, job)
    return fields


def _command_line(job: JobRequest, *, with_name: bool) -> _CommandLine:
    """A filter must see the name. Otherwise it is left out, because it often differs."""
    words: list[str] = []
    if with_name and job.name is not None:
        words += ("-N", as_word(job.name))
    of_options = [as_word(word) for word in job.options]
    for field in _FIELDS_WITH_FLAGS:
        if (value := getattr(job, field)) is not None:
            words += (f"-{_LETTER_BY_FIELD[field]}", as_word(value))
    for name, value in job.resources.items():
        words += ("-l", f"{name}={value}")
    if job.depend is not None:
        words += ("-W", f"depend={job.depend}")
    if job.hold:
        words.append("-h")
    return _CommandLine(of_options, words)


def _flags_of(line: _CommandLine) -> list[tuple[str, str]]:
    if any(b"\0" in _encode(word) for word in line.of_options + line.of_fields):
        raise errors.UsageError("an option holds a NUL")
    flags, stray = parse_options(line.of_options, QSUB.getopt, UNSUPPORTED)
    flags += parse_options(line.of_fields, QSUB.getopt, UNSUPPORTED)[0]
    if stray:
        raise errors.UsageError(f"{shlex.quote(stray[0])} belongs to no option")
    for letter, _ in flags:
        if qsub_option_table.API not in QSUB.flags[letter].commands:
            raise errors.UsageError(f"-{letter} works only with qsub")
    return flags


def _add_name_and_variables(message: dict[str, Any], job: JobRequest) -> None:
    if job.name is not None:
        message["name"] = _encode(as_word(job.name)).decode(errors="replace")
    if job.variables:
        message["variables"] = message["variables"] | {
            _encode(as_word(name)): _encode(as_word(value)) for name, value in job.variables.items()
        }


def _check_directories(message: dict[str, Any]) -> None:
    """Refuses a sweep whose output could not be collected, because a file is in the way."""
    for stream in ("output", "error"):
        path = message.get(f"{stream}_path")
        if path and not message.get(f"{stream}_host") and os.path.isfile(path):
            cause = "a sweep's output is collected in a directory"
            raise errors.UsageError(f"{one_line(path)} is a file", cause)


def _header(script: bytes) -> bytes:
    """Returns as much of the script's start as could affect its directives."""
    last_directive = script.rfind(b"#PBS")
    if last_directive < 0:
        return b""
    header = script[: script.find(b"\n", last_directive) + 1] or script
    return script if header.rstrip().endswith(b"\\") else header


def _check_types(job: object) -> None:
    """Raises PbsError, because a TypeError amid many jobs would lose the ids of earlier ones."""
    if not isinstance(job, JobRequest):
        raise errors.UsageError(f"a job must be a JobRequest, not {type(job).__name__}")
    for field, types, description in _FIELD_TYPES:
        value = getattr(job, field)
        if not isinstance(value, types):
            raise errors.UsageError(f"{field} must be {description}, not {type(value).__name__}")


def as_word(value: object) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise errors.UsageError(f"{repr(value)[:80]} is not text, a number or a path")


def _encode(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeError:
        raise errors.UsageError(f"{text[:80]!a} is not valid text") from None
