"""releasehold: release holds, and end deferrals."""

from torsion.commands import maui
from torsion.commands.command import Command
from torsion.commands.job_control import parse_with_jobs

COMMAND = Command(
    "releasehold",
    "JOB...",
    "Releases jobs' holds, and lets a deferred job try again at once.",
    {
        "a": ("", "all that you may release, as with no option"),
        "b": ("", "the batch hold, which is qhold's operator hold, and a deferral"),
        "d": ("", "a deferral"),
        "s": ("", "the system hold"),
        "u": ("", "the user hold"),
    },
)
_KINDS = {"b": "od", "d": "d", "s": "s", "u": "u"}


def run() -> None:
    maui.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    kinds = "" if "a" in flags else "".join(_KINDS[letter] for letter in flags)
    request = {"type": "release", "jobs": jobs, "kinds": kinds}
    return maui.change_jobs(COMMAND, request, "job holds adjusted")
