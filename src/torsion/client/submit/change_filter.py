"""Putting qalter's and qmove's changes to the submit filter, as if the job were submitted anew."""

import os
import re
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torsion.client.session import Session
from torsion.client.submit.read_qsub_options import QSUB
from torsion.client.submit.submit_filter import as_directives, run_filter
from torsion.pbs.directives import find_directives
from torsion.pbs.errors import PbsError
from torsion.pbs.getopt import parse_options, split_list
from torsion.pbs.ids import split_range

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import RequestDict

Reply = Any
Ask = Callable[["RequestDict"], Reply]
_PREFIXES = ("#PBS", "#MSUB")
_DIRECTIVE = re.compile(rb"^[ \t]*#(?:PBS|MSUB)(?!\w)(?:.*\\\n)*.*\n?", re.MULTILINE)


def settle(session: Session, request: dict[str, object], reply: Reply) -> Reply:
    """Runs the filter on each proposal in the reply, and asks again for those that it accepts.

    Returns the two replies as one.
    """
    proposed = {proposal["job"] for proposal in reply["proposals"]}
    problems = [problem for problem in reply["problems"] if problem["given"] not in proposed]
    problem_by_job = {problem["given"]: problem for problem in reply["problems"]}
    digest_by_job = {}
    for proposal in reply["proposals"]:
        job = proposal["job"]
        try:
            check_proposal(session.ask, job, proposal)
            digest_by_job[job] = proposal["digest"]
        except PbsError as error:
            refusal = {"code": error.code, "text": error.text, "cause": error.cause}
            problems.append(problem_by_job[job] | refusal)
    if not digest_by_job:
        return reply | {"problems": problems}
    approval = {"jobs": list(digest_by_job), "approved": list(digest_by_job.values())}
    second = session.ask_unchecked(request | approval)
    warnings = reply["warnings"] + second["warnings"]
    return second | {"problems": problems + second["problems"], "warnings": warnings}


def fetch_script(ask: Ask, job: str) -> bytes:
    page = ask({"type": "listjobs", "target": split_range(job)[0], "layout": "script"})
    return b64decode(page["rows"][0])


def check_proposal(ask: Ask, job: str, proposal: dict[str, Any]) -> None:
    """Refuses a change if the filter rejects it, or answers it with changes of its own."""
    script = fetch_script(ask, job)
    program = proposal["program"]
    rewrites = _rewrites_by_filter(program, proposal["after"], script)
    if not rewrites:
        return
    # What the filter would do to this job anyway was overruled when the job was submitted.
    with suppress(PbsError):
        rewrites -= _rewrites_by_filter(program, proposal["before"], script)
    if rewrites:
        wanted = " ".join(sorted(rewrites))
        raise PbsError(1, "the submit filter would rewrite this change to", f"it wants {wanted}")


def _rewrites_by_filter(program: str, options: list[tuple[str, bytes]], script: bytes) -> set[str]:
    """Runs the filter on a job with these options, and describes each option that it changes."""
    # Some filters read their arguments and some read the script, so both get the options.
    flags = [(letter, os.fsdecode(value)) for letter, value in options]
    words = [word for letter, value in flags for word in (f"-{letter}", value) if word]
    original = _with_directives(script, flags)
    filtered = run_filter(program, original, words, for_change=True)
    if not filtered.strip():
        raise PbsError(1, "the submit filter leaves nothing of the script of")
    asked, allowed = _enforced_options(original), _enforced_options(filtered)
    changed = {option for name, option in allowed.items() if asked.get(name) != option}
    return changed | {f"no {name}" for name in asked.keys() - allowed.keys()}


def _with_directives(script: bytes, flags: list[tuple[str, str]]) -> bytes:
    """Returns the script with these flags in place of its own directives."""
    body = _DIRECTIVE.sub(b"", script)
    shebang = body[: body.find(b"\n") + 1] if body.startswith(b"#!") else b""
    # A line end in a value would end the directives early.
    directives = as_directives([(letter, value.replace("\n", " ")) for letter, value in flags])
    return shebang + directives + body[len(shebang) :]


def _enforced_options(script: bytes) -> dict[str, str]:
    """Returns the last value of each option and resource that the filter may enforce, by name."""
    found: dict[str, str] = {}
    for _, words in find_directives(script, _PREFIXES, []):
        flags = parse_options(words, QSUB.getopt)[0]
        for letter, value in flags:
            if not QSUB.flags[letter].enforced_by_filter:
                continue
            if letter == "l":
                for item in split_list(value):
                    found[f"-l {item.partition('=')[0]}"] = f"-l {item}"
            else:
                found[f"-{letter}"] = f"-{letter} {value}".rstrip()
    return found
