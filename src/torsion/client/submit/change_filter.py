"""Putting qalter's and qmove's changes to the submit filter, as if the job were submitted anew."""

import os
import re
from base64 import b64decode
from contextlib import suppress
from typing import Any

from torsion.client.session import Session
from torsion.client.submit.submit_filter import as_directives, filtered
from torsion.client.submit.submit_options import OPTIONS
from torsion.pbs.directives import find_directives
from torsion.pbs.errors import PbsError
from torsion.pbs.getopt import parse_options, split_list
from torsion.pbs.ids import split_range

Reply = Any
_PREFIXES = ("#PBS", "#MSUB")
_DIRECTIVE = re.compile(rb"^[ \t]*#(?:PBS|MSUB)(?!\w)(?:.*\\\n)*.*\n?", re.MULTILINE)
# The options that say what a job gets, and who pays for it.
_DECISIVE = "lqAPpn"


def settle(session: Session, request: dict[str, object], reply: Reply) -> Reply:
    """Asks again for the changes that the filter accepts, and returns the two replies as one."""
    proposed = {proposal["job"] for proposal in reply["proposals"]}
    problems = [problem for problem in reply["problems"] if problem["given"] not in proposed]
    refusals = {problem["given"]: problem for problem in reply["problems"]}
    approved = {}
    for proposal in reply["proposals"]:
        try:
            _judge(proposal, _script_of(session, proposal["job"]))
            approved[proposal["job"]] = proposal["digest"]
        except PbsError as error:
            verdict = {"code": error.code, "text": error.text, "cause": error.cause}
            problems.append(refusals[proposal["job"]] | verdict)
    if not approved:
        return reply | {"problems": problems}
    second = session.ask_unchecked(
        request | {"jobs": list(approved), "approved": list(approved.values())}
    )
    warnings = reply["warnings"] + second["warnings"]
    return second | {"problems": problems + second["problems"], "warnings": warnings}


def _script_of(session: Session, job: str) -> bytes:
    page = session.ask({"type": "listjobs", "target": split_range(job)[0], "layout": "script"})
    return b64decode(page["rows"][0])


def _judge(proposal: dict[str, Any], script: bytes) -> None:
    """A change is refused if the filter rejects it, or answers it with changes of its own."""
    program = proposal["program"]
    if not (rewrites := _rewrites(program, proposal["after"], script)):
        return
    # What the filter would do to this job anyway was overruled when it was submitted.
    with suppress(PbsError):
        rewrites -= _rewrites(program, proposal["before"], script)
    if rewrites:
        wanted = " ".join(sorted(rewrites))
        raise PbsError(1, "the submit filter would rewrite this change to", f"it wants {wanted}")


def _rewrites(program: str, given: list[tuple[str, bytes]], script: bytes) -> set[str]:
    """Runs the filter. Some read their arguments and some the script, so both have the options."""
    options = [(letter, os.fsdecode(value)) for letter, value in given]
    words = [word for letter, value in options for word in (f"-{letter}", value) if word]
    body = _DIRECTIVE.sub(b"", script)
    first_line = body[: body.find(b"\n") + 1] if body.startswith(b"#!") else b""
    # A value with a line end in it would end the directives early.
    one_line = [(letter, value.replace("\n", " ")) for letter, value in options]
    text = first_line + as_directives(one_line) + body[len(first_line) :]
    result = filtered(program, text, words, for_change=True)
    if not result.strip():
        raise PbsError(1, "the submit filter leaves nothing of the script of")
    asked, allowed = _decisive(text), _decisive(result)
    changed = {option for key, option in allowed.items() if asked.get(key) != option}
    return changed | {f"no {key}" for key in asked.keys() - allowed.keys()}


def _decisive(script: bytes) -> dict[str, str]:
    """The last word on each resource and option, by its name."""
    found: dict[str, str] = {}
    for _, words in find_directives(script, _PREFIXES, []):
        for letter, value in parse_options(words, OPTIONS)[0]:
            if letter == "l":
                for item in split_list(value):
                    found[f"-l {item.partition('=')[0]}"] = f"-l {item}"
            elif letter in _DECISIVE:
                found[f"-{letter}"] = f"-{letter} {value}".rstrip()
    return found
