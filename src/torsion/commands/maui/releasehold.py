"""releasehold: release holds, and end deferrals."""

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.pbs.job_changes import ALL_MEANS, JOBS_OR_ALL, parse_with_jobs, selection

COMMAND = Command(
    "releasehold",
    JOBS_OR_ALL,
    "Releases jobs' holds, and lets a deferred job try again at once.\n"
    f"{ALL_MEANS}\nWith either, user holds stay unless you give -u.",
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
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    kinds = "" if "a" in flags else "".join(_KINDS[letter] for letter in flags)
    request = {"type": "release", "kinds": kinds, **selection(COMMAND, jobs, None)}
    return common.change_jobs(COMMAND, request, "job holds adjusted")
