"""sethold: keep jobs from starting."""

from torsion.commands import maui
from torsion.commands.command import Command
from torsion.commands.job_control import parse_with_jobs

COMMAND = Command(
    "sethold",
    "JOB...",
    "Holds jobs until releasehold or qrls.",
    {
        "b": ("", "a batch hold, which is qhold's operator hold, as with no option"),
        "s": ("", "a system hold"),
        "u": ("", "a user hold"),
    },
)


def run() -> None:
    maui.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    request = {"type": "hold", "jobs": jobs, "kinds": "".join(flags).replace("b", "o") or "o"}
    return maui.change_jobs(COMMAND, request, "job holds adjusted")
