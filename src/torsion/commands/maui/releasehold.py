"""releasehold: release holds, and end deferrals."""

from typing import TYPE_CHECKING

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.pbs.job_changes import ALL_HELP, JOBS_OR_ALL, job_selection, parse_with_jobs

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import ReleaseHoldsDict

COMMAND = Command(
    "releasehold",
    JOBS_OR_ALL,
    "Releases jobs' holds, and lets a deferred job try again at once.\n"
    f"{ALL_HELP}\nWith either word, user holds stay unless you give -u.",
    {
        "a": ("", "release every hold that you may release (the default)"),
        "b": ("", "release the batch hold, which is qhold's operator hold, and end a deferral"),
        "d": ("", "end a deferral"),
        "s": ("", "release the system hold"),
        "u": ("", "release the user hold"),
    },
)
# The server's letters for the holds that each flag releases.
_HOLD_KINDS_BY_FLAG = {"b": "od", "d": "d", "s": "s", "u": "u"}


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    # With no kinds, the server releases every hold that the user may release.
    kinds = "" if "a" in flags else "".join(_HOLD_KINDS_BY_FLAG[letter] for letter in flags)
    selection = job_selection(COMMAND, jobs, None)
    request: ReleaseHoldsDict = {"type": "release", "kinds": kinds, **selection}
    return common.change_jobs(COMMAND, request, "job holds adjusted")
