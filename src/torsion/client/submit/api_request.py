"""A job as a program describes it, and the request that qsub would make of that."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import TypedDict

from msgspec import Struct

from torsion.client.submit.submit_message import SubmitDraft
from torsion.client.submit.submit_options import OPTIONS, UNSUPPORTED, QsubOptions
from torsion.client.submit.user_context import Submitter
from torsion.pbs import errors, input_limits
from torsion.pbs.directives import clean_script
from torsion.pbs.getopt import parse_options

_FLAGS = {
    "queue": "q",
    "account": "A",
    "array": "t",
    "work_dir": "d",
    "output": "o",
    "error": "e",
}
_FOR_QSUB_ALONE = "bIXxzC"
# Those of `options` and of the other fields, apart so that a flag cannot take a field as its value.
_Words = tuple[list[str], list[str]]


class JobRequest(Struct, forbid_unknown_fields=True):
    """A job to submit. Its fields override the `#PBS` lines of its script, as qsub's flags do."""

    script: str  # The text, not a path.
    name: str | None = None
    queue: str | None = None
    account: str | None = None
    resources: dict[str, str | int] = {}  # As for -l.
    variables: dict[str, str] = {}
    array: str | None = None  # As for -t.
    depend: str | None = None  # As for -W depend=.
    work_dir: str | None = None  # Where it starts, and where its output goes. As -d.
    output: str | None = None
    error: str | None = None
    hold: bool = False
    options: list[str] = []  # Any other flags of qsub, word by word.


class JobFields(TypedDict, total=False):
    """The same, as keyword arguments."""

    name: str
    queue: str
    account: str
    resources: dict[str, str | int]
    variables: dict[str, str]
    array: str
    depend: str
    work_dir: str
    output: str
    error: str
    hold: bool
    options: list[str]


class RequestBuilder:
    """Jobs that differ only in commands, name and variables share the work of reading options."""

    def __init__(self, submitter: Submitter, program: str | None) -> None:
        """`program` is the submit filter."""
        self._submitter, self._program = submitter, program
        self._last: tuple[tuple[_Words, bytes], QsubOptions, dict[str, object]] | None = None

    def draft(self, job: JobRequest) -> tuple[QsubOptions, dict[str, object]]:
        notices: list[str] = []
        _check_types(job)
        script = clean_script(_encoded(job.script), notices)
        if len(script) > input_limits.SCRIPT_BYTES:
            raise errors.PbsError(
                1, f"the script is larger than {input_limits.SCRIPT_BYTES >> 20}mb"
            )
        # A filter must see the name. Otherwise it is left out, for it often differs.
        named = ["-N", _word(job.name)] if self._program and job.name is not None else []
        words = ([*map(_word, job.options)], [*named, *_words(job)])
        likeness = (
            None if self._program or notices or not script.strip() else (words, _header(script))
        )
        if likeness and self._last and self._last[0] == likeness:
            submission, request = self._last[1], self._last[2] | {"script": script}
        else:
            submission, request = self._read(script, words, notices)
            self._last = likeness and (likeness, submission, request)
        if job.name is not None:
            request = request | {"name": _encoded(_word(job.name)).decode(errors="replace")}
        if job.variables:
            own = {_encoded(_word(name)): _encoded(_word(it)) for name, it in job.variables.items()}
            assert isinstance(request["variables"], dict)
            request = request | {"variables": request["variables"] | own}
        return submission, request

    def _read(
        self, script: bytes, parts: _Words, notices: list[str]
    ) -> tuple[QsubOptions, dict[str, object]]:
        words = [*parts[0], *parts[1]]
        if any(b"\0" in _encoded(word) for word in words):
            raise errors.UsageError("an option holds a NUL")
        options, stray = parse_options(parts[0], OPTIONS, UNSUPPORTED, False)
        options += parse_options(parts[1], OPTIONS, UNSUPPORTED, False)[0]
        if stray:
            raise errors.UsageError(f"{shlex.quote(stray[0])} belongs to no option")
        if flag := next((letter for letter, _ in options if letter in _FOR_QSUB_ALONE), None):
            raise errors.UsageError(f"-{flag} works only with qsub")
        draft = SubmitDraft(
            script, "STDIN", options, words, ("#PBS",), notices, False, self._submitter
        )
        submission, request = draft.request(self._program)
        if request.get("interactive"):
            raise errors.UsageError("an interactive job needs qsub")
        if submission.blocks:
            submission.warnings.append("-W block has no effect here; wait for the job instead")
        return submission, request


def _header(script: bytes) -> bytes:
    """All that could bear on its directives."""
    if (last := script.rfind(b"#PBS")) < 0:
        return b""
    header = script[: script.find(b"\n", last) + 1] or script
    return script if header.rstrip().endswith(b"\\") else header


def _check_types(job: object) -> None:
    """A TypeError in the middle of many jobs would lose the ids of those before it."""
    if not isinstance(job, JobRequest):
        raise errors.UsageError(f"a job must be a JobRequest, not {type(job).__name__}")
    for field, kinds, wanted in (
        ("script", str, "the script's text"),
        ("options", (list, tuple), "a list of words"),
        ("resources", Mapping, "a dictionary"),
        ("variables", Mapping, "a dictionary"),
    ):
        if not isinstance(value := getattr(job, field), kinds):
            raise errors.UsageError(f"{field} must be {wanted}, not {type(value).__name__}")


def _word(value: object) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise errors.UsageError(f"{repr(value)[:80]} is not text, a number or a path")


def _words(job: JobRequest) -> Iterator[str]:
    for field, letter in _FLAGS.items():
        if (value := getattr(job, field)) is not None:
            yield from (f"-{letter}", _word(value))
    for name, value in job.resources.items():
        yield from ("-l", f"{name}={value}")
    if job.depend is not None:
        yield from ("-W", f"depend={job.depend}")
    if job.hold:
        yield "-h"


def _encoded(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeError:
        raise errors.UsageError(f"{text[:80]!a} is not valid text") from None
