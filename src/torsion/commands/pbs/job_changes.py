"""What the commands that change jobs share."""

from __future__ import annotations

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.pbs import errors
from torsion.state_directory import StateDirectory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.client.session import Reply

ELEMENTS_OPTION = {"t": ("INDICES", "only these elements of an array, such as 3-7,9")}
HOLD_OPTIONS = {"h": ("KINDS", "which holds: any of u (the default), o and s"), **ELEMENTS_OPTION}
JOBS_OR_ALL = "JOB... | all | everyone"
ALL_MEANS = "`all` means your own jobs. An operator can say `everyone` for all users' jobs."
_SAYING_NONEXISTENT = ("qchkpt", "qdel", "qhold", "qrls")


def parse_with_jobs(command: Command, words: list[str]) -> tuple[dict[str, str], list[str]]:
    options, jobs = command.parse(words)
    if not jobs:
        raise command.usage_error("name a job")
    return dict(options), jobs


def selection(command: Command, operands: list[str], elements: str | None) -> dict[str, object]:
    """The fields of a request that say which jobs it is for."""
    words = {word.lower() for word in operands} & {"all", "everyone"}
    if not words:
        return {"jobs": operands, "elements": elements}
    if elements is not None:
        raise command.usage_error(f"-t needs the id of an array, not {min(words)}")
    named = [word for word in operands if word.lower() not in words]
    return {"jobs": named, "everything": True, "all_users": "everyone" in words}


def change_jobs(
    command: Command,
    request: dict[str, object],
    patience_s: int | None = None,
    *,
    waits: bool = True,
) -> int:
    """Reports each job's refusal, and returns the last one's code."""
    session = Session(patience_s=patience_s)
    try:
        if request["type"] in ("alter", "move"):
            reply = _ask_through_filter(session, request)
        else:
            reply = session.ask(request)
    except Unreachable as error:
        if error.in_doubt:
            command.say("the request may have been carried out, in whole or in part; see qstat")
        raise
    for warning in reply["warnings"]:
        command.say(f"warning: {warning}")
    code = 0
    for problem in reply["problems"]:
        code, text = problem["code"], f"{problem['text']} {problem['subject']}"
        if (code, problem["text"]) == errors.BAD_JOB_ID:
            text = f"{problem['text']}: {problem['given']}"
        elif code == errors.UNKNOWN_JOB[0] and command.name in _SAYING_NONEXISTENT:
            text = f"nonexistent job id: {problem['given']}"
        elif code == errors.UNKNOWN_JOB[0]:
            text = f"{problem['text']} MSG=cannot locate job {problem['subject']}"
        command.say(errors.PbsError(code, text, problem["cause"]))
    for pending in reply["pending"] if waits else ():
        code = _await(command, session, pending) or code
    return code


def _ask_through_filter(session: Session, request: dict[str, object]) -> Reply:
    from torsion.client.submit.submit_message import filter_of_this_host

    if program := filter_of_this_host(StateDirectory.find()):
        request = request | {"host_filter": program}
    reply = session.ask(request)
    if not reply["proposals"]:
        return reply
    from torsion.client.submit.change_filter import settle

    return settle(session, request, reply)


def _await(command: Command, session: Session, request: dict[str, object]) -> int:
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


def change_holds(command: Command, words: list[str], *, release: bool) -> int:
    flags, jobs = parse_with_jobs(command, words)
    request = {"type": "hold", "kinds": flags.get("h", "u"), "release": release}
    return change_jobs(command, request | selection(command, jobs, flags.get("t")))
