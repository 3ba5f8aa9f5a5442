"""qstat: show jobs, queues or the server."""

import os
import sys

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import Command
from torsion.commands.pbs.formats.qstat_layouts import choose_layout
from torsion.pbs.errors import PbsError, illegal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torsion.protocol.request_dicts import ListJobsDict

COMMAND = Command(
    "qstat",
    "[JOB | QUEUE]...",
    "Shows jobs. A finished job is listed for keep_completed seconds, and after that only if you\n"
    "give its id.",
    {
        "f": ("", "show every attribute, including why a job waits or has failed"),
        "1": ("", "do not wrap long lines; with -n or -s, keep to one line for each job"),
        "x": ("", "show every attribute as XML; with -F or -w, list long-finished jobs instead"),
        "C": ("", "with -f or -x, show only the name, owner, usage, state and queue"),
        "t": ("", "show the elements of arrays"),
        "c": ("", "leave out complete jobs"),
        "e": ("", "show only jobs in execution queues, with the elements of arrays"),
        "l": ("", "do not shorten ids and names"),
        "a": ("", "show the wide table, which has what each job asks for"),
        "i": ("", "show the wide table of waiting jobs"),
        "r": ("", "show the wide table of running jobs"),
        "u": ("USERS", "show the wide table of these users' jobs"),
        "n": ("", "show the wide table, with each job's nodes"),
        "s": ("", "show the wide table, with each job's comment"),
        "G": ("", "show the wide table, with memory in gigabytes"),
        "M": ("", "show the wide table, with memory in megawords"),
        "R": ("", "show the wide table, with Cray's disk columns, which are empty"),
        "q": ("", "show the queues' limits"),
        "Q": ("", "show the queues' job counts or, with -f, their settings"),
        "B": ("", "show the server's job counts or, with -f, its settings"),
        "F": ("json", "show every attribute as JSON, in PBS Pro's words: a complete job is F"),
        "w": ("", "neither shorten nor wrap, and use PBS Pro's words"),
    },
    {**dict.fromkeys("EW", "there are no site extensions"), "p": "-a shows the time elapsed"},
)
DIALECT_VARIABLE = "TORSION_DIALECT"
# The flags that show queues or the server, and the other flags that each of them allows.
_QUEUE_AND_SERVER_FLAGS = {"B": "1fFw", "Q": "1fFw", "q": "GMw"}


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, targets = COMMAND.parse_flags(words)
    if flags.get("F", "json").lower() != "json":
        raise illegal("F", f"{flags['F']!r} is not json")
    if "" in targets:
        raise PbsError(1, "illegally formed job identifier", "it is empty")
    _check_flags(flags)
    if flags.keys() & _QUEUE_AND_SERVER_FLAGS:
        from torsion.commands.pbs.formats import qstat_queues

        return qstat_queues.show(COMMAND, flags, targets)
    return _show_jobs(flags, targets or [""])


def _check_flags(flags: dict[str, str]) -> None:
    for letter, allowed in _QUEUE_AND_SERVER_FLAGS.items():
        if letter in flags and (others := flags.keys() - {letter, *allowed}):
            raise COMMAND.usage_error(f"-{letter} and -{min(others)} do not go together")
    for first, second in (("i", "r"), ("G", "M")):
        if first in flags and second in flags:
            raise COMMAND.usage_error(f"-{first} and -{second} do not go together")


def _uses_pro_dialect(flags: dict[str, str]) -> bool:
    """Whether to use PBS Pro's words and not TORQUE's."""
    dialect = os.environ.get(DIALECT_VARIABLE) or "torque"
    if dialect not in ("torque", "pro"):
        raise COMMAND.usage_error(f"{DIALECT_VARIABLE} is {dialect!r}, not torque or pro")
    return dialect == "pro" or "F" in flags or "w" in flags


def _wanted_states(flags: dict[str, str]) -> str:
    """The letters of the job states to list. Empty means all."""
    if "r" in flags:
        return "RSE"
    if "i" in flags:
        return "QHW"
    if "c" in flags:
        return "QHWRSE"
    return ""


def _show_jobs(flags: dict[str, str], targets: list[str]) -> int:
    """Prints the jobs of all the targets as one listing, and then the errors."""
    pro = _uses_pro_dialect(flags)
    layout = choose_layout(flags, pro=pro)
    request: ListJobsDict = {
        "type": "listjobs",
        "layout": layout.row_kind,
        "elements": "t" in flags or "e" in flags,
        "executing": "e" in flags,
        "states": _wanted_states(flags),
        "users": flags["u"].split(",") if "u" in flags else [],
        "pro": pro,
        "history": pro and "x" in flags,
    }
    session = Session()
    write = sys.stdout.write
    server = None
    wrote_header = False
    refusals = []
    for target in targets:
        try:
            for page in session.pages(request | {"target": target}):
                server = page["server"]
                if page["rows"]:
                    write(layout.separator if wrote_header else layout.header(server))
                    write(layout.separator.join(map(layout.format_row, page["rows"])))
                    wrote_header = True
        except Unreachable:
            raise
        except PbsError as error:
            refusals.append(error)
    if wrote_header:
        write(layout.footer)
    elif layout.footer and (server is not None or "F" in flags):
        # An empty XML or JSON listing is still a whole document. But there is no XML at all if
        # every target was refused.
        write(layout.header(server or "") + layout.footer)
    for refusal in refusals:
        COMMAND.say(refusal)
    return refusals[-1].code if refusals else 0
