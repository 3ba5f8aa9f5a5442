"""tracejob: show a job's history."""

import time
from textwrap import wrap

from torsion.client.session import Session, Unreachable
from torsion.client.submit.option_values import whole_number
from torsion.commands.common.command import Command
from torsion.commands.pbs.job_changes import parse_with_jobs
from torsion.pbs.errors import UNKNOWN_JOB, PbsError

COMMAND = Command(
    "tracejob",
    "JOB...",
    "Shows the history of jobs: the server's events (S) and the accounting records (A).\n"
    "It works on any host. The server keeps a job's history for job_history_duration.",
    {
        "a": ("", "leave out the accounting records"),
        "l": ("", "has no effect, because the scheduler has no log of its own to leave out"),
        "m": ("", "has no effect, because the nodes' logs are never read"),
        "n": ("DAYS", "show only this many days, back from now"),
        "q": ("", "print no error for an unknown job"),
        "s": ("", "leave out the server's events"),
        "v": ("", "say why a job has no lines (the default)"),
        "w": ("COLUMNS", "wrap lines at this width"),
        "z": ("", "show repeated lines too (the default)"),
    },
    {**dict.fromkeys("cf", "pipe the output through grep"), "p": "set TORSION_HOME"},
)
_DAY_S = 24 * 3600
_MIN_TEXT_COLUMNS = 20


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    since = time.time() - whole_number("n", flags["n"]) * _DAY_S if "n" in flags else 0
    width = whole_number("w", flags["w"]) if "w" in flags else 0
    session = Session()
    code = 0
    for job in jobs:
        try:
            _print_history(session, job, flags, since, width)
        except Unreachable:
            raise
        except PbsError as error:
            # As in TORQUE, an unknown job is reported, but it does not change the exit code.
            is_unknown = error.code == UNKNOWN_JOB[0]
            if not is_unknown:
                code = error.code
            if not (is_unknown and "q" in flags):
                COMMAND.say(error)
    return code


def _print_history(
    session: Session, job: str, flags: dict[str, str], since: float, width: int
) -> None:
    printed_heading = False
    for page in session.pages({"type": "trace", "job": job}):
        for line in page["lines"]:
            job_id, timestamp, source, text = line.split("\0")
            # The source is S or A, and the flags -s and -a leave those out.
            if source.lower() in flags or float(timestamp) < since:
                continue
            if not printed_heading:
                print(f"\nJob: {job_id}\n")
                printed_heading = True
            print(_format_event(timestamp, source, text, width))


def _format_event(timestamp: str, source: str, text: str, width: int) -> str:
    """Lays out one event as TORQUE does. A width of 0 means no wrapping."""
    date = time.strftime("%m/%d/%Y %H:%M:%S", time.localtime(float(timestamp)))
    milliseconds = " " if source == "A" else timestamp[-4:]
    prefix = f"{date}{milliseconds} {source}    "
    lines = wrap(text, max(_MIN_TEXT_COLUMNS, width - len(prefix))) if width else [text]
    line_break = "\n" + " " * len(prefix)
    return prefix + line_break.join(lines)
