"""From a script and qsub's options to a request. qsub and the Python API share it."""

from __future__ import annotations

import os

from torsion.client.submit.option_values import as_typed
from torsion.client.submit.submit_options import OPTIONS, UNSUPPORTED, QsubOptions, submit_error
from torsion.client.submit.user_context import Submitter
from torsion.pbs import errors, input_limits
from torsion.pbs.directives import find_directives
from torsion.pbs.getopt import parse_options
from torsion.state_directory import StateDirectory


class SubmitDraft:
    def __init__(
        self,
        script: bytes,
        name: str,
        options: list[tuple[str, str]],
        words: list[str],
        prefixes: tuple[str, ...],
        notices: list[str],
        from_msub: bool = False,
        submitter: Submitter | None = None,
    ) -> None:
        """`words` are the options as they would be typed, for the record and the submit filter."""
        self._script, self._name, self._options, self._words = script, name, options, words
        self._prefixes, self._notices, self._from_msub = prefixes, notices, from_msub
        self._submitter = submitter

    def request(
        self, program: str | None, *, needs_script: bool = True
    ) -> tuple[QsubOptions, dict[str, object]]:
        """`program` is the submit filter, if there is one."""
        script = self._script
        text = _filtered(program, script, self._words, self._options) if program else script
        if not text.strip() and needs_script:
            cause = "after the submit filter" * bool(script)
            raise errors.PbsError(1, "the script is empty", cause)
        submission = QsubOptions(
            self._name, [*self._notices], from_msub=self._from_msub, submitter=self._submitter
        )
        for line, directive in find_directives(text, self._prefixes, submission.warnings):
            _take_directive(submission, line, directive)
        submission.line = None
        submission.let_size_be_replaced()
        for letter, value in self._options:
            submission.take(letter, value)
        try:
            request = submission.whole_request(text if script else b"", self._words)
        except errors.PbsError as error:
            raise refusal(submission, error) from None
        return submission, request | {"filtered": bool(program)}


def refusal(submission: QsubOptions, error: errors.PbsError) -> errors.PbsError:
    """In qsub's words, with the line of the script that it is about."""
    return _at_line(submit_error(error), submission.line_of(error))


def filter_of_this_host(home: StateDirectory) -> str | None:
    try:
        with open(f"{home.path}/torque.cfg", "rb") as file:
            content = file.read()
    except OSError:
        return None
    from torsion.pbs.migration.torque_cfg import SUBMIT_FILTER, parse_site_config

    return parse_site_config(content).get(SUBMIT_FILTER)


def default_name(path: str | None) -> str:
    if not path:
        return "STDIN"
    name = as_typed(os.path.basename(path))[: input_limits.NAME_CHARACTERS]
    return "".join([each if each.isprintable() and each != " " else "_" for each in name])


def _filtered(
    program: str, script: bytes, words: list[str], options: list[tuple[str, str]]
) -> bytes:
    from torsion.client.submit.submit_filter import as_directives, filtered

    return filtered(program, script or as_directives(options), words)


def _take_directive(submission: QsubOptions, line: int, words: list[str]) -> None:
    warnings, submission.line = submission.warnings, line
    earlier = len(warnings)
    try:
        # As if on the command line, so that paths and variables keep their bytes in any locale.
        given = [os.fsdecode(word.encode("utf-8", "surrogateescape")) for word in words]
        options, stray = parse_options(given, OPTIONS, UNSUPPORTED, False)
        for letter, value in options:
            if letter == "C":
                raise errors.UsageError("-C works only on the command line")
            submission.take(letter, value)
    except errors.PbsError as error:
        raise _at_line(error, line) from None
    if stray:
        warnings.append(f"ignored '{' '.join(stray)}', which belongs to no option")
    warnings[earlier:] = [f"line {line}: {warning}" for warning in warnings[earlier:]]


def _at_line(error: errors.PbsError, line: int | None) -> errors.PbsError:
    if line is None:
        return error
    place = f"line {line} of the script"
    return errors.PbsError(
        error.code, error.text, f"{error.cause} ({place})" if error.cause else place
    )
