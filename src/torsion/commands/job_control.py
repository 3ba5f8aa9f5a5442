"""What qdel, qhold and qrls share."""

from torsion.client.thin import Session
from torsion.commands.command import Command
from torsion.pbs import errors

ELEMENTS_OPTION = {"t": ("INDICES", "only these elements of an array, such as 3-7,9")}
HOLD_OPTIONS = {"h": ("KINDS", "which holds: any of u (the default), o and s"), **ELEMENTS_OPTION}
_NAMING_THE_ID = {
    errors.UNKNOWN_JOB[0]: "nonexistent job id",
    errors.BAD_JOB_ID[0]: errors.BAD_JOB_ID[1],
}


def change_jobs(command: Command, request: dict[str, object]) -> int:
    """Reports each job's refusal, and returns the last one's code."""
    reply = Session().ask(request)
    for warning in reply["warnings"]:
        command.say(f"warning: {warning}")
    code = 0
    for problem in reply["problems"]:
        code, subject = problem["code"], problem["subject"]
        if code in _NAMING_THE_ID:
            text = f"{_NAMING_THE_ID[code]}: {subject}"
        else:
            text = f"{problem['text']} {subject}"
        command.say(errors.PbsError(code, text, problem["cause"]))
    return code


def change_holds(command: Command, words: list[str], *, release: bool) -> int:
    options, jobs = command.parse(words)
    if not jobs:
        raise command.usage_error("name a job")
    flags = dict(options)
    fields = {"kinds": flags.get("h", "u"), "elements": flags.get("t"), "release": release}
    return change_jobs(command, {"type": "hold", "jobs": jobs, **fields})
