"""Submitting many jobs from the Python API, in as few messages as they fit into."""

import warnings
from collections.abc import Iterable, Mapping
from hashlib import sha256
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple

from torsion.client.api_session import Ask
from torsion.client.submit.api_request import CommandPart, JobRequest, MessageBuilder, PreparedJob
from torsion.client.submit.submit_message import explain_refusal
from torsion.client.submit.user_context import UserContext
from torsion.pbs.errors import PbsError

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import SubmitManyDict

# The server decodes a message whole, and does nothing else meanwhile.
_MAX_JOBS = 250
_MAX_BYTES = 4 << 20


class SubmitWarning(UserWarning):
    """What qsub would have said on standard error."""


class SubmitError(PbsError):
    """Some jobs of a call were refused. `results` has an id or an error for each that was tried."""

    def __init__(self, results: list[str | PbsError]) -> None:
        refused = [result for result in results if isinstance(result, PbsError)]
        first = refused[0]
        text = f"{len(refused)} of {len(results)} jobs were refused"
        text += f"; at index {results.index(first)}: {first.text}"
        super().__init__(first.code, text, first.cause, first.field)
        self.results = results


class SubmitResult:
    """One job's id or refusal, and its warnings."""

    def __init__(self, result: str | PbsError, warnings: Iterable[str] = ()) -> None:
        self.result = result
        self.warnings = list(warnings)


def issue_warnings(texts: Iterable[str]) -> None:
    """Issues the warnings, attributed to the code that called the client."""
    for text in texts:
        warnings.warn(text, SubmitWarning, stacklevel=3)


class BatchSubmission:
    """The jobs of one API call. `results` has those so far, even after `send` has raised."""

    def __init__(
        self,
        ask: Ask,
        user: UserContext,
        submit_filter: str | None,
        key: str | None,
        command: CommandPart | None = None,
    ) -> None:
        """With a `key`, a repeated call gets the first call's answers, and makes no jobs."""
        self._ask = ask
        self._user = user
        self._key = key
        self._command = command
        self._use_filter(submit_filter)
        self.results: list[SubmitResult] = []

    def send(self, jobs: Iterable[JobRequest]) -> None:
        remaining = iter(jobs)
        while batch := list(islice(remaining, _MAX_JOBS)):
            while batch:
                answered = self._send_message(batch)
                batch = batch[answered:]

    def _use_filter(self, program: str | None) -> None:
        self._builder = MessageBuilder(self._user, program, self._command)
        self._cannot_run_filter = bool(program) and not self._user.may_check_files

    def _send_message(self, batch: list[JobRequest]) -> int:
        """Sends as many of the jobs as fit into one message. Returns how many now have a result."""
        prepared = self._prepare(batch)
        sendable = [
            (job, outcome.message)
            for job, outcome in zip(batch, prepared, strict=False)
            if isinstance(outcome, PreparedJob)
        ]
        answers = []
        if sendable:
            messages = [message for _, message in sendable]
            request: SubmitManyDict = {"type": "submitmany", "jobs": messages}
            if fingerprint := self._fingerprint(job for job, _ in sendable):
                request["fingerprint"] = fingerprint
            reply = self._ask(request, self._request_id())
            if reply["type"] == "unfiltered":
                self._use_filter(reply["program"])
                return 0
            answers = reply["jobs"]
            answered_for = reply.get("fingerprint") or fingerprint
            if len(answers) != len(sendable) or answered_for != fingerprint:
                error_text = "that key has been used for other jobs"
                raise PbsError(1, error_text, "these were not submitted")
        remaining_answers = iter(answers)
        for outcome in prepared:
            if isinstance(outcome, PbsError):
                self.results.append(SubmitResult(outcome))
            else:
                self.results.append(_read_answer(outcome, next(remaining_answers)))
        return len(prepared)

    def _prepare(self, batch: list[JobRequest]) -> list[PreparedJob | PbsError]:
        """Prepares jobs until they fill a message."""
        if self._cannot_run_filter:
            cause = "it must run as the job's owner, so submit with qsub or the Python API"
            return [PbsError(1, "this site has a submit filter", cause) for _ in batch]
        prepared: list[PreparedJob | PbsError] = []
        size_bytes = 0
        for job in batch:
            try:
                outcome = self._builder.prepare(job)
            except PbsError as error:
                prepared.append(error)
                continue
            prepared.append(outcome)
            size_bytes += _approximate_bytes(outcome.message)
            if size_bytes > _MAX_BYTES:
                break
        return prepared

    def _fingerprint(self, jobs: Iterable[JobRequest]) -> bytes:
        """Returns a digest of the jobs as they were described, which any process would get too."""
        if self._key is None:
            return b""
        digest = sha256(ascii(self._key).encode())
        if self._command:
            digest.update(self._command.digest)
        for job in jobs:
            digest.update(ascii([_comparable(value) for value in astuple(job)]).encode())
        return digest.digest()

    def _request_id(self) -> bytes:
        if self._key is None:
            return b""
        return sha256(f"{len(self.results)} {self._key}".encode(errors="replace")).digest()


def _comparable(value: object) -> object:
    if isinstance(value, Mapping):
        return sorted((str(name), str(item)) for name, item in value.items())
    return list(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _approximate_bytes(message: dict[str, Any]) -> int:
    variables = (*message["variables"].items(), *message.get("exported", {}).items())
    return len(message["script"]) + sum([len(name) + len(value) for name, value in variables])


def _read_answer(job: PreparedJob, answer: dict[str, Any]) -> SubmitResult:
    if answer["type"] == "problem":
        error = PbsError(answer["code"], answer["text"], answer["cause"], answer.get("field", ""))
        return SubmitResult(explain_refusal(job.options, error))
    return SubmitResult(answer["job_id"], (*job.options.warnings, *answer["warnings"]))
