"""qstat: show jobs."""

import sys

from torsion.client.thin import Session, Unreachable
from torsion.commands.command import Command
from torsion.commands.job_reports import TABLE_HEADING, full_text, table_line
from torsion.pbs.errors import PbsError

COMMAND = Command(
    "qstat",
    "[JOB | QUEUE]...",
    "Shows jobs. A finished job is listed for keep_completed seconds, and by its id after that.",
    {
        "f": ("", "show every attribute, with the reason that a job waits or failed"),
        "1": ("", "with -f, do not wrap long lines"),
        "t": ("", "show the elements of arrays"),
    },
    unsupported="aBcCeEFGilMnpqQrRsuwWx",
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    options, targets = COMMAND.parse(words)
    flags = dict(options)
    full, wrap = "f" in flags, "1" not in flags
    request: dict[str, object] = {"type": "listjobs", "full": full, "elements": "t" in flags}
    session = Session()
    heading = "" if full else TABLE_HEADING
    code = 0
    if "" in targets:
        raise PbsError(1, "illegally formed job identifier", "it is empty")
    for target in targets or [""]:
        try:
            for rows in session.pages(request | {"target": target}):
                if rows:
                    texts = [full_text(row, wrap=wrap) if full else table_line(row) for row in rows]
                    sys.stdout.write(heading + "".join(texts))
                    heading = ""
        except Unreachable:
            raise
        except PbsError as error:
            COMMAND.say(error)
            code = error.code
    return code
