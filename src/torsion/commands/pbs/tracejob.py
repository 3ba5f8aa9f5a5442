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
    "Shows what befell jobs: the server's events (S) and the accounting records (A).\n"
    "It works on any host, for as long as job_history_duration.",
    {
        "a": ("", "leave out accounting records"),
        "l": ("", "leave out the scheduler's log, of which there is none"),
        "m": ("", "leave out the nodes' logs, which are never read"),
        "n": ("DAYS", "only the last so many days"),
        "q": ("", "say nothing of a job that is unknown"),
        "s": ("", "leave out the server's events"),
        "v": ("", "say why a job has no lines (the default)"),
        "w": ("COLUMNS", "wrap lines at this width"),
        "z": ("", "show repeated lines too (the default)"),
    },
    {**dict.fromkeys("cf", "pipe the output through grep"), "p": "set TORSION_HOME"},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    numbers = {letter: whole_number(letter, flags[letter]) for letter in flags.keys() & set("nw")}
    since = time.time() - numbers["n"] * 24 * 3600 if "n" in numbers else 0
    session, code = Session(), 0
    for job in jobs:
        try:
            _trace(session, job, flags, since, numbers.get("w", 0))
        except Unreachable:
            raise
        except PbsError as error:
            # As in TORQUE, to find nothing is no failure.
            unknown = error.code == UNKNOWN_JOB[0]
            code = code if unknown else error.code
            if not (unknown and "q" in flags):
                COMMAND.say(error)
    return code


def _trace(session: Session, job: str, flags: dict[str, str], since: float, width: int) -> None:
    headed = False
    for page in session.pages({"type": "trace", "job": job}):
        for line in page["lines"]:
            job_id, at, source, text = line.split("\0")
            if source.lower() in flags or float(at) < since:
                continue
            if not headed:
                print(f"\nJob: {job_id}\n")
                headed = True
            stamp = time.strftime("%m/%d/%Y %H:%M:%S", time.localtime(float(at)))
            start = f"{stamp}{' ' if source == 'A' else at[-4:]} {source}    "
            parts = wrap(text, max(20, width - len(start))) if width else [text]
            print(start + f"\n{'':{len(start)}}".join(parts))
