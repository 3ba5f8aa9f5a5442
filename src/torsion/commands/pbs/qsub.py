"""qsub: submit a job."""

from __future__ import annotations

import os
import sys

from torsion.client.session import Session, Unreachable
from torsion.client.submit.submit_message import (
    SubmitDraft,
    default_name,
    filter_of_this_host,
    refusal,
)
from torsion.client.submit.submit_options import OPTIONS, UNSUPPORTED, QsubOptions
from torsion.commands.common.command import Command
from torsion.pbs import errors, input_limits
from torsion.pbs.bounded_input import read_all
from torsion.pbs.directives import clean_script
from torsion.state_directory import StateDirectory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.client.session import Reply

COMMAND = Command(
    "qsub",
    "[SCRIPT | -- PROGRAM [ARGUMENT...]]",
    "Submits a job script, or standard input, and prints the job's id.\n"
    "Options may also stand in the script as #PBS lines. The command line wins.",
    OPTIONS,
    UNSUPPORTED,
)


def run() -> None:
    COMMAND.run(lambda words: main(COMMAND, words, ("#PBS",)))


def main(command: Command, words: list[str], prefixes: tuple[str, ...]) -> int:
    options, operands = command.parse(words)
    notices: list[str] = []
    at_terminal = ("I", "") in options and not _path_in(operands[:1])
    if _is_program(command, words, operands):
        from torsion.client.submit.program_script import as_arguments, is_script_to_read, script_for

        path = operands[0]
        if is_script_to_read(path):
            script = clean_script(_read_script(path), notices)
            options.append(("F", as_arguments(operands[1:], dict(options).get("F", ""))))
        else:
            script = script_for(operands)
        if ("I", "") in options:
            options.append(("x", ""))
    else:
        path = _path_in(operands) or ""
        script = b"" if at_terminal else clean_script(_read_script(path), notices)
    if (prefix := dict(options).get("C", os.environ.get("PBS_DPREFIX"))) is not None:
        prefixes = (prefix,)

    draft = SubmitDraft(
        script, default_name(path), options, words, prefixes, notices, command is not COMMAND
    )

    def submit(program: str | None) -> tuple[QsubOptions, Session, Reply]:
        submission, request = draft.request(program, needs_script=not at_terminal)
        session = Session(patience_s=submission.patience_s)
        return submission, session, _submit(session, submission, request)

    submission, session, reply = submit(filter_of_this_host(StateDirectory.find()))
    if reply["type"] == "unfiltered":
        submission, session, reply = submit(reply["program"])
    # Before the id, for the programs that read both streams as one and take the last word.
    for warning in submission.warnings + reply["warnings"]:
        command.say(f"warning: {warning}")
    job_id = reply["job_id"]
    if submission.fields.get("interactive"):
        return _attend(command, session, job_id, submission)
    if not submission.quiet:
        _print_id(job_id)
    return _wait(command, session, job_id) if submission.blocks else 0


def _path_in(operands: list[str]) -> str | None:
    if len(operands) > 1:
        spaced = any(word.startswith(("=", ":", ",")) or "=" in word for word in operands)
        advice = "a list such as -l's takes no spaces" if spaced else "pass arguments with -F"
        raise errors.UsageError(f"unexpected word '{operands[1]}'", advice)
    return operands[0] if operands and operands[0] != "-" else None


def _is_program(command: Command, words: list[str], operands: list[str]) -> bool:
    """PBS Pro's `-- PROGRAM ARGUMENT...`. A job script alone after `--` is a plain operand."""
    if operands in ([], ["-"]) or words[-len(operands) - 1 :] != ["--", *operands]:
        return False
    try:
        command.parse(words[: -len(operands) - 1])
    except errors.UsageError:
        return False  # The `--` is an option's value.
    from torsion.client.submit.program_script import is_job_script

    return len(operands) > 1 or not is_job_script(operands[0])


def _read_script(path: str | None) -> bytes:
    if path and os.path.isdir(path):
        raise errors.PbsError(1, "script not a file", f"{path} is a directory")
    try:
        with open(path or sys.stdin.fileno(), "rb", closefd=bool(path)) as file:
            return read_all(file, input_limits.SCRIPT_BYTES, "the script")
    except OSError as error:
        complaint = f"script file '{path or '-'}' cannot be loaded - {error.strerror}"
        raise errors.PbsError(1, complaint) from None


def _submit(session: Session, submission: QsubOptions, request: dict[str, object]) -> Reply:
    try:
        if request.get("forwards_x11"):
            from torsion.commands.pbs.qsub_interactive import check_display

            check_display()
        return session.ask_unchecked(request)
    except Unreachable as error:
        doubt = "; the job may have been accepted, so check qstat before you submit it again"
        cause = error.cause + doubt * error.in_doubt
        raise errors.PbsError(error.code, error.text, cause) from None
    except errors.PbsError as error:
        raise refusal(submission, error) from None


def _print_id(job_id: str) -> None:
    try:
        print(job_id, flush=True)
    except OSError as error:
        complaint = f"job {job_id} was accepted, but its id cannot be printed"
        raise errors.PbsError(1, complaint, error.strerror or "") from None


def _attend(command: Command, session: Session, job_id: str, submission: QsubOptions) -> int:
    from torsion.commands.pbs.qsub_interactive import attend

    session.close()
    attend(job_id, forwards_x11="forwards_x11" in submission.fields)
    code = _wait(command, session, job_id)
    print(f"\nqsub: job {job_id} completed")
    return code if submission.blocks else 0


def _wait(command: Command, session: Session, job_id: str) -> int:
    from torsion.pbs.exit_status import as_exit_code

    try:
        while not (reply := session.ask({"type": "wait", "job": job_id}))["complete"]:
            pass
    except (KeyboardInterrupt, Unreachable):
        command.say(f"no longer waiting, but {job_id} goes on")
        raise
    if reply["comment"]:
        command.say(f"{job_id}: {reply['comment']}")
    return as_exit_code(reply["exit_status"])
