"""What the commands that change jobs share: choosing the jobs, and reporting each job's result."""

from __future__ import annotations

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.pbs import errors
from torsion.state_directory import StateDirectory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torsion.protocol.reply_dicts import DoneDict, ProblemDict
    from torsion.protocol.request_dicts import (
        HoldDict,
        JobChangeDict,
        JobSelection,
        WaitForRunChangeDict,
    )

# Parts of the commands' definitions.
ELEMENTS_OPTION = {"t": ("INDICES", "act only on these elements of an array, such as 3-7,9")}
HOLD_OPTIONS = {"h": ("KINDS", "which holds: any of u (the default), o and s"), **ELEMENTS_OPTION}
JOBS_OR_ALL = "JOB... | all | everyone"
ALL_HELP = "`all` means your own jobs. An operator can say `everyone` for all users' jobs."

# In TORQUE, these commands call an unknown job "nonexistent", and the others "cannot locate" it.
_COMMANDS_THAT_SAY_NONEXISTENT = ("qchkpt", "qdel", "qhold", "qrls")


def parse_with_jobs(command: Command, words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the flags and the jobs of a command that needs at least one job."""
    flags, jobs = command.parse_flags(words)
    if not jobs:
        raise command.usage_error("name a job")
    return flags, jobs


def job_selection(command: Command, operands: list[str], elements: str | None) -> JobSelection:
    """Turns job ids, `all` and `everyone` into the request fields that choose the jobs."""
    keywords = {word.lower() for word in operands} & {"all", "everyone"}
    if not keywords:
        return {"jobs": operands, "elements": elements}
    if elements is not None:
        raise command.usage_error(f"-t needs the id of an array, not {min(keywords)}")
    named_jobs = [word for word in operands if word.lower() not in keywords]
    return {"jobs": named_jobs, "everything": True, "all_users": "everyone" in keywords}


def change_jobs(
    command: Command,
    request: JobChangeDict,
    patience_s: int | None = None,
    *,
    wait_for_nodes: bool = True,
) -> int:
    """Sends a change, reports each job's refusal, and returns the last refusal's exit code.

    With `wait_for_nodes`, it returns only when the nodes have checkpointed, suspended or resumed
    the jobs for which the change needs that.
    """
    session = Session(patience_s=patience_s)
    return _change(command, session, lambda: session.ask(request), wait_for_nodes=wait_for_nodes)


def change_jobs_through_filter(command: Command, request: Mapping[str, object]) -> int:
    """Like `change_jobs`, for qalter and qmove, whose changes must pass the submit filter."""
    session = Session()
    return _change(
        command, session, lambda: _ask_through_filter(session, dict(request)), wait_for_nodes=True
    )


def change_holds(command: Command, words: list[str], *, release: bool) -> int:
    """The body of qhold and qrls."""
    flags, jobs = parse_with_jobs(command, words)
    request: HoldDict = {
        "type": "hold",
        "kinds": flags.get("h", "u"),
        "release": release,
        **job_selection(command, jobs, flags.get("t")),
    }
    return change_jobs(command, request)


def _change(
    command: Command, session: Session, send: Callable[[], DoneDict], *, wait_for_nodes: bool
) -> int:
    try:
        reply = send()
    except Unreachable as error:
        if error.in_doubt:
            command.say("the request may have been carried out, in whole or in part; see qstat")
        raise
    for warning in reply["warnings"]:
        command.warn(warning)
    code = 0
    for problem in reply["problems"]:
        code = problem["code"]
        command.say(errors.PbsError(code, _torque_text(command, problem), problem["cause"]))
    if wait_for_nodes:
        for pending in reply["pending"]:
            code = _wait_for_nodes(command, session, pending) or code
    return code


def _torque_text(command: Command, problem: ProblemDict) -> str:
    """The words in which TORQUE's command of this name reports one job's refusal."""
    if (problem["code"], problem["text"]) == errors.BAD_JOB_ID:
        return f"{problem['text']}: {problem['given']}"
    if problem["code"] != errors.UNKNOWN_JOB[0]:
        return f"{problem['text']} {problem['subject']}"
    if command.name in _COMMANDS_THAT_SAY_NONEXISTENT:
        return f"nonexistent job id: {problem['given']}"
    return f"{problem['text']} MSG=cannot locate job {problem['subject']}"


def _ask_through_filter(session: Session, request: dict[str, object]) -> DoneDict:
    """Sends a change, and runs the submit filter on whatever the server holds back for it."""
    from torsion.client.submit.submit_message import filter_of_this_host

    if program := filter_of_this_host(StateDirectory.find()):
        request = request | {"host_filter": program}
    reply: DoneDict = session.ask_unchecked(request)
    if reply["proposals"]:
        from torsion.client.submit.change_filter import settle

        reply = settle(session, request, reply)
    return reply


def _wait_for_nodes(command: Command, session: Session, request: WaitForRunChangeDict) -> int:
    """Waits until a run's nodes have made the change, and returns an exit code."""
    try:
        while not session.ask(request)["complete"]:
            pass
    except (KeyboardInterrupt, Unreachable):
        command.say(f"no longer waiting, but the request for {request['job']} stands")
        raise
    except errors.PbsError as error:
        command.say(errors.PbsError(error.code, f"{error.text} {request['job']}", error.cause))
        return error.code
    return 0
