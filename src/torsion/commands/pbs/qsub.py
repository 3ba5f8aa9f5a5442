"""qsub: submit a job. Its flags are defined in `torsion.pbs.qsub_option_table`."""

from __future__ import annotations

import os
import sys

from torsion.client.session import Session, Unreachable
from torsion.client.submit.read_qsub_options import QSUB, UNSUPPORTED, QsubOptions, QsubVariant
from torsion.client.submit.submit_message import (
    SubmitDraft,
    default_name,
    explain_refusal,
    filter_of_this_host,
)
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
    QSUB.getopt,
    UNSUPPORTED,
)


def run() -> None:
    COMMAND.run(lambda words: main(COMMAND, QSUB, words))


def main(command: Command, variant: QsubVariant, words: list[str]) -> int:
    flags, operands = command.parse(words)
    warnings: list[str] = []
    is_interactive = ("I", "") in flags
    needs_script = not is_interactive or bool(_script_path(operands[:1]))
    if _is_program(command, words, operands):
        path = operands[0]
        script = _script_for_program(operands, flags, warnings)
        if is_interactive:
            flags.append(("x", ""))
    else:
        path = _script_path(operands)
        script = clean_script(_read_script(path), warnings) if needs_script else b""
    prefix = dict(flags).get("C", os.environ.get("PBS_DPREFIX"))
    prefixes = variant.prefixes if prefix is None else (prefix,)
    draft = SubmitDraft(script, default_name(path), flags, words, prefixes, warnings, variant)

    options, session, reply = _submit(
        draft, filter_of_this_host(StateDirectory.find()), needs_script
    )
    if reply["type"] == "unfiltered":
        options, session, reply = _submit(draft, reply["program"], needs_script)
    # Warnings come before the id, for programs that read both streams and take the last word.
    for warning in options.warnings + reply["warnings"]:
        command.say(f"warning: {warning}")
    job_id = reply["job_id"]
    if options.interactive:
        return _run_interactively(command, session, job_id, options)
    if not options.local.get("quiet"):
        _print_id(job_id)
    return _wait(command, session, job_id) if options.blocks else 0


def _script_path(operands: list[str]) -> str:
    """Returns the script's path, which is empty for standard input."""
    if len(operands) > 1:
        raise _too_many_operands(operands)
    return operands[0] if operands and operands[0] != "-" else ""


def _too_many_operands(operands: list[str]) -> errors.UsageError:
    """Returns an error that names the word that is likeliest to be the mistake."""
    first, second = operands[:2]
    if first == "-" or os.path.isfile(first):
        unexpected, advice = second, "pass arguments with -F"
    else:
        unexpected, advice = first, "a value takes no spaces, and a program goes after --"
    if any(word.startswith((":", ",")) or "=" in word for word in operands):
        advice = "a list such as -l's takes no spaces"
    return errors.UsageError(f"unexpected word '{unexpected}'", advice)


def _is_program(command: Command, words: list[str], operands: list[str]) -> bool:
    """Whether the words end in PBS Pro's `-- PROGRAM ARGUMENT...`.

    A job script that stands alone after `--` is a plain operand.
    """
    if operands in ([], ["-"]) or words[-len(operands) - 1 :] != ["--", *operands]:
        return False
    try:
        command.parse(words[: -len(operands) - 1])
    except errors.UsageError:
        return False  # The `--` is an option's value.
    from torsion.client.submit.program_script import is_job_script

    return len(operands) > 1 or not is_job_script(operands[0])


def _script_for_program(
    operands: list[str], flags: list[tuple[str, str]], warnings: list[str]
) -> bytes:
    """If the program is itself a job script, its arguments are added to `flags` as -F."""
    from torsion.client.submit.program_script import as_arguments, is_script_to_read, script_for

    program, *arguments = operands
    if not is_script_to_read(program):
        return script_for(operands)
    script = clean_script(_read_script(program), warnings)
    flags.append(("F", as_arguments(arguments, dict(flags).get("F", ""))))
    return script


def _read_script(path: str) -> bytes:
    if path and os.path.isdir(path):
        raise errors.PbsError(1, "script not a file", f"{path} is a directory")
    try:
        with open(path or sys.stdin.fileno(), "rb", closefd=bool(path)) as file:
            return read_all(file, input_limits.SCRIPT_BYTES, "the script")
    except OSError as error:
        error_text = f"script file '{path or '-'}' cannot be loaded - {error.strerror}"
        raise errors.PbsError(1, error_text) from None


def _submit(
    draft: SubmitDraft, submit_filter: str | None, needs_script: bool
) -> tuple[QsubOptions, Session, Reply]:
    options, message = draft.request(submit_filter, needs_script=needs_script)
    session = Session(patience_s=options.local.get("patience_s"))
    try:
        if options.forwards_x11:
            from torsion.commands.pbs.qsub_interactive import check_display

            check_display()
        return options, session, session.ask_unchecked(message)
    except Unreachable as error:
        cause = error.cause
        if error.in_doubt:
            cause += "; the job may have been accepted, so check qstat before you submit it again"
        raise errors.PbsError(error.code, error.text, cause) from None
    except errors.PbsError as error:
        raise explain_refusal(options, error) from None


def _print_id(job_id: str) -> None:
    try:
        print(job_id, flush=True)
    except OSError as error:
        error_text = f"job {job_id} was accepted, but its id cannot be printed"
        raise errors.PbsError(1, error_text, error.strerror or "") from None


def _run_interactively(
    command: Command, session: Session, job_id: str, options: QsubOptions
) -> int:
    from torsion.commands.pbs.qsub_interactive import attach_terminal

    session.close()
    attach_terminal(job_id, forwards_x11=options.forwards_x11)
    code = _wait(command, session, job_id)
    print(f"\nqsub: job {job_id} completed")
    return code if options.blocks else 0


def _wait(command: Command, session: Session, job_id: str) -> int:
    """Waits until the job is complete, and returns its status as an exit code."""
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
