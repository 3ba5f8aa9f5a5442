"""Sending many jobs, in as few requests as they fit."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple

from torsion.client.submit.api_request import JobRequest, RequestBuilder
from torsion.client.submit.submit_message import refusal
from torsion.client.submit.submit_options import QsubOptions
from torsion.client.submit.user_context import Submitter
from torsion.pbs.errors import PbsError

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import SubmitManyDict

Ask = Callable[["SubmitManyDict", bytes], dict[str, Any]]
# The server takes a request whole, and does nothing else meanwhile.
_MOST_JOBS = 250
_MOST_BYTES = 4 << 20


class SubmitWarning(UserWarning):
    """What qsub would have said on standard error."""


class SubmitError(PbsError):
    """Some jobs of a call were refused. `results` has an id or an error for each that was tried."""

    def __init__(self, results: list[str | PbsError]) -> None:
        refused = [(at, it) for at, it in enumerate(results) if isinstance(it, PbsError)]
        position, first = refused[0]
        text = f"{len(refused)} of {len(results)} jobs were refused; at index {position}"
        super().__init__(first.code, f"{text}: {first.text}", first.cause)
        self.results = results


class SubmitResult:
    def __init__(self, result: str | PbsError, notices: Iterable[str] = ()) -> None:
        self.result, self.warnings = result, list(notices)

    def warn(self) -> None:
        for text in self.warnings:
            warnings.warn(text, SubmitWarning, stacklevel=3)


class BatchSubmission:
    def __init__(
        self, ask: Ask, submitter: Submitter, program: str | None, key: str | None
    ) -> None:
        """`program` is this host's submit filter. `key` makes a repeat get the first answers."""
        self._ask, self._submitter, self._key = ask, submitter, key
        self._use_filter(program)
        self.verdicts: list[SubmitResult] = []

    def send(self, jobs: Iterable[JobRequest]) -> None:
        remaining = iter(jobs)
        while batch := list(islice(remaining, _MOST_JOBS)):
            while batch:
                batch = batch[self._send_some(batch) :]

    def _use_filter(self, program: str | None) -> None:
        self._drafter, self._barred = RequestBuilder(self._submitter, program), None
        if program and not self._submitter.sees_files:
            cause = "it must run as the job's owner, so submit with qsub or the Python API"
            self._barred = PbsError(1, "this site has a submit filter", cause)

    def _send_some(self, batch: list[JobRequest]) -> int:
        """Returns how many have had their verdict."""
        drafts: list[tuple[QsubOptions, dict[str, Any]] | PbsError] = []
        size = 0
        for job in batch:
            try:
                drafts.append(draft := self._barred or self._drafter.draft(job))
                size += 0 if isinstance(draft, PbsError) else _weight(draft[1])
            except PbsError as error:
                drafts.append(error)
            if size > _MOST_BYTES:
                break
        requests = [it[1] for it in drafts if not isinstance(it, PbsError)]
        reply: dict[str, Any] = {"type": "verdicts", "jobs": []}
        tried = zip(batch, drafts, strict=False)
        fingerprint = self._fingerprint(job for job, draft in tried if isinstance(draft, tuple))
        if requests:
            request: SubmitManyDict = {"type": "submitmany", "jobs": requests}
            if fingerprint:
                request["fingerprint"] = fingerprint
            reply = self._ask(request, self._request_id())
        if reply["type"] == "unfiltered":
            self._use_filter(reply["program"])
            return 0
        answered_for = reply.get("fingerprint") or fingerprint
        if len(reply["jobs"]) != len(requests) or answered_for != fingerprint:
            raise PbsError(1, "that key has been used for other jobs", "these were not submitted")
        answers = iter(reply["jobs"])
        for it in drafts:
            self.verdicts.append(
                SubmitResult(it) if isinstance(it, PbsError) else _verdict(it[0], next(answers))
            )
        return len(drafts)

    def _fingerprint(self, jobs: Iterable[JobRequest]) -> bytes:
        """Of the jobs as they were described, so a repeat from another process has the same."""
        if self._key is None:
            return b""
        digest = sha256(ascii(self._key).encode())
        for job in jobs:
            digest.update(ascii([_comparable(value) for value in astuple(job)]).encode())
        return digest.digest()

    def _request_id(self) -> bytes:
        if self._key is None:
            return b""
        return sha256(f"{len(self.verdicts)} {self._key}".encode(errors="replace")).digest()


def _comparable(value: object) -> object:
    if isinstance(value, Mapping):
        return sorted((str(name), str(item)) for name, item in value.items())
    return list(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _weight(request: dict[str, Any]) -> int:
    """Roughly, in bytes."""
    pairs = (*request["variables"].items(), *request.get("exported", {}).items())
    return len(request["script"]) + sum([len(name) + len(value) for name, value in pairs])


def _verdict(submission: QsubOptions, answer: dict[str, Any]) -> SubmitResult:
    if answer["type"] == "problem":
        return SubmitResult(
            refusal(submission, PbsError(answer["code"], answer["text"], answer["cause"]))
        )
    return SubmitResult(answer["job_id"], (*submission.warnings, *answer["warnings"]))
