"""What Maui's commands share: checking flags, acting on jobs, and reporting errors as Maui does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.commands.maui import queries
from torsion.pbs import errors
from torsion.pbs.escaping import one_line
from torsion.protocol.maui_types import JobDiagnosis, JobStatus

if TYPE_CHECKING:
    from torsion.protocol.reply_dicts import DoneDict, ProblemDict
    from torsion.protocol.request_dicts import CredentialKind, JobChangeDict

# The flags with which setres and showbf name a credential.
CREDENTIAL_BY_FLAG: dict[str, CredentialKind] = {
    "u": "user",
    "g": "group",
    "a": "account",
    "c": "class",
    "q": "qos",
}


def run(command: Command, main: Callable[[list[str]], int]) -> NoReturn:
    """Like `Command.run`, but reports a refusal in Maui's layout, with exit code 1."""

    def main_with_maui_errors(words: list[str]) -> int:
        try:
            return main(words)
        except errors.UsageError:
            raise
        except errors.PbsError as error:
            return report_failure(command, error)

    command.run(main_with_maui_errors)


def report_failure(command: Command, cause: object) -> int:
    """Prints an error in Maui's layout, and returns the exit code for it."""
    sys.stdout.flush()
    gap = "  " if command.name in ("checkjob", "showq") else "    "
    print(
        f"ERROR:    '{command.name}' failed\nERROR:{gap}{one_line(str(cause))}\n", file=sys.stderr
    )
    return 1


def parse_without_operands(command: Command, words: list[str]) -> dict[str, str]:
    """Returns the flags of a command that takes no operands."""
    flags, operands = command.parse_flags(words)
    if operands:
        raise command.usage_error(f"unexpected word '{operands[0]}'")
    return flags


def exclusive_flag(command: Command, flags: dict[str, str], letters: str) -> str:
    """Returns which of these flags was given, or an empty string. Two of them are an error."""
    given = [letter for letter in letters if letter in flags]
    if len(given) > 1:
        raise command.usage_error(f"-{given[0]} and -{given[1]} do not go together")
    return "".join(given)


def for_each_job(
    command: Command, names: list[str], show: Callable[[JobStatus, JobDiagnosis], int]
) -> int:
    """Calls `show`, which returns an exit code, for each named job or element.

    A job that is refused is reported, and the others are still shown.
    """
    session = Session()
    code = 0
    for name in names:
        try:
            for job in queries.jobs_with_diagnosis(session, name):
                assert job.diagnosis is not None
                code |= show(job, job.diagnosis)
        except Unreachable:
            raise
        except errors.PbsError as error:
            code = report_failure(command, error)
    return code


def change_jobs(command: Command, request: JobChangeDict, success_text: str) -> int:
    """Sends a change to jobs, and prints either each job's refusal or `success_text`."""
    reply: DoneDict = Session().ask(request)
    for warning in reply["warnings"]:
        command.warn(warning)
    for problem in reply["problems"]:
        report_failure(command, problem_text(problem))
    if reply["problems"]:
        return 1
    print(f"\n{success_text}")
    return 0


def problem_text(problem: ProblemDict) -> str:
    """Maui's words for the refusal of a change to one job."""
    if problem["code"] in queries.UNKNOWN_JOB_CODES:
        return f"cannot locate job '{problem['given']}'"
    return f"job '{problem['given']}': {problem['cause'] or problem['text']}"
