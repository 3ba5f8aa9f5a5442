"""From a script and a command line to a `submit` message, for qsub, msub and the Python API."""

from __future__ import annotations

import os

from torsion.client.submit.option_values import as_typed
from torsion.client.submit.read_qsub_options import (
    QSUB,
    UNSUPPORTED,
    QsubOptions,
    QsubVariant,
    as_submit_error,
)
from torsion.client.submit.user_context import UserContext
from torsion.pbs import errors, input_limits
from torsion.pbs.directives import find_directives
from torsion.pbs.getopt import parse_options
from torsion.state_directory import StateDirectory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class SubmitDraft:
    """A job as the user gave it, before a submit filter has seen it or its directives are read."""

    def __init__(
        self,
        script: bytes,
        name: str,
        flags: list[tuple[str, str]],
        words: list[str],
        prefixes: tuple[str, ...],
        warnings: list[str],
        variant: QsubVariant = QSUB,
        user: UserContext | None = None,
    ) -> None:
        """`flags` are the command line's letters and values, and `words` are its arguments.

        `name` is the job's default name, and `prefixes` mark the script's directives.
        """
        self._script = script
        self._name = name
        self._flags = flags
        self._words = words
        self._prefixes = prefixes
        self._warnings = warnings
        self._variant = variant
        self._user = user

    def request(
        self, submit_filter: str | None, *, needs_script: bool = True
    ) -> tuple[QsubOptions, dict[str, Any]]:
        """Returns the job's options and its message, after running the filter if there is one."""
        text = self._run_filter(submit_filter) if submit_filter else self._script
        if needs_script and not text.strip():
            cause = "after the submit filter" if self._script else ""
            raise errors.PbsError(1, "the script is empty", cause)
        options = QsubOptions(self._name, list(self._warnings), self._variant, self._user)
        for line, words in find_directives(text, self._prefixes, options.warnings):
            self._take_directive(options, line, words)
        options.line = None
        options.let_size_be_replaced()
        for letter, value in self._flags:
            options.take(letter, value)
        try:
            message = options.message(text if self._script else b"", self._words)
        except errors.PbsError as error:
            raise explain_refusal(options, error) from None
        message["filtered"] = bool(submit_filter)
        return options, message

    def _run_filter(self, program: str) -> bytes:
        from torsion.client.submit.submit_filter import as_directives, run_filter

        return run_filter(program, self._script or as_directives(self._flags), self._words)

    def _take_directive(self, options: QsubOptions, line: int, words: list[str]) -> None:
        options.line = line
        warnings = options.warnings
        first_new = len(warnings)
        # Decoded as the command line is, so paths and variables keep their bytes in any locale.
        words = [os.fsdecode(word.encode("utf-8", "surrogateescape")) for word in words]
        try:
            flags, stray = parse_options(words, self._variant.getopt, UNSUPPORTED)
            for letter, value in flags:
                if letter == "C":
                    raise errors.UsageError("-C works only on the command line")
                options.take(letter, value)
        except errors.PbsError as error:
            raise _with_line(error, line) from None
        if stray:
            warnings.append(f"ignored '{' '.join(stray)}', which belongs to no option")
        warnings[first_new:] = [f"line {line}: {warning}" for warning in warnings[first_new:]]


def explain_refusal(options: QsubOptions, error: errors.PbsError) -> errors.PbsError:
    """Returns the error in qsub's words, with the line of the directive that is at fault."""
    return _with_line(as_submit_error(error), options.lines.get(error.field))


def filter_of_this_host(state_dir: StateDirectory) -> str | None:
    """Returns the submit filter that this host's `torque.cfg` names."""
    try:
        with open(f"{state_dir.path}/torque.cfg", "rb") as file:
            content = file.read()
    except OSError:
        return None
    from torsion.pbs.migration.torque_cfg import SUBMIT_FILTER, parse_site_config

    return parse_site_config(content).get(SUBMIT_FILTER)


def default_name(path: str | None) -> str:
    """Returns the name of a job whose script is this file, or standard input."""
    if not path:
        return "STDIN"
    name = as_typed(os.path.basename(path))[: input_limits.NAME_CHARACTERS]
    return "".join([char if char.isprintable() and char != " " else "_" for char in name])


def _with_line(error: errors.PbsError, line: int | None) -> errors.PbsError:
    if line is None:
        return error
    place = f"line {line} of the script"
    cause = f"{error.cause} ({place})" if error.cause else place
    return errors.PbsError(error.code, error.text, cause, error.field)
