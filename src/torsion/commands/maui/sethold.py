"""sethold: keep jobs from starting."""

from typing import TYPE_CHECKING

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.pbs.job_changes import ALL_HELP, JOBS_OR_ALL, job_selection, parse_with_jobs

if TYPE_CHECKING:
    from torsion.protocol.request_dicts import HoldDict

COMMAND = Command(
    "sethold",
    JOBS_OR_ALL,
    f"Holds jobs until releasehold or qrls releases them.\n{ALL_HELP}",
    {
        "a": ("", "set all three holds"),
        "b": ("", "set a batch hold, which is qhold's operator hold (the default)"),
        "s": ("", "set a system hold"),
        "u": ("", "set a user hold"),
    },
)
# The server's letter for the hold that each flag sets.
_HOLD_KIND_BY_FLAG = {"b": "o", "s": "s", "u": "u"}


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    if "a" in flags:
        kinds = "sou"
    elif flags:
        kinds = "".join(_HOLD_KIND_BY_FLAG[letter] for letter in flags)
    else:
        kinds = "o"
    selection = job_selection(COMMAND, jobs, None)
    request: HoldDict = {"type": "hold", "kinds": kinds, "release": False, **selection}
    return common.change_jobs(COMMAND, request, "job holds adjusted")
