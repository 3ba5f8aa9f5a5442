"""sethold: keep jobs from starting."""

from torsion.commands.common.command import Command
from torsion.commands.maui import common
from torsion.commands.pbs.job_changes import ALL_MEANS, JOBS_OR_ALL, parse_with_jobs, selection

COMMAND = Command(
    "sethold",
    JOBS_OR_ALL,
    f"Holds jobs until releasehold or qrls.\n{ALL_MEANS}",
    {
        "a": ("", "all three holds"),
        "b": ("", "a batch hold, which is qhold's operator hold, as with no option"),
        "s": ("", "a system hold"),
        "u": ("", "a user hold"),
    },
)


def run() -> None:
    common.run(COMMAND, main)


def main(words: list[str]) -> int:
    flags, jobs = parse_with_jobs(COMMAND, words)
    kinds = "sou" if "a" in flags else "".join(flags).replace("b", "o") or "o"
    request = {"type": "hold", "kinds": kinds, **selection(COMMAND, jobs, None)}
    return common.change_jobs(COMMAND, request, "job holds adjusted")
