"""qsub: submit a job."""

import os
import sys

from torsion.client.thin import Session, Unreachable
from torsion.commands.command import Command
from torsion.commands.submission import Submission, submit_error
from torsion.pbs import errors, limits
from torsion.pbs.directives import clean_script, find_directives

COMMAND = Command(
    "qsub",
    "[SCRIPT]",
    "Submits a job script, or standard input, and prints the job's id.\n"
    "Options may also stand in the script as #PBS lines. The command line wins.",
    {
        "A": ("ACCOUNT", "the account to record the job under"),
        "C": ("PREFIX", "what marks a directive, instead of #PBS"),
        "d": ("DIR", "start the job in DIR, not in your home"),
        "e": ("PATH", "the file or directory for standard error"),
        "F": ("ARGUMENTS", "arguments for the script"),
        "h": ("", "hold the job until qrls"),
        "I": ("", "run interactively: a shell on the node, joined to this terminal"),
        "j": ("oe|eo|n", "join the streams in the output (oe) or the error (eo) file"),
        "l": ("RESOURCES", "such as nodes=2:ppn=8:gpus=1, procs=N, walltime=HH:MM:SS and mem=SIZE"),
        "n": ("", "share the job's nodes with no other job"),
        "N": ("NAME", "the job's name"),
        "o": ("PATH", "the file or directory for standard output"),
        "q": ("QUEUE", "the queue"),
        "r": ("y|n", "whether the job may be run again if its node is lost"),
        "S": ("SHELL", "the login shell, which also runs a script that has no #! line"),
        "t": ("INDICES", "an array, such as 1-100, 1,3,5-9 or 1-100%10 (ten at a time)"),
        "v": ("VARIABLES", "pass NAME=VALUE, or NAME from your environment"),
        "V": ("", "pass your whole environment"),
        "w": ("DIR", "set PBS_O_WORKDIR, where output goes by default"),
        "W": ("ATTRIBUTES", "depend=afterok:ID, block=true, umask=022, stagein= and stageout="),
        "x": ("", "with -I, run the script on the terminal, and not a shell"),
        "z": ("", "do not print the id"),
    },
    unsupported="abcDEfiJkKLmMpPTuX",
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, operands = COMMAND.parse(words)
    if len(operands) > 1:
        raise errors.UsageError(f"unexpected word '{operands[1]}'", "pass arguments with -F")
    path = operands[0] if operands and operands[0] != "-" else None
    warnings: list[str] = []
    at_terminal = ("I", "") in options and not path
    script = b"" if at_terminal else clean_script(_read_script(path), warnings)
    if not script.strip() and not at_terminal:
        raise errors.PbsError(1, "the script is empty")
    submission = Submission(_default_name(path), warnings)
    prefix = dict(options).get("C", os.environ.get("PBS_DPREFIX", "#PBS"))
    for line, directive in find_directives(script, prefix, warnings):
        _take_directive(submission, line, directive, warnings)
    submission.end_directives()
    for letter, value in options:
        submission.take(letter, value)

    session = Session()
    job_id, server_warnings = _submit(session, submission.request(script, words))
    if not submission.quiet and not submission.interactive:
        _print_id(job_id)
    for warning in warnings + server_warnings:
        COMMAND.say(f"warning: {warning}")
    if submission.interactive:
        return _attend(session, job_id, blocks=submission.blocks)
    return _wait(session, job_id) if submission.blocks else 0


def _read_script(path: str | None) -> bytes:
    if path and os.path.isdir(path):
        raise errors.PbsError(1, "script not a file", f"{path} is a directory")
    try:
        with open(path or sys.stdin.fileno(), "rb", closefd=bool(path)) as file:
            script = file.read(limits.SCRIPT_BYTES + 1)
    except OSError as error:
        complaint = f"script file '{path or '-'}' cannot be loaded - {error.strerror}"
        raise errors.PbsError(1, complaint) from None
    if len(script) > limits.SCRIPT_BYTES:
        raise errors.PbsError(1, f"the script is larger than {limits.SCRIPT_BYTES >> 20}mb")
    return script


def _default_name(path: str | None) -> str:
    if not path:
        return "STDIN"
    name = os.path.basename(path)[: limits.NAME_CHARACTERS]
    return "".join([each if each.isprintable() and each != " " else "_" for each in name])


def _take_directive(
    submission: Submission, line: int, words: list[str], warnings: list[str]
) -> None:
    try:
        options, stray = COMMAND.parse(words)
        for letter, value in options:
            if letter == "C":
                raise errors.UsageError("-C works only on the command line")
            submission.take(letter, value)
    except errors.PbsError as error:
        place = f"line {line} of the script"
        cause = f"{error.cause} ({place})" if error.cause else place
        raise errors.PbsError(error.code, error.text, cause) from None
    if stray:
        warnings.append(f"line {line}: ignored '{' '.join(stray)}', which belongs to no option")


def _submit(session: Session, request: dict[str, object]) -> tuple[str, list[str]]:
    try:
        reply = session.ask(request)
    except Unreachable as error:
        doubt = "; the job may have been accepted, so check qstat before you submit it again"
        raise errors.PbsError(
            error.code, error.text, error.cause + doubt * error.in_doubt
        ) from None
    except errors.PbsError as error:
        # TORQUE's qsub finds the faults that have small codes by itself, and words them so.
        raise (error if error.code < 10 else submit_error(error)) from None
    return reply["job_id"], reply["warnings"]


def _print_id(job_id: str) -> None:
    try:
        print(job_id, flush=True)
    except OSError as error:
        complaint = f"job {job_id} was accepted, but its id cannot be printed"
        raise errors.PbsError(1, complaint, error.strerror or "") from None


def _attend(session: Session, job_id: str, *, blocks: bool) -> int:
    from torsion.commands.interactive import attend

    session.close()
    attend(job_id)
    code = _wait(session, job_id)
    print(f"\nqsub: job {job_id} completed")
    return code if blocks else 0


def _wait(session: Session, job_id: str) -> int:
    from torsion.pbs.exit_status import as_exit_code

    try:
        while not (reply := session.ask({"type": "wait", "job": job_id}))["complete"]:
            pass
    except (KeyboardInterrupt, Unreachable):
        COMMAND.say(f"no longer waiting, but {job_id} goes on")
        raise
    if reply["comment"]:
        COMMAND.say(f"{job_id}: {reply['comment']}")
    return as_exit_code(reply["exit_status"])
