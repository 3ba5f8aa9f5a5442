"""qstat: show jobs, queues or the server."""

import os
import sys

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.commands.pbs.formats.qstat_layouts import choose_layout
from torsion.pbs.errors import PbsError, illegal

COMMAND = Command(
    "qstat",
    "[JOB | QUEUE]...",
    "Shows jobs. A finished job is listed for keep_completed seconds, and by its id after that.",
    {
        "f": ("", "show every attribute, with the reason that a job waits or failed"),
        "1": ("", "do not wrap long lines; with -n or -s, keep to one line for each job"),
        "x": ("", "the same as XML; with -F or -w, also list jobs that finished long ago"),
        "C": ("", "with -f or -x, only name, owner, usage, state and queue"),
        "t": ("", "show the elements of arrays"),
        "c": ("", "leave out complete jobs"),
        "e": ("", "only jobs in execution queues, with arrays' elements"),
        "l": ("", "do not shorten ids and names"),
        "a": ("", "the wider table, with what jobs ask for"),
        "i": ("", "the wider table of jobs that wait"),
        "r": ("", "the wider table of jobs that run"),
        "u": ("USERS", "the wider table of these users' jobs"),
        "n": ("", "the wider table, with each job's nodes"),
        "s": ("", "the wider table, with each job's comment"),
        "G": ("", "the wider table, with memory in gigabytes"),
        "M": ("", "the wider table, with memory in megawords"),
        "R": ("", "the wider table, with Cray's empty disk columns"),
        "q": ("", "show the queues' limits"),
        "Q": ("", "show the queues' jobs and, with -f, their settings"),
        "B": ("", "show the same for the server"),
        "F": ("json", "every attribute as JSON, in PBS Pro's words: a complete job is F"),
        "w": ("", "neither shorten nor wrap, in PBS Pro's words"),
    },
    {**dict.fromkeys("EW", "there are no site extensions"), "p": "-a shows the time elapsed"},
)
DIALECT_VARIABLE = "TORSION_DIALECT"
_NOT_OF_JOBS = {"B": "1fFw", "Q": "1fFw", "q": "GMw"}


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, targets = COMMAND.parse(words)
    flags = dict(options)
    if flags.get("F", "json").lower() != "json":
        raise illegal("F", f"{flags['F']!r} is not json")
    if "" in targets:
        raise PbsError(1, "illegally formed job identifier", "it is empty")
    _check_together(flags)
    if flags.keys() & _NOT_OF_JOBS:
        from torsion.commands.pbs.formats import qstat_queues

        return qstat_queues.show(COMMAND, flags, targets)
    return _show_jobs(flags, targets or [""])


def _check_together(flags: dict[str, str]) -> None:
    for letter, companions in _NOT_OF_JOBS.items():
        if letter in flags and (others := flags.keys() - {letter, *companions}):
            raise COMMAND.usage_error(f"-{letter} and -{min(others)} do not go together")
    for first, second in ("ir", "GM"):
        if first in flags and second in flags:
            raise COMMAND.usage_error(f"-{first} and -{second} do not go together")


def _speaks_pro(flags: dict[str, str]) -> bool:
    dialect = os.environ.get(DIALECT_VARIABLE) or "torque"
    if dialect not in ("torque", "pro"):
        raise COMMAND.usage_error(f"{DIALECT_VARIABLE} is {dialect!r}, not torque or pro")
    return dialect == "pro" or "F" in flags or "w" in flags


def _show_jobs(flags: dict[str, str], targets: list[str]) -> int:
    pro = _speaks_pro(flags)
    layout = choose_layout(flags, pro=pro)
    states = "RSE" if "r" in flags else "QHW" if "i" in flags else "QHWRSE" if "c" in flags else ""
    request: dict[str, object] = {
        "type": "listjobs",
        "layout": layout.rows,
        "elements": "t" in flags or "e" in flags,
        "executing": "e" in flags,
        "states": states,
        "users": flags["u"].split(",") if "u" in flags else [],
        "pro": pro,
        "history": pro and "x" in flags,
    }
    session, write = Session(), sys.stdout.write
    server, begun, complaints = None, False, []
    for target in targets:
        try:
            for page in session.pages(request | {"target": target}):
                server = page["server"]
                if page["rows"]:
                    write(layout.separator if begun else layout.start(server))
                    write(layout.separator.join(map(layout.text, page["rows"])))
                    begun = True
        except Unreachable:
            raise
        except PbsError as error:
            complaints.append(error)
    # A document is whole even if it is empty, unless every job that was asked for is unknown.
    if layout.end and not begun and (server is not None or "F" in flags):
        write(layout.start(server or ""))
        begun = True
    write(layout.end if begun else "")
    for complaint in complaints:
        COMMAND.say(complaint)
    return complaints[-1].code if complaints else 0
